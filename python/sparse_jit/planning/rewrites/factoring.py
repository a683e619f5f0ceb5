"""Seeing a large elementwise value as a product, so that sums can be taken over its factors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..costs import thresholds
from ..patterns import Axes
from ..state import indices, planner
from ..values import Broadcast, Constant, Factors, Lazy, Value, broadcast, maps, zeros
from ..values.broadcasts import transpose
from ..values.maps import Map
from ..values.rearrange import concatenate


def factors_of(value: Value) -> Factors | None:
    """Also of a product that is negated or scaled along its axes, and of an outer product."""
    if isinstance(value, Broadcast):
        return value.moved_factors(factors_of(value.operand))
    is_avoidable = value.is_large and not value.is_built
    if not isinstance(value, Map) or not is_avoidable or value.dtype.kind not in "fc":
        return value.factors()
    name, first, last = value.op.name, value.operands[0], value.operands[-1]
    if name == "neg" or (name == "sub" and first.is_zero):
        inner = factors_of(last)
        return inner and inner.but(left=maps.negative(inner.left))
    if name == "add" and (first.is_zero or last.is_zero):
        return factors_of(last if first.is_zero else first)
    if name == "add":
        return _side_by_side(first, last)

    def applied(*operands: Value) -> Value:
        return value.on(operands)

    if name == "div":
        return _scaled(applied, first, last)
    if name == "mul":
        scaled = _scaled(applied, first, last) or _scaled(applied, last, first)
        return scaled or _outer(first, last)
    if name == "select_n" and len(value.operands) == 3:
        nothing, middle = zeros((), value.dtype), value.operands[1]
        if middle.is_zero:
            return _scaled(lambda x, test: applied(test, nothing, x), last, first)
        if last.is_zero:
            return _scaled(lambda x, test: applied(test, x, nothing), middle, first)
    return None


def without_repeats(value: Value, kept: Sequence[int] | None = None) -> Value:
    """Of a value that is not sparse: with only the axes `kept`, or those that it varies along."""
    shape = indices.pick(value.shape, sorted(value.varies) if kept is None else kept)
    return Lazy(shape, value.dtype, [value], build=lambda: value.compact().reshape(shape))


def _is_broadcast(value: Value) -> bool:
    return not value.is_sparse and value.is_broadcast


def _scaled(apply: Callable[[Value, Value], Value], product: Value, scale: Value) -> Factors | None:
    inner = factors_of(product) if _is_broadcast(scale) else None
    if inner is None:
        return None
    along = indices.pick(inner.labels, sorted(scale.varies))
    for side in (inner, inner.swapped()):
        if set(along) <= set(side.left_labels) and side.left.dtype == product.dtype:
            axes = [side.left_labels.index(label) for label in along]
            each = broadcast(without_repeats(scale), axes, side.left.shape)
            return side.but(left=apply(side.left, each))
    return None


def _side_by_side(first: Value, last: Value) -> Factors | None:
    """A product plus another or plus a broadcast, as one product with a longer sum."""
    one, other = factors_of(first), factors_of(last)
    one, other, rest = (one, other, last) if one else (other, None, first)
    if one is None or (halves := _halves(one)) is None:
        return None
    others = _halves(other) if other else _of_rank_one(rest, list(halves))
    if others is None or others.keys() != halves.keys():
        return None
    if len({part.dtype for part in (*halves.values(), *others.values())}) > 1:
        return None
    left, right = (
        (concatenate([halves[axes], others[axes]], len(axes)), (*axes, first.ndim))
        for axes in halves
    )
    return Factors(*left, *right, tuple(range(first.ndim)))


def _halves(factors: Factors) -> dict[Axes, Value] | None:
    """Its dense factors by the result's axes that they have. Their one summed axis comes last."""
    halves = {}
    for side in (factors, factors.swapped()):
        own = side.left_labels
        axes = tuple(n for n, label in enumerate(side.labels) if label in own)
        summed = [label for label in own if label not in side.labels]
        if side.left.support or len(summed) != 1 or summed[0] not in side.right_labels:
            return None
        order = [*indices.pick(side.labels, axes), *summed]
        halves[axes] = transpose(side.left, [own.index(label) for label in order])
    return halves if len(halves) == 2 else None


def _of_rank_one(value: Value, spans: Sequence[Axes]) -> dict[Axes, Value] | None:
    """As `_halves`, for a broadcast that varies only along the axes of one of them."""
    own = next((axes for axes in spans if value.varies <= set(axes)), None)
    if own is None or value.is_sparse:
        return None
    shapes = {axes: (*indices.pick(value.shape, axes), 1) for axes in spans}
    halves: dict[Axes, Value] = {x: Constant(1, shapes[x], value.dtype) for x in spans}
    places = indices.find(own, sorted(value.varies))
    return halves | {own: broadcast(without_repeats(value), places, shapes[own])}


def _outer(one: Value, other: Value) -> Factors | None:
    is_outer = _is_broadcast(one) and _is_broadcast(other)
    if not is_outer or len(one.varies | other.varies) < one.ndim:
        return None
    left, right = (tuple(sorted(value.varies)) for value in (one, other))
    labels = tuple(range(one.ndim))
    return Factors(without_repeats(one), left, without_repeats(other), right, labels)


def has_few_entries(value: Value) -> bool:
    return value.is_large and thresholds.SPARSE_ENOUGH * _storage(value) <= value.size


def _storage(value: Value) -> float:
    return value.sparsity.likely if value.is_sparse else value.size


def _least_storage(value: Value) -> float:
    """Of a product of sparse arrays: that of its factors, since a chain is reordered throughout."""
    factors = factors_of(value) if value.comes_from_sparse and not value.is_listed else None
    inner = (factors.left, factors.right) if factors else ()
    return min(_storage(value), max(map(_storage, inner), default=math.inf))


def virtual_factors(value: Value) -> Factors | None:
    """Of a product that is far larger than its factors, or larger and too large to build."""
    factors = factors_of(value)
    if factors is None or not value.is_large or value.is_listed or value.dtype == bool:
        return None
    operands = factors.left, factors.right
    if any(operand.dtype != value.dtype for operand in operands):
        return None
    stored = max(map(_least_storage, operands))
    if planner().can_resize and value.is_sparse and _storage(value) < stored:
        return None  # listing its entries is cheaper still
    gain = thresholds.REASSOCIATION_GAIN if value.fits else 1
    return factors if value.size > gain * stored else None
