"""A sparse matrix times a dense one: choosing the layout, the tile and the panels."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes import tuning
from sparse_jit_passes.formats import Format

from ..backend.kernel import Operand
from . import indices, kernels, notes
from .context import planner
from .indices import Array
from .kernels import Argument
from .pattern import Axes, Matrix, Pattern
from .values import Stored

_LARGEST_BLOCK = 1024  # elements; the loops over a block are unrolled
_REUSE_TO_PACK = 8  # entries for each row of the dense operand
_ENTRIES_PER_PANEL_ROW = 6  # with fewer, reloading the accumulators costs more than the cache saves


@dataclasses.dataclass(frozen=True)
class DenseSide:
    """The dense operand, as `[k]`, `[k, n]` or `[n, k]`, and whether the result is `[m, n]`."""

    array: Array
    k_first: bool = True
    rows_first: bool = True

    @property
    def columns(self) -> int:
        return 1 if self.array.ndim == 1 else self.array.shape[int(self.k_first)]


def arranged(stored: Stored, matrix: Matrix, dtype: Any) -> Array:
    return stored.converted((matrix, dtype), lambda values: matrix.arranged(values).astype(dtype))


def block_pattern(pattern: Pattern, rows: Axes, columns: Axes) -> tuple[Pattern, bool] | None:
    """The pattern of its blocks, and whether that is transposed, if it is stored as blocks."""
    own = indices.pick(pattern.axes, rows), indices.pick(pattern.axes, columns)
    if pattern.entries.blocks is None or own not in (((0,), (1,)), ((1,), (0,))):
        return None
    entries, block = pattern.entries.blocks
    is_useful = 1 < math.prod(block) <= _LARGEST_BLOCK
    return (Pattern.of(entries), own[0] == (1,)) if is_useful else None


def multiply(stored: Stored, rows: Axes, columns: Axes, dense: DenseSide) -> Array:
    pattern, dtype, n = stored.pattern, dense.array.dtype, dense.columns
    height = pattern.extent(rows)
    vectorizes = n > 1 and dtype.kind != "c"
    if not vectorizes and n > 1 and not (dense.k_first and dense.rows_first):
        upright = DenseSide(dense.array if dense.k_first else dense.array.T)
        result = multiply(stored, rows, columns, upright)
        return result if dense.rows_first else result.T

    width = tuning.tile_width(n, dtype.itemsize) if vectorizes else 0
    x, summed = dense.array, (0 if dense.k_first else 1,)
    if (blocks := block_pattern(pattern, rows, columns)) and dtype.kind != "c":
        sparse = _in_blocks(stored, *blocks, dtype)
        assert sparse.operand.format is not None and sparse.operand.format.block is not None
        width = width and tuning.tile_width(n, dtype.itemsize, sparse.operand.format.block[0])
    elif vectorizes and (panel := _panel_size(pattern, rows, columns, n, dtype.itemsize)):
        width, size = panel
        sparse = _in_panels(stored, rows, columns, size, dtype)
        x, summed = _split_into_panels(dense, size)
    elif n == 1 and (native := _as_stored(stored, rows, columns, dtype)):
        sparse = native
    else:
        matrix = pattern.matrix(rows, columns)
        sparse = Argument.sparse(matrix, arranged(stored, matrix, dtype))

    shape = (height,) if x.ndim == 1 else (height, n) if dense.rows_first else (n, height)
    work = (pattern.nse + 2 * height) * (1 + n / tuning.target().lanes(dtype.itemsize))
    pack = vectorizes and _pays_to_pack(
        pattern.nse, pattern.extent(columns), n, width, dtype.itemsize
    )
    arguments = [sparse, Argument.dense(x)]
    parameters = summed, dense.rows_first
    return kernels.product(arguments, [(shape, dtype)], work, *parameters, width=width, pack=pack)[
        0
    ]


def _pays_to_pack(nse: int, k: int, n: int, width: int, itemsize: int) -> bool:
    """A packed tile is aligned, and its rows do not compete for the same cache sets."""
    is_packed_already = n == width and n % tuning.target().lanes(itemsize) == 0
    fits = k * width * itemsize <= 2 * tuning.cache_bytes(2)
    return fits and nse >= _REUSE_TO_PACK * k and not is_packed_already


def _as_stored(stored: Stored, rows: Axes, columns: Axes, dtype: Any) -> Argument | None:
    """The caller's own format, where a conversion would serve this one product alone."""
    pattern, native = stored.pattern, stored.pattern.entries.native
    own = indices.pick(pattern.axes, rows), indices.pick(pattern.axes, columns)
    is_reused = pattern.entries.lasting or pattern.has_matrix(rows, columns)
    if native is None or is_reused or pattern.scope is not planner().scope:
        return None
    if own == ((0,), (1,)):
        format = native.format
    elif own == ((1,), (0,)) and native.format.name in ("csr", "csc"):
        format = Format("csc" if native.format.name == "csr" else "csr")
    else:
        return None
    operand = Operand((pattern.extent(rows), pattern.extent(columns)), dtype, format)
    return Argument(operand, (*native.buffers, stored.values.astype(dtype)))


