"""Remove the results that nothing reads, and then the inputs that only those results need."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from ..planning.state.jaxprs import has_effects
from ..planning.state.signature import Call
from .primitive import call_p, parameters


def _pruned(call: Call, wanted: tuple[bool, ...]) -> tuple[Call, list[bool]]:
    jaxpr, inputs = partial_eval.dce_jaxpr(call.program.jaxpr, wanted)
    if all(wanted) and all(inputs):
        return call, inputs
    pruned = dataclasses.replace(
        call,
        program=ClosedJaxpr(jaxpr, call.program.consts),
        inputs=tuple(itertools.compress(call.inputs, inputs)),
        outputs=tuple(itertools.compress(call.outputs, wanted)),
    )
    return pruned, inputs


def _eliminate(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # Later versions of JAX pass the live refs before the equation.
    if not any(used) and not has_effects(equation):
        return [False] * len(equation.invars), None
    call: Call = equation.params["call"]
    wanted = tuple(map(any, call.by_output(used)))
    pruned, inputs = call.memo.once(("dce", wanted), lambda: _pruned(call, wanted))
    needed = [*inputs, *[True] * (len(equation.invars) - len(inputs))]
    results = itertools.compress(call.by_output(equation.outvars), wanted)
    return needed, equation.replace(
        invars=list(itertools.compress(equation.invars, needed)),
        outvars=[variable for buffers in results for variable in buffers],
        params=parameters(pruned),
        effects=pruned.program.effects,
    )


partial_eval.dce_rules[call_p] = _eliminate
