"""Reductions of masked scores, as lazy values. The first that is read is emitted with its kin."""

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
from .scores import Frame, Roles, Scores, scores_in
from .sweeps import Reduction, Sweep


class _Total(Lazy):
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
    """None unless these are masked scores, of which at most one side stays."""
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
    """As in the gradient of a temperature: along the rows, and then over those."""
    scores = scores_in(value)
    if scores is None or not scores.masks:
        return None
    columns, *others = (scores.roles.index(x) for x in (scores.frame.columns, *scores.frame.sides))
    if not set(others) <= set(axes) or (totals := reduced(monoid, value, [columns])) is None:
        return None
    return monoids.lazily(monoid, totals, tuple(n - (n > columns) for n in axes if n != columns))


def is_found_again(value: Value) -> bool:
    """Whether it is a maximum that a gradient looks for by its bits, and so must compute itself."""
    own = value.reduction if isinstance(value, _Total) else None
    return own is not None and own.monoid is MAX and own.scores.frame.has_ties


def contracted(product: Product) -> Value | None:
    """As `reduced`, for a product of such scores with values."""
    for own in (product, product.swapped()):
        if own.right.is_sparse or not jnp.issubdtype(own.work_dtype, jnp.floating):
            continue
        if (scores := _masked_scores(own.left, own.left_labels, own.labels)) is None:
            continue
        sides = [own.left_labels[scores.roles.index(side)] for side in scores.frame.sides]
        if sum(label in own.right_labels for label in sides) == 1:
            return _with_scale_outside(own, scores) or _product(own, scores)
    return None


def _product(product: Product, scores: Scores) -> Value:
    """Its tiles are added up with the axes in the order that a matmul gives."""
    own = product.but(labels=product.batch + product.left_free + product.right_free)
    result = _Total(own.shape, own.dtype, [own.left, own.right])
    _noted(Reduction(result, own.left, scores, own.left_labels, own.labels, SUM, own))
    return broadcast(result, axes_of(product.labels, own.labels), product.shape)


def _with_scale_outside(product: Product, scores: Scores) -> Value | None:
    """The weights of a softmax are divided by their sum afterwards, which saves a pass."""
    parts = terms.parts_of(product.left)
    if parts is None or parts[0].op.name != "div" or product.dtype != product.left.dtype:
        return None
    (weights, total), summed = parts[1], axes_of(product.left_labels, product.summed)
    own = scores_in(weights)
    if own is None or own.frame is not scores.frame or not total.varies.isdisjoint(summed):
        return None
    if product.dtype != product.work_dtype or not _is_exponential(weights):
        return None
    places = indices.find(product.labels, product.left_labels)
    try:
        total = broadcast(terms.narrowed(total, summed), places, product.shape)
    except terms.Unsuitable:
        return None
    return parts[0].on([_product(product.but(left=weights), own), total])


def _is_exponential(value: Value) -> bool:
    """Of scores less something, such as their maximum. Other weights may be too large to add up."""
    parts = terms.parts_of(value)
    inner = parts and parts[0].op.name == "exp" and terms.parts_of(parts[1][0])
    return bool(inner and inner[0].op.name == "sub")


def _masked_scores(value: Value, labels: Labels, kept: Labels) -> Scores | None:
    if (scores := scores_in(value)) is None or not scores.masks:
        return None
    staying = [side for side in scores.frame.sides if labels[scores.roles.index(side)] in kept]
    if len(staying) != 1:
        return None
    if scores.frame.rows is None:
        scores.frame.rows = staying[0]
    return scores


def _noted(reduction: Reduction) -> Value:
    assert isinstance(reduction.result, _Total)
    reduction.result.reduction = reduction
    reduction.scores.frame.reductions.append(reduction)
    planner().lists_entries = True
    return reduction.result


@dataclasses.dataclass
class _Needs:
    """What a reduction reads."""

    totals: list[Reduction] = dataclasses.field(default_factory=list)  # of the same rows
    arrays: list[Value] = dataclasses.field(default_factory=list)  # that must exist beforehand
    whole_axes: set[int | None] = dataclasses.field(default_factory=set)  # that cannot be cut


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


def _agree_on_sides(one: Roles, other: Roles, frame: Frame) -> bool:
    return indices.find(one, frame.sides) == indices.find(other, frame.sides)


def _waiting_among(values: Iterable[Value]) -> Iterator[_Total]:
    """The totals that are not yet emitted, and that those values follow from."""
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
    """The first of them, and with it those that need nothing from outside its rows."""
    first = waiting[0]
    for total in list(_waiting_among(_needs(first, []).arrays)):
        total.dense()
    masks, needs = first.scores.masks, dict[Reduction, _Needs]()
    for reduction in waiting:
        own, shared = (
            _needs(reduction, list(needs)),
            [x for x in masks if x in reduction.scores.masks],
        )
        if shared and not any(_waiting_among(own.arrays)):
            masks, needs[reduction] = tuple(shared), own
    frame, whole = first.scores.frame, set().union(*(own.whole_axes for own in needs.values()))
    batch = [n for n in indices.others(len(frame.shape), frame.sides) if n not in whole]
    for reduction in needs:
        frame.reductions.remove(reduction)
    frame.is_swept = True
    sweep = Sweep(_passes(needs), masks, batch)
    return list(zip((each.result for each in sweep.reductions), sweep.results(), strict=True))


def _passes(needs: dict[Reduction, _Needs]) -> list[list[Reduction]]:
    """One that no other reads goes into the last pass, where it shares the most."""
    levels: dict[Reduction, int] = {}
    for reduction, own in needs.items():
        levels[reduction] = max((levels[other] + 1 for other in own.totals), default=0)
    read, last = {other for own in needs.values() for other in own.totals}, max(levels.values())
    levels |= {reduction: last for reduction in levels if reduction not in read}
    return [[x for x, level in levels.items() if level == n] for n in range(last + 1)]
