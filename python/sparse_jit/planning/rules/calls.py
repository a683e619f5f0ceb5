"""Calls. The differentiating is over by now, so each is simply inlined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ..interface.boundary import Interface
from ..state import ordering
from ..state.signature import Kind, split
from ..values import Dense, Value
from .solves import log_determinant
from .table import Family, Step, rule

CALL_PRIMITIVE = "sparse_call"
INLINED = "jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"
_OF_EQUINOX = ["linear_solve", "nonbatchable", "nondifferentiable", "nondifferentiable_backward"]
_OF_EQUINOX += ["select_if_vmap", "maybe_set"]


@rule(Family.CALLS, *INLINED, takes_anything=True)
def _inline(step: Step, *operands: Value) -> list[Value]:
    body = step.params.get("jaxpr", step.params.get("call_jaxpr"))
    return log_determinant(step, body, operands) or step.evaluate(body, operands)


@rule(Family.CALLS, "call_hi_primitive", takes_anything=True)
def _expand(step: Step, *operands: Value) -> list[Value]:
    """What later versions of JAX may make of `custom_jvp` and `custom_vjp`."""
    return _through(step.equation.primitive.to_lojax, step, operands)


def _through(function: Any, step: Step, operands: Sequence[Value]) -> list[Value]:
    avals = (atom.aval for atom in step.equation.invars)
    return step.evaluate(jax.make_jaxpr(lambda *xs: function(*xs, **step.params))(*avals), operands)


@rule(Family.CALLS, "custom_linear_solve", takes_anything=True)
def _solve(step: Step, *operands: Value) -> list[Value]:
    lengths = step.params["const_lengths"]
    _, _, constants, _, right_side = split(operands, [*lengths, len(operands) - sum(lengths)])
    return step.evaluate(step.params["jaxprs"].solve, [*constants, *right_side])


@rule(Family.CALLS, CALL_PRIMITIVE, takes_anything=True)
def _own_call(step: Step, *operands: Value) -> list[Value]:
    call = step.params["call"]
    interface = Interface(call, operands)
    values = step.evaluate(call.program, interface.inputs)
    results: list[list[Value]] = [[value] for value in values]
    for n in ordering.result_order(call.program):
        if call.outputs[n].kind != Kind.DENSE:
            given = interface.give(call.outputs[n], values[n], call.program.out_avals[n])
            results[n] = list(map(Dense, given.buffers))
    return [buffer for buffers in results for buffer in buffers]


@rule(Family.CALLS, *_OF_EQUINOX, takes_anything=True)
def _by_implementation(step: Step, *operands: Value) -> list[Value] | None:
    """Equinox and lineax wrap ordinary JAX code in these, for the sake of their transforms."""
    is_dense = all(x.is_built for x in operands)
    return None if is_dense else _through(step.equation.primitive.impl, step, operands)
