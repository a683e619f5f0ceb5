"""The order in which to multiply a form's factors two at a time, chosen by estimated cost."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..costs import cycles, thresholds
from ..values import Broadcast, Value
from .forms import Form
from .structure import Monomial, addition_in, has_a_varying_fill, parts_of, reading, stored


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction:
    """A node in an order of multiplication: a factor, or the result of one or two earlier steps."""

    labels: frozenset[int]
    size: float
    entries: float  # equal to `size`, unless the result is sparse
    is_sparse: bool
    cost: float = 0  # the cost of this step alone
    inputs: tuple[Contraction, ...] = ()
    factor: int = -1  # the place of a leaf among the form's factors
    # An addition or an operator need not be built for a product, and has a `Reading.weight`.
    weight: float = 0
    is_addition: bool = False
    has_fill: bool = False  # The result is sparse, and its fill varies.
    distributes: bool = False  # The product is distributed over the first input.

    def steps(self) -> list[Contraction]:
        """Return this step and all that lead to it, each after its inputs."""
        found = [self]
        for step in found:
            found += step.inputs
        return found[::-1]


def total_cost(last: Contraction, *, is_read_whole: bool) -> float:
    """Return the cost of all steps, without that of `last` unless its result is read whole.

    A result that is far larger than its factors is likely to be read at a few places only.
    """
    return sum(step.cost for step in last.steps()[: None if is_read_whole else -1])


def leaf(value: Value, labels: Iterable[int], place: int = -1) -> Contraction:
    is_lazy = value.work_per_column or addition_in(value)
    entries = value.sparsity.likely if value.is_sparse else value.size
    return Contraction(
        frozenset(labels), value.size, entries, value.is_sparse, factor=place,
        weight=reading(value).weight if is_lazy else 0, has_fill=has_a_varying_fill(value),
        is_addition=addition_in(value) is not None,
    )  # fmt: skip


def as_built(step: Contraction) -> Contraction:
    """Return `step` as it is seen by a product that needs the step's result built."""
    is_dense = step.has_fill and step.weight
    built = dataclasses.replace(step, entries=step.size, is_sparse=False) if is_dense else step
    return dataclasses.replace(built, weight=0)


def joined(
    inputs: Sequence[Contraction], kept: Collection[int], extents: dict[int, int]
) -> Contraction:
    """Return the cheapest step that multiplies `inputs` and sums all labels but the `kept`."""

    def extent(labels: Iterable[int]) -> float:
        return math.prod(float(extents[label]) for label in labels)

    every = frozenset().union(*(x.labels for x in inputs))
    labels, sparse = every.intersection(kept), [x for x in inputs if x.is_sparse]
    size, terms = extent(labels), extent(every) * math.prod(x.entries / x.size for x in sparse)
    is_elementwise = any(x.labels == labels == every for x in sparse)
    is_sparse = len(sparse) == 2 or is_elementwise
    entries = min(size, terms) if is_sparse else size
    cost = cycles.contraction(terms, entries, len(sparse), is_new=is_sparse and not is_elementwise)
    step = Contraction(labels, size, entries, is_sparse, cost, tuple(inputs))
    options = [dataclasses.replace(step, cost=cost + sum(map(_building, inputs)))]
    for order in itertools.permutations(inputs):
        if (first := order[0]).weight:
            shared = first.labels.intersection(*(x.labels for x in order[1:]))
            longest = max((extents[label] for label in shared), default=1)
            columns = math.prod((x.weight or x.entries) / longest for x in order[1:])
            work = first.weight * max(columns, 1)
            # Two fills are left to the rule for gaps, which costs as much and subtracts less.
            distributes = not (first.has_fill and any(x.has_fill for x in order[1:]))
            stays_virtual = thresholds.REASSOCIATION_GAIN * work < entries and not is_sparse
            stays_virtual &= distributes and first.is_addition
            cost = cycles.contraction(work, work if stays_virtual else entries, 1)
            option = dataclasses.replace(step, cost=cost, inputs=order, distributes=distributes)
            virtual = dataclasses.replace(option, weight=work, is_addition=True)
            options.append(virtual if stays_virtual else option)
    return min(options, key=lambda option: option.cost)


def _building(step: Contraction) -> float:
    """Return the cost of building an addition or an operator, and zero for any other step."""
    return step.weight + cycles.contraction(step.size, step.size, 1) if step.weight else 0


