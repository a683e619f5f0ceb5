"""How the matrix of a Cholesky factorisation is differentiated, to agree with JAX's own rule."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import settings
from ..costs import thresholds
from ..linalg.vectors import hermitian
from ..state import Array
from .meanings import Node


def as_differentiated(
    operand: Node, matrix: Array, max_dense_bytes: int
) -> tuple[Array, Array | None]:
    """Return the matrix to differentiate for a determinant, and the one for solves.

    The second is None if JAX's rule must differentiate the solves.
    """
    if is_symmetrized(operand):
        return matrix, matrix
    lower = _read_by_triangle(matrix)
    if _derivative_reads_a_triangle():
        return lower, lower
    # Only dense algebra gives the older derivative of a solve. A large matrix gets the true one.
    is_small = matrix.size <= thresholds.MOST_BY_DENSE_RULE and matrix.nbytes <= max_dense_bytes
    return matrix, None if is_small else lower


@functools.cache
def _derivative_reads_a_triangle() -> bool:
    """Tell whether JAX's derivative of `cholesky` reads only the lower triangle, like the factor.

    The derivative in jax 0.10 assumes a Hermitian tangent. For any other tangent, its result
    depends on the factor's order.
    """
    factor = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    matrix, above = np.array([[[2, 1], [1, 2]], [[0, 1], [0, 0]]], np.float32)
    derivative = jax.jit(lambda: jax.jvp(factor, (matrix,), (above,))[1])
    return not settings.isolated(lambda: np.any(np.asarray(derivative())))


@jax.custom_jvp
def _read_by_triangle(matrix: Any) -> Any:
    """Return the matrix, with a derivative that mirrors the tangent's lower triangle."""
    return matrix


@_read_by_triangle.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return _read_by_triangle(*primals), hermitian(*tangents)


def is_symmetrized(node: Node) -> bool:
    """Tell whether the node is a matrix plus its adjoint, perhaps halved."""
    if node.origin and node.origin.name == "div" and node.origin.operands[1].number() == 2:
        node = node.origin.operands[0]
    if node.origin is None or node.origin.name != "add":
        return False
    (matrix, mirror), (*batch, row, column) = node.origin.operands, range(len(node.shape))
    if jnp.iscomplexobj(node.array):
        if mirror.origin is None or mirror.origin.name != "conj":
            return False
        mirror = mirror.origin.operands[0]
    origin = mirror.origin
    is_transposed = origin is not None and origin.params.get("permutation") == (*batch, column, row)
    return is_transposed and origin is not None and origin.operands[0] is matrix
