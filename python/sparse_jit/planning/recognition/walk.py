"""Tracing a program again, with a meaning for each array that is computed from factors.

Every equation is traced as it stands. Where a rule finds that a solve or a determinant is complete,
one operation replaces that result. The dense steps are then dead code, unless something else reads
them.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from ..costs import thresholds
from ..linalg.routine import kind_of
from ..state import indices, planner
from ..state.jaxprs import (
    EXPANDED,
    INLINED,
    WRAPPERS,
    bind,
    body_of,
    has_effects,
    without_dead_code,
)
from ..state.signature import split
from . import derivatives, determinants, library_calls, pseudo_inverses, spectra
from .meanings import FACTORING, RESULTS, Factorization, Meaning, Node, Role, Step
from .substitutions import after

Follower = Callable[["Walk", Step], list[Node] | None]
_FOLLOWERS: dict[str, Follower] = {}
_DECOMPOSING = {*spectra.DECOMPOSING, *pseudo_inverses.ORTHOGONALIZING}
_for_planning = weakref.WeakKeyDictionary[Any, Any]()


def for_planning(program: Any) -> Any:
    """Return the program with solves recognised.

    The result is cached, so that its equations keep their identity from one round to the next.
    """
    facts = limit, dense = planner().max_dense_bytes, planner().approach.dense_matrices
    known = _for_planning.setdefault(program, {})
    if facts not in known:
        known[facts] = _recognised(program, Walk(max_dense_bytes=limit, dense_matrices=dense))
    return known[facts] or program


def for_differentiation(program: Any, max_dense_bytes: int, dense_matrices: frozenset[Any]) -> Any:
    walk = Walk(keeps_rules=True, max_dense_bytes=max_dense_bytes, dense_matrices=dense_matrices)
    return _recognised(program, walk) or program


def has_factors(program: Any, max_dense_bytes: int) -> bool:
    return any(map(Walk(max_dense_bytes=max_dense_bytes).factors, program.jaxpr.eqns))


def _recognised(program: Any, walk: Walk) -> Any:
    jaxpr = getattr(program, "jaxpr", program)
    if not any(map(walk.factors, jaxpr.eqns)):
        return None

    def run(*arguments: Any) -> list[Any]:
        return [x.array for x in walk.run(program, list(map(Node, arguments)))]

    def traced() -> Any:
        return without_dead_code(
            jax.make_jaxpr(lambda *xs: run(*xs))(*(x.aval for x in jaxpr.invars))
        )

    first = traced()
    if not walk.reads.counts:
        return first
    walk.reads.settle(first.jaxpr)
    return traced()


def follows(*names: str) -> Callable[[Follower], Follower]:
    """Register a function that traces a step with its bodies, or returns None to decline."""

    def register(function: Follower) -> Follower:
        _FOLLOWERS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclasses.dataclass(frozen=True)
class Walk:
    keeps_rules: bool = False  # The program will be differentiated, so custom derivatives stay.
    max_dense_bytes: int = 0
    dense_matrices: frozenset[Any] = frozenset()
    # A loop that is differentiated would save the factors of every iteration.
    is_in_loop: bool = False
    sees_determinants: bool = True
    reads: spectra.Reads = dataclasses.field(default_factory=spectra.Reads)

    def fits(self, aval: Any) -> bool:
        return bool(aval.size * aval.dtype.itemsize <= self.max_dense_bytes)

    def is_large(self, aval: Any) -> bool:
        """Tell whether a matrix of this type may be better served by a routine than by LAPACK."""
        if kind_of(aval) in self.dense_matrices:
            return False
        is_wide_enough = (
            aval.dtype.kind in "fc" and aval.dtype.itemsize >= 4 and min(aval.shape[-2:]) > 1
        )
        has_many = math.prod(aval.shape[-2:]) > thresholds.MOST_BY_DENSE_ROUTINE
        return bool(is_wide_enough and aval.size and (has_many or not self.fits(aval)))

    def factors(self, equation: Any) -> bool:
        """Tell whether the equation, or one in its bodies, starts something to be recognised."""
        name = equation.primitive.name
        if name in _DECOMPOSING:
            return self.is_large(equation.invars[0].aval)
        bodies = (
            [body_of(equation).jaxpr] if name == EXPANDED else jaxprs_in_params(equation.params)
        )
        return name in FACTORING or any(self.factors(x) for body in bodies for x in body.eqns)

    def run(self, program: Any, arguments: Sequence[Node]) -> list[Node]:
        jaxpr = getattr(program, "jaxpr", program)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        nodes.update(
            zip(jaxpr.constvars, map(_constant, getattr(program, "consts", ())), strict=True)
        )

        def read(atom: Any) -> Node:
            return _constant(atom.val) if isinstance(atom, Literal) else nodes[atom]

        for equation in jaxpr.eqns:
            origin = equation.source_info
            traceback = origin.traceback if source_info_util.summarize(origin) else None
            with source_info_util.user_context(traceback):
                results = self._step(Step(equation, list(map(read, equation.invars))))
            nodes.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _step(self, step: Step) -> list[Node]:
        follower = _FOLLOWERS.get(step.name)
        # Every `jit` is inlined, so that formulas compare equal wherever their calls begin.
        is_relevant = step.name == "jit" or step.reads_a_part or self.factors(step.equation)
        if follower and is_relevant and (results := follower(self, step)) is not None:
            return results
        results = step.results()
        if any(operand.spectral for operand in step.operands):
            results = spectra.followed(step, results)
        if self.sees_determinants:
            return [determinants.slogdet(x, _AS_WRITTEN.run) or x for x in results]
        return results


_AS_WRITTEN = Walk(sees_determinants=False)


def _constant(constant: Any) -> Node:
    """Return a constant's node, with a meaning if the constant counts up or is all false.

    The indices of a diagonal may come from NumPy, and their test for signs is then a constant too.
    """
    aval = jax.typeof(constant)
    is_known = isinstance(aval.dtype, np.dtype) and not isinstance(constant, jax.core.Tracer)
    if not is_known or aval.ndim != 1 or aval.size < 2:
        return Node(constant)
    if aval.dtype.kind == "i" and np.array_equal(constant, np.arange(aval.size)):
        return Node(constant, Meaning(Role.COUNT, (0,)))
    is_false = aval.dtype.kind == "b" and not np.asarray(constant).any()
    return Node(constant, Meaning(Role.FALSE, ()) if is_false else None)


@follows(*FACTORING)
def _factor(walk: Walk, step: Step) -> list[Node] | None:
    (operand,), is_hermitian = step.operands, step.name == "cholesky"
    shape = operand.shape
    if shape[-2] != shape[-1] or shape[-1] < 2 or 0 in shape:
        return None
    axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
    matrix = for_solves = operand.array.reshape(indices.pick(shape, axes))
    if is_hermitian and walk.keeps_rules:
        matrix, for_solves = derivatives.as_differentiated(operand, matrix, walk.max_dense_bytes)
    triangle = operand.playing(Role.FACTORS)
    is_triangle = triangle and triangle.of.is_hermitian and triangle.axes[:-2] == axes[:-2]
    factorization = Factorization.of(
        matrix, is_hermitian=is_hermitian, for_solves=for_solves,
        is_differentiated=walk.keeps_rules, is_in_loop=walk.is_in_loop,
        triangle=triangle if is_triangle and not is_hermitian else None,
    )  # fmt: skip
    factors, *orders = bind(step.equation, [operand.array])
    first = Node(factors, Meaning(Role.FACTORS, axes, factorization, conjugated=(False,)), step)
    meanings = (Meaning(role, axes[:-1], factorization) for role in RESULTS[1:])
    return [first, *(Node(*pair, step, first) for pair in zip(orders, meanings, strict=False))]


@follows(*_DECOMPOSING)
def _decompose(walk: Walk, step: Step) -> list[Node] | None:
    if not walk.factors(step.equation):
        return None
    results = step.results()
    if step.name in pseudo_inverses.ORTHOGONALIZING:
        results = pseudo_inverses.factored(step, results, is_differentiated=walk.keeps_rules)
    if step.name in spectra.DECOMPOSING:
        fits = walk.fits(step.equation.invars[0].aval)
        results = spectra.decomposed(step, results, walk.reads, fits=fits)
    return results


@follows(*INLINED, EXPANDED, *WRAPPERS)
def _call(walk: Walk, step: Step) -> list[Node] | None:
    if library_calls.gives_a_transposed_shape(step) and walk.is_large(step.aval):
        if library_calls.is_expm(step):
            return [library_calls.as_exponential(step, is_differentiated=walk.keeps_rules)]
        if walk.keeps_rules and library_calls.is_pinv(step):
            # Any use but a product with a thin array keeps JAX's derivative.
            meaning = walk.run(body_of(step.equation), step.operands)[0].meaning
            return [Node(step.results()[0].array, meaning)]
    if not walk.keeps_rules or step.name in ("jit", "closed_call", "eval_jaxpr"):
        return walk.run(body_of(step.equation), step.operands)
    if step.name == "remat2":
        inside = dataclasses.replace(walk, is_in_loop=False)
        options = {name: step.params[name] for name in ("policy", "prevent_cse")}
        return _recomputed(lambda: inside.run(body_of(step.equation), step.operands), **options)
    if step.name == "custom_jvp_call" and (results := _of_slogdet(walk, step)):
        return results
    is_saving = walk.is_in_loop and walk.factors(step.equation) and not has_effects(step.equation)
    return _recomputed(step.results) if is_saving else None


def _of_slogdet(walk: Walk, step: Step) -> list[Node] | None:
    """Return the results if the call is of `slogdet` itself, and not of a user's wrapper."""
    body = body_of(step.equation)
    if not any(equation.primitive.name == "lu" for equation in body.jaxpr.eqns):
        return None
    results = walk.run(body, step.operands)
    return results if all(x.playing(Role.DETERMINANT) for x in results) else None


