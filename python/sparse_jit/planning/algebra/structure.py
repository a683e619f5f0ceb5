"""What one value is in terms of others: a product over labelled axes, a sum, or a reshape.

To *open* a value is to replace it by those parts. This module reads only how values were made, and
never which of their forms have been emitted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..state import indices, planner
from ..values import Broadcast, Constant, Factor, Lazy, Value, View, broadcast, maps, terms
from ..values.diagonals import is_diagonal
from ..values.maps import Map
from ..values.rearrange import Renamed, reshape


class Monomial(NamedTuple):
    """A product of factors. Labels below the value's rank are its axes, and the rest are summed."""

    factors: Sequence[tuple[Value, Sequence[int | None]]]
    coefficient: Any = 1


class Addition(NamedTuple):
    terms: Sequence[tuple[int, Value]]  # each term with its sign


class Reshape(NamedTuple):
    operand: Value


Structure = Monomial | Addition | Reshape


class Reading(NamedTuple):
    structure: Structure | None  # None for an atom, which is best used as it is
    weight: float  # the numbers that a product with the value reads, for each column of its partner
    is_sparse_chain: bool = False  # The value is made of sparse products, however full it is.


def stored(value: Value) -> float:
    """Return how many numbers it takes to hold `value`."""
    is_listable = value.support is not None and value.sparsity.likely < value.size
    compact = math.prod(indices.pick(value.shape, sorted(value.varies)))
    return min(value.sparsity.likely, compact) if is_listable else compact


def reading(value: Value) -> Reading:
    """Return the structure of `value` if it is worth opening, and otherwise read it as an atom.

    A value is worth opening if its parts are smaller than it is.
    """
    known: dict[Value, Reading] = planner().memo.once("readings", dict)
    waiting = [(value, _structure(value))] if value not in known else []
    while waiting:  # A chain may be deeper than Python's stack.
        current, structure = waiting[-1]
        if unread := [part for part in parts_of(structure) if part not in known]:
            waiting += [(part, _structure(part)) for part in dict.fromkeys(unread)]
        else:
            known.setdefault(current, _judged(current, structure, known))
            waiting.pop()
    return known[value]


def parts_of(structure: Structure | None) -> list[Value]:
    if isinstance(structure, Monomial):
        return [part for part, _ in structure.factors]
    if isinstance(structure, Addition):
        return [part for _, part in structure.terms]
    return [structure.operand] if structure else []


def is_virtual(value: Value) -> bool:
    """Tell whether `value` is large, and is a product of sparse or far smaller parts.

    A sum with such a term is virtual too.
    """
    if not value.is_large or not is_expansion(value):
        return False
    addition = addition_in(value)
    terms = [x for x in parts_of(addition) if is_expansion(x)] if addition else [value]
    gain = thresholds.REASSOCIATION_GAIN if value.fits else 1
    return any(x.is_sparse_chain or gain * x.weight < value.size for x in map(reading, terms))


def is_expansion(value: Value) -> bool:
    """Tell whether `value` is worth opening, other than for the axes that it moves or repeats."""
    return reading(value.operand if isinstance(value, Broadcast) else value).structure is not None


def addition_in(value: Value) -> Addition | None:
    """Return the terms of a sum that is worth opening, even if it was reshaped or transposed."""
    structure = reading(value).structure
    if isinstance(structure, Reshape) and (inner := addition_in(structure.operand)):
        return Addition([(sign, reshape(term, value.shape)) for sign, term in inner.terms])
    if (
        isinstance(value, Broadcast)
        and value.repeats == 1
        and (inner := addition_in(value.operand))
    ):
        return Addition([(n, broadcast(term, value.axes, value.shape)) for n, term in inner.terms])
    if isinstance(value, View) and structure and value.factors() is None:
        return addition_in(value.inner)
    return structure if isinstance(structure, Addition) else None


def as_outer_product(value: Value) -> list[Factor] | None:
    """Return the two factors of a large product of broadcasts that is worth opening, or None."""
    structure = reading(value).structure if value.is_large and not value.is_broadcast else None
    parts = parts_of(structure) if isinstance(structure, Monomial) else []
    if len(parts) != 2 or not all(x.shape == value.shape and x.is_broadcast for x in parts):
        return None
    sides = [Factor(*without_repeats(part)) for part in parts]
    is_narrow = all(x.dtype == value.dtype and len(axes) < value.ndim for x, axes in sides)
    return sides if is_narrow else None


def has_a_varying_fill(value: Value) -> bool:
    return value.is_sparse and bool(value.fill.varies)


def power_of(operation: Map, operands: Sequence[Value]) -> int | None:
    """Return the exponent, if `operation` raises its first operand to a small whole power."""
    name = operation.op.name
    exponent = {"square": 2, "integer_pow": dict(operation.op.params).get("y")}.get(name)
    exponent = operands[1].constant() if name == "pow" else exponent
    is_whole = exponent is not None and exponent in range(thresholds.HIGHEST_POWER + 1)
    return int(exponent.real) if is_whole and exponent is not None else None


def _structure(value: Value) -> Structure | None:
    if not jnp.issubdtype(value.dtype, jnp.number):
        return None
    if isinstance(value, Broadcast):
        return Monomial([(value.operand, value.axes)])
    if (factors := value.factors()) is not None:
        if not factors.left.dtype == factors.right.dtype == value.dtype:
            return None
        names = {label: axis for axis, label in enumerate(factors.labels)}
        sides = (factors.left, factors.left_labels), (factors.right, factors.right_labels)
        return Monomial(
            [(x, [names.get(n, value.ndim + n) for n in labels]) for x, labels in sides]
        )
    if isinstance(value, View):
        return Monomial([(value.inner, range(value.ndim))])
    if isinstance(value, Renamed) and value.renaming.is_reshape:
        return Reshape(value.operand)
    return _elementwise(value) if isinstance(value, Map) and value.varies else None


