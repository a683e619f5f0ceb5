"""Checks at run time, and the capacities that need them."""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax.experimental import checkify

from ...backend import index_ops, targets
from ...backend.targets import Target
from ...errors import CapacityError
from ..costs import thresholds
from . import counts, remarks
from .context import Count, planner
from .counts import Size
from .remarks import Topic


def at_most(count: jax.Array, most: int, message: str) -> jax.Array:
    """Return `count`, after a run-time check that it is at most `most`.

    On failure, the count replaces `{count}` in `message`.
    """
    count = remarks.marked(count, Topic.CHECK)
    if planner().approach.raises_errors:
        return index_ops.require(count, most, message)
    checkify.check(count <= most, "a check failed")
    return count


def within_capacity(count: jax.Array, capacity: int) -> jax.Array:
    message = (
        f"sparse_jit: {planner().site.call} gives {{count}} entries, more than the capacity of "
        f"{capacity}. Pass nse= of at least that many."
    )
    return at_most(count, capacity, message)


def needs_nse(what: str, bound: int) -> CapacityError:
    return CapacityError(
        f"{planner().site.call}: {what} needs a static size here, and may hold up to {bound:,} "
        "entries. Pass nse= to sparse_jit."
    )


def reserve(
    count_for: Callable[[int], jax.Array],
    bound: int,
    given: Size,
    static: int = 0,
    least: int = thresholds.SMALL_CAPACITY,
    *,
    is_cached: bool = False,
) -> tuple[Size, jax.Array]:
    """Choose the capacity for at most `bound` entries that are computed from `given` others.

    `count_for` takes a static capacity, and returns the number of entries. `static` replaces the
    usual static capacity. If the pattern `is_cached`, a direct call counts the entries once, and
    plans for that number.

    Also return a zero, to be added to whatever must wait for the count. Computing that zero fails
    at run time if the entries do not fit.
    """
    state, likely = planner(), counts.likely(given)
    is_counted_once = is_cached and state.keeps_conversions
    if state.can_resize and (is_counted_once or state.escape or not can_count()):
        capacity = state.resizable(count_for, bound, max(likely, least))
        return capacity, state.resizables[-1].needed * 0
    growth = thresholds.STATIC_GROWTH * counts.room(given)
    allowed = static or max(thresholds.STATIC_CAPACITY, growth)
    allowed, escape = min(allowed, index_ops.MOST_ENTRIES), state.escape
    if escape and escape.nse is not None and escape.site is state.site:
        capacity, is_static = escape.nse, True
    elif escape and escape.nse is None and bound > allowed:
        raise needs_nse(escape.what, bound)
    else:
        capacity, is_static = max(allowed, state.nse), bool(escape and escape.nse is None)
    room = max(min(bound, capacity), 1)
    is_padded = bound > min(room, thresholds.LEAST_COUNTED)
    if can_count() and is_padded and not is_static:
        most = min(bound, index_ops.MOST_ENTRIES)
        size, count = counts.counted(count_for(1), Count(min(max(likely, 1), most), room, most))
        return size, count * 0
    count = count_for(room)
    return room, count * 0 if bound <= capacity else count - within_capacity(count, capacity)


def can_count() -> bool:
    """Tell whether an intermediate may get its size as the program runs."""
    return targets.current() == Target.KERNELS and planner().approach.counts_entries
