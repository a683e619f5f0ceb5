"""Operations that rearrange."""

from __future__ import annotations

import itertools

from .. import indices, rearrange, slices, spread
from ..values import Constant, Value
from .table import Step, rule

_FAMILY = "Structure"


@rule(_FAMILY, "iota")
def _iota(step: Step, *dynamic_shape: Value) -> Value:
    return spread.Iota(step.aval.shape, step.aval.dtype, step.params["dimension"])


@rule(_FAMILY, "empty", "empty2")
def _any_value(step: Step) -> Value:
    """What a branch gives for another's residual. As zeros, it lets that stay sparse."""
    return Constant(0, step.aval.shape, step.aval.dtype)


@rule(_FAMILY, "broadcast_in_dim")
def _broadcast(step: Step, operand: Value) -> Value:
    return spread.spread(operand, step.params["broadcast_dimensions"], step.aval.shape)


@rule(_FAMILY, "transpose")
def _transpose(step: Step, operand: Value) -> Value:
    return spread.transpose(operand, step.params["permutation"])


@rule(_FAMILY, "reshape", "squeeze")
def _reshape(step: Step, operand: Value) -> Value:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        operand = spread.transpose(operand, step.params["dimensions"])
    return rearrange.reshape(operand, step.aval.shape)


@rule(_FAMILY, "tile")
def _tile(step: Step, operand: Value) -> Value:
    copies = [n for pair in zip(step.params["reps"], operand.shape, strict=True) for n in pair]
    return rearrange.reshape(
        spread.spread(operand, range(1, len(copies), 2), copies), step.aval.shape
    )


@rule(_FAMILY, "slice")
def _slice(step: Step, operand: Value) -> Value:
    steps = step.params["strides"] or [1] * operand.ndim
    if max(steps, default=1) > 1:
        return rearrange.window(operand, step.params["start_indices"], step.aval.shape, steps)
    return slices.window(operand, step.params["start_indices"], step.aval.shape)


@rule(_FAMILY, "dynamic_slice")
def _dynamic_slice(step: Step, operand: Value, *starts: Value) -> Value:
    return slices.moving_window(operand, starts, step.aval.shape)


@rule(_FAMILY, "split", "unstack", takes_empty=True)
def _split(step: Step, operand: Value) -> list[Value] | None:
    if not operand.size:
        return None
    axis = step.params["axis"]
    sizes = [int(size) for size in step.params.get("sizes", [1] * operand.shape[axis])]
    return [
        rearrange.reshape(slices.slice_along(operand, axis, start, size), aval.shape)
        if size
        else Constant(0, aval.shape, aval.dtype)
        for start, size, aval in zip(
            itertools.accumulate(sizes, initial=0), sizes, step.avals, strict=False
        )
    ]


@rule(_FAMILY, "rev")
def _reverse(step: Step, operand: Value) -> Value:
    return rearrange.reverse(operand, step.params["dimensions"])


@rule(_FAMILY, "pad", takes_empty=True)
def _pad(step: Step, operand: Value, outside: Value) -> Value | None:
    if not step.aval.size:
        return None
    if not operand.size:
        return spread.broadcast_to(outside, step.aval.shape)
    return rearrange.pad(operand, outside, step.params["padding_config"])


@rule(_FAMILY, "concatenate", takes_empty=True)
def _concatenate(step: Step, *parts: Value) -> Value | None:
    return rearrange.concatenate(parts, step.params["dimension"]) if step.aval.size else None


@rule(_FAMILY, "stack")
def _stack(step: Step, *parts: Value) -> Value:
    axis, shape = step.params["axis"], step.aval.shape
    axes, layer = indices.others(len(shape), [axis]), (*shape[:axis], 1, *shape[axis + 1 :])
    return rearrange.concatenate([spread.spread(part, axes, layer) for part in parts], axis)
