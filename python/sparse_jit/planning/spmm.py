"""A sparse matrix times a dense one: choosing the layout, the tile and the panels."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import jax.numpy as jnp

from sparse_jit_passes import tuning

from . import kernels, layouts
from .context import planner
from .indices import Array
from .kernels import Argument
from .layouts import SparseSide

_REUSE_TO_PACK = 8  # entries for each row of the dense operand
_ENTRIES_PER_PANEL_ROW = 6  # with fewer, reloading the accumulators costs more than the cache saves
_WORTH_CONVERTING = 2048  # multiplications; fewer take less time than the call does
E = lambda k, d: type(d)(os.environ.get(k, d))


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
    x, summed, rows = dense.array, (0 if dense.k_first else 1,), height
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
    elif vectorizes and (panel := _panel_size(side, n)):
        width, size = panel
        sparse = side.in_panels(size)
        x, summed = _split_into_panels(dense, size)
    else:
        sparse = side.in_rows()

    pack = vectorizes and _pays_to_pack(pattern.nse, k, n, width, dtype.itemsize)
    arguments, results = [sparse, Argument.dense(x)], [(shape(rows), dtype)]
    (result,) = kernels.product(
        arguments, results, work, summed, dense.rows_first, width=width, pack=pack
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
        return E("L1", 8)
    return E("LN", 8) // vectors if vectors <= E("GV", 2) and side.dtype.kind != "c" else 0


def _pays_to_pack(nse: int, k: int, n: int, width: int, itemsize: int) -> bool:
    """A packed tile is aligned, and its rows do not compete for the same cache sets."""
    is_packed_already = n == width and n % tuning.target().lanes(itemsize) == 0
    fits = k * width * itemsize <= 2 * tuning.cache_bytes(2)
    return fits and nse >= _REUSE_TO_PACK * k and not is_packed_already


def _panel_size(side: SparseSide, n: int) -> tuple[int, int] | None:
    """A tile width, and how many columns of the sparse operand meet a tile that stays in L1."""
    pattern, (height, k), itemsize = side.pattern, side.shape, side.dtype.itemsize
    width = E("W", 0) or tuning.tile_width(n, itemsize, most_vectors=4)
    most = E("PS", 0) or min(tuning.cache_bytes(1) * 3 // 4 // (width * itemsize), 256)
    if not pattern.entries.lasting or height < 64 or k <= most * 3 // 2:
        return None
    size = next((s for s in range(most, most * 2 // 3, -1) if k % s == 0), most)
    return (width, size) if pattern.nse * size >= E("EP", 6) * height * k else None


def _split_into_panels(dense: DenseSide, size: int) -> tuple[Array, Any]:
    axis, x = int(not dense.k_first), dense.array
    if extra := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, extra if n == axis else 0) for n in range(2)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), (axis, axis + 1)
