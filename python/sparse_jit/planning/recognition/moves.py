"""Rules for the operations that keep a meaning: those that copy an array or move whole axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..state import Shape, indices
from .meanings import Meaning, Node, Role, Step, rule

_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


def moved(step: Step, meaning: Meaning, places: Sequence[int | None]) -> Meaning | None:
    """Return the meaning after a step that puts each axis at its place, or None if one is lost.

    `places` has None for an axis of the operand that the step does not keep whole.
    """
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
    """Return where the step puts each axis of its operand, or None for one not kept whole."""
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
    has_effect = same and same.of and same.of.is_differentiated and step.aval.dtype.kind != "i"
    # The right-hand side of coordinates would still have a derivative.
    if has_effect and operand.playing(Role.COORDINATES):
        return None
    return same.but(is_constant=True) if same and has_effect else same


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


def _whole(node: Node, part: str) -> Node | None:
    """Return the complex array of which the node is the real or imaginary `part`."""
    return node.origin.operands[0] if node.origin and node.origin.name == part else None


@rule("complex")
def _by_parts(step: Step, real: Node, imaginary: Node) -> Meaning | None:
    """Recognise arithmetic of a real and a complex array, which later JAX does part by part."""
    one, other = real.origin, imaginary.origin
    if one is None or other is None or one.name not in _ARITHMETIC:
        return None
    for n in range(1 if one.name == "div" else 2):
        whole, plain = _whole(one.operands[n], "real"), one.operands[1 - n]
        if whole is None or not whole.is_part:
            continue
        if one.name in ("mul", "div"):
            is_scaled = other.name == one.name and _are_equal(plain, other.operands[1 - n])
            source = other.operands[n] if is_scaled else None
        elif one.name == "sub" and n == 1:
            source = other.operands[0] if other.name == "neg" else None
        else:
            source = imaginary
        if source and _whole(source, "imag") is whole:
            widened = dataclasses.replace(plain, array=jnp.asarray(plain.array, step.aval.dtype))
            operands = [widened, whole] if n else [whole, widened]
            (equation,) = jax.make_jaxpr(_ARITHMETIC[one.name])(*(x.array for x in operands)).eqns
            return Step(equation, operands).results()[0].meaning
    return None


def _are_equal(one: Node, other: Node) -> bool:
    return one is other or (one.number() is not None and one.number() == other.number())
