"""Calls. The differentiating is over by now, so each is simply inlined."""

from __future__ import annotations

import functools

import jax

from ..boundary import Boundaries
from ..signature import split
from ..values import Dense, Value
from .table import Step, rule

_FAMILY = "Calls"
CALL_PRIMITIVE = "sparse_call"


@rule(
    _FAMILY,
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    takes_anything=True,
)
def _inline(step: Step, *operands: Value) -> list[Value]:
    return step.evaluate(step.params.get("jaxpr", step.params.get("call_jaxpr")), operands)


@rule(_FAMILY, "call_hi_primitive", takes_anything=True)
def _expand(step: Step, *operands: Value) -> list[Value]:
    """What later versions of JAX may make of `custom_jvp` and `custom_vjp`."""
    expansion = functools.partial(step.equation.primitive.to_lojax, **step.params)
    avals = (atom.aval for atom in step.equation.invars)
    return step.evaluate(jax.make_jaxpr(lambda *xs: expansion(*xs))(*avals), operands)


@rule(_FAMILY, "custom_linear_solve", takes_anything=True)
def _solve(step: Step, *operands: Value) -> list[Value]:
    lengths = step.params["const_lengths"]
    _, _, constants, _, right_side = split(operands, [*lengths, len(operands) - sum(lengths)])
    return step.evaluate(step.params["jaxprs"].solve, [*constants, *right_side])


@rule(_FAMILY, CALL_PRIMITIVE, takes_anything=True)
def _own_call(step: Step, *operands: Value) -> list[Value]:
    call = step.params["call"]
    ends = Boundaries.of(call, operands)
    values = step.evaluate(call.program, ends.inputs)
    results: list[Value] = []
    for output, value, aval in zip(call.outputs, values, call.program.out_avals, strict=True):
        results += (
            [value] if output.kind == "dense" else map(Dense, ends.give(output, value, aval)[1])
        )
    return results
