"""Bounds on a fill that is not a polynomial, such as the masked scores of a softmax.

The bounds come from interval arithmetic in the program's own precision, and vary only from line to
line. Rounding is monotone, so where a line's two bounds are equal, each of its gaps has that value.
Such a line is *settled*, and any other line is *open*.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..state import Array, indices, planner
from ..values import Constant, Factors, Lazy, Value, broadcast, maps, terms, zeros
from ..values.rearrange import Renamed
from .polynomials import is_thin

INCREASING = ("exp", "exp2", "logistic", "tanh", "add", "max", "min", "convert_element_type")
_LINEAR = ("add", "sub", "mul", "div", "neg", "select_n", "convert_element_type")


class Bounds(NamedTuple):
    low: Value
    high: Value

    @property
    def differ(self) -> Value:
        return maps.binary(lax.ne, self.low, self.high)


class StandIn(NamedTuple):
    """A thin value that equals a fill, except in the open lines."""

    value: Value
    is_open: Value | None = None  # a broadcast that marks the open lines


def _parts(value: Value) -> tuple[str, list[Value], Callable[[Sequence[Value]], Value]]:
    """Return the name of a value's operation, its operands, and a function that reapplies it."""
    if isinstance(value, Renamed) and value.renaming.is_reshape:
        return "reshape", [value.operand], lambda operands: value.renaming(operands[0])
    operation, operands = terms.parts_of(value) or (None, [])
    return (operation.op.name, operands, operation.on) if operation else ("", [], lambda _: value)


def is_very_low(value: Value) -> bool:
    """Tell whether a masking score was added to `value`, which suggests that bounds will help."""

    def judged() -> bool:
        if (constant := value.constant()) is not None:
            return value.dtype.kind != "c" and bool(constant <= thresholds.MASKING_SCORE)
        name, operands, _ = _parts(value)
        if name == "sub" and (constant := operands[1].constant()) is not None:
            return is_very_low(Constant(-constant, (), value.dtype)) or is_very_low(operands[0])
        is_scaled = name in ("mul", "div") and not all(x.varies for x in operands)
        if name in ("add", "convert_element_type", "reshape") or is_scaled:
            return any(map(is_very_low, operands))
        return name == "sub" and is_very_low(operands[0])

    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    return is_float and planner().memo.once(("low", terms.identity(value)), judged)


def is_masked_out(fill: Value) -> bool:
    """Tell whether `fill` is like that of a masked softmax: zero unless a line is all hidden."""

    def judged() -> bool:
        name, operands, _ = _parts(fill)
        if name in ("exp", "exp2", "logistic"):
            return is_very_low(operands[0])
        if name in ("add", "sub", "select_n"):
            cases = [x for x in operands[name == "select_n" :] if not x.is_zero]
            return bool(cases) and all(map(is_masked_out, cases))
        is_linear = name in ("mul", "neg", "convert_element_type", "reshape")
        return any(map(is_masked_out, operands if is_linear else operands[: name == "div"]))

    result: bool = planner().memo.once(("masked out", terms.identity(fill)), judged)
    return result


def stand_in(fill: Value) -> StandIn | None:
    """Return a thin stand-in for `fill`, or None if too many lines are likely to be open.

    A fill that is not thin itself has a stand-in only if it comes from a mask.
    """

    def found() -> StandIn | None:
        if is_thin(fill):
            return StandIn(fill)
        name, operands, rebuilt = _parts(fill)
        if name not in (*_LINEAR, "reshape"):
            bounds = between(fill) if any(map(is_very_low, operands)) else None
            return bounds and StandIn(bounds.low, bounds.differ)
        each = list(map(stand_in, operands))
        if not all(each):
            return _of_weighted(fill, name, each)
        marks = [x.is_open for x in each if x and x.is_open]
        marks = [rebuilt(marks)] if name == "reshape" and marks else marks
        value = rebuilt([x.value for x in each if x])
        is_open = functools.reduce(maps.add, marks) if marks else None
        suits = is_open is not None and is_open.is_broadcast and is_thin(value)
        return StandIn(value, is_open) if suits else _of_weighted(fill, name, each)

    result: StandIn | None = planner().memo.once(("stand-in", terms.identity(fill)), found)
    return result


