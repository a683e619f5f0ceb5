"""Rules for loops.

Each carry has a *convention*, which says what arrays it is passed as (see `values/conventions.py`).
The conventions are found by tracing the body until they reach a fixed point.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..kernels import joins
from ..patterns import Pattern
from ..patterns.demands import Demands
from ..reductions import monoids
from ..state import Array, checks, indices, loop_body, planner
from ..state.jaxprs import scan_counts
from ..state.signature import split
from ..values import Constant, Dense, Value, broadcast, conventions, layers, like, maps
from ..values.conventions import (
    AsCounted,
    AsDense,
    AsEntries,
    AsItWas,
    AsSample,
    AsValues,
    Convention,
    Description,
)
from ..values.rearrange import concatenate, reshape
from ..values.slices import LayerByLayer, moving_window
from .control import needs_planning, resampled
from .table import Family, Step, rule

Body = Callable[[list[Value]], Sequence[Value]]


def _conventions(initial: Sequence[Value], body: Body, iterations: int | None) -> list[Convention]:
    """Choose each carry's convention. An unchanged carry, like a cotangent, need not be built."""
    lazy = {n: x for n, x in enumerate(initial) if not x.is_buffer and x.varies}
    fixed = {n for n, x in lazy.items() if not (x.support or x.fits)}
    changed = set[int]()

    def moving_body(moving: Sequence[int], carries: list[Value]) -> Sequence[Value]:
        given = dict(zip(moving, carries, strict=True))
        results = body([given.get(n, value) for n, value in enumerate(initial)])
        changed.update(n for n in fixed if results[n] is not initial[n])
        return indices.pick(results, moving)

    while True:
        moving = indices.others(len(initial), fixed)
        firsts = indices.pick(initial, moving)
        kinds = _settle(firsts, partial(moving_body, moving), iterations, must_probe=bool(fixed))
        if changed.isdisjoint(fixed):
            by_place = dict(zip(moving, kinds, strict=True))
            return [by_place.get(n) or AsItWas(value) for n, value in enumerate(initial)]
        fixed -= changed


def _settle(
    initial: Sequence[Value], body: Body, iterations: int | None, *, must_probe: bool
) -> list[Convention]:
    """Find for each carry a convention that suits its first value and the body's result."""
    depth = planner().scope.depth
    seen = [[Description.of(value, depth)] for value in initial]
    kinds = [conventions.convention_for(each) for each in seen]
    if not must_probe and not any(each[0] for each in seen):
        return kinds

    def traced(pending: list[bool], packed: Any) -> Sequence[Value]:
        choices = zip(initial, conventions.unpack(kinds, packed), pending, strict=True)
        return body([first if waits else value for first, value, waits in choices])

    for round in range(thresholds.CARRY_ROUNDS + len(initial) + 2):
        # A constant goes in as itself at first, to see whether the body makes it sparse.
        pending = [all(x is not None and not x.sources for x in each) for each in seen]
        packed = conventions.pack(kinds, initial)
        found = conventions.probe(partial(traced, pending), loop_body, packed)
        settled = True
        for n, (kind, result) in enumerate(zip(kinds, found, strict=False)):
            if _is_stable(kind, result, seen[n][0] if pending[n] else None):
                continue
            settled = False
            if result and round >= thresholds.CARRY_ROUNDS:
                result = dataclasses.replace(result, pattern=None)
            is_other_constant = pending[n] and result is not None and not result.sources
            seen[n].append(None if is_other_constant else result)
            grown = conventions.convention_for(seen[n])
            # The first iteration may only replace the carry by a larger one.
            kinds[n] = _grown(kind, grown, iterations) if len(seen[n]) > 2 else grown
        if settled:
            return kinds
    return [AsDense()] * len(initial)


def _is_stable(kind: Convention, result: Description | None, constant: Description | None) -> bool:
    if constant is not None:
        is_constant = result is not None and not result.sources and result.fill is not None
        return is_constant and result is not None and result.fill == constant.fill
    if not isinstance(kind, (AsValues, AsEntries, AsCounted)):
        return True
    if result is None or not kind.description.admits(result):
        return False
    if isinstance(kind, AsCounted):
        return True
    if isinstance(kind, AsEntries):
        return (result.nse <= kind.capacity and not result.likely) or kind.is_final
    return joins.includes(kind.pattern, result.pattern) if result.pattern else not result.sources


