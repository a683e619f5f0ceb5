"""The runtime's direct solves, as traceable functions.

Each function takes a stack of square matrices in compressed rows, one below the other, and finds or
computes their factors. A Hermitian matrix must be positive definite, and is given by its lower
triangle.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..runtime.solves import library
from .custom_call import call_index_op

FACTORING = ("solve", "determinant", "inverse_at", "factor_at")


class Squares(NamedTuple):
    csr: Sequence[jax.Array]  # positions, coordinates and values
    size: int
    is_hermitian: bool = False

    @property
    def members(self) -> int:
        return (self.csr[0].size - 1) // self.size


def _call(
    name: str, a: Squares, more: Sequence[jax.Array], shape: tuple[int, ...], **flags: bool
) -> jax.Array:
    library()
    flags = (
        flags if name in ("substitute", "factor_at") else {"is_hermitian": a.is_hermitian, **flags}
    )
    return call_index_op(name, [*a.csr, *more], [(shape, a.csr[2].dtype)], size=a.size, **flags)[0]


def solve(a: Squares, right: jax.Array, *, is_transposed: bool, by_pardiso: bool) -> jax.Array:
    """Solve for `right`, of shape `[matrices, vectors, size]`.

    The answer is NaN for a matrix that cannot be factorised.
    """
    return _call(
        "solve", a, [right], right.shape, is_transposed=is_transposed, by_pardiso=by_pardiso
    )


def determinant(a: Squares) -> jax.Array:
    """Return the sign and the log of the absolute value of each determinant, as `[matrices, 2]`."""
    return _call("determinant", a, [], (a.members, 2))


def inverse_at(a: Squares, positions: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Sample the inverse at a pattern. This is fast at the entries of the matrix's transpose."""
    return _call("inverse_at", a, [positions, coordinates], coordinates.shape)


def substitute(a: Squares, right: jax.Array, *, is_lower: bool) -> jax.Array:
    """Solve as `solve` does, for a triangle whose rows are sorted and all store their diagonal."""
    return _call("substitute", a, [right], right.shape, is_lower=is_lower)


def _of_patterns(name: str, buffers: Sequence[jax.Array], length: int, size: int) -> jax.Array:
    library()
    return call_index_op(name, buffers, [((length,), np.int32)], size=size)[0]


def widest_levels(csr: Sequence[jax.Array], size: int) -> jax.Array:
    """Return the most vertices at one distance from a corner of each symmetric pattern's graph."""
    return _of_patterns("widest_level", csr, (csr[0].size - 1) // size, size)


def count_factor(csr: Sequence[jax.Array], size: int) -> jax.Array:
    """Count the entries in each column of the Cholesky factors of lower triangles.

    The matrices are not reordered.
    """
    return _of_patterns("count_factor", csr, csr[0].size - 1, size)


def list_factor(csr: Sequence[jax.Array], size: int, positions: jax.Array, nse: int) -> jax.Array:
    """Return the rows of the Cholesky factors' entries, column by column.

    A column for which `positions` leaves too little room is cut short.
    """
    return _of_patterns("list_factor", [*csr, positions], nse, size)


def factor_at(a: Squares, positions: jax.Array, rows: jax.Array) -> jax.Array:
    """Return the Cholesky factors' values, which are NaN unless a matrix is positive definite."""
    return _call("factor_at", a, [positions, rows], rows.shape)