def _in_blocks(stored: Stored, blocks: Pattern, transposed: bool, dtype: Any) -> Argument:
    assert stored.pattern.entries.blocks is not None
    _, block = stored.pattern.entries.blocks
    matrix = blocks.matrix([int(transposed)], [int(not transposed)])

    def by_columns(values: Array) -> Array:
        # So the kernel loads each row of the dense operand once for a whole column of the block.
        tiles = matrix.arranged(values.reshape(-1, *block)).astype(dtype)
        return tiles if transposed else tiles.transpose(0, 2, 1)

    height, width = block[::-1] if transposed else block
    format = Format("bsr", (height, width), block_by_columns=True)
    operand = Operand((matrix.shape[0] * height, matrix.shape[1] * width), dtype, format)
    values = stored.converted((matrix, dtype), by_columns)
    return Argument(operand, (matrix.positions, matrix.coordinates, values))


def _panel_size(
    pattern: Pattern, rows: Axes, columns: Axes, n: int, itemsize: int
) -> tuple[int, int] | None:
    """A tile width, and how many columns of the sparse operand meet a tile that stays in L1."""
    height, k = pattern.extent(rows), pattern.extent(columns)
    width = tuning.tile_width(n, itemsize, most_vectors=4)
    most = min(tuning.cache_bytes(1) * 3 // 4 // (width * itemsize), 256)
    if not pattern.entries.lasting or height < 64 or k <= most * 3 // 2:
        return None
    size = next((s for s in range(most, most * 2 // 3, -1) if k % s == 0), most)
    return (width, size) if pattern.nse * size >= _ENTRIES_PER_PANEL_ROW * height * k else None


def _in_panels(stored: Stored, rows: Axes, columns: Axes, size: int, dtype: Any) -> Argument:
    pattern = stored.pattern
    height, panels = pattern.extent(rows), math.ceil(pattern.extent(columns) / size)
    row, column = pattern.key(rows), pattern.key(columns)

    def derive() -> Matrix:
        panel, within = lax.div(column, np.int32(size)), lax.rem(column, np.int32(size))
        matrix = pattern.compressed(panel * height + row, within, (panels * height, size))
        narrow = notes.conversion(
            matrix.coordinates.astype(np.uint8), f"{panels} panels of {size} columns"
        )
        return dataclasses.replace(matrix, coordinates=narrow)

    matrix = pattern.entries.once(("panels", id(row), id(column), size), derive)
    operand = Operand((panels, height, size), dtype, Format("csr", coordinate_bits=8))
    return Argument(
        operand, (matrix.positions, matrix.coordinates, arranged(stored, matrix, dtype))
    )


def _split_into_panels(dense: DenseSide, size: int) -> tuple[Array, Any]:
    axis, x = int(not dense.k_first), dense.array
    if extra := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, extra if n == axis else 0) for n in range(2)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), (axis, axis + 1)
