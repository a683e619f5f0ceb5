"""Seeing a large elementwise value as a product, so that sums can be taken over its factors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jax import lax

from . import fills, indices, maps
from .maps import Map, Op
from .spread import Spread, spread
from .values import Deferred, Factors, Value


def factors_of(value: Value) -> Factors | None:
    """Also of a product that is negated or scaled along its axes, and of an outer product."""
    if isinstance(value, Spread):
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
        return (
            _scaled(value.op, first, last) or _scaled(value.op, last, first) or _outer(first, last)
        )
    return None


def without_repeats(value: Value, kept: Sequence[int] | None = None) -> Value:
    """Of a value that is not sparse: with only the axes `kept`, or those that it varies along."""
    shape = indices.pick(value.shape, sorted(value.varies) if kept is None else kept)
    return Deferred(shape, value.dtype, [value], build=lambda: value.compact().reshape(shape))


def _is_broadcast(value: Value) -> bool:
    return not value.is_sparse and fills.is_broadcast(value)


def _scaled(op: Op, product: Value, scale: Value) -> Factors | None:
    inner = factors_of(product) if _is_broadcast(scale) else None
    if inner is None:
        return None
    along = indices.pick(inner.labels, sorted(scale.varies))
    for side in (inner, inner.swapped()):
        if set(along) <= set(side.left_labels) and side.left.dtype == scale.dtype:
            axes = [side.left_labels.index(label) for label in along]
            each = spread(without_repeats(scale), axes, side.left.shape)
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
