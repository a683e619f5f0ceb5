"""Reductions of masked scores, as lazy values.

When the first one is read, it is emitted in one sweep with the other reductions of the same scores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp

from ..kernels.monoid import MAX, SUM, Monoid
from ..products.dense_products import DenseProduct
from ..products.product import Labels, Product, axes_of
from ..reductions import monoids
from ..state import Array, indices, planner
from ..values import Lazy, Value, broadcast, terms
from . import tiles
from .scores import Roles, ScoreAxes, Scores, scores_in
from .sweeps import Reduction, Sweep


class _Total(Lazy):
    """The result of a `Reduction`. Building it emits the sweeps that are waiting on its frame."""

    def __init__(self, shape: Sequence[int], dtype: object, operands: Sequence[Value]) -> None:
        super().__init__(shape, dtype, operands, build=self._swept)
        self.scope = planner().scope
        self.reduction: Reduction

    def _swept(self) -> Array:
        while self._array is None:
            waiting = self.reduction.scores.frame.reductions
            for total, array in _emit([x for x in waiting if x.result.scope is self.scope]):
                total._array = array
        return self._array


def reduced(monoid: Monoid, value: Value, axes: Sequence[int]) -> Value | None:
    """Return a sum or a maximum of masked scores that runs in tiles, or None.

    At most one side of the scores may remain in the result.
    """
    if monoid not in (SUM, MAX) or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    labels, kept = tuple(range(value.ndim)), indices.others(value.ndim, axes)
    if (scores := _masked_scores(value, labels, kept)) is None:
        return _over_both_sides(monoid, value, axes)
    if monoid is MAX and scores.frame.rows not in indices.pick(scores.roles, kept):
        return None
    result = _Total(indices.pick(value.shape, kept), value.dtype, [value])
    return _noted(Reduction(result, value, scores, labels, kept, monoid))


def _over_both_sides(monoid: Monoid, value: Value, axes: Sequence[int]) -> Value | None:
    """Reduce each row, and then the totals of the rows, as in the gradient of a temperature."""
    scores = scores_in(value)
    if scores is None or not scores.masks:
        return None
    columns, *others = (scores.roles.index(x) for x in (scores.frame.columns, *scores.frame.sides))
    if not set(others) <= set(axes) or (totals := reduced(monoid, value, [columns])) is None:
        return None
    return monoids.lazily(monoid, totals, tuple(n - (n > columns) for n in axes if n != columns))


def is_compared_maximum(value: Value) -> bool:
    """Tell whether `value` is a tiled maximum that a gradient compares with the scores.

    The comparison is exact, so the gradient must compute that maximum itself.
    """
    reduction = value.reduction if isinstance(value, _Total) else None
    return reduction is not None and reduction.monoid is MAX and reduction.scores.frame.has_ties


def contracted(product: Product) -> Value | None:
    """Return a product of masked scores with a dense operand that runs in tiles, or None."""
    for oriented in (product, product.swapped()):
        if oriented.right.is_sparse or not jnp.issubdtype(oriented.work_dtype, jnp.floating):
            continue
        if (scores := _masked_scores(oriented.left, oriented.left_labels, oriented.labels)) is None:
            continue
        sides = [oriented.left_labels[scores.roles.index(side)] for side in scores.frame.sides]
        if sum(label in oriented.right_labels for label in sides) == 1:
            return _with_scale_outside(oriented, scores) or _product(oriented, scores)
    return None


def _product(product: Product, scores: Scores) -> Value:
    """Return the tiled product. Its tiles are added up with the axes in a matmul's order."""
    ordered = product.but(labels=product.batch + product.left_free + product.right_free)
    result = _Total(ordered.shape, ordered.dtype, [ordered.left, ordered.right])
    _noted(
        Reduction(result, ordered.left, scores, ordered.left_labels, ordered.labels, SUM, ordered)
    )
    return broadcast(result, axes_of(product.labels, ordered.labels), product.shape)


def _with_scale_outside(product: Product, scores: Scores) -> Value | None:
    """Divide by the sum of a softmax's weights after the product, which saves a pass."""
    parts = terms.parts_of(product.left)
    if parts is None or parts[0].op.name != "div" or product.dtype != product.left.dtype:
        return None
    (weights, total), summed = parts[1], axes_of(product.left_labels, product.summed)
    weight_scores = scores_in(weights)
    if (
        weight_scores is None
        or weight_scores.frame is not scores.frame
        or not total.varies.isdisjoint(summed)
    ):
        return None
    if product.dtype != product.work_dtype or not _is_exponential(weights):
        return None
    places = indices.find(product.labels, product.left_labels)
    try:
        total = broadcast(terms.narrowed(total, summed), places, product.shape)
    except terms.Unsuitable:
        return None
    return parts[0].on([_product(product.but(left=weights), weight_scores), total])


