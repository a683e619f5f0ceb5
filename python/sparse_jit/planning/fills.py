"""A sparse value whose fill is not zero, as the sum of that fill and of what its entries add."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from . import indices, maps, reductions
from .spread import Spread, spread
from .stored import Stored
from .values import Dense, Sparse, Value, zeros

_COUNT = np.dtype(np.int32)
_MASKING_SCORE = -1e4  # or less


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


def linear_in(
    value: Value, summed: Sequence[int], places: Sequence[int], function: Callable[[Value], Value]
) -> Value:
    """`function` sums over the axes `summed`, and puts the others at `places` in its result."""
    assert value.support is not None
    fill, stored = value.fill, value.stored()
    varies_along_sum = bool(fill.varies & set(summed))
    if summed and not varies_along_sum and stored.pattern.extent(summed) <= stored.pattern.nse:
        fill = _zero_where_unused(fill, stored, summed)
    below = fill.at(stored.pattern)
    is_inexact = value.dtype.kind in "fc"
    below = indices.masked(below, jnp.isfinite(below)) if is_inexact else below
    excess = Sparse(Stored.here(stored.pattern, stored.values - below), value.support.sources)
    of_fill = function(fill)
    if value.dtype.kind == "f" and varies_along_sum and is_broadcast(fill):
        # An infinity cannot be subtracted again, so it counts only for the lines that it reaches.
        is_finite = maps.apply(maps.Op(lax.is_finite_p), [fill], np.dtype(bool))
        is_spared = spread(_covers(stored, is_finite, summed), places, of_fill.shape)
        finite = maps.where(is_finite, fill, zeros(fill.shape, fill.dtype))
        of_fill = maps.where(is_spared, function(finite), of_fill)
    return maps.add(function(excess), of_fill)


def _covers(stored: Stored, is_finite: Value, summed: Sequence[int]) -> Value:
    """For each line, whether it has an entry wherever the fill is not finite."""
    marks = maps.convert(maps.apply(maps.Op(lax.not_p), [is_finite], is_finite.dtype), _COUNT)
    covered = Sparse(Stored.here(stored.pattern, marks.at(stored.pattern)), ["selection"])
    counts = [reductions.sum_over(each, summed) for each in (marks, covered)]
    return maps.apply(maps.Op(lax.eq_p), counts, is_finite.dtype)


def _zero_where_unused(fill: Value, stored: Stored, summed: Sequence[int]) -> Value:
    """A line without gaps has no use for its fill, and subtracting a large one would spoil it."""
    kept = indices.others(fill.ndim, summed)
    positions = reductions.lines(stored.pattern, kept).positions
    has_gaps = positions[1:] - positions[:-1] < stored.pattern.extent(summed)
    gaps = Dense(has_gaps.reshape(indices.pick(fill.shape, kept)), given=True)
    return maps.where(spread(gaps, kept, fill.shape), fill, zeros(fill.shape, fill.dtype))
