"""Sums over the positions that a pattern leaves out, made without subtracting anything.

Between two entries lies a range, and a range is a few nodes of a tree of partial sums. So each
level of the tree is one sparse product, with two entries for each gap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...backend import index_ops
from ..costs import thresholds
from ..kernels import spmm
from ..kernels.layouts import SparseSide
from ..patterns import Matrix, Pattern, Stored
from ..state import Array, indices, loop_body, planner
from ..state.indices import pick
from ..values import Constant, Factor, Value, broadcast, maps

Labels = tuple[int, ...]


class _Gaps(NamedTuple):
    """Ranges of a table's rows, for each line of a pattern."""

    positions: Array
    begins: Array
    ends: Array


def sum_over_gaps(
    pattern: Pattern,
    pattern_labels: Labels,
    factors: Sequence[Factor],
    labels: Labels,
    shape: Sequence[int],
) -> Array:
    """Return the `einsum` of `factors` into `labels`, without the terms at the pattern's entries.

    The pattern must have no duplicates. All work stays in the current scope.
    """
    sizes = dict(zip(pattern_labels, pattern.shape, strict=True)) | dict(
        zip(labels, shape, strict=True)
    )
    for value, names in factors:
        sizes |= {n: size for n, size in zip(names, value.shape, strict=True) if size > 1}

    def extents(names: Sequence[int]) -> list[int]:
        return [sizes.get(n, 1) for n in names]

    def product(parts: Sequence[Factor], names: Labels) -> Value:
        wide = (broadcast(x.value, indices.find(names, x.labels), extents(names)) for x in parts)
        return functools.reduce(maps.multiply, wide)

    coords = {pattern_labels[n]: x for n, x in enumerate(pattern.coords) if pattern.shape[n] > 1}
    summed = tuple(n for n in coords if n not in labels)
    one = Factor(Constant(1, (), factors[0].value.dtype), ())
    inside = [x for x in factors if set(x.labels) & set(summed)] or [one]
    outside = [x for x in factors if not set(x.labels) & set(summed)]
    in_table = {n for x in inside for n in x.labels}
    batch = tuple(n for n in coords if n in labels and n in in_table)
    lines = (*batch, *(n for n in coords if n in labels and n not in in_table))
    columns = tuple(n for n in labels if n not in coords and n in in_table)
    rank = tuple(n for n in sizes if n not in coords and n not in labels)

    table = product(inside, (*rank, *batch, *summed, *columns))
    height, width, depth = (math.prod(extents(x)) for x in (batch + summed, columns, rank))
    indices.check_count(2 * (height + math.prod(extents(lines)) + pattern.nse), planner().site.call)
    listed = [indices.linearize(pick(coords, x), extents(x), pattern.nse) for x in (lines, summed)]
    matrix_shape = math.prod(extents(lines)), math.prod(extents(summed))
    gaps = _gaps(Pattern.listing(listed, matrix_shape, pattern.valid), math.prod(extents(batch)))
    room = int(min(thresholds.GAP_TABLE_BYTES, planner().max_dense_bytes)) // table.dtype.itemsize
    at_once = min(max(room // height, 1), width)

    def part_of_table(layer: Array, first: Array) -> Array:
        row, column = jnp.divmod(indices.count_up(height * at_once), at_once)
        groups = (jnp.full_like(row, layer), row, jnp.minimum(first + column, width - 1))
        where = [
            coord
            for flat, names in zip(groups, (rank, batch + summed, columns), strict=True)
            for coord in indices.delinearize(flat, extents(names))
        ]
        return table.at(Pattern.listing(where, table.shape, None)).reshape(height, at_once)

    @loop_body
    def add_layer(layer: Array, total: Array) -> Array:
        some_columns = loop_body(lambda first: _range_sums(gaps, part_of_table(layer, first)))
        parts = lax.map(some_columns, indices.count_up(-(-width // at_once)) * at_once)
        sums = placed(parts.transpose(1, 0, 2).reshape(matrix_shape[0], -1)[:, :width], columns)
        for scale in scales:
            sums *= scale[layer if len(scale) > 1 else 0]
        return total + sums

    def placed(array: Array, trailing: Labels) -> Array:
        """Rearrange `array` from the order of the lines to the order of the result."""
        names = (*lines, *trailing, *(n for n in labels if n not in lines + trailing))
        array = array.reshape([sizes.get(n, 1) if n in lines + trailing else 1 for n in names])
        return array.transpose([names.index(n) for n in labels])

    scales = []
    for factor in outside:
        scale = product([factor], (*rank, *labels)).compact()
        compact = scale.shape[len(rank) :]
        if math.prod(scale.shape[: len(rank)]) > 1:
            scale = jnp.broadcast_to(scale, (*extents(rank), *compact))
        scales.append(scale.reshape(-1, *compact))
    total = lax.fori_loop(0, depth, add_layer, jnp.zeros(shape, table.dtype))
    # A line without gaps has no term, not even with an infinite scale.
    has_gaps = placed(jnp.diff(gaps.positions) <= matrix_shape[1], ())
    return jnp.where(has_gaps, total, 0)


def _gaps(pattern: Pattern, batches: int) -> _Gaps:
    """Return a range of gaps before each entry of a matrix, and one at the end of each row.

    Some ranges are empty. Each batch of the matrix's rows has a separate stretch of the table.
    """
    ordered = pattern.canonical().pattern
    (height, width), (row, column) = pattern.shape, ordered.coords
    positions = ordered.matrix([0], [1]).positions + indices.count_up(height + 1)
    count = ordered.nse + height
    before = indices.masked(indices.count_up(ordered.nse) + row, ordered.valid, count)
    begins = indices.place(column + 1, before + 1, count)
    ends = indices.place(column, before, count, width)
    start = index_ops.expand(positions, count) // (height // batches) * width
    is_real = indices.count_up(count) < positions[-1]
    return _Gaps(positions, start + begins, indices.masked(start + ends, is_real))


def _range_sums(gaps: _Gaps, table: Array) -> Array:
    """Return, for each line, the sum of the rows of `table` that lie in that line's ranges."""
    table = jnp.pad(table, ((0, 2 + len(table) % 2), (0, 0)))
    zero_row, height = len(table) - 1, len(gaps.positions) - 1

    @loop_body
    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        sums, level, begins, ends = state
        # A node at the end of a range is added now if its parent reaches outside the range.
        is_odd = (jnp.stack([begins, ends], 1) % 2 == 1) & (begins < ends)[:, None]
        nodes = jnp.where(is_odd, jnp.stack([begins, ends - 1], 1), zero_row).reshape(-1)
        matrix = Matrix((height, len(level)), 2 * gaps.positions, nodes)
        ones = Stored.ones(Pattern.of_matrix(matrix, is_canonical=False), level.dtype)
        found = spmm.multiply(SparseSide(ones, (0,), (1,), level.dtype), level)
        parents = jnp.pad(level[::2] + level[1::2], ((0, len(level) // 2), (0, 0)))
        return sums + found, parents, (begins + 1) // 2, ends // 2

    nothing = jnp.zeros((height, table.shape[1]), table.dtype)
    start: tuple[Array, ...] = nothing, table, gaps.begins, gaps.ends
    return lax.while_loop(lambda state: (state[2] < state[3]).any(), climb, start)[0]
