"""JVP and transposition. JAX differentiates the dense program, and the primitive is bound again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad

from ..planning.plan import dense_matrices
from ..planning.recognition import for_differentiation
from ..planning.state.signature import DENSE, Call, Input, Kind, Output, PatternSlot
from . import residuals
from .primitive import bind, call_p


def _replaced(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(n, item) for n, item in enumerate(items)]


def _as_function(program: ClosedJaxpr) -> Any:
    # A custom rule may index a constant with a tracer, which a NumPy array would refuse.
    with jax.core.eval_context():
        constants = [jnp.asarray(constant) for constant in program.consts]
    return jaxpr_as_fun(ClosedJaxpr(program.jaxpr, constants))


@dataclasses.dataclass(frozen=True)
class _Linearized:
    """The two calls that make up a JVP."""

    forward: Call
    linear: Call
    needed_inputs: list[int]
    moving_outputs: list[int]


def _linearize(call: Call, avals: Sequence[Any], active: tuple[int, ...]) -> _Linearized:
    program, facts = call.program, (call.max_dense_bytes, dense_matrices(call, avals))
    run = _as_function(for_differentiation(program, *facts))
    inexact = [
        n for n, aval in enumerate(program.out_avals) if jnp.issubdtype(aval.dtype, jnp.inexact)
    ]

    def joint(inputs: list[Any], tangents: list[Any]) -> Any:
        def varied(*moving: Any) -> Any:
            outputs = run(*_replaced(inputs, active, moving))
            return [outputs[n] for n in inexact], outputs

        _, linear, outputs = jax.linearize(varied, *(inputs[n] for n in active), has_aux=True)
        return outputs, linear(*tangents)

    nested = jax.make_jaxpr(joint)(
        program.in_avals, [program.in_avals[n].to_tangent_aval() for n in active]
    )
    flat = jax.make_jaxpr(functools.partial(residuals.without_jit, nested))(*nested.in_avals)
    # Custom derivatives may have added solves, so recognition runs again.
    halves = residuals.cut(call, avals, for_differentiation(flat, *facts))
    saved = len(halves.forward.out_avals) - len(call.outputs)
    moving = [inexact[n] for n in halves.moving_outputs]

    # The tangent of a result with a new pattern is sampled at that pattern.
    patterns, outputs = list(call.patterns), []
    for output in (call.outputs[n] for n in moving):
        if output.storage is not None:
            patterns.append(
                PatternSlot(dataclasses.replace(output.storage, container="SparseArray"))
            )
        outputs.append(Output.like(output.pattern if output.storage is None else len(patterns) - 1))
    inputs = [call.inputs[n] for n in halves.needed_inputs] + [Input()] * saved
    inputs += [Input(call.inputs[n].pattern) for n in active]
    return _Linearized(
        dataclasses.replace(call, program=halves.forward, outputs=call.outputs + (DENSE,) * saved),
        dataclasses.replace(
            call,
            program=halves.linear,
            inputs=tuple(inputs),
            patterns=tuple(patterns),
            outputs=tuple(outputs),
        ),
        halves.needed_inputs,
        moving,
    )


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: Call, **_: Any
) -> tuple[list[Any], list[Any]]:
    count = len(call.inputs)
    active = tuple(
        n
        for n in range(count)
        if type(tangents[n]) is not ad.Zero
        and jnp.issubdtype(call.program.in_avals[n].dtype, jnp.inexact)
    )
    avals = list(map(jax.typeof, operands))
    parts = call.memo.once(("jvp", active), lambda: _linearize(call, avals, active))
    forward = parts.forward.by_output(bind(parts.forward, operands))
    results, saved = (
        forward[: len(call.outputs)],
        [buffers[0] for buffers in forward[len(call.outputs) :]],
    )
    found = [
        [ad.Zero(jax.typeof(buffer).to_tangent_aval()) for buffer in buffers] for buffers in results
    ]
    if parts.moving_outputs:
        new_patterns = [buffer for n in parts.moving_outputs for buffer in results[n][1:]]
        inputs = [
            *(operands[n] for n in parts.needed_inputs),
            *saved,
            *(tangents[n] for n in active),
        ]
        moved = bind(parts.linear, [*inputs, *operands[count:], *new_patterns])
        for n, tangent in zip(parts.moving_outputs, moved, strict=True):
            found[n][0] = tangent
    return [x for buffers in results for x in buffers], [x for buffers in found for x in buffers]


def _transposed(call: Call, linear: tuple[int, ...], live: tuple[int, ...]) -> Call:
    program, run = call.program, _as_function(call.program)
    fixed = [n for n in range(len(call.inputs)) if n not in linear]

    def backward(known: list[Any], cotangents: list[Any]) -> Any:
        def forward(*unknown: Any) -> list[Any]:
            outputs = run(*_replaced(call.inputs, [*fixed, *linear], [*known, *unknown]))
            return [outputs[n] for n in live]

        return jax.linear_transpose(forward, *(program.in_avals[n] for n in linear))(cotangents)

    avals = [program.in_avals[n] for n in fixed], [program.out_avals[n].to_ct_aval() for n in live]
    return dataclasses.replace(
        call,
        program=jax.make_jaxpr(backward)(*avals),
        inputs=(*(call.inputs[n] for n in fixed), *(Input(call.outputs[n].pattern) for n in live)),
        outputs=tuple(Output.like(call.inputs[n].pattern) for n in linear),
    )


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    if any(output.kind == Kind.NEW for output in call.outputs):
        raise NotImplementedError(
            "a sparse result with a new pattern has no linear_transpose; use jax.vjp"
        )
    linear = tuple(n for n in range(len(call.inputs)) if ad.is_undefined_primal(operands[n]))
    live = tuple(n for n, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero)
    if not live:
        return [None] * len(operands)
    backward = call.memo.once(("transpose", linear, live), lambda: _transposed(call, linear, live))
    known = [operand for n, operand in enumerate(operands[: len(call.inputs)]) if n not in linear]
    arguments = [*known, *(cotangents[n] for n in live), *operands[len(call.inputs) :]]
    results = bind(backward, arguments)
    return _replaced([None] * len(operands), linear, results)


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
