"""Rules for the operations that keep a meaning: those that copy an array or move whole axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..state import Shape, indices
from .meanings import Meaning, Node, Role, Step, rule


def moved(step: Step, meaning: Meaning, places: Sequence[int | None]) -> Meaning | None:
    """`places` tells where the step puts each axis of the operand, if it keeps that whole."""
    axes = indices.pick(places, meaning.axes)
    if None in axes:
        return None
    has_stand_in = meaning.stand_in is not None
    return meaning.but(axes=axes, stand_in=step.on(meaning.stand_in) if has_stand_in else None)


def _same_axis(old: Shape, axis: int, new: Shape) -> int | None:
    before = math.prod(old[:axis])
    found = (n for n, size in enumerate(new) if size == old[axis] and math.prod(new[:n]) == before)
    return next(found, None)


def places_after(step: Step) -> Sequence[int | None]:
    """Where it puts each axis of its operand, if it keeps that whole."""
    old, new, params = step.operands[0].shape, step.aval.shape, step.params
    if step.name == "transpose":
        return indices.find(params["permutation"], range(len(old)))
    if step.name == "broadcast_in_dim":
        return list(map(int, params["broadcast_dimensions"]))
    if step.name == "slice":
        return [axis if size == new[axis] else None for axis, size in enumerate(old)]
    if step.name == "reshape" and params["dimensions"] is not None:
        return [None] * len(old)
    return [_same_axis(old, axis, new) for axis in range(len(old))]


@rule("transpose", "broadcast_in_dim", "reshape", "squeeze", "slice")
def _move(step: Step, operand: Node, *sizes: Node) -> Meaning | None:
    return operand.meaning and moved(step, operand.meaning, places_after(step))


@rule("copy", "name", "pvary", "reshard", "sharding_constraint", "convert_element_type")
def _copy(step: Step, operand: Node) -> Meaning | None:
    dtypes = step.equation.invars[0].aval.dtype, step.aval.dtype
    is_same = dtypes[0] == dtypes[1] or all(x.kind == "i" and x.itemsize >= 4 for x in dtypes)
    return (
        moved(step, operand.meaning, range(step.aval.ndim)) if operand.meaning and is_same else None
    )


@rule("stop_gradient")
def _stop_gradient(step: Step, operand: Node) -> Meaning | None:
    same = operand.meaning and moved(step, operand.meaning, range(step.aval.ndim))
    is_felt = same and same.of and same.of.is_differentiated and step.aval.dtype.kind != "i"
    return same.but(is_constant=True) if same and is_felt else same


@rule("conj")
def _conjugate(step: Step, operand: Node) -> Meaning | None:
    same = operand.meaning and moved(step, operand.meaning, range(step.aval.ndim))
    return same and same.but(conjugated=tuple(not x for x in same.conjugated))


@rule("add", "sub")
def _add_zero(step: Step, left: Node, right: Node) -> Meaning | None:
    return left.meaning if left.shape == step.aval.shape and right.number() == 0 else None


@rule("select_n")
def _no_choice(step: Step, test: Node, first: Node, *others: Node) -> Meaning | Node | None:
    if first.meaning and all(x is first for x in others):
        return first
    return first.meaning if test.playing(Role.FALSE) else None
