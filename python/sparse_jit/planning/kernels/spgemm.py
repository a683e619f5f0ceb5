"""Products of two sparse operands: as a new pattern, at a mask's entries, or dense."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from sparse_jit_passes.support.attributes import LoopOptions, Result

from ...backend import index_ops, targets
from ...backend.targets import portably
from ..costs import cycles, thresholds
from ..patterns import Axes, Matrix, Pattern, Stored
from ..state import Array, Shape, branch, checks, counts, deepest, indices, inspecting
from . import joins, long_sums, portable, record
from .arguments import Argument
from .layouts import SparseSide

# Batch axes count among the rows of both operands, and among the columns of the left one.
Sides = tuple[SparseSide, SparseSide]


class _Numbering(NamedTuple):
    """Small numbers for the coordinates of some patterns: see `joins.shared_keys`."""

    keys: list[Array]
    extent: int
    is_plain: bool  # The keys are simply the linearized coordinates.

    @classmethod
    def of(cls, *parts: Pattern) -> _Numbering:
        return cls(*joins.shared_keys(*parts), joins.afford_dense_keys(parts))

    @property
    def second(self) -> _Numbering:
        """Return the numbering of the second of the numbered patterns."""
        return self._replace(keys=self.keys[1:])

    def coords(self, source: Pattern, keys: Array) -> list[Array]:
        """Return the coordinates that `keys` stand for in `source`, the first numbered pattern."""
        if self.is_plain:
            return indices.delinearize(keys, source.shape)
        where = indices.masked(self.keys[0], source.valid, self.extent)
        return [indices.take(indices.place(c, where, self.extent), keys) for c in source.coords]


def _matrix(
    pattern: Pattern, axes: Sequence[Axes], rows: _Numbering, columns: _Numbering
) -> Matrix:
    if rows.is_plain and columns.is_plain:
        return pattern.matrix(*axes)
    return pattern.compressed(rows.keys[0], columns.keys[0], (rows.extent, columns.extent))


def _matrices(sides: Sides, rows: _Numbering, columns: _Numbering) -> list[Matrix]:
    left, right = sides
    inner = _Numbering.of(left.pattern.project(left.columns), right.pattern.project(right.rows))
    first = _matrix(left.pattern, (left.rows, left.columns), rows, inner)
    return [first, _matrix(right.pattern, (right.rows, right.columns), inner.second, columns)]


def _outer_axes(left: SparseSide, right: SparseSide) -> tuple[Pattern, Pattern]:
    return left.pattern.project(left.rows), right.pattern.project(right.columns)


def _inspecting(sides: Sides, *more: Pattern) -> Any:
    patterns = [*(side.pattern for side in sides), *more]
    extents = (extent for pattern in patterns for extent in pattern.shape)
    return inspecting(deepest(*(pattern.scope for pattern in patterns)), *extents)


def _values(sides: Sides, matrices: Sequence[Matrix]) -> list[Array]:
    return [side.stored.arranged(x, side.dtype) for side, x in zip(sides, matrices, strict=True)]


def _by_rows(
    factors: Sequence[Matrix],
    values: Sequence[Array],
    shape: Shape,
    extra: float = 0,
    **fields: Any,
) -> Array:
    """Multiply two matrices row by row, or only their patterns if there are no `values`.

    `extra` is any work, in cycles, besides that on the terms.
    """
    (left, right), is_wide = (
        factors,
        bool(values) and long_sums.may_be_long(factors, values[0].dtype),
    )
    work = cycles.row_by_row(counts.likely(left.nse), counts.likely(right.nse), right.shape[0])
    arguments = map(Argument.sparse, factors, values) if values else map(Argument.pattern, factors)
    result: Array = record.reduce(
        "ij,jm->im", list(arguments), shape, work + extra, options=LoopOptions(wide=is_wide),
        reason="each row adds up rows of the right operand", **fields,
    )  # fmt: skip
    return result


@portably(portable.product_pattern)
def _pattern(left: Matrix, right: Matrix, bound: int, is_cached: bool) -> Matrix:
    """Return the pattern of `left @ right`.

    One pass counts each row's entries, and a second pass lists them.
    """
    shape, given = (left.shape[0], right.shape[1]), left.nse + right.nse
    lengths = _by_rows([left, right], [], shape[:1], result=Result.COUNT)
    _, total = index_ops.offsets(lengths, 0)
    capacity, check = checks.reserve(lambda _: total, bound, given, is_cached=is_cached)
    positions, _ = index_ops.offsets(lengths + check, capacity)
    unsorted = _by_rows([left, right], [], (capacity,), given=[positions], result=Result.FILL)
    return Matrix(shape, positions, index_ops.sort_rows(positions, unsorted), is_cleared=True)


def _at_entries(wanted: Matrix, factors: Sequence[Matrix], values: Sequence[Array]) -> Array:
    """Return the product of two matrices at each entry of `wanted`, a whole row at a time."""
    return _by_rows(factors, values, (wanted.nse,), given=wanted.csr, result=Result.VALUES)


def entries(sides: Sides, bound: int) -> Stored:
    """List the product's entries.

    The result has the left operand's row axes, and then the right operand's column axes.
    """
    left, right = _outer_axes(*sides)
    with _inspecting(sides):
        rows, columns, shape = _Numbering.of(left), _Numbering.of(right), left.shape + right.shape
        matrices = _matrices(sides, rows, columns)
        cached = left.cached and right.cached
        result = _pattern(matrices[0], matrices[1], bound, cached)
        pattern = Pattern.of_matrix(result, cached=cached)
        if shape != result.shape or not (rows.is_plain and columns.is_plain) or len(left.axes) != 1:
            coords = rows.coords(left, pattern.coords[0]) + columns.coords(right, pattern.coords[1])
            pattern = pattern.renamed(coords, shape, unique=True, ordered=True)
    return Stored.here(pattern, _at_entries(result, matrices, _values(sides, matrices)))


def dense(sides: Sides) -> Array:
    with _inspecting(sides):
        outer = _outer_axes(*sides)
        plain = (_Numbering([x.key(range(len(x.axes)))], math.prod(x.shape), True) for x in outer)
        matrices = _matrices(sides, *plain)
    shape = matrices[0].shape[0], matrices[1].shape[1]
    return _by_rows(matrices, _values(sides, matrices), shape, cycles.clearing(math.prod(shape)))


def at(sides: Sides, mask: Pattern, *axes: Axes) -> Array:
    """Sample the product at `mask`. `axes` are the mask's row axes and its column axes."""
    with _inspecting(sides, mask):
        rows, columns = map(_Numbering.of, _outer_axes(*sides), map(mask.project, axes))
        left, right = matrices = _matrices(sides, rows, columns)
        wanted = _matrix(mask, axes, rows.second, columns.second)
    operands = wanted, matrices, _values(sides, matrices)
    by_rows = partial(_at_entries, *operands)
    most_terms = counts.most(left.nse) * min(map(counts.most, (right.nse, right.shape[1])))
    if most_terms <= thresholds.FEW_TERMS or targets.current().is_portable:
        values = by_rows()
    else:
        with _inspecting(sides, mask):
            is_expensive = _rows_are_expensive(wanted, left, right)
        values = lax.cond(is_expensive, partial(_by_inner_products, *operands), by_rows)
    return wanted.restored(values, deepest(mask.scope, *(side.pattern.scope for side in sides)))


