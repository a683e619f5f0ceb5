"""The layouts in which a sparse matrix can meet a dense one. `spmm` chooses among them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.formats import Format

from ..backend import housekeeping
from ..backend.kernel import Operand
from . import indices, notes
from .indices import Array
from .kernels import Argument
from .pattern import Axes, Matrix, Pattern
from .values import Stored

_LARGEST_BLOCK = 1024  # elements; the loops over a block are unrolled
_LONGEST_PIECE, _ROW_COST = 128, 4  # as in runtime/row_groups.h
_WINDOW_COST = 1 << 14  # in entries; a window's rows stay in the level-1 cache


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


@dataclasses.dataclass(frozen=True)
class SparseSide:
    """Entries, with the axes that become the rows of a matrix and those that become its columns."""

    stored: Stored
    rows: Axes
    columns: Axes
    dtype: Any

    @property
    def pattern(self) -> Pattern:
        return self.stored.pattern

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.extent(self.rows), self.pattern.extent(self.columns)

    def _argument(self, shape: Any, format: Format, matrix: Matrix, *above: Array) -> Argument:
        values = arranged(self.stored, matrix, self.dtype)
        buffers = (*above, matrix.positions, matrix.coordinates, values)
        return Argument(Operand(shape, self.dtype, format), buffers)

    def in_rows(self) -> Argument:
        matrix = self.pattern.matrix(self.rows, self.columns)
        return self._argument(self.shape, Format("csr"), matrix)

    def as_stored(self) -> Argument:
        """Without sorting. It may have one more row, which takes the padding."""
        pattern, shape = self.pattern, self.shape
        if pattern.has_matrix(self.rows, self.columns):
            return self.in_rows()
        if pattern.has_matrix(self.columns, self.rows):
            return self._argument(shape, Format("csc"), pattern.matrix(self.columns, self.rows))
        indices.check_count(max(shape) + 1, "a dense axis")
        with pattern.deriving():
            row, column = pattern.key(self.rows), pattern.key(self.columns)
            if pattern.entries.fibers and indices.pick(pattern.axes, self.rows) == (0,):
                fiber, rows = pattern.entries.fibers
                matrix = pattern.compressed(fiber, column, (rows.size, shape[1]), in_order=True)
                return self._argument(shape, Format("dcsr"), matrix, _span(rows.size), rows)
            buffers = _span(pattern.nse), indices.masked(row, pattern.valid, shape[0]), column
        padded = shape[0] + (pattern.valid is not None), shape[1]
        values = self.stored.values.astype(self.dtype)
        return Argument(Operand(padded, self.dtype, Format("coo")), (*buffers, values))

    def in_blocks(self, blocks: Pattern, transposed: bool) -> Argument:
        assert self.pattern.entries.blocks is not None
        _, block = self.pattern.entries.blocks
        matrix = blocks.matrix([int(transposed)], [int(not transposed)])

        def by_columns(values: Array) -> Array:
            # So each row of the dense operand is loaded once for a whole column of the block.
            tiles = matrix.arranged(values.reshape(-1, *block)).astype(self.dtype)
            return tiles if transposed else tiles.transpose(0, 2, 1)

        format = Format("bsr", block[::-1] if transposed else block, block_by_columns=True)
        values = self.stored.converted((matrix, self.dtype), by_columns)
        buffers = matrix.positions, matrix.coordinates, values
        return Argument(Operand(self.shape, self.dtype, format), buffers)

    def in_panels(self, size: int) -> Argument:
        """One CSR for each `size` columns, whose part of the dense operand stays in the cache."""
        pattern, (height, width) = self.pattern, self.shape
        panels, format = math.ceil(width / size), _narrowest("csr", size)
        row, column = pattern.key(self.rows), pattern.key(self.columns)

        def derive() -> Matrix:
            panel, within = lax.div(column, np.int32(size)), lax.rem(column, np.int32(size))
            matrix = pattern.compressed(panel * height + row, within, (panels * height, size))
            narrow = _narrowed(matrix.coordinates, format)
            text = f"{panels} panels of {size} columns"
            return dataclasses.replace(matrix, coordinates=notes.conversion(narrow, text))

        matrix = pattern.entries.once(("panels", id(row), id(column), size), derive)
        return self._argument((panels, height, size), format, matrix)

    def in_groups(self, lanes: int) -> tuple[Argument, list[Array]]:
        """Rows of one length side by side, and the buffers that say which rows they are."""
        source, (height, width) = self.pattern.matrix(self.rows, self.columns), self.shape
        windows = max(math.ceil((source.nse + _ROW_COST * height) / _WINDOW_COST), 2)
        format = _narrowest("groups", width, least_bits=16)

        def derive() -> tuple[Matrix, Array, list[Array]]:
            first_rows, first_groups, first_steps, targets, places = housekeeping.group_rows(
                source.positions, source.nse, windows, lanes
            )
            columns = _narrowed(indices.take(source.coordinates, places), format)
            columns = notes.conversion(columns, f"rows grouped by length, {lanes} at a time")
            order = places if source.order is None else indices.take(source.order, places)
            matrix = Matrix(source.shape, first_steps, columns, order)
            return matrix, first_groups, [first_rows, targets.astype(np.uint16)]

        matrix, first_groups, rows = self.pattern.entries.once(("groups", source, lanes), derive)
        shape = windows, _WINDOW_COST // lanes, _LONGEST_PIECE, lanes, width
        return self._argument(shape, format, matrix, first_groups), rows


def _span(count: int) -> Array:
    return indices.count_up(2) * count


def _narrowest(name: str, width: int, least_bits: int = 8) -> Format:
    bits = next(bits for bits in (8, 16, 32) if bits >= least_bits and width <= 1 << bits)
    return Format(name, coordinate_bits=bits)


def _narrowed(coordinates: Array, format: Format) -> Array:
    return coordinates.astype(jnp.dtype(f"uint{format.coordinate_bits}"))
