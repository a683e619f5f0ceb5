"""Rules for the sums that are the same in any order of the factors.

    sum(log(diag(L)))      half the log-determinant
    sum((inv(L) @ y)**2)   y @ solve(A, y)

The terms of these sums depend on the order. So each term has a stand-in until it has been summed.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from ..state import Array, indices
from .meanings import Meaning, Node, Role, Step, arranged, rule
from .moves import moved
from .substitutions import FORWARD, hermitian_solve


@rule("neg", "mul", "div")
def _scale(step: Step, *operands: Node) -> Meaning | None:
    for n, operand in enumerate(operands[: 1 if step.name == "div" else None]):
        linear = operand.playing(Role.HALFWAY, Role.TERMS)
        others = [*operands[:n], *operands[n + 1 :]]
        if linear and all(x.repeats_along(linear.axes[-1]) for x in others):
            return linear.but(stand_in=step.on(*others[:n], linear.stand_in, *others[n:]))
    return None


@rule("add", "add_any", "sub", "complex", "real", "imag", "convert_element_type")
def _add_terms(step: Step, *operands: Node) -> Meaning | None:
    terms = [x for operand in operands if (x := operand.playing(Role.TERMS))]
    if len({x.axes for x in terms}) != 1 or not jnp.issubdtype(step.aval.dtype, jnp.inexact):
        return None
    return terms[0].but(stand_in=step.on_stand_ins(Role.TERMS))


@rule("reduce_sum")
def _sum(step: Step, operand: Node) -> Meaning | Node | None:
    if (linear := operand.playing(Role.HALFWAY, Role.TERMS)) is None:
        return None
    if linear.role == Role.TERMS and linear.axes[0] in step.params["axes"]:
        return step.on(linear.stand_in)
    kept = indices.others(len(operand.shape), step.params["axes"])
    return moved(step, linear, indices.find(kept, range(len(operand.shape))))


def _exponent(step: Step) -> float | None:
    if step.name == "pow":
        exponent = step.operands[1].number()
        return float(exponent) if exponent is not None and exponent.dtype.kind != "c" else None
    return step.params.get("y", {"square": 2, "sqrt": 1 / 2, "rsqrt": -1 / 2}.get(step.name))


def _whitened(node: Node, role: Role = Role.HALFWAY) -> Meaning | None:
    """Return the node's meaning if it is `inv(L) @ y` for a Cholesky factor L, in that role."""
    found = node.playing(role)
    return found if found and found.of.is_hermitian and found.steps == (FORWARD,) else None


def _are_partners(one: Meaning, other: Meaning) -> bool:
    """Tell whether the product of the two, summed along the rows, contains the whole inverse."""
    is_real = not jnp.iscomplexobj(one.stand_in.array)
    return one.shares_factors_with(other) and (is_real or one.conjugated != other.conjugated)


def _terms(meaning: Meaning, stand_in: Array) -> Meaning:
    return Meaning(Role.TERMS, meaning.axes[-1:], meaning.of, Node(stand_in))


@rule("abs")
def _modulus(step: Step, operand: Node) -> Meaning | None:
    whitened = _whitened(operand)
    return whitened and whitened.but(role=Role.MODULUS)


@rule("square", "integer_pow", "pow", "mul")
def _square(step: Step, left: Node, *rest: Node) -> Meaning | None:
    if step.name != "mul" and _exponent(step) != 2:
        return None
    right = rest[0] if step.name == "mul" else left
    if right is left and (modulus := _whitened(left, Role.MODULUS)):
        vector = modulus.stand_in.array
        return _terms(modulus, (vector.conj() * hermitian_solve(modulus)).real)
    one, other = _whitened(left), _whitened(right)
    if not (one and other and one.axes == other.axes and _are_partners(one, other)):
        return None
    return _terms(one, one.stand_in.array * hermitian_solve(other))


@rule("dot_general")
def _inner_product(step: Step, left: Node, right: Node) -> Node | None:
    one, other = _whitened(left), _whitened(right)
    if not (one and other and _are_partners(one, other)):
        return None
    summed, batch = (set(zip(*each, strict=True)) for each in step.params["dimension_numbers"])
    *of_matrices, rows = zip(one.axes, other.axes, strict=True)
    if rows not in summed or not (summed | batch).issuperset(of_matrices):
        return None
    return step.on(one.stand_in, Node(hermitian_solve(other)))


@rule("abs", "real", "convert_element_type", "square", "integer_pow", "pow", "sqrt", "rsqrt")
def _power_of_diagonal(step: Step, operand: Node, *_: Node) -> Meaning | None:
    diagonal = operand.playing(Role.DIAGONAL)
    exponent = 1 if step.name in ("abs", "real", "convert_element_type") else _exponent(step)
    if diagonal is None or exponent is None or not jnp.issubdtype(step.aval.dtype, jnp.inexact):
        return None
    is_even = exponent % 2 == 0 and step.aval.dtype.kind == "f"
    if diagonal.is_signed and step.name != "abs" and not is_even:
        return None
    stand_in = step.on(diagonal.stand_in, *step.operands[1:])
    return diagonal.but(stand_in=stand_in, power=diagonal.power * exponent, is_signed=False)


@rule("mul", "div")
def _scale_diagonal(step: Step, *operands: Node) -> Meaning | None:
    signs = 1, 1 if step.name == "mul" else -1
    pairs = zip(signs, operands, strict=True)
    found = [(sign, x) for sign, operand in pairs if (x := operand.playing(Role.DIAGONAL))]
    if not found or any(x.is_signed for _, x in found):
        return None
    first, last = found[0][1], found[-1][1]
    if first.axes != last.axes or not first.shares_factors_with(last):
        return None
    power = sum(sign * x.power for sign, x in found)
    return first.but(stand_in=step.on_stand_ins(Role.DIAGONAL), power=power)


def _log_product(diagonal: Meaning) -> Array:
    """Return the log of the product of the diagonal's power, followed by zeros along its axis."""
    like, (*batch, axis) = diagonal.stand_in.array, diagonal.axes
    share = diagonal.power / 2 if diagonal.of.is_hermitian else diagonal.power
    whole = arranged(share * diagonal.slogdet()[1], batch, like.shape).astype(like.dtype)
    return jnp.where(lax.broadcasted_iota(jnp.int32, like.shape, axis) == 0, whole, 0)


@rule("log", "log2")
def _logarithm(step: Step, operand: Node) -> Meaning | None:
    diagonal = operand.playing(Role.DIAGONAL)
    if diagonal is None or diagonal.is_signed:
        return None
    unit = 1 if step.name == "log" else math.log(2)
    return _terms(diagonal, step.on(diagonal.stand_in).array + _log_product(diagonal) / unit)


@rule("reduce_prod")
def _product(step: Step, operand: Node) -> Node | None:
    diagonal = operand.playing(Role.DIAGONAL)
    if diagonal is None or diagonal.is_signed or diagonal.axes[-1] not in step.params["axes"]:
        return None
    return step.on(Node(diagonal.stand_in.array * jnp.exp(_log_product(diagonal))))
