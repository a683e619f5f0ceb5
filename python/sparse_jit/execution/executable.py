"""A call on concrete arrays: which plan to run, and which conversions to keep.

JAX arrays are immutable, so conversions are kept by the identity of the arrays that they came
from, and go when those do. The first pattern is inspected at once. Later ones run a plan that
converts as it goes, with `nse` rounded up, until they have been seen to come back.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import settings
from ..backend.index_ops import MOST_ENTRIES
from ..errors import CapacityError
from ..planning.costs import thresholds
from ..planning.plan import CallFacts
from ..planning.state import indices
from ..planning.state.index_facts import inspect_indices
from ..planning.state.signature import Call, Output, split
from ..runtime.solves import release_factors
from . import resize
from .identity import ByIdentity
from .inspection import Inspection
from .runner import CompiledStage, JitOptions, Runner

Results = tuple[tuple[Output, ...], list[Any]]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """What is left to do for a call whose conversions are all kept."""

    converted: list[int]  # the operands that they came from
    kept: list[Any]
    stage: CompiledStage
    outputs: tuple[Output, ...]
    trim: Callable[[Sequence[Any]], list[Any]] | None  # unless the results have no padding
    is_provisional: bool  # values that stay the same again would have a quicker plan


class Executable:
    def __init__(self, call: Call, options: JitOptions, *, resizes: bool) -> None:
        self.call, self.options, self.resizes = call, options, resizes
        self._first_index = len(call.inputs)
        self._inspected: ByIdentity[Inspection] = ByIdentity()
        self._sightings: ByIdentity[int] = ByIdentity()
        self._runners: dict[Any, Runner] = {}
        self._capacities: dict[Any, tuple[int, ...]] = {}
        self._sizes: list[set[int]] = [set() for _ in call.patterns]  # that have a plan
        self._buckets: list[set[int]] = [set() for _ in call.patterns]
        self._may_be_canonical = self._may_be_full = True
        self._depends_on_runs = False  # until a plan does, they make no difference
        self._lock = threading.RLock()

    def __call__(self, operands: list[Any]) -> Results:
        if not all(isinstance(operand, jax.Array) for operand in operands):
            return self._run(
                operands
            )  # a transfer guard is to see what the caller left on the host
        with settings.own_transfers():
            return self._run(operands)

    def _run(self, operands: list[Any]) -> Results:
        patterns = operands[self._first_index :]
        kept = self._inspected.get(patterns) or self._consider(operands)
        if kept is None:
            return self._run_once(operands)
        for array in patterns:
            if array.is_deleted():
                array.block_until_ready()  # raises JAX's own error
        kept = kept.suited_to(operands, functools.partial(self._converted_patterns, operands))
        runner = kept.runner
        pool = operands + kept.arrays
        pool += kept.converted_values(pool)
        results = runner.main(pool)
        if not kept.counts:
            return runner.plan.outputs, results
        counts = runner.counts(pool, results) if runner.has_late_counts else kept.counts
        if runner.has_late_counts and self._refit(runner, counts, exact=False):
            self._inspect(operands)
            return self._run(operands)
        return self._trimmed(runner, results, counts, operands)

    def repeat(self, operands: list[Any]) -> Repeat | None:
        """None unless an earlier call had the same sparse arrays, or as good."""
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
            with settings.own_transfers():
                return self._trimmed(runner, results, counts, runner.avals)[1]

        arrays = kept.arrays + values
        return Repeat(
            converted, arrays, runner.main, plan.outputs, None if is_exact else trim,
            bool(runner.facts.changing),
        )  # fmt: skip

    def prepare(self, operands: list[Any]) -> Runner:
        """The plan that these operands, which may be abstract, would run."""
        patterns = operands[self._first_index :]
        with settings.own_transfers():
            kept = self._inspected.get(patterns) or self._consider(operands, eager=True)
        return kept.runner if kept else self._runner(_avals(operands), CallFacts())

    def _consider(self, operands: list[Any], *, eager: bool = False) -> Inspection | None:
        patterns = operands[self._first_index :]
        if not all(isinstance(array, jax.Array) for array in patterns):
            return None  # NumPy buffers may change under us
        with self._lock:
            if not eager and self._runners and patterns:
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
        known = CallFacts(self._index_facts(operands, cached=True), changing=changing)
        while True:
            runner = self._runner(_avals(operands), known)
            arrays = runner.patterns(operands)
            counts = runner.counts(operands + arrays)
            if not self._refit(runner, counts, exact=True):
                break
        inspection = Inspection(runner, arrays, counts)
        if runner.factors:
            buffers = [*operands[self._first_index :], *arrays]
            shards = (shard.data for buffer in buffers for shard in buffer.addressable_shards)
            addresses = [shard.unsafe_buffer_pointer() for shard in shards]
            weakref.finalize(inspection, release_factors, addresses)
        return inspection

    def _run_once(self, operands: list[Any]) -> Results:
        padded = self._padded(operands)
        avals = _avals(padded)
        runner = self._runner(avals, CallFacts())
        if self._may_be_canonical and runner.is_worth_inspecting:
            index_facts = self._index_facts(padded, cached=False)
            # Where padding comes and goes, its absence is not worth a plan of its own.
            self._may_be_full &= all(x is None or x.full for x in index_facts)
            if not self._may_be_full:
                index_facts = tuple(x and dataclasses.replace(x, full=False) for x in index_facts)
            self._may_be_canonical = any(x and x.canonical for x in index_facts)
            runner = (
                self._runner(avals, CallFacts(index_facts)) if self._may_be_canonical else runner
            )
        while True:
            results = runner.main(padded)
            if not runner.plan.capacities and all(map(operator.is_, padded, operands)):
                return runner.plan.outputs, results
            counts = runner.counts(padded, results)
            if not self._refit(runner, counts, exact=False):
                return self._trimmed(runner, results, counts, operands)
            runner = self._runner(avals, runner.facts)

    def _padded(self, operands: list[Any]) -> list[Any]:
        call = self.call
        data = operands[: self._first_index]
        patterns: list[Any] = []
        for n, (slot, buffers) in enumerate(
            zip(call.patterns, call.index_buffers(operands), strict=True)
        ):
            nse = slot.storage.nse(buffers) if buffers else 0
            if (
                buffers
                and self.resizes
                and self._sizes[n]
                and nse not in self._sizes[n]
                and resize.can_pad(slot.storage)
            ):
                size = resize.bucket(nse, self._buckets[n])
                self._buckets[n].add(size)
                buffers = resize.padded_indices(slot.storage, buffers, size)
                data = [
                    resize.padded_data(x, size) if each.pattern == n else x
                    for x, each in zip(data, call.inputs, strict=True)
                ]
            patterns += buffers
        return data + patterns

    def _runner(self, avals: tuple[Any, ...], known: CallFacts) -> Runner:
        """With the capacities that were last found."""
        with self._lock:
            situation = self._situation(avals, known)
            capacities = self._capacities.get(situation, ()) if self.resizes else None
            if (runner := self._runners.get((situation, capacities))) is None:
                if len(self._runners) >= thresholds.MOST_PLANS:
                    del self._runners[next(iter(self._runners))]
                known = dataclasses.replace(known, capacities=capacities)
                runner = Runner(self.call, avals, known, self.options)
                self._depends_on_runs |= runner.plan.depends_on_runs
                self._runners[self._situation(avals, known), capacities] = runner
                for sizes, slot, buffers in zip(
                    self._sizes, self.call.patterns, self.call.index_buffers(avals), strict=True
                ):
                    sizes.update([slot.storage.nse(buffers)] if buffers else [])
            return runner

    def _situation(self, avals: Sequence[Any], known: CallFacts) -> tuple[Any, ...]:
        """All that a plan depends on, but for its capacities."""
        index_facts = known.index_facts
        if known.keeps_conversions and not self._depends_on_runs:  # runs are counted only then
            index_facts = tuple(
                x and dataclasses.replace(x, runs=(None, None)) for x in index_facts
            )
        return avals, index_facts, known.changing

    def _refit(self, runner: Runner, counts: Sequence[int | None], *, exact: bool) -> bool:
        """Whether the counts call for other capacities, which the next runner will then have."""
        better = list(runner.plan.capacities)
        for n, (count, capacity) in enumerate(zip(counts, runner.plan.capacities, strict=True)):
            if count is None:
                continue
            if count > MOST_ENTRIES:
                indices.check_count(count, f"{runner.plan.sites[n].call}, at least,")
            if count > capacity:  # the counts that follow from this one mean nothing yet
                better[n:] = [count if exact else resize.bucket(count)]
                break
            if exact and capacity > thresholds.SMALL_CAPACITY:
                better[n] = max(count, thresholds.SMALL_CAPACITY)
        if better == list(runner.plan.capacities):
            return False
        if tuple(better) == runner.facts.capacities:
            raise CapacityError(
                f"{runner.plan.sites[len(better) - 1]} has more entries than it can have: a "
                "SparseArray's indices repeat. Make it again with sparse_jit.asarray."
            )
        self._capacities[self._situation(runner.avals, runner.facts)] = tuple(better)
        return True

    def _trimmed(
        self,
        runner: Runner,
        results: Sequence[Any],
        counts: Sequence[int | None],
        operands: Sequence[Any],
    ) -> Results:
        plan, buffers = runner.plan, self.call.index_buffers(operands)
        trimmed: list[Any] = []
        each = split(results, [output.buffer_count for output in plan.outputs])
        for output, own, exact in zip(plan.outputs, each, plan.exact_counts, strict=True):
            if exact is not None and output.storage is not None:
                own = resize.trimmed(output.storage, own, counts[exact] or 0)
            elif output.pattern is not None and buffers[output.pattern]:
                storage = self.call.patterns[output.pattern].storage
                own = resize.trimmed(storage, own, storage.nse(buffers[output.pattern]))
            trimmed += own
        return plan.outputs, trimmed


def _avals(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([x.aval if hasattr(x, "aval") else jax.typeof(x) for x in operands])
