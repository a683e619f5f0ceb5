"""A solve, a log-determinant and an inverse as primitives, with their derivatives.

JAX differentiates `lu` and `cholesky` by dense algebra, whereas these primitives need only one more
solve. Each takes a matrix and its dense factors, which are read only if the matrix is dense.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..patterns import Axes
from ..state import Array, indices
from .routine import Routine, is_zero, no_change
from .vectors import hermitian, power_of_two

# The parameter `axes` lists the right-hand side's axes for the matrix's batch, and then its rows.
solve_p = Primitive("sparse_solve")
slogdet_p = Primitive("sparse_slogdet")
slogdet_p.multiple_results = True
inverse_p = Primitive("sparse_inverse")
# This gives the size of the widest breadth-first level of a symmetric matrix's graph.
widest_level_p = Primitive("sparse_widest_level")


def dense_factors(matrix: Array, *, is_hermitian: bool) -> tuple[Array, ...]:
    constant = lax.stop_gradient(matrix)
    if is_hermitian:
        return (lax.linalg.cholesky(constant, symmetrize_input=False),)
    return tuple(lax.linalg.lu(constant))


def solved(matrix: Array, rows: Array, *, is_positive: bool = False) -> Array:
    """Solve with one matrix, for a vector or for each of some rows."""
    factors = dense_factors(matrix, is_hermitian=is_positive)
    params = {"axes": (rows.ndim - 1,), "is_hermitian": is_positive, "transposed": False}
    solution: Array = solve_p.bind(rows, matrix, *factors, **params)
    return solution


def by_vectors(right: Array, axes: Axes, solve: Callable[[Array], Array]) -> Array:
    """Apply a function of `[matrices, vectors, rows]` to a right-hand side of any shape."""
    order = [*axes[:-1], *indices.others(right.ndim, axes), axes[-1]]
    array, matrices = right.transpose(order), math.prod(indices.pick(right.shape, axes[:-1]))
    solved = solve(array.reshape(matrices, -1, array.shape[-1])).reshape(array.shape)
    return solved.transpose([order.index(axis) for axis in range(right.ndim)])


def _dense_solve(
    right: Array, matrix: Array, *factors: Array, axes: Axes, is_hermitian: bool, transposed: bool
) -> Array:
    size = matrix.shape[-1]
    triangles = factors[0].reshape(-1, size, size)

    def solve(vectors: Array) -> Array:
        if is_hermitian:
            lower = triangles.conj() if transposed else triangles
            return jax.scipy.linalg.cho_solve((lower, True), vectors.mT).mT
        pivots = factors[1].reshape(-1, size)
        return jax.scipy.linalg.lu_solve((triangles, pivots), vectors.mT, int(transposed)).mT

    return by_vectors(right, axes, solve)


def _dense_slogdet(matrix: Array, *factors: Array, is_hermitian: bool) -> list[Array]:
    diagonal = jnp.diagonal(factors[0], axis1=-2, axis2=-1)
    sign, logarithm = jnp.sign(diagonal).prod(-1), jnp.log(abs(diagonal)).sum(-1)
    if is_hermitian:
        return [sign, 2 * logarithm]
    swaps = (factors[1] != lax.broadcasted_iota(factors[1].dtype, diagonal.shape, sign.ndim)).sum(
        -1
    )
    is_singular = (diagonal == 0).any(-1)
    sign = jnp.where(swaps % 2, -sign, sign)
    return [jnp.where(is_singular, 0, sign), jnp.where(is_singular, -jnp.inf, logarithm)]


def _dense_inverse(matrix: Array, *factors: Array, is_hermitian: bool) -> Array:
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    params = {"is_hermitian": is_hermitian, "transposed": False}
    return _dense_solve(identity, matrix, *factors, axes=tuple(range(matrix.ndim - 1)), **params)


def _dense_inverse_change(matrix: Array, change: Array) -> list[Array]:
    inverse = jnp.linalg.inv(matrix)
    return [-inverse @ change @ inverse]


def _inverse_change(matrix: Array, change: Array, **_: Any) -> list[Array]:
    """Differentiate the inverse by a tiny imaginary step. Nothing cancels, so no digit is lost."""
    unit, size = (power_of_two(abs(x).max()) for x in (matrix, change))
    step = float(jnp.finfo(matrix.dtype).eps) ** 2
    moved = lax.complex(matrix / unit, change / size * step)
    inverse = inverse_p.bind(moved, *dense_factors(moved, is_hermitian=False), is_hermitian=False)
    return [inverse.imag / step * (size / unit) / unit]


def _are_real_and_sparse(can_factor: bool, matrix: Any, change: Any) -> bool:
    return can_factor and matrix.dtype.kind == "f" and bool(change.has_zero_fill or change.is_zero)


inverse_change = Routine(
    "inverse_change", _dense_inverse_change, _inverse_change, suits=_are_real_and_sparse
)
inverse_change.transpose(lambda matrix, cotangent: inverse_change(matrix.mT, cotangent)[0])


def _inverse_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, is_hermitian: bool) -> Any:
    inverse = inverse_p.bind(*primals, is_hermitian=is_hermitian)
    if is_zero(tangents[0]):
        return inverse, no_change(inverse)
    return inverse, inverse_change(
        hermitian(primals[0]) if is_hermitian else primals[0], tangents[0]
    )[0]


def _solve_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    (_, *square), (d_right, d_matrix, *_) = primals, tangents
    solution, (*batch, row) = solve_p.bind(*primals, **params), params["axes"]
    if not is_zero(d_matrix):
        labels, column = list(range(solution.ndim)), solution.ndim
        ends = [column, row] if params["transposed"] else [row, column]
        summed = indices.replaced(labels, row, column)
        change = jnp.einsum(
            d_matrix, [*batch, *ends], solution, summed, labels, precision="highest"
        )
        d_right = -change if is_zero(d_right) else d_right - change
    is_constant = is_zero(d_right)
    return solution, d_right if is_constant else solve_p.bind(d_right, *square, **params)


def _solve_transpose(cotangent: Any, right: Any, *square: Array, **params: Any) -> list[Any]:
    params["transposed"] = not params["transposed"]
    pulled = None if is_zero(cotangent) else solve_p.bind(cotangent, *square, **params)
    return [pulled, *[None] * len(square)]


def _slogdet_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    results = slogdet_p.bind(*primals, **params)
    changes = list(map(no_change, results))
    if not is_zero(d_matrix := tangents[0]):
        trace = (inverse_p.bind(*primals, **params).mT * d_matrix).sum((-2, -1))
        changes[1] = trace.real
        if jnp.iscomplexobj(trace) and not params["is_hermitian"]:
            changes[0] = (trace - trace.real) * results[0]
    return results, changes


def _leading(operands: Sequence[Array], places: Sequence[int | None], size: int) -> list[Array]:
    pairs = zip(operands, places, strict=True)
    return [lax.broadcast(x, [size]) if n is None else jnp.moveaxis(x, n, 0) for x, n in pairs]


def _batch_size(operands: Sequence[Array], places: Sequence[int | None]) -> int:
    return next(x.shape[n] for x, n in zip(operands, places, strict=True) if n is not None)


def _solve_batch(
    operands: Sequence[Array], places: Sequence[int | None], *, axes: Axes, **params: Any
) -> tuple[Array, int]:
    size, square = _batch_size(operands, places), operands[1:]
    (right,), axes = _leading(operands[:1], places[:1], size), tuple(axis + 1 for axis in axes)
    if size == 1:  # Recognition gives a matrix no axis of length one.
        square = [x[0] for x in _leading(square, places[1:], size)]
    elif any(place is not None for place in places[1:]):
        square, axes = _leading(square, places[1:], size), (0, *axes)
    return solve_p.bind(right, *square, axes=axes, **params), 0


def _batch(
    primitive: Primitive, operands: Sequence[Array], places: Sequence[int | None], **params: Any
) -> Any:
    results = primitive.bind(*_leading(operands, places, _batch_size(operands, places)), **params)
    return results, jax.tree.map(lambda _: 0, results)


def _stands_for(primitive: Primitive, dense: Callable[..., Any]) -> None:
    """Define the primitive's evaluation, type and lowering by the function `dense`."""

    def abstract(*avals: Any, **params: Any) -> Any:
        results = jax.make_jaxpr(lambda *xs: dense(*xs, **params))(*avals).out_avals
        return results if primitive.multiple_results else results[0]

    primitive.def_impl(dense)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(dense, primitive.multiple_results))


_stands_for(solve_p, _dense_solve)
_stands_for(slogdet_p, _dense_slogdet)
_stands_for(inverse_p, _dense_inverse)
_stands_for(widest_level_p, lambda x: jnp.full(x.shape[:-2], x.shape[-1], jnp.int32))
ad.primitive_jvps.update({solve_p: _solve_jvp, slogdet_p: _slogdet_jvp, inverse_p: _inverse_jvp})
ad.primitive_transposes[solve_p] = _solve_transpose
batching.primitive_batchers[solve_p] = _solve_batch
for each in (slogdet_p, inverse_p, widest_level_p):
    batching.primitive_batchers[each] = functools.partial(_batch, each)