def _grown(old: Convention, new: Convention, iterations: int | None) -> Convention:
    """Give a pattern that gains entries in each iteration the capacity of the static rule."""
    if not isinstance(new, AsEntries) or not isinstance(old, AsEntries):
        return new
    if old.is_final:
        return dataclasses.replace(new, capacity=old.capacity, is_final=True)
    size, gain = math.prod(new.description.shape), new.capacity - old.capacity
    if gain <= 0:
        return new
    capacity = min(planner().nse, size) or size
    if capacity > thresholds.CARRY_CAPACITY and not planner().nse:
        capacity = min(size, old.capacity + gain * (iterations or size))
        if capacity > max(thresholds.CARRY_CAPACITY, thresholds.STATIC_GROWTH * old.capacity):
            if conventions.may_be_counted():
                return AsCounted.like(new.description, new.capacity)
            raise checks.needs_nse("a carry whose pattern grows", capacity)
    return dataclasses.replace(new, capacity=capacity, is_final=True)


@rule(Family.CONTROL, "while", takes_anything=True)
def _while(step: Step, *operands: Value) -> list[Value]:
    counts = step.params["cond_nconsts"], step.params["body_nconsts"]
    for_test, for_body, initial = split(operands, [*counts, len(operands) - sum(counts)])

    def test(carries: Sequence[Value]) -> Value:
        return step.evaluate(step.params["cond_jaxpr"], [*for_test, *carries])[0]

    def body(carries: Sequence[Value]) -> list[Value]:
        results = step.evaluate(step.params["body_jaxpr"], [*for_body, *carries])
        if not step.params["cond_jaxpr"].out_avals[0].shape:
            return results
        # Under vmap, the loops of the batch that have finished keep their carry.
        running = test(carries)
        return [_select(running, new, old) for new, old in zip(results, carries, strict=True)]

    def results(wanted: Mapping[int, Pattern]) -> list[Value]:
        carried_as = [AsSample(wanted[n]) if n in wanted else x for n, x in enumerate(kinds)]

        def goes_on(packed: Any) -> Array:
            running = test(conventions.unpack(carried_as, packed))
            return monoids.sum_over(running, range(running.ndim)).dense()

        def iteration(packed: Any) -> Any:
            return conventions.pack(carried_as, body(conventions.unpack(carried_as, packed)))

        start = conventions.pack(carried_as, initial)
        return conventions.unpack(
            carried_as, lax.while_loop(loop_body(goes_on), loop_body(iteration), start)
        )

    is_planned = needs_planning(step, operands)
    kinds = _conventions(initial, body, None) if is_planned else [AsDense()] * len(initial)
    return _as_demanded(step, operands, results, is_planned)


def _select(test: Value, new: Value, old: Value) -> Value:
    test = broadcast(test, range(test.ndim), new.shape)
    if isinstance(new.dtype, np.dtype) and new.size:
        return maps.where(test, new, old)
    return Dense(lax.select(test.dense(), new.dense(), old.dense()))


class _Scan:
    def __init__(self, step: Step, operands: Sequence[Value]) -> None:
        self.step, self.length = step, step.params["length"]
        counts = scan_counts(step.params, len(operands))
        self.constants, self.initial, self.sequences = split(operands, counts)
        self.kinds: list[Convention] = [AsDense()] * len(self.initial)

    @functools.cached_property
    def readers(self) -> list[Callable[[Array], Value] | None]:
        """Return for each scanned operand a function that slices it, or None if it is built."""
        return [_slice_reader(sequence) for sequence in self.sequences]

    def scanned(self) -> Any:
        pairs = zip(self.sequences, self.readers, strict=True)
        return indices.count_up(self.length), [None if read else x.dense() for x, read in pairs]

    def body(self, carries: Sequence[Value], index: Array, rows: Sequence[Any]) -> list[Value]:
        parts = [read(index) if read else Dense(rows[n]) for n, read in enumerate(self.readers)]
        return self.step.evaluate(self.step.params["jaxpr"], [*self.constants, *carries, *parts])

    def unrolled(self) -> list[Value]:
        """Unroll the loop, as the program asks. No value then needs to cross a loop."""
        order = slice(None, None, -1 if self.step.params["reverse"] else 1)
        each = [[reshape(x, x.shape[1:]) for x in layers.along(s, 0)] for s in self.sequences]
        carries, stacked = list(self.initial), []
        for index in range(self.length)[order]:
            operands = [*self.constants, *carries, *(parts[index] for parts in each)]
            results = self.step.evaluate(self.step.params["jaxpr"], operands)
            carries = results[: len(carries)]
            stacked.append([reshape(x, (1, *x.shape)) for x in results[len(carries) :]])
        return carries + [concatenate(x, 0) for x in zip(*stacked[order], strict=True)]

    def settle(self) -> None:
        index, rows = jax.tree.map(lambda array: array[0], self.scanned())
        initial, iterations = self.initial, self.length
        self.kinds = _conventions(
            initial, lambda x: self.body(x, index, rows)[: len(x)], iterations
        )

    def results(self, wanted: Mapping[int, Pattern]) -> list[Value]:
        """Emit the loop. The results that are `wanted` at a pattern are known only there."""
        count = len(self.kinds)
        kinds = [AsSample(wanted[n]) if n in wanted else x for n, x in enumerate(self.kinds)]
        stacks = {n: LayerByLayer(pattern) for n, pattern in wanted.items() if n >= count}
        stacked_as: dict[int, Convention] = {}

        @loop_body
        def iteration(carried: Any, scanned: Any) -> Any:
            (packed, samples), (index, _) = carried, scanned
            results = self.body(conventions.unpack(kinds, packed), *scanned)
            for n in set(range(count, len(results))) - set(stacks):
                stacked_as[n] = conventions.convention_for(
                    [Description.of(results[n], -1, is_stacked=True)]
                )
            samples = {n: x.with_layer(samples[n], index, results[n]) for n, x in stacks.items()}
            rows = {n: kind.pack(results[n]) for n, kind in stacked_as.items()}
            return (conventions.pack(kinds, results[:count]), samples), rows

        options = {name: self.step.params[name] for name in ("length", "reverse", "unroll")}
        blanks = {n: stack.blank(self.step.avals[n].dtype) for n, stack in stacks.items()}
        start = conventions.pack(kinds, self.initial), blanks
        (carried, samples), stacked = lax.scan(iteration, start, self.scanned(), **options)
        results = conventions.unpack(kinds, carried)
        for n, aval in enumerate(self.step.avals[count:], count):
            if n in stacks:
                results.append(AsSample(wanted[n]).unpack(stacks[n].finished(samples[n])))
            elif isinstance(kind := stacked_as[n], AsEntries):
                coords, valid, values = stacked[n]
                iterations = lax.broadcasted_iota(np.int32, valid.shape, 0)
                results.append(kind.unpack_many(([iterations, *coords], valid, values), aval.shape))
            else:
                results.append(Dense(stacked[n]))
        return results


