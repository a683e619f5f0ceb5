"""Computing a normal form in its cheapest order, where that beats the order that was written."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..costs import thresholds
from ..products.contraction import contract, total
from ..products.product import axes_of
from ..state import Shape, indices, planner
from ..state.sites import Site
from ..values import Broadcast, Constant, Factor, Factors, Value, broadcast, maps, zeros
from ..values.diagonals import is_diagonal
from ..values.rearrange import reshape
from . import orders, polynomials
from .forms import Form, Labels, normal_form
from .orders import Contraction
from .structure import addition_in, has_a_varying_fill, is_virtual, reading


class Decision(NamedTuple):
    """A record of whether a form was regrouped, for `explain` and for the stage `algebra`."""

    site: Site
    form: Form
    order: Contraction | None  # None if there is nothing to multiply
    cost: float
    as_written: float
    is_taken: bool


class _TooManySteps(Exception):
    """Distributing has branched out beyond what is worth compiling."""


def regrouped(factors: Sequence[Factor], labels: Labels, shape: Shape, dtype: Any) -> Value | None:
    """Return the `einsum` of `factors` in a cheaper order, or None if it is best as written."""
    operands = [value for value, _ in factors]
    # Neither a diagonal matrix nor the copies of a broadcast are ever worth multiplying.
    is_wasteful = any(x.is_sparse for x in operands) and any(map(_is_wasteful, operands))
    if not is_wasteful and not any(is_virtual(x) or _is_flattened(x) for x in operands):
        return _without_signs(factors, labels, shape, dtype)
    if dtype.kind == "b" or any(x.dtype != dtype for x in operands):
        # A cast makes an operand an atom, so the operand keeps its rounding or wrapping.
        work = indices.arithmetic_dtype(jnp.result_type(dtype, *(x.dtype for x in operands)))
        factors = [
            Factor(maps.convert(value, work), factor_labels) for value, factor_labels in factors
        ]
        result = regrouped(factors, labels, shape, work)
        return result and maps.convert(result, dtype)
    is_inner = len(factors) == 2 and set(factors[0].labels) == set(factors[1].labels)
    if is_inner and all(x.fits and not x.is_sparse and addition_in(x) for x in operands):
        return None  # Multiplying out the square of a difference would cause cancellation.
    form = normal_form(factors, labels, shape)
    if is_wasteful and form.coefficient == 0:
        return zeros(shape, dtype)
    largest = max((reading(x).weight for x, _ in form.factors), default=0)
    is_read_whole = math.prod(shape) <= thresholds.REASSOCIATION_GAIN * largest
    order = orders.cheapest(form, is_read_whole=is_read_whole) if form.factors else None
    is_new = any(not isinstance(x, Broadcast) for x in form.opened) or is_wasteful
    if order and not is_new and not any(step.distributes for step in order.steps()):
        return None
    is_read_whole |= orders.is_all_sparse(form)
    cost = orders.total_cost(order, is_read_whole=is_read_whole) if order else 0
    as_written = orders.cost_as_written(operands) + is_read_whole * _last_cost(factors, labels)
    # Where the order that was written makes a large or a sparse array dense, any gain will do.
    is_harmless = all(x.has_zero_fill if x.is_sparse else x.fits for x in operands)
    gain = thresholds.REGROUPING_GAIN if is_harmless else 1
    is_taken = is_wasteful or gain * cost < as_written
    if any(reading(x).is_sparse_chain for x in operands) and not orders.makes_a_pattern(order):
        # The entries of a sparse product are only guessed, and under `jit` they are padded too.
        is_taken |= not planner().can_resize or cost < thresholds.REGROUPING_GAIN * as_written
    result = None
    try:
        result = _Builder(dtype).value_of(form, order) if is_taken else None
    except _TooManySteps:
        is_taken = False
    planner().decisions.append(Decision(planner().site, form, order, cost, as_written, is_taken))
    return result and maps.convert(result, dtype)


def in_cheapest_order(factors: Sequence[Factor], labels: Labels, shape: Shape, dtype: Any) -> Value:
    return _Builder(dtype, math.inf).product_of(factors, labels, shape)


def _without_signs(
    factors: Sequence[Factor], labels: Labels, shape: Shape, dtype: Any
) -> Value | None:
    """Return the `einsum` if an operand that is too large is one product once its signs cancel."""
    fresh = 1 + max((label for factor in factors for label in factor.labels), default=0)
    for n, (value, value_labels) in enumerate(factors):
        if value.fits or value.is_sparse or value.is_broadcast or value.dtype != dtype:
            continue
        # Several terms might cancel, as those of a squared distance do.
        if len(terms := polynomials.terms_of(value) or []) == 1:
            others = [
                *factors[:n],
                *factors[n + 1 :],
                Factor(Constant(1, value.shape, dtype), value_labels),
            ]
            every = [*terms[0].relabelled(value_labels, fresh).factors, *others]
            return maps.convert(in_cheapest_order(every, labels, shape, dtype), dtype)
    return None


def _is_wasteful(value: Value) -> bool:
    """Tell whether `value` is a broadcast or a large diagonal matrix."""
    is_repeated = value.is_broadcast and (isinstance(value, Broadcast) or not value.is_sparse)
    return is_repeated or (value.is_large and value.has_zero_fill and is_diagonal(value))


def _is_flattened(value: Value) -> bool:
    return has_a_varying_fill(value) and reading(value).structure is not None


def _last_cost(factors: Sequence[Factor], labels: Labels) -> float:
    """Return the cost of the final product as written, once its operands are built."""
    extents = {
        n: size for x, x_labels in factors for n, size in zip(x_labels, x.shape, strict=True)
    }
    leaves = [orders.as_built(orders.leaf(*factor)) for factor in factors]
    return orders.joined(leaves, labels, extents).cost


class _Builder:
    """A maker of the lazy values that compute a form in some order, in at most `room` steps."""

    def __init__(self, dtype: Any, room: float = thresholds.MOST_STEPS) -> None:
        # A partial result may be out of a narrow float's range.
        self._dtype, self._room = indices.arithmetic_dtype(dtype), room

    def _once(self, key: Any, make: Any) -> Value:
        """Memoize `make`, so that equal steps are one value, within a form and across forms."""
        value: Value = planner().memo.once((key, self._dtype, planner().scope), make)
        return value

    def product_of(self, factors: Sequence[Factor], labels: Labels, shape: Shape) -> Value:
        def make() -> Value:
            form = normal_form(factors, labels, shape)
            order = orders.cheapest(form, is_read_whole=True) if form.factors else None
            return self.value_of(form, order)

        return self._once(("form", _renumbered(factors, labels), shape), make)

    def value_of(self, form: Form, order: Contraction | None) -> Value:
        made: dict[Contraction, Factor] = {}
        for step in order.steps() if order else ():
            made[step] = self._step(step, [made[x] for x in step.inputs], form)
        value, value_labels = made[order] if order else Factor(Constant(1, (), self._dtype), ())
        value = maps.convert(value, self._dtype)
        if form.coefficient != 1:
            value = maps.multiply(value, Constant.wrapping(form.coefficient, self._dtype))
        whole = broadcast(
            value, axes_of(form.labels, value_labels), indices.pick(form.extents, form.labels)
        )
        return reshape(whole, form.shape)

    def _step(self, step: Contraction, inputs: Sequence[Factor], form: Form) -> Factor:
        if not inputs:
            return form.factors[step.factor]
        if (room := self._room) <= 0:
            raise _TooManySteps
        self._room = room - 1
        labels = _axes_in_order(step, inputs, form)
        shape = indices.pick(form.extents, labels)
        addition = addition_in(inputs[0].value) if step.distributes else None

        def make() -> Value:
            if addition is None:
                return self._multiplied(inputs, labels, shape)
            (_, sum_labels), *rest = inputs
            terms = (
                (sign, self.product_of([Factor(term, sum_labels), *rest], labels, shape))
                for sign, term in addition.terms
            )
            return functools.reduce(maps.add, (x if n > 0 else maps.negative(x) for n, x in terms))

        return Factor(self._once((_renumbered(inputs, labels), step.distributes), make), labels)

    def _typed(self, value: Value) -> Value:
        return self._once(("typed", value), lambda: maps.convert(value, self._dtype))

    def _multiplied(self, inputs: Sequence[Factor], labels: Labels, shape: Shape) -> Value:
        first, *rest = (Factor(self._typed(value), input_labels) for value, input_labels in inputs)
        if not rest and first.value.work_per_column:  # An operator is summed by a product.
            label = next(label for label in first.labels[::-1] if label not in labels)
            ones = Constant(1, first.value.shape[-1:], self._dtype)
            left = tuple(n for n in first.labels if n != label)
            sums = contract(Factors(*first, ones, (label,), left), self._dtype, is_ordered=True)
            first = Factor(sums, left)
        if not rest:
            axes = [n for n, label in enumerate(first.labels) if label not in labels]
            kept = [label for label in first.labels if label in labels]
            return broadcast(
                total(first.value, axes, is_ordered=True), axes_of(labels, kept), shape
            )
        spans = [set(first.labels), set(rest[0].labels)]
        if set(labels) in spans and all(span <= set(labels) for span in spans):
            wide = (
                broadcast(x, axes_of(labels, input_labels), shape)
                for x, input_labels in (first, *rest)
            )
            return maps.multiply(*wide)
        return contract(Factors(*first, *rest[0], labels), self._dtype, is_ordered=True)


def _axes_in_order(step: Contraction, inputs: Sequence[Factor], form: Form) -> Labels:
    """Order the labels of a step's result.

    They follow the form's result if that has them all, and otherwise so that no array is
    transposed.
    """
    if step.labels <= set(form.labels):
        return tuple(label for label in form.labels if label in step.labels)
    *others, (_, main) = sorted(inputs, key=lambda x: (not x.value.is_sparse, x.value.size))
    new = [n for x in others for n in x.labels if n in step.labels and n not in main]
    place = next((n for n, label in enumerate(main) if label not in step.labels), len(main))
    return tuple(n for n in (*main[:place], *new, *main[place:]) if n in step.labels)


def _renumbered(factors: Sequence[Factor], labels: Labels) -> Any:
    """Return a key that is the same for any choice of labels, and any order of the factors."""
    names: dict[int, int] = {}
    ordered = sorted(factors, key=lambda factor: factor.value.serial)
    lists = [*(each for _, each in ordered), labels]
    numbers = tuple(tuple(names.setdefault(n, len(names)) for n in each) for each in lists)
    return tuple(value for value, _ in ordered), numbers