def _rows_are_expensive(wanted: Matrix, left: Matrix, right: Matrix) -> Array:
    """Tell whether whole rows of the product take far more terms than the wanted entries do."""
    in_mask, in_left, in_right = (x.lengths().astype(np.float32) for x in (wanted, left, right))
    by_rows = indices.masked(indices.take(in_right, left.coordinates), left.valid()).sum()
    blank = lax.full((right.shape[1],), 0, np.float32)
    in_column = blank.at[right.coordinates].add(right.valid().astype(np.float32))
    merges = indices.masked(indices.take(in_column, wanted.coordinates), wanted.valid()).sum()
    merges += (in_mask * in_left).sum()
    entries = sum(x.positions[-1].astype(np.float32) for x in (wanted, left, right))
    is_expensive: Array = by_rows > cycles.by_inner_products(merges, entries)
    return is_expensive


@branch
def _by_inner_products(
    wanted: Matrix, matrices: Sequence[Matrix], values: Sequence[Array]
) -> Array:
    """Merge a row with a column for each wanted entry.

    The sorts that this needs run only if this branch is chosen.
    """

    def in_sorted_rows(matrix: Matrix, values: Array, axes: Axes) -> Argument:
        pattern = Pattern.listing((matrix.rows(), matrix.coordinates), matrix.shape, matrix.valid())
        stored = Stored.here(pattern.project(axes), values).canonical()
        return Argument.sparse(stored.pattern.matrix([0], [1]), stored.values)

    operands = list(map(in_sorted_rows, matrices, values, ((0, 1), (1, 0))))

    def merged(*values: Array) -> Array:
        typed = map(Argument.with_values, operands, values)
        arguments = [Argument.pattern(wanted, values[0].dtype), *typed]
        work = cycles.inner_products(counts.likely(wanted.nse))
        return record.reduce("ij,ik,jk->ij", arguments, [wanted.nse], work, result=Result.SAMPLED)

    sorted_values = [operand.buffers[-1] for operand in operands]
    is_long = long_sums.may_be_long(matrices, sorted_values[0].dtype)
    return long_sums.widened(merged, *sorted_values) if is_long else merged(*sorted_values)
