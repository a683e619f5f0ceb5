"""The compiled plans of one traced call, by the operands' types and what is known of them."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..planning.costs import thresholds
from ..planning.plan import CallFacts
from ..planning.state.signature import Call
from .capacities import refitted
from .runner import JitOptions, Runner


class PlanCache:
    def __init__(
        self,
        call: Call,
        options: JitOptions,
        on_new_plan: Callable[[Sequence[Any]], None],
        *,
        resizes: bool,
    ) -> None:
        """Start an empty cache, which calls `on_new_plan` with the operands' types of each plan.

        Capacities are static unless `resizes` is true.
        """
        self._call, self._options, self._resizes = call, options, resizes
        self._on_new_plan = on_new_plan
        self._runners: dict[Any, Runner] = {}
        self._capacities: dict[Any, tuple[int, ...]] = {}
        self._depends_on_runs = False
        self.lock = threading.RLock()

    @property
    def is_empty(self) -> bool:
        return not self._runners

    def runner(self, avals: tuple[Any, ...], known: CallFacts) -> Runner:
        """Find or make the plan for these operands, with the capacities that were last found."""
        with self.lock:
            situation = self._situation(avals, known)
            capacities = self._capacities.get(situation, ()) if self._resizes else None
            if (runner := self._runners.get((situation, capacities))) is None:
                if len(self._runners) >= thresholds.MOST_PLANS:
                    del self._runners[next(iter(self._runners))]
                known = dataclasses.replace(known, capacities=capacities)
                runner = Runner(self._call, avals, known, self._options)
                self._depends_on_runs |= runner.plan.depends_on_runs
                self._runners[self._situation(avals, known), capacities] = runner
                self._on_new_plan(avals)
            return runner

    def refit(self, runner: Runner, counts: Sequence[int | None], *, exact: bool) -> bool:
        """Tell whether the counts call for other capacities, which the next runner then gets."""
        better = refitted(runner, counts, exact=exact)
        if better is not None:
            self._capacities[self._situation(runner.avals, runner.facts)] = better
        return better is not None

    def _situation(self, avals: Sequence[Any], known: CallFacts) -> tuple[Any, ...]:
        """Return everything that a plan depends on, apart from its capacities."""
        index_facts = known.index_facts
        # Until a plan has read the counts of runs, patterns that differ only in them share a plan.
        if known.keeps_conversions and not self._depends_on_runs:
            index_facts = tuple(
                x and dataclasses.replace(x, runs=(None, None)) for x in index_facts
            )
        return avals, index_facts, known.changing