def cost_as_written(operands: Sequence[Value]) -> float:
    """Return the cost of making `operands` from their atoms, in the order that was written."""
    seen, waiting, cost = set(), list(operands), 0.0
    while waiting:
        if (value := waiting.pop()) in seen or not (structure := reading(value).structure):
            continue
        seen.add(value)
        waiting += parts_of(structure)
        if isinstance(value, Broadcast):
            continue
        if isinstance(structure, Monomial) and value.factors():
            pairs = [(x, [n for n in labels if n is not None]) for x, labels in structure.factors]
            extents = {
                n: size for x, labels in pairs for n, size in zip(labels, x.shape, strict=True)
            }
            inputs = [as_built(leaf(*pair)) for pair in pairs]
            cost += joined(inputs, range(value.ndim), extents).cost
        else:
            cost += value.size if value.fill.varies else stored(value)
    return cost


def makes_a_pattern(last: Contraction | None) -> bool:
    """Tell whether some step multiplies two sparse inputs."""
    steps = last.steps() if last else []
    return any(x.inputs[1:] and all(y.is_sparse for y in x.inputs) for x in steps)


def is_all_sparse(form: Form) -> bool:
    """Tell whether all factors are sparse with a zero fill.

    The entries of such a form are likely to be listed, however large the form is.
    """
    return all(value.is_sparse and value.has_zero_fill for value, _ in form.factors)


def cheapest(form: Form, *, is_read_whole: bool) -> Contraction:
    """Return the better order of two greedy searches. With many factors, run only the first."""
    leaves = [leaf(value, labels, n) for n, (value, labels) in enumerate(form.factors)]
    keys = [_by_dense_operands, _by_size][: 1 + (len(leaves) <= thresholds.MOST_SEARCHED)]
    found = (_greedy(leaves, form, key) for key in keys)
    counts_last = is_read_whole or is_all_sparse(form)
    last = min(found, key=lambda last: total_cost(last, is_read_whole=counts_last))
    # A product of sparse sums stays nested, so that whatever reads it can share their terms.
    stays = not is_read_whole and is_all_sparse(form)
    return dataclasses.replace(last, distributes=False) if stays else last


def _by_dense_operands(step: Contraction) -> Any:
    """Rank steps so that a thin operand passes through a chain of factors, one by one.

    This holds even where a product of two factors within the chain would be smaller.
    """
    largest = max(x.weight or x.entries for x in step.inputs)
    grows = step.entries > thresholds.REASSOCIATION_GAIN * largest and not step.is_sparse
    return grows, all(x.is_sparse or x.weight for x in step.inputs), step.cost


def _by_size(step: Contraction) -> Any:
    return step.entries, step.cost


def _greedy(
    leaves: Sequence[Contraction], form: Form, key: Callable[[Contraction], Any]
) -> Contraction:
    """Join the pair of steps with the least `key`, again and again, and return the last step."""
    having: dict[int, dict[Contraction, None]] = collections.defaultdict(dict)
    alive, heap, serials = (
        dict[Contraction, None](),
        list[tuple[Any, int, Contraction]](),
        itertools.count(),
    )

    def join(*inputs: Contraction) -> Contraction:
        def is_needed(label: int) -> bool:
            return label in form.labels or len(having[label]) > sum(
                label in x.labels for x in inputs
            )

        return joined(inputs, [n for x in inputs for n in x.labels if is_needed(n)], form.extents)

    def enter(step: Contraction) -> None:
        for old in step.inputs:
            del alive[old]
            for label in old.labels:
                del having[label][old]
        alive[step] = None
        for label in step.labels:
            having[label][step] = None

    def offer(step: Contraction) -> None:
        for other in {x: None for label in sorted(step.labels) for x in having[label]}:
            if other is not step:
                heapq.heappush(heap, (key(pair := join(other, step)), next(serials), pair))

    for step in leaves:
        enter(step)
    for step in leaves:
        if (summed := join(step)).labels != step.labels:
            enter(summed)
    for step in list(alive):
        offer(step)
    while heap:
        inputs = heapq.heappop(heap)[-1].inputs
        if all(x in alive for x in inputs):
            enter(step := join(*inputs))  # By now, more of its labels may be ready to be summed.
            offer(step)
    while len(alive) > 1:  # The remaining steps have no label in common.
        enter(join(*sorted(alive, key=lambda x: x.entries)[:2]))
    return next(iter(alive))
