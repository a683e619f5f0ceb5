"""Bounds on the scores that masks hide, row by row, by interval arithmetic.

The bounds use the program's own operations, and rounding is monotone. So where the two bounds of a
row are equal, each of its hidden scores has just that value, and no skipped tile need be looked at.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..algebra.bounds import INCREASING, longest_line
from ..costs import thresholds
from ..products.dense_products import DenseProduct
from ..products.product import axes_of
from ..state import Array, indices, planner
from ..state.memo import Memo
from ..values import Broadcast, Dense, Value, broadcast
from ..values.maps import Map
from .scores import Mask, Roles, axes_in, scores_in, unwrapped
from .tiles import Tile, is_computed, parts, walk


class Range(NamedTuple):
    low: Array
    high: Array

    @property
    def is_exact(self) -> bool:
        """Tell whether the bounds are known to be equal while compiling.

        Other bounds may still turn out equal at run time.
        """
        return self.low is self.high

    def map(self, function: Callable[[Array], Array]) -> Range:
        low = function(self.low)
        return Range(low, low if self.is_exact else function(self.high))


def _hull(ends: Sequence[Array]) -> Range:
    return Range(functools.reduce(jnp.minimum, ends), functools.reduce(jnp.maximum, ends))


def _widened(bounds: Range) -> Range:
    """Move the bounds apart by a margin for rounding."""
    margin = thresholds.ROUNDING_MARGIN * float(jnp.finfo(bounds.low.dtype).eps)
    low, high = ([end * (1 - margin), end * (1 + margin)] for end in bounds)
    return Range(jnp.minimum(*low), jnp.maximum(*high))


class Hidden:
    """What is known of the hidden scores in a block of rows. Each result has one column."""

    def __init__(self, rows: Tile, masks: Sequence[Mask]) -> None:
        self._rows, self._frame, self._masks, self._memo = rows, rows.frame, masks, Memo()
        self._column = rows.along(self._frame.columns, np.int32(0), 1)

    def range_of(self, value: Value, roles: Roles) -> Range:
        ranges = [self._under(mask, unwrapped(value), roles) for mask in self._masks]
        return _hull([end for each in ranges for end in each]) if ranges[1:] else ranges[0]

    def _under(self, mask: Mask, value: Value, roles: Roles) -> Range:
        """Return the range of `value` at the positions that `mask` hides."""
        key = mask, value, self._column.cut(roles)
        found: Range = self._memo.once(key, lambda: self._derived(mask, value, roles))
        return found

    def _is_mask(self, mask: Mask, value: Value, roles: Roles) -> bool:
        return value is mask.value and self._column.cut(roles) == self._column.cut(mask.roles)

    def _between(self, low: Any, high: Any, value: Value, roles: Roles) -> Range:
        shape = self._column.shape_of(value.shape, roles)
        return Range(lax.full(shape, low, value.dtype), lax.full(shape, high, value.dtype))

    def _derived(self, mask: Mask, value: Value, roles: Roles) -> Range:
        if self._is_mask(mask, value, roles):
            if mask.hides is None:
                return self._between(*mask.hiding_range, value, roles)
            return Range(*[self._between(mask.hides, mask.hides, value, roles).low] * 2)
        inner, shape = parts(value, roles, self._frame), self._column.shape_of(value.shape, roles)
        is_by_rows = self._frame.columns not in axes_in(value, roles)
        if is_by_rows and (not inner or self._frame.columns in mask.axes):
            return Range(*[self._column.of(value, roles).dense()] * 2)
        if isinstance(value, DenseProduct) and is_computed(value, roles, self._frame):
            return self._of_product(value, roles)
        if not inner:
            return self._unknown(value, roles)
        if isinstance(value, Map):
            found = self._of_map(mask, value, inner) or self._unknown(value, roles)
            return _widened(found) if self._may_round_otherwise(value, roles) else found
        operand = self._under(mask, *inner[0])
        if isinstance(value, Broadcast):
            return operand.map(lambda end: broadcast(Dense(end), value.axes, shape).dense())
        return operand.map(lambda end: end.reshape(shape))

    def _may_round_otherwise(self, value: Map, roles: Roles) -> bool:
        """Tell whether a scaling may round differently here than in a tile, where that matters.

        XLA may fold a scale here and not in a tile. Before an exponential, one bit matters.
        """
        if value.op.name not in ("mul", "div") or not jnp.issubdtype(value.dtype, jnp.floating):
            return False
        steps = (x for x, _ in walk(value, roles, self._frame) if isinstance(x, Map))
        return all(step.op.name != "exp" for step in steps)

    def _unknown(self, value: Value, roles: Roles) -> Range:
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return self._between(-np.inf, np.inf, value, roles)
        limits = None if value.dtype == bool else jnp.iinfo(value.dtype)
        return self._between(limits.min if limits else 0, limits.max if limits else 1, value, roles)

    def _of_map(self, mask: Mask, value: Map, inner: list[tuple[Value, Roles]]) -> Range | None:
        name, op = value.op.name, value.op
        if name == "select_n" and self._is_mask(mask, *_before_broadcasts(*inner[0])):
            return self._under(mask, *inner[1 + bool(mask.hides)])
        of_operand = self._of_term if name in ("add", "sub") else self._under
        ranges = [of_operand(mask, *each) for each in inner]
        lows, highs = zip(*ranges, strict=True)
        if all(each.is_exact for each in ranges):
            return Range(*[op(*lows)] * 2)
        if name == "select_n" and ranges[0].is_exact:
            return Range(op(*lows), op(*highs))
        if not jnp.issubdtype(value.dtype, jnp.floating) or lows[0].dtype.kind == "c":
            return None
        if name == "select_n":
            return _hull(lows[1:] + highs[1:])
        if name in INCREASING:
            return Range(op(*lows), op(*highs))
        if name in ("sub", "neg"):
            return Range(op(*lows[:-1], highs[-1]), op(*highs[:-1], lows[-1]))
        if name not in ("mul", "div"):
            return None
        found = _hull([op(x, y) for x in ranges[0] for y in ranges[1]])
        if name == "div":
            is_known = ranges[1].is_exact or (lows[1] > 0) | (highs[1] < 0)
            return found.map(lambda end: jnp.where(is_known, end, np.nan))
        # As an unstored zero does, a hidden one absorbs whatever it is multiplied by.
        is_zero = functools.reduce(lax.bitwise_or, [(x == 0) & (y == 0) for x, y in ranges])
        return found.map(lambda end: jnp.where(is_zero, 0, end))

    def _of_term(self, mask: Mask, value: Value, roles: Roles) -> Range:
        """Return the range of a term of a sum. A bias is bounded by its extremes in each row."""
        is_bias = scores_in(value) is None and self._frame.columns in axes_in(value, roles)
        is_bias &= jnp.issubdtype(value.dtype, jnp.floating)
        if not is_bias or self._is_mask(mask, *_before_broadcasts(value, roles)):
            return self._under(mask, value, roles)
        whole = self._rows.along(
            self._frame.columns, np.int32(0), self._frame.shape[self._frame.columns]
        )
        rows, axis = whole.of(value, roles).dense(), roles.index(self._frame.columns)
        return Range(rows.min(axis, keepdims=True), rows.max(axis, keepdims=True))

    def _of_product(self, value: DenseProduct, roles: Roles) -> Range:
        """Bound a product by Cauchy-Schwarz: each row's norm times the largest column norm."""
        product, dtype = value.product, indices.arithmetic_dtype(value.dtype)
        label = product.labels[roles.index(self._frame.columns)]
        side = product.swapped() if label in product.left_labels else product
        if label in side.left_labels:
            return self._unknown(value, roles)
        with planner().within(value.scope):
            longest = planner().memo.once(
                ("longest", value, label), lambda: longest_line(side.swapped())
            )
        rows = self._column.factor(side, side.labels, roles)
        magnitudes, summed = abs(rows.dense().astype(dtype)), axes_of(side.left_labels, side.summed)
        # The largest element stands in for a length whose squares are too small for the dtype.
        length = jnp.maximum(jnp.sqrt((magnitudes**2).sum(summed)), magnitudes.max(summed))
        bound = Dense((thresholds.BOUND_MARGIN * length * longest).astype(value.dtype))
        kept = [label for label in side.left_labels if label in side.labels]
        shape = self._column.shape_of(value.shape, roles)
        high = broadcast(bound, axes_of(side.labels, kept), shape).dense()
        return Range(-high, high)


def _before_broadcasts(value: Value, roles: Roles) -> tuple[Value, Roles]:
    narrow = Mask(value, roles, None).without_broadcasts()
    return narrow.value, narrow.roles