def _recomputed(emit: Callable[[], list[Node]], **options: Any) -> list[Node]:
    return list(map(Node, jax.checkpoint(lambda: [x.array for x in emit()], **options)()))


@follows("custom_linear_solve")
def _linear_solve(walk: Walk, step: Step) -> list[Node] | None:
    lengths, solve = step.params["const_lengths"], step.params["jaxprs"].solve
    for_product, _, for_solve, _, right = split(step.operands, [*lengths, len(step.operands)])
    if not walk.keeps_rules:
        return walk.run(solve, [*for_solve, *right])

    def with_fresh_factors() -> list[Node]:
        parts = {x: x.factorization for x in step.operands if x.playing(*RESULTS)}
        fresh = {
            of: Factorization.of(of.matrix, is_hermitian=of.is_hermitian)
            for of in dict.fromkeys(parts.values())
            if of.is_in_loop
        }
        operands = [
            x.rebuilt(fresh[parts[x]]) if parts.get(x) in fresh and x not in for_product else x
            for x in step.operands
        ]
        return Step(step.equation, operands).results()

    is_saving = any(x.playing(*RESULTS) and x.factorization.is_in_loop for x in for_solve)
    results = _recomputed(with_fresh_factors) if is_saving else step.results()
    triangle = (
        for_product[0].playing(Role.FACTORS) if len(for_product) == len(results) == 1 else None
    )
    if triangle is None:
        return results
    # JAX's `solve` factors a constant copy of its matrix, which here is a Cholesky factor.
    tried = walk.run(solve, [*for_solve, Node(right[0].array)])[0].playing(Role.HALFWAY)
    if tried is None or tried.of is not triangle.of or len(tried.steps) != 1:
        return results
    found = after(tried.steps[0], tried.but(is_constant=triangle.is_constant), right[0])
    return [found if isinstance(found, Node) else Node(results[0].array, found)]
