"""A sparse matrix times a dense one: choosing the layout, the tile and the panels."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from sparse_jit_passes import tuning

from . import kernels, layouts
from .context import planner
from .indices import Array
from .kernels import Argument
from .layouts import SparseSide

_REUSE_TO_PACK = 8  # entries for each row of the dense operand
# With fewer multiply-adds in a row of a panel, reloading its sums costs more than the cache saves.
_VECTORS_PER_PANEL_ROW = 80
_WORTH_CONVERTING = 2048  # multiplications; fewer take less time than the call does
_GROUP_VECTORS = 8  # sums that are under way at once


@dataclasses.dataclass(frozen=True)
class DenseSide:
    """The dense operand, as `[k]`, `[k, n]` or `[n, k]`, and whether the result is `[m, n]`."""

    array: Array
    k_first: bool = True
    rows_first: bool = True

    @property
    def columns(self) -> int:
        return 1 if self.array.ndim == 1 else self.array.shape[int(self.k_first)]

    @property
    def is_upright(self) -> bool:
        return self.k_first and self.rows_first


def multiply(side: SparseSide, dense: DenseSide) -> Array:
    pattern, dtype, n, (height, k) = side.pattern, side.dtype, dense.columns, side.shape
    vectorizes = n > 1 and dtype.kind != "c"
    if not vectorizes and n > 1 and not dense.is_upright:
        result = multiply(side, DenseSide(dense.array if dense.k_first else dense.array.T))
        return result if dense.rows_first else result.T

    def shape(rows: int) -> tuple[int, ...]:
        return (rows,) if dense.array.ndim == 1 else (rows, n) if dense.rows_first else (n, rows)

    width = tuning.tile_width(n, dtype.itemsize) if vectorizes else 0
    work = (pattern.nse + 2 * height) * (1 + n / tuning.target().lanes(dtype.itemsize))
    x, summed, rows, ahead = dense.array, (0 if dense.k_first else 1,), height, 0
    if (blocks := layouts.block_pattern(pattern, side.rows, side.columns)) and dtype.kind != "c":
        sparse = side.in_blocks(*blocks)
        assert sparse.operand.format is not None and sparse.operand.format.block is not None
        width = width and tuning.tile_width(n, dtype.itemsize, sparse.operand.format.block[0])
    elif n == 1 and not (_is_reused(side) and pattern.nse >= _WORTH_CONVERTING):
        sparse = side.as_stored()
        rows = sparse.operand.shape[0]
    elif lanes := _group_lanes(side, dense):
        sparse, given = side.in_groups(lanes)
        arguments, results = [sparse, Argument.dense(x)], [(shape(height), dtype)]
        options: Any = {"given": given, "result": "grouped", "width": width}
        return kernels.grouped_product(arguments, results, work, **options)[0]
    elif vectorizes and (size := _panel_size(side, width)):
        sparse = side.in_panels(size)
        x, summed = _split_into_panels(dense, size)
    else:
        sparse = side.in_rows()
        ahead = tuning.prefetch_distance(k * width * dtype.itemsize)

    pack = vectorizes and _pays_to_pack(pattern.nse, k, n, width, dtype.itemsize)
    arguments, results = [sparse, Argument.dense(x)], [(shape(rows), dtype)]
    (result,) = kernels.product(
        arguments, results, work, summed, dense.rows_first, width=width, pack=pack, prefetch=ahead
    )
    return result if rows == height else result[:height]


def _is_reused(side: SparseSide) -> bool:
    """Whether one conversion of its pattern would serve many products."""
    here = planner().scope
    return side.pattern.entries.lasting or (here.is_loop and side.stored.scope is not here)


def _group_lanes(side: SparseSide, dense: DenseSide) -> int:
    """How many rows to take at once. One row of few columns keeps too few multipliers busy."""
    if not _is_reused(side) or side.pattern.nse < _WORTH_CONVERTING or not dense.is_upright:
        return 0
    vectors = -(-dense.columns // tuning.target().lanes(side.dtype.itemsize))
    if dense.columns == 1:
        return _GROUP_VECTORS
    return _GROUP_VECTORS // vectors if vectors <= 2 and side.dtype.kind != "c" else 0


def _pays_to_pack(nse: int, k: int, n: int, width: int, itemsize: int) -> bool:
    """A packed tile is aligned, and its rows do not compete for the same cache sets."""
    is_packed_already = n == width and n % tuning.target().lanes(itemsize) == 0
    fits = k * width * itemsize <= 2 * tuning.cache_bytes(2)
    return fits and nse >= _REUSE_TO_PACK * k and not is_packed_already


def _panel_size(side: SparseSide, width: int) -> int:
    """How many columns of the sparse operand meet a part of the tile that stays in a cache."""
    pattern, (height, k), row_bytes = side.pattern, side.shape, width * side.dtype.itemsize
    if not pattern.entries.lasting or height < 64:
        return 0
    vectors_per_column = pattern.nse / (height * k) * row_bytes / tuning.target().vector_bytes
    for room, least_panels in ((tuning.cache_bytes(1), 2.5), (tuning.cache_bytes(2) // 4, 3)):
        most = min(room // row_bytes, 1 << 16)
        if k >= least_panels * most and most * vectors_per_column >= _VECTORS_PER_PANEL_ROW:
            even = (size for size in range(most, most * 2 // 3, -1) if k % size == 0)
            return next(even, math.ceil(k / math.ceil(k / most)))
    return 0


def _split_into_panels(dense: DenseSide, size: int) -> tuple[Array, Any]:
    axis, x = int(not dense.k_first), dense.array
    if extra := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, extra if n == axis else 0) for n in range(2)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), (axis, axis + 1)
