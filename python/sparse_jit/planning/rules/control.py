"""The rule for branches, and helpers that all control flow shares."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from ...backend import targets
from ..costs import thresholds
from ..patterns import Pattern
from ..patterns.demands import Demands
from ..state import Array, branch
from ..state.jaxprs import equations, has_effects
from ..values import Dense, Lazy, Value, conventions, like
from .calls import CALL_PRIMITIVE
from .table import Family, Step, primitives_of, rule

# This emits the operation again, and returns one of its results at a pattern's entries.
Resample = Callable[[int, Pattern], Array]


class Resampled(Lazy):
    """A dense result of control flow, whose buffer is dropped if nothing reads it whole."""


def mentions_sparse(jaxpr: Any) -> bool:
    names = {equation.primitive.name for equation in equations(jaxpr)}
    return CALL_PRIMITIVE in names or not names.isdisjoint(primitives_of(Family.OBJECTS))


def may_make_structure(jaxpr: Any) -> bool:
    """Tell whether the jaxpr has a large array, and an operation that could make that sparse."""
    steps = [(each, x.aval) for each in equations(jaxpr) for x in each.outvars[:1]]
    if any(_adds_to_few_rows(*each) for each in steps):
        return True
    steps = [(each, aval) for each, aval in steps if len(getattr(aval, "shape", ())) > 1]

    def may_be_source(equation: Any, aval: Any) -> bool:
        if equation.primitive.name in ("lt", "le", "gt", "ge", "eq", "ne"):
            is_of_integers = jnp.issubdtype(equation.invars[0].aval.dtype, np.integer)
            return is_of_integers and sum(size > 1 for size in aval.shape) > 1
        is_large = aval.size >= thresholds.LEAST_STRUCTURED
        return is_large and equation.primitive.name.startswith(("scatter", "gather"))

    of_scores = {each.primitive.name for each, x in steps if x.size >= thresholds.LEAST_TILED}
    # These may be attention scores, which a mask may hide.
    if "dot_general" in of_scores and of_scores & {"exp", "logistic"}:
        return True
    is_large = any(aval.size >= thresholds.LEAST_STRUCTURED for _, aval in steps)
    return is_large and any(may_be_source(*each) for each in steps)


def _adds_to_few_rows(equation: Any, table: Any) -> bool:
    """Tell whether the equation adds to few rows of a table, as an embedding's gradient does."""
    if equation.primitive.name != "scatter-add":
        return False
    added = equation.invars[-1].aval.size
    return bool(table.size >= max(thresholds.LEAST_TABLE, thresholds.SAMPLE_ENOUGH * added))


def needs_planning(step: Step, operands: Sequence[Value]) -> bool:
    def is_avoidable(x: Value) -> bool:
        return x.dtype is not None and not x.is_buffer and not x.fits and bool(x.varies)

    if any(x.comes_from_sparse or x.is_sparse or is_avoidable(x) for x in operands):
        return True
    return any(mentions_sparse(x) or may_make_structure(x) for x in jaxprs_in_params(step.params))


def resampled(step: Step, results: Sequence[Value], resample: Resample) -> list[Value]:
    """Let large dense results, such as a loop's gradient, be computed at a few entries instead."""

    def lazily(n: int, result: Value) -> Value:
        def note(pattern: Pattern | None) -> None:
            if step.name in ("scan", "while"):
                Demands.current().note(step.equation, n, pattern)

        def build() -> Array:
            note(None)
            return result.dense()

        def sample(pattern: Pattern) -> Array:
            note(pattern if result.size >= thresholds.SAMPLE_ENOUGH * pattern.likely else None)
            if not result.fits or result.size > thresholds.SPARSE_ENOUGH * pattern.likely:
                with contextlib.suppress(conventions.NeedsWholeArray):
                    return resample(n, pattern)
            return result.at(pattern)

        is_matrix = isinstance(result, Dense) and result.ndim > 1
        is_matrix &= isinstance(result.dtype, np.dtype)
        if not is_matrix or not result.is_large or has_effects(step.equation):
            note(None)  # Another call of the same loop may give a large dense result here.
            return result
        return Resampled(result.shape, result.dtype, [], build=build, sample=sample)

    return [lazily(n, result) for n, result in enumerate(results)]


def _conventions(branches: Sequence[Callable[[], list[Value]]]) -> list[conventions.Convention]:
    found = [conventions.probe(run, branch) for run in branches]
    return list(map(conventions.convention_for, zip(*found, strict=True)))


def _platforms() -> set[str]:
    """Return the platforms that the plan may run on."""
    return {"cpu", "cuda", "rocm", "tpu"} if targets.current().is_portable else {"cpu"}


def _by_platform(step: Step) -> dict[str, Any]:
    """Map each platform to its branch of `lax.platform_dependent`. Any other `cond` gives none."""
    found: dict[str, Any] = {}
    for n, names in enumerate(step.params.get("branches_platforms") or ()):
        # The default comes last, and has no names.
        served = _platforms() if names is None else _platforms().intersection(names)
        for name in sorted(served):
            found.setdefault(name, step.params["branches"][n])
    return found


@rule(Family.CONTROL, "cond", takes_anything=True)
def _cond(step: Step, index: Value, *operands: Value) -> list[Value]:
    by_platform = _by_platform(step)
    branches = list(dict.fromkeys(by_platform.values())) or step.params["branches"]
    if by_platform.keys() == _platforms() and len(branches) == 1:
        return step.evaluate(branches[0], operands)

    def switch(finish: Callable[[list[Value]], Any]) -> Any:
        run = branch(lambda jaxpr: finish(step.evaluate(jaxpr, operands)))
        runs = {x: functools.partial(run, x) for x in branches}
        if by_platform:
            return lax.platform_dependent(**{name: runs[x] for name, x in by_platform.items()})
        return lax.switch(index.dense(), [runs[x] for x in branches])

    def resample(n: int, pattern: Pattern) -> Array:
        return switch(lambda values: values[n].at(pattern))

    def on_demand(n: int, aval: Any) -> Lazy:
        build = functools.partial(switch, lambda values: values[n].dense())
        return like(aval, operands, build=build, sample=functools.partial(resample, n))

    if not needs_planning(step, operands):
        return resampled(step, step.run_dense([index, *operands]), resample)
    kinds = _conventions([functools.partial(step.evaluate, x, operands) for x in branches])
    for n, aval in enumerate(step.avals):
        is_dense = isinstance(kinds[n], conventions.AsDense) and not has_effects(step.equation)
        is_matrix = is_dense and isinstance(aval.dtype, np.dtype) and aval.ndim > 1
        # A result that is too large, such as a weight's gradient, is computed on demand.
        if is_matrix and not (lazy := on_demand(n, aval)).fits:
            kinds[n] = conventions.AsItWas(lazy)
    results = conventions.unpack(kinds, switch(lambda values: conventions.pack(kinds, values)))
    return resampled(step, results, resample)
