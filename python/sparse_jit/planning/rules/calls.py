"""Rules for calls. Differentiation is over by now, so each call is simply inlined."""

from __future__ import annotations

from ..interface.boundary import Interface
from ..recognition import for_planning
from ..state import ordering
from ..state.jaxprs import EXPANDED, INLINED, WRAPPERS, body_of
from ..state.signature import Kind, split
from ..values import Dense, Value
from .table import Family, Step, rule

CALL_PRIMITIVE = "sparse_call"


@rule(Family.CALLS, *INLINED, EXPANDED, takes_anything=True)
def _inline(step: Step, *operands: Value) -> list[Value]:
    return step.evaluate(body_of(step.equation), operands)


@rule(Family.CALLS, "custom_linear_solve", takes_anything=True)
def _solve(step: Step, *operands: Value) -> list[Value]:
    lengths = step.params["const_lengths"]
    _, _, constants, _, right_side = split(operands, [*lengths, len(operands) - sum(lengths)])
    return step.evaluate(step.params["jaxprs"].solve, [*constants, *right_side])


@rule(Family.CALLS, CALL_PRIMITIVE, takes_anything=True)
def _sparse_call(step: Step, *operands: Value) -> list[Value]:
    call = step.params["call"]
    interface = Interface(call, operands)
    values = step.evaluate(for_planning(call.program), interface.inputs)
    results: list[list[Value]] = [[value] for value in values]
    for n in ordering.result_order(call.program):
        if call.outputs[n].kind != Kind.DENSE:
            given = interface.give(call.outputs[n], values[n], call.program.out_avals[n])
            results[n] = list(map(Dense, given.buffers))
    return [buffer for buffers in results for buffer in buffers]


@rule(Family.CALLS, *WRAPPERS, takes_anything=True)
def _unwrap(step: Step, *operands: Value) -> list[Value] | None:
    is_dense = all(x.is_buffer for x in operands)
    return None if is_dense else step.evaluate(body_of(step.equation), operands)
