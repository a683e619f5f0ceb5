"""Products of two sparse operands: as a new pattern, at a mask's entries, or dense."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from jax import lax

from ...backend import index_ops, targets
from ..costs import thresholds
from ..patterns import Axes, Matrix, Pattern, Stored
from ..state import Array, deepest, indices, inspecting, planner
from . import families, joins
from .families import Argument


@dataclasses.dataclass(frozen=True)
class Side:
    """A pattern, with the axes that become a matrix's rows and those that become its columns."""

    pattern: Pattern
    rows: Axes
    columns: Axes

    def part(self, which: int) -> Pattern:
        return self.pattern.project((self.rows, self.columns)[which])


@dataclasses.dataclass(frozen=True)
class _Numbering:
    """Small numbers for the coordinates of some patterns: see `joins.shared_keys`."""

    keys: list[Array]
    extent: int
    is_plain: bool  # they are the coordinates, linearized

    @classmethod
    def of(cls, *parts: Pattern) -> _Numbering:
        return cls(*joins.shared_keys(*parts), joins.afford_dense_keys(parts))

    def coords(self, source: Pattern, keys: Array) -> list[Array]:
        """Those of `source`, the first of the numbered patterns, that `keys` stand for."""
        if self.is_plain:
            return indices.delinearize(keys, source.shape)
        where = indices.masked(self.keys[0], source.valid, self.extent)
        return [indices.take(indices.place(c, where, self.extent), keys) for c in source.coords]


def _matrix(side: Side, rows: _Numbering, row: int, columns: _Numbering, column: int) -> Matrix:
    keys = rows.keys[row], columns.keys[column]
    if rows.is_plain and columns.is_plain:
        return side.pattern.matrix(side.rows, side.columns)
    return side.pattern.compressed(*keys, (rows.extent, columns.extent))


class Product:
    """`left @ right`. Batch axes count among the rows of both, and among the columns of `left`."""

    def __init__(
        self, left: Stored, left_side: Side, right: Stored, right_side: Side, dtype: Any
    ) -> None:
        self.stored, self.sides, self.dtype = (left, right), (left_side, right_side), dtype

    def _inspecting(self, *more: Pattern) -> Any:
        patterns = [*(side.pattern for side in self.sides), *more]
        extents = [extent for pattern in patterns for extent in pattern.shape]
        return inspecting(deepest(*(pattern.scope for pattern in patterns)), *extents)

    def _matrices(self, rows: _Numbering, columns: _Numbering) -> tuple[Matrix, Matrix]:
        left, right = self.sides
        inner = _Numbering.of(left.part(1), right.part(0))
        return _matrix(left, rows, 0, inner, 0), _matrix(right, inner, 1, columns, 0)

    def _arguments(self, matrices: tuple[Matrix, Matrix]) -> list[Argument]:
        pairs = zip(self.stored, matrices, strict=True)
        return [Argument.sparse(m, stored.arranged(m, self.dtype)) for stored, m in pairs]

    def entries(self, bound: int) -> Stored:
        """With the axes of the rows of `left`, and then those of the columns of `right`."""
        sources = self.sides[0].part(0), self.sides[1].part(1)
        with self._inspecting():
            rows, columns = map(_Numbering.of, sources)
            matrices = self._matrices(rows, columns)
            result = families.product_pattern(*matrices, bound)
            cached = all(source.entries.cached for source in sources)
            pattern = Pattern.of_matrix(result, cached=cached)
            shape = sources[0].shape + sources[1].shape
            if (
                shape != result.shape
                or not (rows.is_plain and columns.is_plain)
                or len(sources[0].shape) != 1
            ):
                row, column = pattern.coords
                coords = rows.coords(sources[0], row) + columns.coords(sources[1], column)
                pattern = pattern.renamed(coords, shape, unique=True, ordered=True)
        left, right = self._arguments(matrices)
        values = families.product_values(result, left, right, families.product_work(*matrices))
        return Stored.here(pattern, values)

    def dense(self) -> Array:
        with self._inspecting():
            sources = self.sides[0].part(0), self.sides[1].part(1)
            rows, columns = (
                _Numbering([s.key(range(len(s.shape)))], math.prod(s.shape), True) for s in sources
            )
            matrices = self._matrices(rows, columns)
        left, right = self._arguments(matrices)
        return families.product_to_dense(left, right, families.product_work(*matrices))

    def at(self, mask: Side) -> Array:
        with self._inspecting(mask.pattern):
            rows = _Numbering.of(self.sides[0].part(0), mask.part(0))
            columns = _Numbering.of(self.sides[1].part(1), mask.part(1))
            matrices = self._matrices(rows, columns)
            wanted = _matrix(mask, rows, 1, columns, 1)
        left, right = self._arguments(matrices)
        work = families.product_work(*matrices)

        def by_rows() -> Array:
            return families.product_values(wanted, left, right, work)

        most_terms = matrices[0].nse * min(matrices[1].nse, matrices[1].shape[1])
        if most_terms <= thresholds.FEW_TERMS or targets.current().is_portable:
            values = by_rows()
        else:
            with self._inspecting(mask.pattern):
                is_dear = _rows_are_dear(wanted, *matrices)
            values = lax.cond(
                is_dear, lambda: _by_inner_products(wanted, matrices, left, right), by_rows
            )
        return wanted.restored(
            values, deepest(mask.pattern.scope, *(s.pattern.scope for s in self.sides))
        )


def _lengths(matrix: Matrix) -> Array:
    return (matrix.positions[1:] - matrix.positions[:-1]).astype(np.float32)


def _rows_are_dear(wanted: Matrix, left: Matrix, right: Matrix) -> Array:
    """Whether whole rows of the product take far more terms than the wanted entries do."""
    by_rows = indices.masked(indices.take(_lengths(right), left.coordinates), left.valid()).sum()
    in_column = lax.full((right.shape[1],), 0, np.float32)
    in_column = in_column.at[right.coordinates].add(right.valid().astype(np.float32))
    merges = indices.masked(indices.take(in_column, wanted.coordinates), wanted.valid()).sum()
    merges += (_lengths(wanted) * _lengths(left)).sum()
    return by_rows > 4 * merges + 50.0 * (wanted.nse + left.nse + right.nse)


def _by_inner_products(
    wanted: Matrix, matrices: tuple[Matrix, Matrix], left: Argument, right: Argument
) -> Array:
    """Merges a row with a column for each wanted entry. Its sorts run only if it is chosen."""
    with planner().nested(is_loop=False):
        sorted_operands = []
        for matrix, argument, axes in zip(matrices, (left, right), ((0, 1), (1, 0)), strict=True):
            coords = index_ops.expand(matrix.positions, matrix.nse), matrix.coordinates
            pattern = Pattern.listing(coords, matrix.shape, matrix.valid()).project(axes)
            stored = Stored.here(pattern, argument.buffers[-1]).canonical()
            sorted_operands.append(Argument.sparse(stored.pattern.matrix([0], [1]), stored.values))
        rows, columns = sorted_operands
        return families.masked_inner_products(wanted, rows, columns, work=20 * wanted.nse)