def _is_exponential(value: Value) -> bool:
    """Tell whether `value` is the exponential of a difference, such as scores less their maximum.

    Other weights may be too large to add up before they are divided.
    """
    parts = terms.parts_of(value)
    inner = parts and parts[0].op.name == "exp" and terms.parts_of(parts[1][0])
    return bool(inner and inner[0].op.name == "sub")


def _masked_scores(value: Value, labels: Labels, kept: Labels) -> Scores | None:
    """Return the scores in `value`, if they are masked and exactly one side is `kept`.

    That side becomes the frame's rows, unless the frame has rows already.
    """
    if (scores := scores_in(value)) is None or not scores.masks:
        return None
    staying = [side for side in scores.frame.sides if labels[scores.roles.index(side)] in kept]
    if len(staying) != 1:
        return None
    if scores.frame.rows is None:
        scores.frame.rows = staying[0]
    return scores


def _noted(reduction: Reduction) -> Value:
    """Add `reduction` to those that wait on its frame, and return its result."""
    assert isinstance(reduction.result, _Total)
    reduction.result.reduction = reduction
    reduction.scores.frame.reductions.append(reduction)
    planner().lists_entries = True
    return reduction.result


@dataclasses.dataclass
class _Needs:
    """What a reduction reads."""

    totals: list[Reduction] = dataclasses.field(default_factory=list)  # totals of the same rows
    arrays: list[Value] = dataclasses.field(default_factory=list)  # values to build beforehand
    whole_axes: set[int | None] = dataclasses.field(default_factory=set)  # axes not to cut


def _needs(reduction: Reduction, group: Sequence[Reduction]) -> _Needs:
    frame, needs = reduction.scores.frame, _Needs()
    by_result = {each.result: each for each in group if each.is_by_rows}
    needs.arrays += [reduction.product.right] if reduction.product else []
    needs.whole_axes |= set(range(len(frame.shape))).difference(reduction.roles)
    for value, roles in tiles.walk(reduction.operand, reduction.scores.roles, frame):
        if (other := by_result.get(value)) and _agree_on_sides(roles, other.roles, frame):
            needs.totals.append(other)
            pairs = zip(roles, other.roles, strict=True)
            needs.whole_axes |= {role for pair in pairs if pair[0] != pair[1] for role in pair}
        elif (inner := tiles.parts(value, roles, frame)) is None:
            is_product = isinstance(value, DenseProduct) and tiles.is_computed(value, roles, frame)
            needs.arrays += value.inputs if is_product else [value]
        elif tiles.is_reshape(value):
            needs.whole_axes |= set(roles).difference(inner[0][1])
    return needs


def _agree_on_sides(one: Roles, other: Roles, frame: ScoreAxes) -> bool:
    return indices.find(one, frame.sides) == indices.find(other, frame.sides)


def _waiting_among(values: Iterable[Value]) -> Iterator[_Total]:
    """Yield the totals that `values` depend on and that are not yet emitted."""
    seen, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) in seen or value.is_built:
            continue
        seen.add(value)
        if isinstance(value, _Total):
            yield value
        else:
            waiting += value.inputs


def _emit(waiting: Sequence[Reduction]) -> list[tuple[Value, Array]]:
    """Emit the first waiting reduction, and any others that can join its sweep.

    Another reduction joins if it shares a mask, and needs no total from outside its own rows.
    """
    first = waiting[0]
    for total in list(_waiting_among(_needs(first, []).arrays)):
        total.dense()
    masks, needs = first.scores.masks, dict[Reduction, _Needs]()
    for reduction in waiting:
        need, shared = (
            _needs(reduction, list(needs)),
            [x for x in masks if x in reduction.scores.masks],
        )
        if shared and not any(_waiting_among(need.arrays)):
            masks, needs[reduction] = tuple(shared), need
    frame, whole = first.scores.frame, set().union(*(need.whole_axes for need in needs.values()))
    batch = [n for n in indices.others(len(frame.shape), frame.sides) if n not in whole]
    for reduction in needs:
        frame.reductions.remove(reduction)
    frame.is_swept = True
    sweep = Sweep(_passes(needs), masks, batch)
    return list(zip((each.result for each in sweep.reductions), sweep.results(), strict=True))


def _passes(needs: dict[Reduction, _Needs]) -> list[list[Reduction]]:
    """Sort reductions into passes, each after the totals that it reads.

    A reduction that no other reads goes into the last pass, where it shares the most work.
    """
    levels: dict[Reduction, int] = {}
    for reduction, need in needs.items():
        levels[reduction] = max((levels[other] + 1 for other in need.totals), default=0)
    read, last = {other for need in needs.values() for other in need.totals}, max(levels.values())
    levels |= {reduction: last for reduction in levels if reduction not in read}
    return [[x for x, level in levels.items() if level == n] for n in range(last + 1)]
