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
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal

from .. import settings
from ..planning.costs import thresholds
from ..planning.passes.dataflow import Dataflow
from ..planning.plan import without_dead_code
from ..planning.rules.loops import scan_counts
from ..planning.state.jaxprs import bind, equations, is_jaxs
from ..planning.state.signature import split

_FACTORING = ("lu", "cholesky")


class _Factor(NamedTuple):
    matrix: Any
    role: str  # "lu" or "pivots"; or what has become of a Cholesky factor, such as "upper"
    solved: Any = None  # what stands for the matrix in a solve; None leaves that to JAX's own rule


class _Context(NamedTuple):
    max_dense_bytes: int
    in_loop: bool = False


@functools.cache
def _derivative_reads_a_triangle() -> bool:
    """Whether JAX's derivative of `cholesky` reads only the lower triangle, as the factor does.

    That of jax 0.10 assumes a Hermitian tangent. For any other, it depends on the factor's order.
    """
    factor = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    matrix, above = np.array([[[2, 1], [1, 2]], [[0, 1], [0, 0]]], np.float32)
    derivative = jax.jit(lambda: jax.jvp(factor, (matrix,), (above,))[1])
    return not settings.isolated(lambda: np.any(np.asarray(derivative())))


@jax.custom_jvp
def _read_by_triangle(matrix: Any) -> Any:
    """The same, but it changes as the Hermitian matrix that its lower triangle stands for."""
    return matrix


@_read_by_triangle.defjvp
def _(primals: Any, tangents: Any) -> Any:
    below, (change,) = jnp.tril(tangents[0], -1), tangents
    diagonal = jnp.triu(jnp.tril(change)).real
    return _read_by_triangle(*primals), below + below.mT.conj() + diagonal


def _is_symmetrized(jaxpr: Any, atom: Any) -> bool:
    """Whether it is a matrix plus its adjoint, perhaps halved."""
    maker = Dataflow(jaxpr.eqns, jaxpr.outvars).maker

    def before(atom: Any, *names: str) -> Any:
        is_named = (equation := maker(atom)) and equation.primitive.name in names
        return equation.invars[0] if is_named else None

    halving = maker(atom)
    if atom.aval.ndim != 2:
        return False
    is_halved = before(atom, "div") and isinstance(halving.invars[1], Literal)
    total = halving.invars[0] if is_halved else atom
    if (matrix := before(total, "add")) is None:
        return False
    mirror = maker(total).invars[1]
    mirror = before(mirror, "conj") if atom.aval.dtype.kind == "c" else mirror
    return mirror is not None and before(mirror, "transpose") is matrix


def _cholesky_factor(matrix: Any, is_symmetrized: bool, max_dense_bytes: int) -> _Factor:
    if is_symmetrized:
        return _Factor(matrix, "raw", matrix)
    lower = _read_by_triangle(matrix)
    if _derivative_reads_a_triangle():
        return _Factor(lower, "raw", lower)
    # Only dense algebra gives the older derivative of a solve. A large matrix gets the true one.
    is_small = matrix.size <= thresholds.MOST_BY_DENSE_RULE and matrix.nbytes <= max_dense_bytes
    return _Factor(matrix, "raw", None if is_small else lower)


def with_whole_solves(program: ClosedJaxpr, max_dense_bytes: int) -> ClosedJaxpr:
    if not _factors(program.jaxpr):
        return program
    known, context = [None] * len(program.in_avals), _Context(max_dense_bytes)
    traced = jax.make_jaxpr(lambda *xs: _run(program, xs, known, context)[0])(*program.in_avals)
    return without_dead_code(traced)


def _factors(jaxpr: Any) -> bool:
    return any(each.primitive.name in _FACTORING for each in equations(jaxpr))


def _run(
    program: ClosedJaxpr, arguments: Sequence[Any], known: Sequence[Any], context: _Context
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
            operands, given = read(equation.invars)
            results, found = _step(equation, operands, given, context)
            if equation.primitive.name == "cholesky":
                is_symmetrized = _is_symmetrized(jaxpr, equation.invars[0])
                found = [_cholesky_factor(operands[0], is_symmetrized, context.max_dense_bytes)]
        values.update(zip(equation.outvars, results, strict=True))
        factors.update(zip(equation.outvars, found, strict=False))
    return read(jaxpr.outvars)


def _step(
    equation: Any, operands: list[Any], known: list[Any], context: _Context
) -> tuple[list[Any], list[Any]]:
    name, params, in_loop = equation.primitive.name, equation.params, context.in_loop
    is_relevant = name in ("jit", "scan") and (any(known) or _factors(params["jaxpr"].jaxpr))
    if name == "scan" and is_relevant:
        return _scan(params, operands, known, context._replace(in_loop=True)), []
    if name == "jit" and is_relevant:
        if solve := _whole_solve(params, operands, known):
            return [
                (jax.checkpoint(solve) if in_loop else solve)(known[0].solved, operands[-1])
            ], []
        if (
            is_jaxs(params["jaxpr"], "solve", "_solve") and in_loop
        ):  # or each turn's factors are saved
            return jax.checkpoint(lambda *xs: bind(equation, xs))(*operands), []
        if not is_jaxs(params["jaxpr"], "solve", "_solve", "diagonal", "_diag"):
            return _run(params["jaxpr"], operands, known, context)
    factor = next(filter(None, known), None)
    is_total = name == "reduce_sum" and params["axes"] == (0,) and operands[0].ndim == 1
    if is_total and factor and factor.role == "log":
        return [_half_log_determinant(factor.matrix).astype(operands[0].dtype)], []
    if name == "lu":
        roles = "lu", "pivots", "pivots"
        return bind(equation, operands), [_Factor(operands[0], x, operands[0]) for x in roles]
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
    if known[0].solved is None:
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


def _scan(params: Any, operands: list[Any], known: list[Any], context: _Context) -> list[Any]:
    constants, initial, sequences = split(operands, scan_counts(params, len(operands)))
    unknown = [None] * (len(operands) - len(constants))

    def turn(carries: Any, parts: Any) -> Any:
        given = [*known[: len(constants)], *unknown]
        results, _ = _run(params["jaxpr"], [*constants, *carries, *parts], given, context)
        return results[: len(initial)], results[len(initial) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carries, stacked = lax.scan(turn, list(initial), list(sequences), **options)
    return [*carries, *stacked]
