"""Factorisations, and the solves and determinants that JAX makes of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from ..solves import parts
from ..solves.factorization import Factorization, is_factorable, substituted
from ..solves.parts import Meaning, Part, Role, Substitution
from ..state.jaxprs import equations, is_jaxs
from ..values import Dense, Value, broadcasts, maps
from .table import Family, Step, rule


@rule(Family.SOLVES, "lu", "cholesky")
def _factor(step: Step, matrix: Value) -> list[Value] | None:
    if not is_factorable(matrix) or matrix.shape[-1] == 1:
        return None
    own, results = Factorization(matrix, step.name == "cholesky"), list[Value]()
    for role, dense in zip(parts.LU_RESULTS, step.lazily_dense([matrix]), strict=False):
        axes = tuple(axis for axis, size in enumerate(dense.shape) if size > 1)
        results.append(Part(dense, Meaning(own, role, axes), [matrix], dense.dense))
    return results


@rule(Family.SOLVES, "lu_pivots_to_permutation")
def _permutation(step: Step, pivots: Value) -> Value | None:
    if not (meaning := parts.meaning_of(pivots)) or step.aval.shape != pivots.shape:
        return None
    if meaning.role != Role.PIVOTS or meaning.axes[-1] != pivots.ndim - 1:
        return None
    permutation = dataclasses.replace(meaning, role=Role.PERMUTATION)
    return Part(step.aval, permutation, [pivots], step.builder([pivots]))


@rule(Family.SOLVES, "triangular_solve")
def _triangular_solve(step: Step, matrix: Value, right: Value) -> Value | None:
    params, (*batch, row, column) = step.params, range(matrix.ndim)
    lower, unit, conjugates = params["lower"], params["unit_diagonal"], params["conjugate_a"]
    transposes = params["transpose_a"] == params["left_side"]
    along = row if params["left_side"] else column
    factors = parts.meaning_of(matrix)
    if factors and factors.role == Role.FACTORS and set(factors.axes[-2:]) == {row, column}:
        is_turned = factors.axes[-1] == row
        taken = Substitution(lower != is_turned, unit, transposes != is_turned)
        factors = dataclasses.replace(factors, conjugated=(factors.conjugated[0] != conjugates,))
        (dense,) = step.lazily_dense([matrix, right])
        return parts.after(taken, factors, right, (*factors.axes[:-2], along), dense)
    if not is_factorable(matrix):
        return None
    if conjugates and matrix.dtype.kind == "c":
        conjugate = maps.Op(lax.conj_p, (("input_dtype", matrix.dtype),))
        matrix = maps.apply(conjugate, [matrix], matrix.dtype)
    if transposes:
        matrix, lower = broadcasts.transpose(matrix, (*batch, column, row)), not lower
    return substituted(matrix, right, (*batch, along), lower=lower, unit=unit)


def log_determinant(step: Step, body: Any, operands: Sequence[Value]) -> list[Value] | None:
    """If the step calls `slogdet`. Its steps count swaps and signs, which depend on the order."""
    jaxpr = getattr(body, "jaxpr", body)
    if not is_jaxs(jaxpr, "slogdet", "_slogdet_lu") or len(operands) != 1 or not step.avals:
        return None
    first = next(x for x in equations(jaxpr) if not list(jaxprs_in_params(x.params)))
    if first.primitive.name != "lu" or not is_factorable(operands[0]):  # `vmap` may move axes first
        return None
    # A transform may drop a result or add others.
    used = [_primitives_behind(jaxpr, n) for n in range(len(step.avals))]
    are_scalars = all(x.shape == operands[0].shape[:-2] and x.dtype != bool for x in step.avals)
    if not are_scalars or not all("lu" in x and "triangular_solve" not in x for x in used):
        return None
    sign, logarithm = Factorization(operands[0], is_hermitian=False).slogdet()
    return [Dense(logarithm if "log" in names else sign) for names in used]


def _primitives_behind(jaxpr: Any, result: int) -> set[str]:
    live, _ = partial_eval.dce_jaxpr(jaxpr, [n == result for n in range(len(jaxpr.outvars))])
    return {each.primitive.name for each in equations(live)}
