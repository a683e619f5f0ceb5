"""Which tiles of a block of rows the masks leave visible, as the program runs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..state import Array, indices, loop_body
from ..state.memo import Memo
from ..values import Value, terms
from ..values.maps import Map
from .scores import Mask, Roles, axes_in, unwrapped
from .tiles import Tile

# For each tile: whether a boolean may be false there, and whether it may be true.
Truths = tuple[Array, Array]
_OPPOSITE = {"lt": lax.ge, "le": lax.gt, "gt": lax.le, "ge": lax.lt}


class _Outlook:
    """A quick test of a mask that compares vectors, such as labels, by their extremes in a tile."""

    def __init__(self, rows: Tile, size: int) -> None:
        frame = rows.frame
        self._rows, self._size, self._memo = rows, size, Memo()
        self._length = frame.shape[frame.columns]

    def truths(self, value: Value, roles: Roles) -> Truths:
        value = unwrapped(value)
        found: Truths = self._memo.once(terms.identity(value), lambda: self._derived(value, roles))
        return found

    def _is_vector(self, value: Value, roles: Roles) -> bool:
        is_ordered = not jnp.issubdtype(value.dtype, jnp.inexact)  # A float may be NaN.
        return is_ordered and not axes_in(value, roles) >= set(self._rows.frame.sides)

    def _extremes(self, value: Value, roles: Roles) -> tuple[Array, Array]:
        columns = self._rows.frame.columns
        array, roles = _compact(value, roles, self._rows.along(columns, np.int32(0), self._length))
        if columns not in roles:
            return array.min(), array.max()
        flat = jnp.moveaxis(array, roles.index(columns), -1).reshape(-1, self._length)
        padded = jnp.pad(flat, [(0, 0), (0, -self._length % self._size)], "edge")
        tiles = padded.reshape(len(flat), -1, self._size)
        return tiles.min((0, 2)), tiles.max((0, 2))

    def _derived(self, value: Value, roles: Roles) -> Truths:
        if self._is_vector(value, roles):
            least, most = self._extremes(value, roles)
            return ~least, most
        operation, operands = terms.parts_of(value) or (None, [])
        name = operation.op.name if isinstance(operation, Map) else ""
        if name in ("not", "and", "or"):
            falses, trues = zip(*(self.truths(x, roles) for x in operands), strict=True)
            if name == "not":
                return trues[0], falses[0]
            if name == "and":
                return falses[0] | falses[1], trues[0] & trues[1]
            return falses[0] & falses[1], trues[0] | trues[1]
        if name not in (*_OPPOSITE, "eq", "ne") or not all(
            self._is_vector(x, roles) for x in operands
        ):
            return jnp.asarray(True), jnp.asarray(True)
        (low, high), (other_low, other_high) = (self._extremes(x, roles) for x in operands)
        if name in ("eq", "ne"):
            differ, meet = (
                (low != other_high) | (high != other_low),
                (low <= other_high) & (other_low <= high),
            )
            return (differ, meet) if name == "eq" else (meet, differ)
        assert operation is not None
        ends = (low, other_high), (high, other_low)
        fails, holds = (
            functools.reduce(jnp.logical_or, (test(*jnp.broadcast_arrays(*x)) for x in ends))
            for test in (_OPPOSITE[name], operation.op)
        )
        return fails, holds


def _compact(value: Value, roles: Roles, tile: Tile) -> tuple[Array, Roles]:
    """Return the part of `value` in `tile`, without repeats, and the roles that remain."""
    with contextlib.suppress(terms.Unsuitable):
        value = terms.narrowed(value, indices.others(value.ndim, value.varies))
    kept_roles = tuple(
        role if size > 1 else None for role, size in zip(roles, value.shape, strict=True)
    )
    return tile.of(value, kept_roles).dense(), kept_roles


def visible_in(rows: Tile, masks: Sequence[Mask], size: int, candidates: Array) -> Array:
    """Mark the tiles among `candidates` in which every mask leaves some score visible."""
    columns = rows.frame.columns
    length = rows.frame.shape[columns]
    for mask in masks:
        candidates &= _Outlook(rows, size).truths(mask.is_hidden, mask.roles)[0]
    ranks = jnp.cumsum(candidates, dtype=np.int32)

    @loop_body
    def look(rank: Array, visible: Array) -> Array:
        number = jnp.argmax(ranks > rank).astype(np.int32)
        tile = rows.along(columns, jnp.minimum(number * size, length - size), size)
        # XLA reduces floats many times as quickly as it does booleans.
        hidden = (_compact(mask.is_hidden, mask.roles, tile)[0] for mask in masks)
        shown = math.prod(jnp.where(x, np.float32(0), np.float32(1)).max() for x in hidden)
        return visible.at[number].set(shown > 0)

    found: Array = lax.fori_loop(np.int32(0), ranks[-1], look, candidates)
    return found
