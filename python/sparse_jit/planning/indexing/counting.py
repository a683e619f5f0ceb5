"""Adding updates at sparse indices, as `bincount`, `histogram` and `nonzero` do.

Most of the indices are equal. So one of them stands for all, and its update is multiplied by their
number.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from ...backend.index_ops import MOST_ENTRIES
from ..patterns import Pattern, Stored
from ..products import contraction
from ..reductions.prefixes import Cumulative
from ..state import Array, indices
from ..values import Broadcast, Dense, Sparse, Value, maps, union_of, zeros
from ..values.wide import WideCounts
from .addressing import Addressing


def _steps_of(value: Value) -> set[Cumulative | None]:
    """Return the stepwise vectors that `value` is a function of.

    None in the set stands for anything else that varies.
    """
    if isinstance(value, Broadcast) and value.repeats == 1:
        return _steps_of(value.operand)
    if isinstance(value, maps.Map):
        return set().union(*map(_steps_of, dict.fromkeys(value.operands)))
    if not value.varies:
        return set()
    return {value if isinstance(value, Cumulative) and value.is_stepwise else None}


def _stretches(steps: Cumulative) -> tuple[Pattern, Array]:
    """Return the first position and the length of each stretch between two entries."""
    listed, length = steps.lines.pattern, steps.size
    with listed.deriving():
        starts = jnp.pad(indices.masked(steps.lines.columns, listed.valid, length), (1, 0))
        lengths = jnp.diff(starts, append=np.array([length], starts.dtype))
        return Pattern.listing([starts], steps.shape, lengths > 0), lengths


def added(operand: Value, updates: Value, addressing: Addressing) -> Value | None:
    """Add the updates into a dense operand.

    Return None unless only a few of the indices and updates differ from the rest.
    """
    inputs, size = [updates, *addressing.operands], updates.size
    offsets = (x.offset_axis for x in addressing.coordinates if x.offset_axis is not None)
    if any(updates.shape[axis] > 1 for axis in offsets):
        return None
    steps = set().union(*map(_steps_of, inputs))
    dtype = indices.arithmetic_dtype(operand.dtype)
    is_wide = size > MOST_ENTRIES + 1 and dtype == np.int32
    dtype = np.dtype(np.int64) if is_wide else dtype
    parts: list[tuple[Array, Addressing, Pattern, Array | None]]
    if addressing.has_sparse_starts and not any(x.fill.varies for x in addressing.operands):
        listed = union_of(inputs)
        first = Pattern.corner([1] * updates.ndim, updates.shape)
        fills = addressing.with_starts(lambda start: start.fill)
        parts = [(updates.at(listed), addressing, listed, None)]
        if updates.fill.varies:
            is_listed = Sparse(Stored.ones(listed, bool))
            others = maps.where(is_listed, zeros((), updates.dtype), updates)
            rest = contraction.total(others, range(updates.ndim)).dense()
            parts.append((jnp.reshape(rest, 1), fills, first, None))
        else:
            with indices.wide_enough(size):
                gaps = size - listed.count().astype(indices.index_dtype(size))[None]
            parts.append((updates.fill.at(first), fills, first, gaps))
    elif len(steps) == 1 and (stepwise := steps.pop()) and updates.shape == stepwise.shape:
        starts, lengths = _stretches(stepwise)
        parts = [(updates.at(starts), addressing, starts, lengths)]
    else:
        return None
    total = operand.dense().reshape(-1)
    for numbers, where, pattern, counts in parts:
        target, _ = where.pointed_at(pattern)
        place = indices.masked(target.key(range(operand.ndim)), target.valid, operand.size)
        with indices.wide_enough(size):
            numbers = numbers.astype(dtype)
            if counts is not None:
                numbers = jnp.where(counts > 0, numbers * counts.astype(dtype), 0)
            total = total.astype(dtype).at[place].add(numbers, mode="drop")
    total = total.reshape(operand.shape)
    return WideCounts(total, operand.dtype, size) if is_wide else Dense(total.astype(operand.dtype))