def _of_weighted(fill: Value, name: str, operands: Sequence[StandIn | None]) -> StandIn | None:
    """Return a stand-in for a masked softmax times anything, such as a dropout mask.

    The product is zero wherever the softmax is.
    """
    if name not in ("mul", "select_n") or not is_masked_out(fill):
        return None
    suited = [x for x in operands if x and x.value.is_broadcast and is_masked_out(x.value)]
    if not suited or (
        name == "select_n" and sum(not (x and x.value.is_zero) for x in operands[1:]) > 1
    ):
        return None
    nothing, (weights, is_open) = zeros(fill.shape, fill.dtype), suited[0]
    has_weight = maps.binary(lax.ne, weights, nothing)
    return StandIn(nothing, maps.add(has_weight, is_open) if is_open else has_weight)


def between(value: Value, lines: frozenset[int] | None = None) -> Bounds | None:
    """Return bounds on `value` that vary along the axes `lines` at most, or None.

    By default, `lines` holds the axes along which the last broadcast operand varies.
    """
    if not value.varies or (value.is_broadcast and lines is not None and value.varies <= lines):
        return Bounds(value, value)
    if (factors := value.factors()) is not None and not value.is_broadcast:
        return _of_product(value, factors)
    name, operands, rebuilt = _parts(value)
    if value.is_broadcast or not name:
        return _extremes(value) if value.is_broadcast or value.fits or value.is_given else None
    if lines is None:
        lines = next((x.varies for x in operands[::-1] if x.is_broadcast and x.varies), None)
    each = [between(x, frozenset() if name == "reshape" else lines) for x in operands]
    known = [bounds for bounds in each if bounds is not None]
    if len(known) < len(each):
        return None
    lows, highs = [x.low for x in known], [x.high for x in known]
    if name in (*INCREASING, "reshape") and jnp.issubdtype(value.dtype, jnp.floating):
        return Bounds(rebuilt(lows), rebuilt(highs))
    if name in ("sub", "neg"):
        return Bounds(rebuilt([*lows[:-1], highs[-1]]), rebuilt([*highs[:-1], lows[-1]]))
    if name == "mul" or (name == "div" and lows[1] is highs[1]):
        corners = [
            rebuilt([x, y]) for x in dict.fromkeys(known[0]) for y in dict.fromkeys(known[1])
        ]
        least, most = (functools.partial(maps.binary, x) for x in (lax.min, lax.max))
        return Bounds(functools.reduce(least, corners), functools.reduce(most, corners))
    if name == "eq":
        (low, other_low), (high, other_high) = lows, highs
        may = maps.multiply(
            maps.binary(lax.le, low, other_high), maps.binary(lax.le, other_low, high)
        )
        return Bounds(maps.multiply(rebuilt([low, other_high]), rebuilt([high, other_low])), may)
    return None


def _number(like: Value, build: Callable[[], Array]) -> Value:
    """Return a lazy scalar, broadcast to the shape of `like`."""
    return broadcast(Lazy((), like.dtype, [like], build=build), [], like.shape)


def _extremes(value: Value) -> Bounds:
    def found() -> Bounds:
        least = _number(value, lambda: value.compact().min())
        return Bounds(least, _number(value, lambda: value.compact().max()))

    bounds: Bounds = planner().memo.once(("extremes", terms.identity(value)), found)
    return bounds


def longest_line(factors: Factors) -> Array:
    """Return the largest Euclidean norm among the left factor's lines along the summed axes."""
    summed = [n for n, label in enumerate(factors.left_labels) if label not in factors.labels]
    array = factors.left.dense().astype(indices.arithmetic_dtype(factors.left.dtype))
    return jnp.sqrt(jnp.square(array).sum(summed).max())


def _of_product(value: Value, factors: Factors) -> Bounds | None:
    """Bound a product by the Cauchy-Schwarz inequality, with a margin for rounding."""
    sides, dtype = (factors, factors.swapped()), indices.arithmetic_dtype(value.dtype)
    if dtype.kind != "f" or any(x.left.is_sparse or not x.left.fits for x in sides):
        return None

    def build() -> Array:
        bound = thresholds.BOUND_MARGIN * longest_line(sides[0]) * longest_line(sides[1])
        return bound.astype(value.dtype)

    high: Value = planner().memo.once(
        ("bound", terms.identity(value)), lambda: _number(value, build)
    )
    return Bounds(maps.negative(high), high)
