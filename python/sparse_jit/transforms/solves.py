"""Preparing a program's factorisations for differentiation.

JAX differentiates `lu` and `cholesky` themselves, by dense algebra. But it differentiates a whole
solve by one more solve. So each use of a factor becomes a whole solve with the matrix that it came
from. That costs nothing, since the runtime finds the same factors again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal

from ..planning.plan import without_dead_code
from ..planning.rules.loops import scan_counts
from ..planning.state.jaxprs import bind, equations, is_jaxs
from ..planning.state.signature import split

_FACTORING = ("lu", "cholesky")


class _Factor(NamedTuple):
    matrix: Any
    role: str  # "lu" or "pivots"; or what has become of a Cholesky factor, such as "upper"


def with_whole_solves(program: ClosedJaxpr) -> ClosedJaxpr:
    if not _factors(program.jaxpr):
        return program
    run = functools.partial(_run, program, known=[None] * len(program.in_avals))
    return without_dead_code(jax.make_jaxpr(lambda *xs: run(xs)[0])(*program.in_avals))


def _factors(jaxpr: Any) -> bool:
    return any(each.primitive.name in _FACTORING for each in equations(jaxpr))


def _run(
    program: ClosedJaxpr, arguments: Sequence[Any], known: Sequence[Any], in_loop: bool = False
) -> tuple[list[Any], list[Any]]:
    """Its results, and which of them are factors. `known` tells that of the arguments."""
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )
    factors = dict(zip(jaxpr.invars, known, strict=True))

    def read(atoms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = [
            (x.val, None) if isinstance(x, Literal) else (values[x], factors.get(x)) for x in atoms
        ]
        return [value for value, _ in pairs], [factor for _, factor in pairs]

    for equation in jaxpr.eqns:
        with source_info_util.user_context(equation.source_info.traceback):
            results, found = _step(equation, *read(equation.invars), in_loop)
        values.update(zip(equation.outvars, results, strict=True))
        factors.update(zip(equation.outvars, found, strict=False))
    return read(jaxpr.outvars)


def _step(
    equation: Any, operands: list[Any], known: list[Any], in_loop: bool
) -> tuple[list[Any], list[Any]]:
    name, params = equation.primitive.name, equation.params
    is_relevant = name in ("jit", "scan") and (any(known) or _factors(params["jaxpr"].jaxpr))
    if name == "scan" and is_relevant:
        return _scan(params, operands, known), []
    if name == "jit" and is_relevant:
        if solve := _whole_solve(params, operands, known):
            return [
                (jax.checkpoint(solve) if in_loop else solve)(known[0].matrix, operands[-1])
            ], []
        if (
            is_jaxs(params["jaxpr"], "solve", "_solve") and in_loop
        ):  # or each turn's factors are saved
            return jax.checkpoint(lambda *xs: bind(equation, xs))(*operands), []
        if not is_jaxs(params["jaxpr"], "solve", "_solve", "diagonal", "_diag"):
            return _run(params["jaxpr"], operands, known, in_loop)
    factor = next(filter(None, known), None)
    is_total = name == "reduce_sum" and params["axes"] == (0,) and operands[0].ndim == 1
    if is_total and factor and factor.role == "log":
        return [_half_log_determinant(factor.matrix).astype(operands[0].dtype)], []
    if name in _FACTORING:
        roles = ("lu", "pivots", "pivots") if name == "lu" else ("raw",)
        return bind(equation, operands), [_Factor(operands[0], role) for role in roles]
    role = _role_after(equation, factor.role, operands) if factor else None
    return bind(equation, operands), [factor._replace(role=role)] if factor and role else []


def _role_after(equation: Any, role: str, operands: list[Any]) -> str | None:
    name = equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name
    is_real = not jnp.iscomplexobj(operands[-1])
    if role == "raw":  # JAX clears the other triangle at once
        return "lower" if name == "select_n" else None
    if role == "diagonal":
        return {"log": "log", "abs": role, "real": role}.get(name)
    if role not in ("lower", "turned", "upper"):
        return role if name == "lu_pivots_to_permutation" else None
    if name in ("diagonal", "_diag") and equation.outvars[0].aval.shape == operands[0].shape[:-1]:
        return "diagonal"
    if name == "transpose" and operands[0].ndim == 2 and role == "lower":
        return "upper" if is_real else "turned"
    return "upper" if name == "conj" and role == "turned" else None


def _whole_solve(params: Any, operands: list[Any], known: list[Any]) -> Any:
    """A function of the matrix and the right-hand side."""
    jaxpr = params["jaxpr"].jaxpr
    if not is_jaxs(jaxpr, "_cho_solve", "_lu_solve") or not all([known[0], *known[:-1]]):
        return None
    names = [each.primitive.name for each in equations(jaxpr)]
    steps = [x for x in equations(jaxpr) if x.primitive.name == "triangular_solve"]
    matrix, right, result = known[0].matrix, operands[-1], jaxpr.outvars[0].aval
    is_derivative = len(steps) != 2 or len(jaxpr.outvars) != 1 or "dot_general" in names
    if is_derivative or matrix.ndim != 2 or right.ndim > 2 or right.dtype != matrix.dtype:
        return None
    if right.shape == matrix.shape and "transpose" in names:  # only the sizes tell the axes apart
        return None
    solve = _solver(known, steps[0].params, is_cholesky=params["name"] == "_cho_solve")
    given, wanted = (x.shape.index(len(matrix)) for x in (right, result))  # `vmap` moves them
    return solve and (lambda a, b: jnp.moveaxis(solve(a, jnp.moveaxis(b, given, 0)), 0, wanted))


def _solver(known: list[Any], first: Any, *, is_cholesky: bool) -> Any:
    """`first` has the parameters of the first substitution."""
    if is_cholesky:
        return (
            _positive_solve if known[0].role == ("lower" if first["lower"] else "upper") else None
        )
    if known[0].role != "lu" or len(known) != 3 or known[1].matrix is not known[0].matrix:
        return None
    turned = jnp.transpose if first["transpose_a"] else jnp.asarray
    flipped = jnp.conj if first["conjugate_a"] else jnp.asarray
    return lambda a, b: jnp.linalg.solve(flipped(turned(a)), b)


def _positive_solve(matrix: Any, right: Any) -> Any:
    """JAX's own `solve(assume_a="pos")` is differentiated as if a complex matrix were symmetric."""
    factor = lax.linalg.cholesky(lax.stop_gradient(matrix), symmetrize_input=False)
    solve = functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    return lax.custom_linear_solve(
        lambda x: matrix @ x, right, lambda _, b: solve(b), lambda _, b: solve(b.conj()).conj()
    )


@jax.custom_jvp
def _half_log_determinant(matrix: Any) -> Any:
    return jnp.log(jnp.diagonal(lax.linalg.cholesky(matrix, symmetrize_input=False)).real).sum()


@_half_log_determinant.defjvp
def _(primals: Any, tangents: Any) -> Any:
    change = _positive_solve(primals[0], tangents[0])
    return _half_log_determinant(primals[0]), jnp.trace(change).real / 2


def _scan(params: Any, operands: list[Any], known: list[Any]) -> list[Any]:
    constants, initial, sequences = split(operands, scan_counts(params, len(operands)))
    unknown = [None] * (len(operands) - len(constants))

    def turn(carries: Any, parts: Any) -> Any:
        given = [*known[: len(constants)], *unknown]
        results, _ = _run(params["jaxpr"], [*constants, *carries, *parts], given, in_loop=True)
        return results[: len(initial)], results[len(initial) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carries, stacked = lax.scan(turn, list(initial), list(sequences), **options)
    return [*carries, *stacked]
