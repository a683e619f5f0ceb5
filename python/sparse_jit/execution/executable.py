"""Decide which plan a direct call runs, and which conversions it keeps.

JAX arrays are immutable, so a conversion is kept by the identity of the arrays that it came from,
and is freed with those arrays. The first pattern is inspected at once. Until a later pattern has
been seen to recur, it runs a plan that converts on every call, with `nse` rounded up.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import settings
from ..planning.costs import thresholds
from ..planning.plan import CallFacts, Plan
from ..planning.state.index_facts import inspect_indices
from ..planning.state.signature import Call, Output
from ..runtime.solves import release_factors
from .identity import ByIdentity
from .inspection import Inspection
from .padding import Padder
from .plan_cache import PlanCache
from .runner import CompiledStage, JitOptions, Runner
from .trimming import trimmed_results

Results = tuple[tuple[Output, ...], list[Any]]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """The work that is left for a call whose conversions are all kept."""

    converted: list[int]  # the places of the operands that the conversions came from
    kept: list[Any]
    stage: CompiledStage
    outputs: tuple[Output, ...]
    trim: Callable[[Sequence[Any]], list[Any]] | None  # None if the results have no padding
    is_provisional: bool  # A faster plan would apply if the values stopped changing.


class Executable:
    """One traced call, with its plans and the conversions that it keeps.

    Unless it `resizes`, capacities are static and operands are never padded.
    """

    def __init__(self, call: Call, options: JitOptions, *, resizes: bool) -> None:
        self.call, self.options, self.resizes = call, options, resizes
        self._first_index = len(call.inputs)
        self._inspected: ByIdentity[Inspection] = ByIdentity()
        self._sightings: ByIdentity[int] = ByIdentity()
        self._padder = Padder(call)
        self._plans = PlanCache(call, options, self._padder.note_plan, resizes=resizes)
        self._may_be_canonical = self._may_be_full = True

    def __call__(self, operands: list[Any]) -> Results:
        if not all(isinstance(operand, jax.Array) for operand in operands):
            # A transfer guard should see the operands that the caller left on the host.
            return self._run(operands)
        with settings.allowing_transfers():
            return self._run(operands)

    def _run(self, operands: list[Any]) -> Results:
        patterns = operands[self._first_index :]
        kept = self._inspected.get(patterns) or self._consider(operands)
        if kept is None:
            return self._run_once(operands)
        for array in patterns:
            if array.is_deleted():
                array.block_until_ready()  # This raises JAX's error for a deleted array.
        kept = kept.suited_to(operands, functools.partial(self._converted_patterns, operands))
        runner = kept.runner
        pool = operands + kept.arrays
        pool += kept.converted_values(pool)
        results = runner.main(pool)
        if not kept.counts:
            return runner.plan.outputs, results
        counts = runner.counts(pool, results) if runner.has_late_counts else kept.counts
        if runner.has_late_counts and self._plans.refit(runner, counts, exact=False):
            self._inspect(operands)
            return self._run(operands)
        return self._trimmed(runner.plan, operands, results, counts)

    def repeat(self, operands: list[Any]) -> Repeat | None:
        """Return the work that is left, or None unless all conversions of `operands` are kept."""
        kept = self._inspected.get(operands[self._first_index :])
        if kept is None or (ready := kept.ready_for(operands)) is None:
            return None
        kept, data, values = ready
        runner, counts = kept.runner, kept.counts
        if runner.has_late_counts or runner.main.awaited:
            return None
        converted = [*data, *range(self._first_index, len(operands))]
        plan, is_exact = runner.plan, tuple(counts) == runner.plan.capacities

        def trim(results: Sequence[Any]) -> list[Any]:
            with settings.allowing_transfers():
                return trimmed_results(self.call, plan, runner.avals, results, counts)

        arrays = kept.arrays + values
        return Repeat(
            converted, arrays, runner.main, plan.outputs, None if is_exact else trim,
            bool(runner.facts.changing),
        )  # fmt: skip

    def prepare(self, operands: list[Any]) -> Runner:
        """Return the runner that these operands would use. They may be abstract."""
        patterns = operands[self._first_index :]
        with settings.allowing_transfers():
            kept = self._inspected.get(patterns) or self._consider(operands, eager=True)
        return kept.runner if kept else self._plans.runner(_avals(operands), CallFacts())

    def _consider(self, operands: list[Any], *, eager: bool = False) -> Inspection | None:
        """Inspect the patterns if they are the first or have recurred. Otherwise return None."""
        patterns = operands[self._first_index :]
        if not all(isinstance(array, jax.Array) for array in patterns):
            return None  # NumPy buffers are mutable, so their conversions cannot be kept.
        with self._plans.lock:
            if not eager and not self._plans.is_empty and patterns:
                sightings = (self._sightings.get(patterns) or 0) + 1
                self._sightings.put(patterns, sightings, most=thresholds.MOST_WATCHED)
                if sightings < thresholds.SIGHTINGS_TO_INSPECT:
                    return None
            return self._inspect(operands)

    def _index_facts(self, operands: list[Any], *, cached: bool) -> tuple[Any, ...]:
        pairs = zip(self.call.patterns, self.call.index_buffers(operands), strict=True)
        return tuple(
            inspect_indices(slot.storage, buffers, cached=cached) if buffers else None
            for slot, buffers in pairs
        )

    def _inspect(self, operands: list[Any]) -> Inspection:
        kept = self._converted_patterns(operands)
        self._inspected.put(operands[self._first_index :], kept)
        return kept

    def _converted_patterns(
        self, operands: list[Any], changing: frozenset[int] = frozenset()
    ) -> Inspection:
        """Run the pattern stage, and plan again until the capacities fit its counts."""
        known = CallFacts(self._index_facts(operands, cached=True), changing=changing)
        while True:
            runner = self._plans.runner(_avals(operands), known)
            arrays = runner.patterns(operands)
            counts = runner.counts(operands + arrays)
            if not self._plans.refit(runner, counts, exact=True):
                break
        inspection = Inspection(runner, arrays, counts)
        if runner.factors:
            buffers = [*operands[self._first_index :], *arrays]
            shards = (shard.data for buffer in buffers for shard in buffer.addressable_shards)
            addresses = [shard.unsafe_buffer_pointer() for shard in shards]
            weakref.finalize(inspection, release_factors, addresses)
        return inspection

    def _run_once(self, operands: list[Any]) -> Results:
        """Run a plan that keeps no conversions."""
        padded = self._padder.padded(operands) if self.resizes else operands
        avals = _avals(padded)
        runner = self._plans.runner(avals, CallFacts())
        if self._may_be_canonical and runner.is_worth_inspecting:
            index_facts = self._index_facts(padded, cached=False)
            # Once some call has had padding, calls without any are not worth a separate plan.
            self._may_be_full &= all(x is None or x.full for x in index_facts)
            if not self._may_be_full:
                index_facts = tuple(x and dataclasses.replace(x, full=False) for x in index_facts)
            self._may_be_canonical = any(x and x.canonical for x in index_facts)
            runner = (
                self._plans.runner(avals, CallFacts(index_facts))
                if self._may_be_canonical
                else runner
            )
        while True:
            results = runner.main(padded)
            if not runner.plan.capacities and all(map(operator.is_, padded, operands)):
                return runner.plan.outputs, results
            counts = runner.counts(padded, results)
            if not self._plans.refit(runner, counts, exact=False):
                return self._trimmed(runner.plan, operands, results, counts)
            runner = self._plans.runner(avals, runner.facts)

    def _trimmed(
        self, plan: Plan, operands: list[Any], results: Sequence[Any], counts: Sequence[int | None]
    ) -> Results:
        return plan.outputs, trimmed_results(self.call, plan, operands, results, counts)


def _avals(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([x.aval if hasattr(x, "aval") else jax.typeof(x) for x in operands])