def _slice_reader(sequence: Value) -> Callable[[Array], Value] | None:
    if not isinstance(sequence.dtype, np.dtype) or sequence.ndim < 2 or not sequence.size:
        return None
    shape = sequence.shape[1:]
    if (constant := sequence.constant()) is not None:
        return lambda index: Constant(constant, shape, sequence.dtype)
    if not sequence.is_sparse and (sequence.is_buffer or sequence.fits):
        return None

    def window(index: Array) -> Value:
        starts = [Dense(index), *[Constant(np.int32(0), (), index.dtype)] * (sequence.ndim - 1)]
        return reshape(moving_window(sequence, starts, (1, *shape)), shape)

    return window


@rule(Family.CONTROL, "scan", takes_anything=True)
def _scan(step: Step, *operands: Value) -> list[Value]:
    scan = _Scan(step, operands)
    if not scan.length:
        stacked = step.avals[len(scan.initial) :]
        return [*scan.initial, *(Dense(jnp.zeros(x.shape, x.dtype)) for x in stacked)]
    is_planned, unroll = needs_planning(step, operands), step.params["unroll"]
    are_plain = all(isinstance(x.dtype, np.dtype) and x.size for x in (*operands, *step.avals))
    if is_planned and are_plain and 1 < scan.length <= unroll:
        return scan.unrolled()
    if is_planned:
        scan.settle()
    return _as_demanded(step, operands, scan.results, is_planned)


def _as_demanded(
    step: Step,
    operands: Sequence[Value],
    results: Callable[[Mapping[int, Pattern]], list[Value]],
    is_planned: bool,
) -> list[Value]:
    """Return a loop's results, computing some only at the patterns where they will be read.

    `results` emits the loop, given the pattern for each such result.
    """

    def resample(n: int, pattern: Pattern) -> Array:
        return results({n: pattern})[n].at(pattern)

    @functools.cache
    def in_full() -> list[Value]:
        return resampled(step, results({}) if is_planned else step.run_dense(operands), resample)

    if wanted := Demands.current().wanted(step.equation):
        with contextlib.suppress(conventions.NeedsWholeArray):
            found = resampled(step, results(wanted), resample)
            return [_or_else(x, in_full, n) if n in wanted else x for n, x in enumerate(found)]
    return in_full()


def _or_else(sampled: Value, in_full: Callable[[], list[Value]], n: int) -> Value:
    """Return `sampled`, falling back on the full loop if it is read elsewhere after all."""

    def sample(pattern: Pattern) -> Array:
        try:
            return sampled.at(pattern)
        except conventions.NeedsWholeArray:
            with planner().within(sampled.scope):
                other = in_full()[n]
            return other.at(pattern)

    return like(sampled, [], build=lambda: in_full()[n].dense(), sample=sample)
