"""Solves and determinants, once they have been recognised, and the steps that JAX makes of them."""

from __future__ import annotations

from jax import lax

from ..recognition.operations import slogdet_p, solve_p
from ..solves.factorization import Factorization, is_factorable, substituted
from ..values import Dense, Lazy, Value, broadcasts, maps
from .table import Family, Step, rule


@rule(Family.SOLVES, solve_p.name)
def _solve(step: Step, right: Value, matrix: Value, *dense_factors: Value) -> Value | None:
    if not is_factorable(matrix):
        return None
    factorization = Factorization(matrix, step.params["is_hermitian"])
    return factorization.solved(right, step.params["axes"], step.params["transposed"])


@rule(Family.SOLVES, slogdet_p.name)
def _slogdet(step: Step, matrix: Value, *dense_factors: Value) -> list[Value] | None:
    if not is_factorable(matrix):
        return None
    return list(map(Dense, Factorization(matrix, step.params["is_hermitian"]).slogdet()))


@rule(Family.SOLVES, "lu", "cholesky", "lu_pivots_to_permutation")
def _dense_factors(step: Step, operand: Value) -> list[Lazy] | None:
    """A whole solve does not read those of a sparse matrix."""
    is_needed = (
        operand.is_buffer if step.name == "lu_pivots_to_permutation" else not is_factorable(operand)
    )
    return None if is_needed else step.lazily_dense([operand])


@rule(Family.SOLVES, "triangular_solve")
def _triangular_solve(step: Step, matrix: Value, right: Value) -> Value | None:
    params, (*batch, row, column) = step.params, range(matrix.ndim)
    lower, unit, conjugates = params["lower"], params["unit_diagonal"], params["conjugate_a"]
    transposes = params["transpose_a"] == params["left_side"]
    along = row if params["left_side"] else column
    if not is_factorable(matrix):
        return None if matrix.is_buffer else step.lazy([matrix, right])
    if conjugates and matrix.dtype.kind == "c":
        conjugate = maps.Op(lax.conj_p, (("input_dtype", matrix.dtype),))
        matrix = maps.apply(conjugate, [matrix], matrix.dtype)
    if transposes:
        matrix, lower = broadcasts.transpose(matrix, (*batch, column, row)), not lower
    return substituted(matrix, right, (*batch, along), lower=lower, unit=unit)
