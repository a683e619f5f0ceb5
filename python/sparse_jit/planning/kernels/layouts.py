"""The layouts in which a sparse matrix can multiply a dense one. `costs.spmm` chooses one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.formats import (
    BAND_WIDTH,
    LONGEST_PIECE,
    NARROW_VALUES,
    RUN_LENGTH,
    STRIP_ROWS,
    Format,
    Layout,
)

from ...backend import index_ops, targets
from ...backend.kernel import Operand
from ..costs import thresholds
from ..costs.grouping import Grouping, Runs, most_bands
from ..patterns import Axes, Matrix, Pattern, Stored
from ..state import Array, indices, inspecting, planner, remarks
from ..state.signature import Storage
from .arguments import Argument

T = TypeVar("T")


class Blocks(NamedTuple):
    pattern: Pattern
    shape: tuple[int, int]
    is_transposed: bool


def block_pattern(pattern: Pattern, rows: Axes, columns: Axes) -> Blocks | None:
    """Return the pattern of the blocks, or None unless a kernel can use the stored blocks."""
    transposed = pattern.is_transposed(rows, columns)
    if pattern.entries.blocks is None or transposed is None or targets.current().is_portable:
        return None
    entries, block = pattern.entries.blocks
    # The sparsifier fails on blocks of one column, and on a single row or column of blocks.
    compiles = min(block[not transposed], *entries.extents) > 1
    is_small = math.prod(block) <= thresholds.LARGEST_BLOCK
    return Blocks(Pattern.of(entries), block, transposed) if compiles and is_small else None


def block_slices(blocks: Pattern, count: int) -> Matrix:
    """Return a matrix of the blocks, each cut into `count` slices of rows.

    The slices are numbered block by block.
    """

    def derive() -> Matrix:
        row, column, valid = (jnp.repeat(x, count) for x in (*blocks.coords, blocks.mask()))
        row = row * count + indices.count_up(row.size) % count
        shape = blocks.shape[0] * count, blocks.shape[1]
        return Pattern.listing([row, column], shape, valid).matrix([0], [1])

    if count == 1:
        return blocks.matrix([0], [1])
    return blocks.entries.once(("slices", blocks.axes, count), derive)


class Grouped(NamedTuple):
    steps: Matrix  # a matrix with a row for each group
    first_groups: Array
    rows: list[Array]  # each window's first row, each member's row, and any bands' origins


def _grouped_shape(grouping: Grouping, width: int) -> tuple[int, ...]:
    return grouping.windows, grouping.most_rows, LONGEST_PIECE, grouping.group_size, width


def _with_order(matrix: Matrix) -> list[Array]:
    order = jnp.zeros(0, np.int32) if matrix.order is None else matrix.order
    return [*matrix.csr, order]


def _group(
    grouping: Grouping, source: Matrix, panels: int, format: Format, text: str, layers: int = 1
) -> Grouped:
    bands = most_bands(source.shape[1]) if format.layout == Layout.BANDS else 0
    rows, groups, steps, targets, columns, order, origins = index_ops.group_rows(
        _with_order(source), f"uint{format.coordinate_bits}",
        grouping.windows, grouping.group_size, bands, layers,
        panels=panels, row_cost=grouping.row_cost,
    )  # fmt: skip
    text += f"rows grouped by length, {grouping.group_size} at a time"
    columns = remarks.conversion(columns, text + f", in {panels} panels" * (panels > 1))
    given = [rows, targets, origins] if bands else [rows, targets]
    return Grouped(Matrix(source.shape, steps, columns, order), groups, given)


def _narrowest(layout: Layout, width: int) -> Format:
    return Format(layout, coordinate_bits=16 if width <= BAND_WIDTH else 32)


@dataclasses.dataclass(frozen=True)
class SparseSide:
    """The sparse operand of a product: its entries, and the axes of its rows and its columns."""

    stored: Stored
    rows: Axes
    columns: Axes
    dtype: Any
    layer: Array | None = None  # the index along the first axis, if only one layer is used
    is_remembered: bool = False  # The runtime may find the pattern's conversions again.

    @property
    def pattern(self) -> Pattern:
        return self.stored.pattern

    @property
    def layers(self) -> int:
        return 1 if self.layer is None else self.pattern.shape[0]

    @property
    def nse(self) -> int:
        """Return the number of stored entries. For a layer, this is the average over the stack."""
        return -(-self.pattern.nse // self.layers)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.extent(self.rows), self.pattern.extent(self.columns)

    @property
    def stored_as(self) -> Layout:
        """Return the layout that needs no sort."""
        pattern = self.pattern
        if self.prepared:
            return self.prepared[0].format
        if pattern.has_matrix(self.rows, self.columns) or self.layer is not None:
            return Layout.CSR
        if pattern.has_matrix(self.columns, self.rows):
            return Layout.CSC
        given = pattern.entries.given
        if given and pattern.is_transposed(self.rows, self.columns) and pattern.nse > 1:
            return Layout.PAIRS
        has_fibers = pattern.entries.fibers and indices.pick(pattern.axes, self.rows) == (0,)
        return Layout.DCSR if has_fibers else Layout.COO

    @property
    def prepared(self) -> tuple[Storage, Sequence[Array]] | None:
        """Return the prepared storage and its buffers, if they suit this product."""
        found, layers = self.pattern.entries.prepared, [(0,)] * (self.layer is not None)
        if found is None or not self.pattern.is_prepared_as(*layers, self.rows, self.columns):
            return None
        is_whole = all(x.shape[: len(layers)] == found[0].batch_shape for x in found[1])
        is_float = self.dtype == np.float32 if found[0].format == Layout.BITMAP else True
        return found if is_whole and is_float and self.dtype.kind == "f" else None

    @property
    def grouping(self) -> Grouping | None:
        if not self.prepared or self.stored_as != Layout.GROUPS:
            return None
        first_rows, _, _, targets, _ = self.prepared[1]
        return Grouping.of_prepared(self.shape[0], targets.shape[-1], first_rows.shape[-1] - 1)

    @property
    def _all_rows(self) -> Axes:
        return self.rows if self.layer is None else (0, *self.rows)

    @property
    def is_in_order(self) -> bool:
        return self.pattern.in_order(self._all_rows)

    @property
    def lies_by_rows(self) -> bool:
        return self.is_in_order or self.pattern.has_matrix(self._all_rows, self.columns)

    def _matrix(self) -> Matrix:
        return self.pattern.matrix(self._all_rows, self.columns)

    def _layer_part(self, array: Array, stride: int, length: int) -> Array:
        """Return this layer's part of a buffer of offsets.

        The buffers that the offsets point into then need no copy.
        """
        if self.layer is None:
            return array
        with inspecting(planner().scope):
            return lax.dynamic_slice_in_dim(array, self.layer * stride, length)

    def _argument(self, shape: Any, format: Format, matrix: Matrix, *above: Array) -> Argument:
        buffers = *above, *matrix.csr, self.stored.arranged(matrix, self.dtype)
        return Argument(Operand(shape, self.dtype, format), buffers)

    def in_rows(self) -> Argument:
        if self.is_remembered:
            values = self.stored.arranged(matrix := self._matrix(), self.dtype)
        else:
            matrix, values = self.stored.in_rows(self._all_rows, self.columns, self.dtype)
        positions = self._layer_part(matrix.positions, self.shape[0], self.shape[0] + 1)
        return Argument.sparse(Matrix(self.shape, positions, matrix.coordinates), values)

    def in_nearby_rows(self, cached: int) -> Argument:
        """Return compressed rows, reordered so that rows that share columns are close together."""
        pattern = self.pattern

        def derive() -> tuple[Matrix, Array]:
            rows, places = index_ops.order_rows(self._matrix().csr, self.shape[1], cached)
            places = remarks.conversion(places, "rows ordered by the columns that they share")
            row = index_ops.take(places, pattern.key(self.rows))
            return pattern.compressed(row, pattern.key(self.columns), self.shape), rows

        matrix, rows = self._once("nearby rows", derive)
        return self._argument(self.shape, Format(Layout.CSR), matrix)._replace(given=[rows])

    def in_columns(self) -> Argument:
        matrix = self.pattern.matrix(self.columns, self.rows)
        return self._argument(self.shape, Format(Layout.CSC), matrix)

    def in_pairs(self, parts: int) -> Argument:
        assert self.pattern.entries.given is not None
        shape = max(parts, 2), self.pattern.nse, *self.shape[::-1]  # The sparsifier drops a 1.
        positions = np.linspace(0, self.pattern.nse, shape[0] + 1).astype(np.int32)
        values = self.stored.values.astype(self.dtype)
        buffers = jnp.asarray(positions), *self.pattern.entries.given.buffers, values
        return Argument(Operand(shape, self.dtype, Format(Layout.PAIRS)), buffers)

    def in_fibers(self) -> Argument:
        pattern, shape = self.pattern, self.shape
        assert pattern.entries.fibers is not None
        fiber, rows = pattern.entries.fibers
        with pattern.deriving():
            column = pattern.key(self.columns)
            matrix = pattern.compressed(fiber, column, (rows.size, shape[1]), in_order=True)
            return self._argument(shape, Format(Layout.DCSR), matrix, _span(rows), rows)

    def as_list(self) -> Argument:
        """Return a list of coordinates. The operand may have an extra row, for the padding."""
        pattern, shape = self.pattern, self.shape
        indices.check_count(max(shape) + 1, "a dense axis")
        with pattern.deriving():
            row, column = pattern.key(self.rows), pattern.key(self.columns)
            buffers = _span(column), indices.masked(row, pattern.valid, shape[0]), column
        padded = shape[0] + (pattern.valid is not None), shape[1]
        values = self.stored.values.astype(self.dtype)
        return Argument(
            Operand(padded, self.dtype, Format(Layout.COO)),
            (*buffers, values),
            (),
            self.is_in_order,
        )

    def in_blocks(self, rows: int) -> Argument:
        """Return the stored blocks, each cut into slices of `rows` rows."""
        found = block_pattern(self.pattern, self.rows, self.columns)
        assert found is not None
        blocks, block, transposed = found
        height, width = block[::-1] if transposed else block
        matrix = block_slices(blocks.project([1, 0]) if transposed else blocks, height // rows)

        def by_columns(values: Array) -> Array:
            # In this order, each dense row is loaded once for a whole column of the slice.
            tiles = values.reshape(-1, *block).astype(self.dtype)
            upright = tiles.transpose(0, 2, 1) if transposed else tiles
            return matrix.arranged(upright.reshape(-1, rows, width)).transpose(0, 2, 1)

        format = Format(Layout.BSR, (rows, width), block_by_columns=True)
        values = self.stored.converted((matrix, self.dtype), by_columns)
        return Argument(Operand(self.shape, self.dtype, format), (*matrix.csr, values))

    def in_groups(self, grouping: Grouping) -> Argument:
        """Return the `groups` layout, which has rows of equal length side by side."""
        format = _narrowest(Layout.GROUPS, self.shape[1])
        shape = _grouped_shape(grouping, self.shape[1])
        if self.prepared:
            *small, columns = self.prepared[1]
            first_rows, first_groups, starts, targets = map(self._layer_of, small)
            starts = self._among_layers(starts, columns.shape[-1] // grouping.group_size)
            sparse = self._as_narrow(shape, format, [first_groups, starts, columns])
            return sparse._replace(given=[first_rows, targets])

        def derive() -> Grouped:
            return _group(grouping, *self._by_panels(grouping.panel), format, "", self.layers)

        steps, first_groups, (first_rows, targets) = self._once(grouping, derive)
        ends = grouping.windows + 1
        first_groups = self._layer_part(first_groups, ends, ends)
        given = self._layer_part(first_rows, ends, ends), targets
        return self._argument(shape, format, steps, first_groups)._replace(given=given)

    def in_bitmap(self, passes: int) -> Argument:
        height, width = self.shape
        shape = math.ceil(height / STRIP_ROWS), passes, width, STRIP_ROWS
        if self.prepared:
            starts, words = map(self._layer_of, self.prepared[1])
            starts = self._among_layers(starts, self.prepared[0].capacity)
            return self._as_narrow(shape, Format(Layout.BITMAP), [starts, words])

        def derive() -> list[Array]:
            starts, *rest = index_ops.pack_bits(_with_order(self._matrix()), width)
            return [remarks.conversion(starts, f"{self.nse:,} entries to a bitmap"), *rest]

        *buffers, order = self._once(Layout.BITMAP, derive)
        return self._as_narrow(shape, Format(Layout.BITMAP), buffers, order)

    def _layer_of(self, stack: Array) -> Array:
        return self._layer_part(stack, 1, 1)

    def _among_layers(self, positions: Array, length: int) -> Array:
        """Shift a layer's positions to point into the stack's buffers, which then need no copy."""
        return positions if self.layer is None else positions + self.layer * length

    def _as_narrow(
        self, shape: Any, format: Format, buffers: list[Array], order: Array | None = None
    ) -> Argument:
        """Return an argument whose values keep the narrow dtype that they came in, if possible."""
        stored = self.stored
        if stored.narrow is not None:
            stored = dataclasses.replace(stored, values=stored.narrow)
        name = stored.values.dtype.name
        is_narrow = name in NARROW_VALUES and self.dtype == np.float32
        is_narrow &= name != "float16" or planner().machine.widens_halves

        def arranged(values: Array) -> Array:
            values = values if is_narrow else values.astype(self.dtype)
            return values if order is None else index_ops.take(values, order)

        format = dataclasses.replace(format, narrow_values=name if is_narrow else None)
        values = stored.converted((format, id(order), self.dtype), arranged)
        return Argument(Operand(shape, self.dtype, format), (*buffers, values))

    def in_bands(self, grouping: Grouping) -> Argument:
        """Return groups as `in_groups` does, with each group inside one band of columns."""
        format, text = Format(Layout.BANDS, coordinate_bits=16), "bands of 16-bit columns, "
        steps, first_groups, rows = self._once(
            (format, grouping), lambda: _group(grouping, self._matrix(), 1, format, text)
        )
        shape = _grouped_shape(grouping, BAND_WIDTH)
        return self._argument(shape, format, steps, first_groups)._replace(given=rows)

    def in_runs(self, runs: Runs, grouping: Grouping) -> Argument:
        """Return groups as `in_groups` does, with a run of places instead of each entry."""
        width = self.shape[1] + (RUN_LENGTH - 1) * runs.diagonal
        format = _narrowest(Layout.DIAGONALS if runs.diagonal else Layout.RUNS, width)

        def derive() -> Grouped:
            matrix = self.pattern.matrix(self.rows, self.columns)
            positions, columns, places = index_ops.find_runs(
                matrix.csr, self.shape[1], matrix.nse // runs.occupancy, diagonal=runs.diagonal
            )
            if matrix.order is not None:
                order = jnp.append(matrix.order, np.int32(-1))
                places = index_ops.take(order, places.reshape(-1)).reshape(places.shape)
            text = f"runs of {RUN_LENGTH} {'down diagonals' if runs.diagonal else 'along rows'}, "
            listed = Matrix((positions.size - 1, width), positions, columns)
            grouped = _group(grouping, listed, 1, format, text)
            order = grouped.steps.arranged(places).reshape(-1)
            return grouped._replace(steps=dataclasses.replace(grouped.steps, order=order))

        def with_gaps(values: Array) -> Array:
            # A gap is -0.0, so a stored zero loses its sign. No sum that starts at 0 can tell.
            values = values.astype(self.dtype)
            unsigned = jnp.where(values == 0, 0, values)
            return steps.arranged(jnp.pad(unsigned, (0, 1), constant_values=-0.0))

        steps, first_groups, rows = self._once((runs, grouping), derive)
        operand = Operand((*_grouped_shape(grouping, width), RUN_LENGTH), self.dtype, format)
        values = self.stored.converted((steps, self.dtype), with_gaps)
        return Argument(operand, (first_groups, *steps.csr, values), rows)

    def _once(self, layout: Hashable, derive: Callable[[], T]) -> T:
        keys = (id(self.pattern.key(axes)) for axes in (self.rows, self.columns))
        return self.pattern.entries.once((layout, self.layers, *keys), derive)

    def _by_panels(self, size: int) -> tuple[Matrix, int]:
        """Return a matrix with the panels of `size` columns stacked, and the number of panels.

        The matrix has all rows of the first panel, then all rows of the next, and so on.
        """
        pattern, (height, width) = self.pattern, self.shape
        if not size:
            return self._matrix(), 1
        panels, column = math.ceil(width / size), pattern.key(self.columns)
        row = index_ops.stack_panels(pattern.key(self.rows), column, height, size)
        if self.layer is not None:
            row += pattern.key([0]) * (panels * height)
        return pattern.compressed(row, column, (self.layers * panels * height, width)), panels


def _span(coordinates: Array) -> Array:
    """Return positions that make these coordinates a single row.

    The positions read the coordinates only so that both are kept together, and not made again.
    """
    return indices.count_up(2) * coordinates.size + 0 * coordinates[0]
