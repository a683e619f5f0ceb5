"""A sparse value whose fill is not zero, as the sum of that fill and of what its entries add.

That multiplies the fill everywhere and subtracts it again at the entries, so large terms which the
dense program never adds could wipe the others out. A check at run time finds where they might, and
the fill is then summed over the gaps alone.
"""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from . import maps
from .context import planner
from .indices import Array
from .spread import Spread
from .stored import Stored
from .values import Deferred, Sparse, Value

_MASKING_SCORE = -1e4  # or less
# Terms that are subtracted again may outweigh those that stay by this factor, at a cost of 3 bits.
MOST_HIDDEN = 8


def is_broadcast(value: Value) -> bool:
    return len(value.varies) < sum(size > 1 for size in value.shape)


def _operation(value: Value) -> tuple[str, list[Value]]:
    inner = value.operand if isinstance(value, Spread) else value
    return (inner.op.name, inner.operands) if isinstance(inner, maps.Map) else ("", [])


def is_shifted(value: Value) -> bool:
    """Whether its entries are added to its fill. Then they cancel none of that."""
    name, operands = _operation(value)
    return name in ("add", "sub") and any(x.has_zero_fill for x in operands)


def is_masked_out(fill: Value) -> bool:
    """As the fill of a masked softmax is: it is zero in every line that the mask lets be."""
    name, operands = _operation(fill)
    if name == "exp":
        return _is_very_low(operands[0])
    factors = operands if name == "mul" else operands[:1] if name == "div" else []
    return any(map(is_masked_out, dict.fromkeys(factors)))


def _is_very_low(value: Value) -> bool:
    if (constant := value.constant()) is not None:
        return bool(constant <= _MASKING_SCORE)
    name, operands = _operation(value)
    return name == "sub" and _is_very_low(operands[0])


class _FillsPart(Deferred):
    """Of a result that is dense anyway, so it is no sparse array's partner."""

    @property
    def is_given(self) -> bool:
        return True


def linear_in(
    value: Value,
    function: Callable[[Value], Value],
    over_gaps: Callable[[], Array],
    is_harmless: Callable[[Value], Array] | None,
) -> Value:
    """`function(value)`, for a linear one. `over_gaps` is what the unstored positions add to it.

    `is_harmless` judges the size of the fill at those entries that are much smaller than it.
    """
    assert value.support is not None
    stored, sources, of_fill = value.stored(), value.support.sources, function(value.fill)

    def at_entries(values: Array) -> Value:
        return Sparse(Stored.here(stored.pattern, values), sources)

    below = value.fill.at(stored.pattern)
    if value.dtype.kind not in "fc":  # integers wrap, and so are exact
        return maps.add(function(at_entries(stored.values - below)), of_fill)

    def everywhere(test: Array) -> Array:
        return (test | ~stored.pattern.mask()).all()

    if is_masked_out(value.fill):
        is_safe = everywhere(below == 0)
    else:
        hidden = jnp.where(MOST_HIDDEN * abs(stored.values) < abs(below), abs(below), 0)
        is_safe = is_harmless(at_entries(hidden)) if is_harmless else everywhere(hidden == 0)
        is_safe &= everywhere(jnp.isfinite(stored.values - below))
        is_safe &= jnp.isfinite(of_fill.compact()).all()

    def exactly() -> Array:
        with planner().nested(is_loop=False):
            return over_gaps()

    def build() -> Array:
        quick = of_fill.compact()
        chosen: Array = lax.cond(is_safe, lambda: jnp.broadcast_to(quick, of_fill.shape), exactly)
        return chosen

    excess = at_entries(stored.values - jnp.where(is_safe, below, 0))
    return maps.add(function(excess), _FillsPart(of_fill.shape, of_fill.dtype, [], build=build))
