"""Decide whether a direct call must run again with other capacities."""

from __future__ import annotations

from collections.abc import Sequence

from ..backend.index_ops import MOST_ENTRIES
from ..errors import CapacityError
from ..planning.costs import thresholds
from ..planning.state import indices
from .padding import bucket
from .runner import Runner


def refitted(
    runner: Runner, counts: Sequence[int | None], *, exact: bool
) -> tuple[int, ...] | None:
    """Return capacities that suit the counts of a run, or None if the plan's capacities do.

    A pattern that recurs gets `exact` capacities. Other patterns get rounded ones, to share plans.
    """
    plan = runner.plan
    better = list(plan.capacities)
    for n, (count, capacity) in enumerate(zip(counts, plan.capacities, strict=True)):
        if count is None:
            continue
        if count > MOST_ENTRIES:
            indices.check_count(count, f"{plan.sites[n].call}, at least,")
        if count > capacity:
            # The later counts were taken on a pattern that was cut short, so they are dropped.
            better[n:] = [count if exact else bucket(count)]
            break
        if exact and capacity > thresholds.SMALL_CAPACITY:
            better[n] = max(count, thresholds.SMALL_CAPACITY)
    if better == list(plan.capacities):
        return None
    if tuple(better) == runner.facts.capacities:
        raise CapacityError(
            f"{plan.sites[len(better) - 1]} has more entries than it can have: a "
            "SparseArray's indices repeat. Make it again with sparse_jit.asarray."
        )
    return tuple(better)
