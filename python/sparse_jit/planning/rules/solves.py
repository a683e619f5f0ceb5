"""Rules for linear algebra: the recognised primitives, and JAX's separate steps."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import settings
from ...backend import targets
from ..costs import thresholds
from ..linalg.primitives import inverse_p, slogdet_p, solve_p, widest_level_p
from ..linalg.routine import ROUTINES, Checked, Routine, batched, kind_of
from ..solves.factorization import Factorization, is_factorable, substituted, widest_levels
from ..state import checks, planner, remarks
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


@rule(Family.SOLVES, inverse_p.name)
def _inverse(step: Step, matrix: Value, *dense_factors: Value) -> Value | None:
    return (
        Factorization(matrix, step.params["is_hermitian"]).inverse()
        if is_factorable(matrix)
        else None
    )


@rule(Family.SOLVES, widest_level_p.name)
def _widest_level(step: Step, matrix: Value) -> Value | None:
    return Dense(widest_levels(matrix)) if is_factorable(matrix) else None


@rule(Family.SOLVES, "cholesky")
def _cholesky(step: Step, matrix: Value) -> Value | None:
    """Keep the factor lazy, since a whole solve uses factors in a better order instead."""
    if not is_factorable(matrix):
        return None
    is_small = matrix.fits and math.prod(matrix.shape[-2:]) <= thresholds.MOST_BY_DENSE_ROUTINE
    if is_small or targets.current().is_portable:
        return step.lazy([matrix])
    return Factorization(matrix, is_hermitian=True).in_given_order(step.builder([matrix]))


@rule(Family.SOLVES, "lu", "lu_pivots_to_permutation")
def _dense_factors(step: Step, operand: Value) -> list[Lazy] | None:
    """Keep the dense factors of a sparse matrix lazy, since a whole solve does not read them."""
    is_needed = (
        operand.is_buffer if step.name == "lu_pivots_to_permutation" else not is_factorable(operand)
    )
    return None if is_needed else step.lazily_dense([operand])


@rule(Family.SOLVES, "eigh", "svd", "qr", "geqrf", "ormqr")
def _dense_decomposition(step: Step, *operands: Value) -> list[Lazy] | None:
    """Keep a decomposition lazy. Its replacement does not read it, and no gradient may save it."""
    return None if operands[0].is_buffer else step.lazily_dense(operands)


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


@functools.lru_cache
def _iteration(routine: Routine, avals: Any, params: Any, context: Any) -> tuple[Any, Any]:
    """Trace a routine's iteration once for all rounds, since loops are told apart by identity."""
    function = functools.partial(batched(routine.iterative), **dict(params))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        program, results = jax.make_jaxpr(function, return_shape=True)(*avals)
    return program, jax.tree.structure(results)


@rule(Family.SOLVES, *ROUTINES)
def _routine(step: Step, matrix: Value, *others: Value) -> list[Value] | None:
    routine, has_entries = ROUTINES[step.name], matrix.is_sparse and matrix.has_zero_fill
    can_factor = has_entries and not targets.current().is_portable
    is_operator = matrix.is_sparse or not (matrix.fits or matrix.is_buffer)
    if not is_operator or not routine.suits(can_factor, matrix, *others, **step.params):
        planner().declined.add(kind_of(matrix))
        return None
    planner().iterated.add(kind_of(matrix))
    avals = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (matrix, *others))
    params = *step.params.items(), ("can_factor", can_factor), ("fits", matrix.fits)
    program, tree = _iteration(routine, avals, params, (str(step.site), settings.is_x64()))
    inside = dataclasses.replace(step.site, least_side=min(matrix.shape[-2:]))
    results = tree.unflatten(step.interpreter(program, [matrix, *others], inside))
    return [_checked(step, routine, *x) if isinstance(x, Checked) else x for x in results]


def _checked(step: Step, routine: Routine, result: Any, has_failed: Any) -> Value:
    failures = has_failed.dense().sum(dtype=jnp.int32)
    passed = checks.at_most(failures, 0, f"sparse_jit: {step.site.call} {routine.failure}") == 0
    array = jnp.where(passed, result.dense(), jnp.nan)
    return Dense(
        remarks.note(array, f"{step.site} runs {routine.method}.") if routine.method else array
    )
