"""Reducing the entries of each row of a matrix."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp

from sparse_jit_passes.support.attributes import LoopOptions

from ...backend.index_ops import MOST_ENTRIES
from ...backend.kernel import Operand
from ..costs import tiles
from ..patterns import Matrix
from ..state import Array, counts, indices, planner
from . import record
from .arguments import Argument
from .monoid import SUM, Monoid


def reduce_rows(monoid: Monoid, matrix: Matrix, values: Array) -> Array:
    """Reduce the stored entries of each row, and ignore the gaps."""
    # The coordinates are not read, so one kernel serves every width.
    sparse = Argument.sparse(dataclasses.replace(matrix, shape=(matrix.shape[0], 2)), values)
    result: Array = record.reduce(
        "ij->i", [sparse], matrix.shape[:1], 2 * counts.likely(matrix.nse), monoid=monoid,
        stored_only=True, options=LoopOptions(block=monoid.block(values.dtype)),
    )  # fmt: skip
    return result


def reduce_vectors(monoid: Monoid, matrix: Matrix, vectors: Array) -> Array:
    """Reduce rows as `reduce_rows` does, where each entry holds a vector.

    `vectors` has a row for each entry, in the order of the pattern.
    """
    nse, length = vectors.shape
    if length == 1 or nse == 1:
        return jnp.stack([reduce_rows(monoid, matrix, matrix.arranged(x)) for x in vectors.T], 1)
    picks = with_entries_as_columns(matrix)
    return _of_picked(monoid, Argument.pattern(picks, vectors.dtype), picks, vectors)


def with_entries_as_columns(matrix: Matrix) -> Matrix:
    """Return a matrix with the same rows, in which each entry's column is that entry's number."""
    shape = matrix.shape[0], min(counts.most(matrix.nse), MOST_ENTRIES)
    return Matrix(shape, matrix.positions, matrix.entries())


def weighted_sums(matrix: Matrix, weights: Array, table: Array) -> Array:
    """Multiply a matrix in compressed rows by `table`, which may have a counted number of rows."""
    if table.shape[1] == 1 or matrix.shape[1] == 1:
        terms = weights[:, None] * indices.take(table, matrix.coordinates)
        return jnp.stack([reduce_rows(SUM, matrix, x) for x in terms.T], 1)
    return _of_picked(SUM, Argument.sparse(matrix, weights), matrix, table)


def _of_picked(monoid: Monoid, sparse: Argument, picks: Matrix, table: Array) -> Array:
    """Reduce, for each row of `picks`, the rows of `table` that its columns pick."""
    (height, width), length, dtype = picks.shape, table.shape[1], table.dtype
    options = LoopOptions(
        tiles.tile_width(planner().machine, length, dtype.itemsize, 2),
        prefetch=tiles.prefetch_distance(
            planner().machine, counts.likely(table.size) * dtype.itemsize
        ),
        block=monoid.block(dtype),
    )
    arguments = [sparse, Argument(Operand((width, length), dtype), (table,))]
    result: Array = record.reduce(
        "ij,jn->in", arguments, (height, length), counts.likely(picks.nse) * length, monoid=monoid,
        stored_only=True, options=options,
    )  # fmt: skip
    return result
