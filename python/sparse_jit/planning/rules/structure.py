"""Rules for the operations that rearrange elements."""

from __future__ import annotations

import itertools

from ..algebra import reads
from ..state import indices
from ..values import Constant, Value, broadcast, broadcasts, rearrange, slices
from .table import Family, Step, rule


@rule(Family.STRUCTURE, "iota")
def _iota(step: Step, *dynamic_shape: Value) -> Value:
    return broadcasts.Iota(step.aval.shape, step.aval.dtype, step.params["dimension"])


@rule(Family.STRUCTURE, "empty", "empty2")
def _any_value(step: Step) -> Value:
    """Return zeros where a branch fills in for another's residual, so that it can stay sparse."""
    return Constant(0, step.aval.shape, step.aval.dtype)


@rule(Family.STRUCTURE, "broadcast_in_dim")
def _broadcast(step: Step, operand: Value) -> Value:
    return broadcast(operand, step.params["broadcast_dimensions"], step.aval.shape)


@rule(Family.STRUCTURE, "transpose")
def _transpose(step: Step, operand: Value) -> Value:
    return broadcasts.transpose(operand, step.params["permutation"])


@rule(Family.STRUCTURE, "reshape", "squeeze")
def _reshape(step: Step, operand: Value) -> Value:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        operand = broadcasts.transpose(operand, step.params["dimensions"])
    return rearrange.reshape(operand, step.aval.shape)


@rule(Family.STRUCTURE, "tile")
def _tile(step: Step, operand: Value) -> Value:
    copies = [n for pair in zip(step.params["reps"], operand.shape, strict=True) for n in pair]
    return rearrange.reshape(broadcast(operand, range(1, len(copies), 2), copies), step.aval.shape)


@rule(Family.STRUCTURE, "slice")
def _slice(step: Step, operand: Value) -> Value:
    starts, steps = step.params["start_indices"], step.params["strides"] or ()
    corner = [Constant(start, (), indices.index_dtype(start + 1)) for start in starts]
    few = reads.window(operand, corner, step.aval.shape) if max(steps, default=1) == 1 else None
    return few or slices.window(operand, starts, step.aval.shape, steps)


@rule(Family.STRUCTURE, "dynamic_slice")
def _dynamic_slice(step: Step, operand: Value, *starts: Value) -> Value:
    few = reads.window(operand, starts, step.aval.shape)
    return few or slices.moving_window(operand, starts, step.aval.shape)


@rule(Family.STRUCTURE, "split", "unstack", takes_empty=True)
def _split(step: Step, operand: Value) -> list[Value] | None:
    if not operand.size:
        return None
    axis = step.params["axis"]
    sizes = [int(size) for size in step.params.get("sizes", [1] * operand.shape[axis])]
    starts = itertools.accumulate(sizes, initial=0)
    return [
        rearrange.reshape(slices.slice_along(operand, axis, start, size), aval.shape)
        if size
        else Constant(0, aval.shape, aval.dtype)
        for start, size, aval in zip(starts, sizes, step.avals, strict=False)
    ]


@rule(Family.STRUCTURE, "rev")
def _reverse(step: Step, operand: Value) -> Value:
    return rearrange.reverse(operand, step.params["dimensions"])


@rule(Family.STRUCTURE, "pad", takes_empty=True)
def _pad(step: Step, operand: Value, outside: Value) -> Value | None:
    if not step.aval.size:
        return None
    if not operand.size:
        return broadcasts.broadcast_to(outside, step.aval.shape)
    return rearrange.pad(operand, outside, step.params["padding_config"])


@rule(Family.STRUCTURE, "concatenate", takes_empty=True)
def _concatenate(step: Step, *parts: Value) -> Value | None:
    return rearrange.concatenate(parts, step.params["dimension"]) if step.aval.size else None


@rule(Family.STRUCTURE, "stack")
def _stack(step: Step, *parts: Value) -> Value:
    axis, shape = step.params["axis"], step.aval.shape
    axes, layer = indices.others(len(shape), [axis]), (*shape[:axis], 1, *shape[axis + 1 :])
    return rearrange.concatenate([broadcast(part, axes, layer) for part in parts], axis)