def _elementwise(value: Map) -> Structure | None:
    name, operands, axes = value.op.name, value.operands, range(value.ndim)
    if name in ("add", "sub"):
        signs = 1, 1 if name == "add" else -1
        return Addition([each for each in zip(signs, operands, strict=True) if not each[1].is_zero])
    if name == "neg":
        return Monomial([(operands[0], axes)], -1)
    if name == "mul":
        return Monomial([(x, axes) for x in operands])
    if exponent := power_of(value, operands):
        return Monomial([(operands[0], axes)] * exponent)
    is_scaled = name == "div" and operands[1].is_broadcast and operands[0].constant() is None
    if is_scaled and jnp.issubdtype(value.dtype, jnp.inexact):
        one = Constant(1, value.shape, value.dtype)
        return Monomial([(operands[0], axes), (value.on([one, operands[1]]), axes)])
    if name == "select_n" and len(operands[1:]) == 2 and operands[0].dtype == bool:
        test, if_false, if_true = operands
        if if_false.is_zero:
            return Monomial([(test, axes), (if_true, axes)])
        if if_true.is_zero and test.is_broadcast:
            negated = maps.apply(maps.Op(lax.not_p), [test], test.dtype)
            return Monomial([(negated, axes), (if_false, axes)])
    return None


def _judged(value: Value, structure: Structure | None, known: dict[Value, Reading]) -> Reading:
    """Decide whether `value` is worth opening, given the `known` readings of its parts."""
    atom, parts = Reading(None, value.work_per_column or stored(value)), parts_of(structure)
    weights = [known[part].weight for part in parts]
    opened = [part for part in parts if is_expansion(part)]
    if structure is None or not parts:
        return atom
    chains = [known[part].is_sparse_chain for part in parts]
    is_chain = value.factors() is not None or any(chains)
    is_chain &= all(x or y.is_sparse or not y.varies for x, y in zip(chains, parts, strict=True))
    if isinstance(value, Broadcast):
        return Reading(structure, weights[0], chains[0])
    if isinstance(structure, Reshape):
        return (
            Reading(structure, weights[0], chains[0])
            if opened or has_a_varying_fill(parts[0])
            else atom
        )
    if isinstance(structure, Addition):
        # Terms often share their work, as the powers in a polynomial do.
        weight = max(weights) + sum(known[x].weight for x in parts if x not in opened)
        # A difference of thin broadcasts is not split, since what they have in common may be large.
        is_worth_it = any(not x.is_broadcast or _is_far_larger(x, known[x]) for x in opened)
    else:
        weight = sum(weights)
        is_worth_it = value.factors() is not None or _is_worth_factoring(value, parts, opened)
    size = math.prod(indices.pick(value.shape, sorted(value.varies)))
    is_smaller = weight < (size if value.fill.varies or opened else atom.weight)
    # To make a product of sparse arrays may cost far more than its size, so its parts are weighed.
    is_worth_it &= is_smaller or is_chain
    return Reading(structure, weight, is_chain) if is_worth_it else atom


def _is_far_larger(value: Value, value_reading: Reading) -> bool:
    """Tell whether `value`, even without its repeats, is far larger than its parts."""
    size = math.prod(indices.pick(value.shape, sorted(value.varies)))
    return (
        value_reading.is_sparse_chain or thresholds.REASSOCIATION_GAIN * value_reading.weight < size
    )


def _is_worth_factoring(value: Value, parts: Sequence[Value], opened: Sequence[Value]) -> bool:
    """Tell whether to open an elementwise product.

    A product with a sparse mask is computed at the mask's entries instead.
    """
    if value.fits and sum(addition_in(part) is not None for part in parts) > 1:
        return False  # Multiplying out the square of a difference would cause cancellation.
    spans = [part.varies for part in parts]
    is_outer = all(span < value.varies for span in spans)
    sparse = [part for part in parts if part.is_sparse and not _is_diagonal(part)]
    if len(sparse) > 1:
        return is_outer
    if sparse and sparse[0] not in opened:
        return is_outer and (bool(opened) or has_a_varying_fill(sparse[0]))
    if sparse and not sparse[0].is_broadcast:
        return all(x.is_broadcast or _is_diagonal(x) for x in parts if x is not sparse[0])
    return is_outer or bool(opened)


def _is_diagonal(value: Value) -> bool:
    return is_diagonal(value.operand if isinstance(value, Broadcast) else value)


def without_repeats(value: Value) -> tuple[Value, tuple[int, ...]]:
    """Return `value` with only the axes that it varies along, if possible, and the axes kept."""
    kept = tuple(sorted(value.varies))
    shape = indices.pick(value.shape, kept)
    if not value.is_broadcast:
        return value, tuple(range(value.ndim))
    if isinstance(value, Constant):
        return Constant(value.constant(), (), value.dtype), ()
    if isinstance(value, Broadcast) and not value.operand.is_broadcast:
        return broadcast(value.operand, indices.find(kept, value.axes), shape), kept
    if not value.is_sparse:
        return Lazy(shape, value.dtype, [value], build=lambda: value.compact().reshape(shape)), kept
    try:
        narrow = terms.narrowed(value, indices.others(value.ndim, kept))
    except terms.Unsuitable:
        return value, tuple(range(value.ndim))
    return broadcast(narrow, indices.find(kept, range(value.ndim)), shape), kept
