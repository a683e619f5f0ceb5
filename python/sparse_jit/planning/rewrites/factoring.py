"""Seeing a large elementwise value as a product, so that sums can be taken over its factors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from jax import lax

from ..costs import thresholds
from ..state import indices, planner
from ..values import Broadcast, Factors, Lazy, Value, broadcast, maps
from ..values.maps import Map, Op


def factors_of(value: Value) -> Factors | None:
    """Also of a product that is negated or scaled along its axes, and of an outer product."""
    if isinstance(value, Broadcast):
        return value.moved_factors(factors_of(value.operand))
    is_avoidable = value.is_large and not value.is_built
    if not isinstance(value, Map) or not is_avoidable or value.dtype.kind not in "fc":
        return value.factors()
    name, first, last = value.op.name, value.operands[0], value.operands[-1]
    if name == "neg" or (name == "sub" and first.is_zero):
        if (inner := factors_of(last)) is None:
            return None
        negated = maps.apply(Op(lax.neg_p), [inner.left], inner.left.dtype)
        return dataclasses.replace(inner, left=negated)
    if name == "add" and (first.is_zero or last.is_zero):
        return factors_of(last if first.is_zero else first)
    if name == "div":
        return _scaled(value.op, first, last)
    if name == "mul":
        scaled = _scaled(value.op, first, last) or _scaled(value.op, last, first)
        return scaled or _outer(first, last)
    return None


def without_repeats(value: Value, kept: Sequence[int] | None = None) -> Value:
    """Of a value that is not sparse: with only the axes `kept`, or those that it varies along."""
    shape = indices.pick(value.shape, sorted(value.varies) if kept is None else kept)
    return Lazy(shape, value.dtype, [value], build=lambda: value.compact().reshape(shape))


def _is_broadcast(value: Value) -> bool:
    return not value.is_sparse and value.is_broadcast


def _scaled(op: Op, product: Value, scale: Value) -> Factors | None:
    inner = factors_of(product) if _is_broadcast(scale) else None
    if inner is None:
        return None
    along = indices.pick(inner.labels, sorted(scale.varies))
    for side in (inner, inner.swapped()):
        if set(along) <= set(side.left_labels) and side.left.dtype == scale.dtype:
            axes = [side.left_labels.index(label) for label in along]
            each = broadcast(without_repeats(scale), axes, side.left.shape)
            return dataclasses.replace(side, left=maps.apply(op, [side.left, each], scale.dtype))
    return None


def _outer(one: Value, other: Value) -> Factors | None:
    is_outer = _is_broadcast(one) and _is_broadcast(other)
    if not is_outer or len(one.varies | other.varies) < one.ndim:
        return None
    left, right = (tuple(sorted(value.varies)) for value in (one, other))
    return Factors(
        without_repeats(one), left, without_repeats(other), right, tuple(range(one.ndim))
    )


def has_few_entries(value: Value) -> bool:
    return value.is_large and thresholds.SPARSE_ENOUGH * _storage(value) <= value.size


def _storage(value: Value) -> float:
    support = value.support if value.is_sparse else None
    return value.size if support is None else support.likely


def _least_storage(value: Value) -> float:
    """Of a product of sparse arrays: that of its factors, since a chain is reordered throughout."""
    factors = factors_of(value) if value.comes_from_sparse and not value.is_listed else None
    inner = (factors.left, factors.right) if factors else ()
    return min(_storage(value), max(map(_storage, inner), default=math.inf))


def virtual_factors(value: Value) -> Factors | None:
    """Of a product that is far larger than its factors."""
    factors = factors_of(value)
    if factors is None or not value.is_large or value.is_listed or value.dtype == bool:
        return None
    operands = factors.left, factors.right
    if any(operand.dtype != value.dtype for operand in operands):
        return None
    stored = max(map(_least_storage, operands))
    if planner().can_resize and value.is_sparse and _storage(value) < stored:
        return None  # listing its entries is cheaper still
    return factors if value.size > thresholds.REASSOCIATION_GAIN * stored else None
