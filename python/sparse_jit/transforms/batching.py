"""The rule for `vmap`.

JAX batches the dense program, so a matrix-vector product becomes a matrix-matrix one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun, unmapped_aval
from jax.interpreters import batching

from ..planning.state.jaxprs import named_axes
from ..planning.state.signature import Call, Input, PatternSlot
from .primitive import bind, call_p


@dataclasses.dataclass(frozen=True)
class _Batched:
    """A batched call. `inputs` and `outputs` tell which of its arrays have the batch axis."""

    call: Call
    # Each pattern of `call` has the number of its original here, and whether it is batched.
    sources: list[tuple[int, bool]]
    inputs: list[bool]
    outputs: list[bool]


def _batched(
    call: Call,
    size: int,
    name: Any,
    mesh_axis: Any,
    mapped_data: Sequence[bool],
    mapped_patterns: Sequence[bool],
) -> _Batched:
    def has_mapped_pattern(each: Any) -> bool:
        return each.pattern is not None and mapped_patterns[each.pattern]

    inputs = [
        mapped or has_mapped_pattern(each)
        for mapped, each in zip(mapped_data, call.inputs, strict=True)
    ]
    outputs: list[bool] = []

    def member(*arguments: Any) -> Any:
        results = jaxpr_as_fun(call.program)(*arguments)
        # What does not depend on the batch stays out of it, as under `vmap` of the dense program.
        outputs[:] = [
            getattr(result, "batch_dim", None) is not None or has_mapped_pattern(output)
            for result, output in zip(results, call.outputs, strict=True)
        ]
        return tuple(
            [x if mapped == wanted else None for x, mapped in zip(results, outputs, strict=True)]
            for wanted in (True, False)
        )

    def whole(*arguments: Any) -> list[Any]:
        in_axes = tuple(0 if mapped else None for mapped in inputs)
        mapped, unmapped = jax.vmap(member, in_axes, (0, None), axis_name=name, axis_size=size)(
            *arguments
        )
        return [y if x is None else x for x, y in zip(mapped, unmapped, strict=True)]

    avals = [
        unmapped_aval(size, 0, aval, mesh_axis) if mapped else aval
        for aval, mapped in zip(call.program.in_avals, inputs, strict=True)
    ]
    program = jax.make_jaxpr(whole)(*avals)
    sources: list[tuple[int, bool]] = []

    def pattern_for(old: int | None, mapped: bool) -> int | None:
        if old is not None and (old, mapped) not in sources:
            sources.append((old, mapped))
        return None if old is None else sources.index((old, mapped))

    new_inputs = tuple(
        Input(pattern_for(each.pattern, mapped), None if mapped else each.constant)
        for each, mapped in zip(call.inputs, inputs, strict=True)
    )
    new_outputs = tuple(
        dataclasses.replace(
            each, pattern=pattern_for(each.pattern, mapped),
            storage=each.storage.batched(size) if mapped and each.storage else each.storage,
        )
        for each, mapped in zip(call.outputs, outputs, strict=True)
    )  # fmt: skip
    patterns = tuple(
        _with_batch(call.patterns[n], size) if mapped else call.patterns[n] for n, mapped in sources
    )
    new = dataclasses.replace(
        call, program=program, inputs=new_inputs, patterns=patterns, outputs=new_outputs
    )
    return _Batched(new, sources, inputs, outputs)


def _with_batch(slot: PatternSlot, size: int) -> PatternSlot:
    with jax.core.eval_context():
        constants = slot.constants and tuple(constant[None] for constant in slot.constants)
    return PatternSlot(slot.storage.batched(size), constants)


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], *, call: Call, **_: Any
) -> tuple[list[Any], list[int | None]]:
    name = axis_data.name if axis_data.name in named_axes(call.program) else None
    if name is None and all(axis is None for axis in axes):
        results = bind(call, operands)
        return results, [None] * len(results)
    mapped_data = tuple(axis is not None for axis in axes[: len(call.inputs)])
    mapped_patterns = tuple(
        any(axis is not None for axis in buffer_axes) for buffer_axes in call.index_buffers(axes)
    )
    key = "vmap", axis_data.size, name, axis_data.explicit_mesh_axis, mapped_data, mapped_patterns
    batched = call.memo.once(key, lambda: _batched(call, *key[1:]))

    def leading(operand: Any, axis: int | None, size: int) -> Any:
        return (
            jnp.broadcast_to(operand, (size, *jnp.shape(operand)))
            if axis is None
            else jnp.moveaxis(operand, axis, 0)
        )

    arguments = [
        leading(operand, axis, axis_data.size) if mapped else operand
        for operand, axis, mapped in zip(operands, axes, batched.inputs, strict=False)
    ]
    buffers = call.index_buffers(list(zip(operands, axes, strict=True)))
    for n, mapped in batched.sources:  # A shared pattern gets a batch axis of length one.
        arguments += [leading(buffer, axis, 1) if mapped else buffer for buffer, axis in buffers[n]]
    pairs = zip(call.outputs, batched.outputs, strict=True)
    return bind(batched.call, arguments), [
        0 if mapped else None for output, mapped in pairs for _ in range(output.buffer_count)
    ]


batching.fancy_primitive_batchers[call_p] = _batch
