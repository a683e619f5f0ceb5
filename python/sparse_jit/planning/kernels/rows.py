"""Reducing the entries of each row of a matrix."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp

from sparse_jit_passes.support.attributes import LoopOptions

from ...backend.index_ops import MOST_ENTRIES
from ...backend.kernel import Operand
from ..costs import tiles
from ..patterns import Matrix
from ..state import Array, counts, planner
from . import record
from .arguments import Argument
from .monoid import Monoid


def reduce_rows(monoid: Monoid, matrix: Matrix, values: Array) -> Array:
    """Of the stored entries alone."""
    # The coordinates are not read, so one kernel serves every width.
    sparse = Argument.sparse(dataclasses.replace(matrix, shape=(matrix.shape[0], 2)), values)
    result: Array = record.reduce(
        "ij->i", [sparse], matrix.shape[:1], 2 * counts.likely(matrix.nse), monoid=monoid,
        stored_only=True, options=LoopOptions(block=monoid.block(values.dtype)),
    )  # fmt: skip
    return result


def reduce_vectors(monoid: Monoid, matrix: Matrix, vectors: Array) -> Array:
    """As `reduce_rows`, with a row of `vectors` for each entry, in the order of the pattern."""
    (nse, length), dtype, machine = vectors.shape, vectors.dtype, planner().machine
    if length == 1 or nse == 1:
        return jnp.stack([reduce_rows(monoid, matrix, matrix.arranged(x)) for x in vectors.T], 1)
    most, size = min(counts.most(nse), MOST_ENTRIES), counts.likely(vectors.size)
    picks = Matrix((matrix.shape[0], most), matrix.positions, matrix.entries())
    options = LoopOptions(
        tiles.tile_width(machine, length, dtype.itemsize, 2),
        prefetch=tiles.prefetch_distance(machine, size * dtype.itemsize),
        block=monoid.block(dtype),
    )
    arguments = [
        Argument.pattern(picks, dtype),
        Argument(Operand((most, length), dtype), (vectors,)),
    ]
    result: Array = record.reduce(
        "ij,jn->in", arguments, (matrix.shape[0], length), size, monoid=monoid, stored_only=True,
        options=options,
    )  # fmt: skip
    return result
