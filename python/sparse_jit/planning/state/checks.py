"""Checks at run time, and the capacities that need them."""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax.experimental import checkify

from ...backend import index_ops
from ...errors import CapacityError
from ..costs import thresholds
from . import remarks
from .context import planner
from .remarks import Topic


def at_most(count: jax.Array, most: int, message: str) -> jax.Array:
    """`count`, once it has passed. It fills `{count}` in the `message` of a failure."""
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
    given: int,
    static: int = 0,
    least: int = thresholds.SMALL_CAPACITY,
) -> tuple[int, jax.Array]:
    """The capacity for at most `bound` entries that come from `given` others.

    `count_for` takes that, and gives their number. Also returned is a zero that fails at run
    time if they do not fit: add it to what must wait. `static` replaces the usual static room.
    """
    state = planner()
    if state.can_resize:
        capacity = state.resizable(count_for, bound, max(given, least))
        return capacity, state.resizables[-1].needed * 0
    allowed = static or max(thresholds.STATIC_CAPACITY, thresholds.STATIC_GROWTH * given)
    allowed, escape = min(allowed, index_ops.MOST_ENTRIES), state.escape
    if escape and escape.nse is not None and escape.site is state.site:
        capacity = escape.nse
    elif escape and escape.nse is None and bound > allowed:
        raise needs_nse(escape.what, bound)
    else:
        capacity = max(allowed, state.nse)
    count = count_for(room := max(min(bound, capacity), 1))
    return room, count * 0 if bound <= capacity else count - within_capacity(count, capacity)
