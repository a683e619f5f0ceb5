"""Sorting along an axis. A sorted line is the entries below its fill, the gaps, and the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import index_ops
from ..kernels.monoid import SUM
from ..kernels.rows import reduce_rows
from ..patterns import Pattern
from ..state import Array, indices, planner
from ..values import Value, maps
from .lines import Lines, ReadInPlaces, bisect

# A key maps numbers to unsigned integers that sort in the wanted order.
Key = Callable[[Array], Array]


def total_order(x: Array) -> Array:
    """Return keys in the order of `top_k`, where the signs of zeros and of NaNs count."""
    x = x.astype(np.uint8) if x.dtype == bool else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    sign = np.array(1 << (8 * x.dtype.itemsize - 1), bits.dtype)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(bits >= sign, ~bits, bits | sign)
    return bits ^ sign if x.dtype.kind == "i" else bits


def sort_order(x: Array) -> Array:
    """Return keys in the order of `sort`, where zeros are equal and every NaN comes last."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x == 0, 0, jnp.where(x != x, jnp.nan, x))
    return total_order(x)


class _Order:
    """The sorted order of each line.

    An entry that equals the fill counts as a gap, so that ties keep their order.
    """

    def __init__(self, keys: Sequence[Value], axis: int, key: Key, most: int) -> None:
        self.lines = lines = Lines(keys, axis)
        is_below, is_tied, numbers = jnp.bool_(False), jnp.bool_(True), []
        for values, fill in zip(lines.values, lines.fills, strict=True):
            entry_key, pivot = key(values), indices.take(key(fill), lines.rows)
            is_below, is_tied = (
                is_below | is_tied & (entry_key < pivot),
                is_tied & (entry_key == pivot),
            )
            numbers.append(
                entry_key if entry_key.dtype == np.uint64 else entry_key.astype(np.uint32)
            )
        self.stays, positions = lines.pattern.mask() & ~is_tied, lines.matrix.positions
        # Equal keys keep the order of the entries, which is that of their columns.
        self.sorted, self.counts = index_ops.rank_in_rows(positions, numbers, self.stays, most)
        self.below = reduce_rows(SUM, lines.matrix, is_below.astype(np.int32))

    def _place(self, pattern: Pattern) -> tuple[Array, Array, Array, Array]:
        """Find what lies at each position of `pattern` after sorting.

        Return the line, whether a gap lies there, which gap if so, and which entry if not.
        """
        row, place = self.lines.locate(pattern)
        first, count, below = (
            indices.take(x, row).astype(place.dtype)
            for x in (self.lines.matrix.positions, self.counts, self.below)
        )
        gaps, gap = self.lines.length - count, place - below
        entry = indices.take(self.sorted, first + jnp.where(gap < 0, place, place - gaps))
        return row, (gap >= 0) & (gap < gaps), gap, entry

    def key_at(self, n: int, pattern: Pattern) -> Array:
        row, is_gap, _, entry = self._place(pattern)
        fill, stored = self.lines.fills[n], self.lines.values[n]
        return jnp.where(is_gap, indices.take(fill, row), indices.take(stored, entry))

    def origin(self, pattern: Pattern) -> Pattern:
        """Return the positions that the elements at `pattern` had before sorting."""
        (row, is_gap, gap, entry), columns = self._place(pattern), self.lines.columns
        rows = indices.masked(self.lines.rows, self.stays, -1)
        positions, _, staying = index_ops.compress(rows, rows, self.counts.size)
        unsorted = indices.take(columns, staying)
        passed = bisect(positions, row, lambda at, n: indices.take(unsorted, at) - n <= gap)
        column = jnp.where(is_gap, gap + passed, indices.take(columns, entry))
        coords = [column if n == self.lines.axis else x for n, x in enumerate(pattern.coords)]
        return pattern.renamed(coords, pattern.shape, cached=False)


class _Sorted(ReadInPlaces):
    unsorted: Value
    order: tuple[int, object]  # the axis, and an object that identifies the sort


def before_sorting(value: Value, axes: Sequence[int]) -> Value:
    """Return `value` without its sort, if it is an elementwise function of one sort along `axes`.

    The result has the same elements along those axes. Any other value is returned as it is.
    """
    orders: set[object] = set()

    @functools.cache
    def unsorted(part: Value) -> Value:
        if isinstance(part, maps.Map) and part.prefers_sampling:
            return part.on(list(map(unsorted, part.operands)))
        if isinstance(part, _Sorted) and part.order[0] in axes:
            orders.add(part.order)
            return part.unsorted
        orders.update([part, None] if part.varies.intersection(axes) else [])
        return part

    result = unsorted(value)
    return result if len(orders) == 1 else value


def sort(
    operands: Sequence[Value],
    axis: int,
    key_count: int,
    key: Key,
    build: Callable[[int], Array] | None,
    most: int,
) -> list[Value]:
    """Sort the operands stably, by the first `key_count` of them.

    `build(n)` returns the whole of result `n`, and is None if that may not be asked for. Only the
    first `most` places of each line may be read.
    """
    scope = planner().scope

    @functools.cache
    def order() -> _Order:
        with planner().within(scope), indices.wide_enough(*operands[0].shape):
            return _Order(operands[:key_count], axis, key, most)

    def sample(n: int, pattern: Pattern) -> Array:
        with indices.wide_enough(*pattern.shape):
            if n < key_count:
                return order().key_at(n, pattern)
            return operands[n].at(order().origin(pattern))

    results: list[Value] = []
    for n, x in enumerate(operands):
        whole = build and functools.partial(build, n)
        result = _Sorted(x, operands, build=whole, sample=functools.partial(sample, n))
        result.unsorted, result.order = x, (axis, order)
        results.append(result)
    return results
