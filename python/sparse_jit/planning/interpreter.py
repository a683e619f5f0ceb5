"""Propagation: the walk over a jaxpr that builds the value graph, with a rule for each equation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from . import rules, tiling
from .costs import thresholds
from .interface import boundary
from .rules.table import Family, Step
from .state import ordering, planner
from .state.sites import Site
from .values import Constant, Dense, Lazy, Value

_PURE = Family.ELEMENTWISE, Family.STRUCTURE, Family.PRODUCTS, Family.REDUCTIONS


def evaluate(
    program: Any, arguments: Sequence[Value], caller: Site | None = None, *, reorders: bool = True
) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    known: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
        known[variable] = _constant(constant, variable.aval)

    def read(atom: Any) -> Value:
        return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    for equation in ordering.equation_order(jaxpr) if reorders else jaxpr.eqns:
        site, operands = Site.of(equation, caller), list(map(read, equation.invars))
        with planner().planning(site):
            results = _shared(Step(equation, site, evaluate), operands)
        for result in results:
            if result.site is site and not result.inputs and not result.positional:
                # The result is already emitted, so it needs inputs only for printing.
                result.inputs = operands
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def is_numeric(aval: Any) -> bool:
    """Tell whether the type is an array of numbers, unlike keys, refs and tokens."""
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return is_array and aval.dtype != jax.dtypes.float0


def _constant(constant: Any, aval: Any) -> Value:
    if not is_numeric(aval) or isinstance(constant, jax.core.Tracer):
        return Dense(constant, given=True)
    if not aval.shape:
        return Constant(constant, (), aval.dtype)
    key = "constant", id(constant), planner().root
    return planner().memo.once(key, lambda: Dense.of_constant(constant))


def _shared(step: Step, operands: list[Value]) -> list[Value]:
    """Apply the step, reusing the results of an equal pure step on the same operands."""
    rule = rules.RULES.get(step.name)
    if rule is None or rule.family not in _PURE or step.name == "optimization_barrier":
        return _apply(step, operands)
    params = tuple(step.params.items())
    key = step.name, params, tuple(step.avals), *map(_identity, operands), planner().scope
    results: list[Value] = planner().memo.once(key, lambda: _apply(step, operands))
    return results


def _identity(value: Value) -> Hashable:
    is_constant = type(value) is Constant and value.support is None
    return (value.constant().tobytes(), value.dtype, value.shape) if is_constant else value


def _apply(step: Step, operands: list[Value]) -> list[Value]:
    rule = rules.RULES.get(step.name)
    if rule is None or planner().approach.is_dense:
        return step.run_dense(operands)
    avals = [atom.aval for atom in (*step.equation.invars, *step.equation.outvars)]
    if (side := step.site.least_side) and all(
        sum(n >= side for n in getattr(x, "shape", ())) < 2 for x in avals
    ):
        # The vectors of a routine's iteration start as zeros, but soon are full.
        return step.run_dense(operands)
    if not rule.takes_anything:
        if not all(map(is_numeric, avals)):
            return step.run_dense(operands)
        sources = frozenset().union(*(x.sources for x in operands))
        if sources and all(0 in aval.shape for aval in step.avals):
            keeps = rule.family not in (Family.PRODUCTS, Family.REDUCTIONS)
            return [boundary.empty(x.shape, x.dtype, sources if keeps else ()) for x in step.avals]
        if not rule.takes_empty and any(0 in aval.shape for aval in avals):
            return step.run_dense(operands)
    results = step.applied(operands)
    for result in results:
        _shorten_chain(result)
    return [_as_number(x) if x.support and not x.shape else x for x in results]


def _as_number(value: Value) -> Value:
    """Compute one element of a sparse array by sampling. Listing would cost the whole array."""
    return Lazy((), value.dtype, [value], build=value.by_sampling)


def _shorten_chain(value: Value) -> None:
    """Compute a value that ends a long chain of lazy values, to limit the chain's depth."""
    # Scores may go deeper: they are soon reduced, and that result can be built instead.
    if value.depth > thresholds.DEEPEST_CHAIN * (2 if tiling.scores_in(value) else 1):
        if value.is_cheap_to_list or (value.fits and value.is_sparse and not value.sources):
            value.stored()
        elif value.fits:
            value.dense()
            value.depth = 0
