"""Turning a call's operands into values, and its program's results into buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparse_jit_passes.support.formats import Layout

from ...errors import ArgumentError
from ..costs import thresholds
from ..patterns import Pattern, Stored, decode
from ..state import Array, deepest, indices, ordering, planner, remarks, sharding
from ..state.index_facts import IndexFacts, inspect_indices
from ..state.signature import DENSE, Call, Input, Kind, Output, Storage
from ..state.sites import Site
from ..values import Dense, Sparse, Support, Value, vectors, zeros
from . import encode
from .encode import Settled

Facts = IndexFacts | None


def pattern_from(storage: Storage, buffers: Sequence[Value], found: Facts = None) -> Pattern:
    """Decode a pattern once, however often the program mentions the same buffers."""

    def decoded() -> Pattern:
        facts = found or IndexFacts(cached=False)
        constants = [x.known for x in buffers if isinstance(x, Dense) and x.cached]
        if len(constants) == len(buffers):
            is_known = all(x is not None for x in constants)
            facts = inspect_indices(storage, constants) if is_known else IndexFacts()
            facts = dataclasses.replace(facts, uniform=True)
        with planner().within(scope := deepest(*(buffer.scope for buffer in buffers))):
            arrays = [buffer.dense() for buffer in buffers]
        return decode.decode_pattern(storage, arrays, facts, scope)

    return planner().memo.once(("pattern", storage, *buffers), decoded)


def sparse_from(storage: Storage, pattern: Pattern, data: Value) -> Value:
    def decoded() -> Value:
        planner().sparse_shapes.add(storage.shape)
        with planner().within(scope := deepest(pattern.scope, data.scope)):
            cached = data in planner().kept_values or (isinstance(data, Dense) and data.cached)
            values = decode.decode_values(storage, data.dense(), scope)
            if pattern.shape != storage.shape:
                return empty(storage.shape, data.dtype, [storage.format])
            stored = Stored(pattern, values, scope, data.is_given, data.is_given and cached)
            return Sparse(stored, [storage.format])

    return planner().memo.once(("sparse", storage, pattern, data), decoded)


def empty(shape: Sequence[int], dtype: Any, sources: Iterable[str]) -> Value:
    """Return a value without elements that still counts as sparse."""
    value = zeros(shape, dtype)
    value.support = Support(zeros(shape, dtype), 0, sources=frozenset(sources))
    return value


def sampled(value: Value, storage: Storage, pattern: Pattern, nse: int) -> Array:
    """Return one number for each stored entry, in the caller's order, and zero for padding."""
    shape = storage.data_shape(nse)
    if 0 in shape or not value.size:
        return jnp.zeros(shape, value.dtype)
    if split := pattern.without_vectors():
        return (
            vectors.without_padding(vectors.at(value, *split), split[0])
            .astype(value.dtype)
            .reshape(shape)
        )
    return indices.masked(value.at(pattern), pattern.valid).reshape(shape)


class Interface:
    """A call's patterns and input values, and the conversion of its results to buffers."""

    def __init__(self, call: Call, operands: Sequence[Value], facts: Sequence[Facts] = ()) -> None:
        self.call, self.patterns, self.nses = call, list[Pattern](), list[int]()
        planner().sparse_shapes.update(slot.storage.shape for slot in call.patterns)
        for slot, buffers, found in zip_longest(call.patterns, call.index_buffers(operands), facts):
            if slot.constants is not None:
                buffers = list(map(Dense.of_constant, slot.constants))
            self.patterns.append(pattern_from(slot.storage, buffers, found))
            self.nses.append(slot.storage.nse(buffers))
        self.inputs = list(map(self._input, call.inputs, operands))

    def _input(self, declared: Input, value: Value) -> Value:
        if (n := declared.pattern) is None:
            return value
        data = value if declared.constant is None else Dense.of_constant(declared.constant)
        return sparse_from(self.call.patterns[n].storage, self.patterns[n], data)

    def results(self, values: Sequence[Value]) -> list[Settled]:
        program, given = self.call.program, {}
        for n in ordering.result_order(program):
            value, aval = values[n], program.out_avals[n]
            with planner().planning(Site("the result", caller=value.site)):
                settled = self.give(self.decide(self.call.outputs[n], value), value, aval)
            given[n] = self._sharded(settled, aval)
        return [given[n] for n in range(len(values))]

    def decide(self, output: Output, value: Value) -> Output:
        """Choose the format of an undecided result, by the rules of the contract."""
        if output.kind not in (Kind.AUTO, Kind.SPARSE):
            return output
        if not value.shape or not (value.is_sparse_by_contract or output.kind == Kind.SPARSE):
            if output.if_dense:
                raise ArgumentError(output.if_dense)
            return DENSE
        nse = output.nse
        if value.has_zero_fill and value.size:
            kept = encode.entries_of(value, nse).pattern
            for n, pattern in enumerate(self.patterns):
                if kept == pattern and self.call.patterns[n].storage.container == "SparseArray":
                    return Output(Kind.SAMPLED, n)
                if kept in (pattern, pattern.canonical().pattern):
                    nse = None  # The result's pattern is not new.
        if nse is not None and output.storage:
            return Output(Kind.NEW, storage=output.storage, nse=nse)
        is_csr = value.ndim == 2 and value.sources == {"csr"}
        format, container = (Layout.CSR, "BCSR") if is_csr else (Layout.COO, "BCOO")
        if output.as_sparse_array:
            format, container = Layout.CSR if value.ndim == 2 else Layout.COO, "SparseArray"
        return Output(Kind.NEW, storage=Storage(format, value.shape, container=container), nse=nse)

    def _sharded(self, settled: Settled, aval: Any) -> Settled:
        """Shard a result's buffers as its type `aval` says."""
        n = settled.output.pattern
        storage = settled.output.storage if n is None else self.call.patterns[n].storage
        avals = (storage.typed_like(aval, x.shape) if storage else aval for x in settled.buffers)
        return settled._replace(buffers=list(map(sharding.typed_as, settled.buffers, avals)))

    def give(self, output: Output, value: Value, aval: Any) -> Settled:
        """Compute the buffers of `value` in the format that was decided."""
        if output.kind == Kind.DENSE:
            return Settled(output, [self._dense(value, aval)])
        if (n := output.pattern) is not None:
            storage = self.call.patterns[n].storage
            return Settled(output, [sampled(value, storage, self.patterns[n], self.nses[n])])
        assert output.storage is not None
        whole = output.nse and math.prod(output.storage.data_shape(output.nse))
        return encode.encode(encode.entries_of(value, whole), output.storage, output.nse)

    def _dense(self, value: Value, aval: Any) -> Array:
        # The program itself asks for this array. The limit is there to stop a huge one.
        given = [x.nbytes for x in self.inputs if not x.support and x.dtype is not None]
        limit = max(planner().max_dense_bytes, thresholds.HUGE_BYTES, *given)
        with planner().setting(result=value, result_limit=limit):
            array = value.dense()
            is_full_size = indices.is_full_size(value.shape, planner().sparse_shapes)
            if (value.comes_from_sparse or is_full_size) and value.nbytes > limit:
                what = "what has a sparse array's size"
                array = remarks.made_dense(array, what, remarks.Cause.of(value), limit)
        is_update = any(x.support and x.shape == value.shape for x in self.inputs)
        if is_update and value.comes_from_sparse and value.fill.varies:
            text = f"{value.site} updates a sparse argument everywhere, so that comes back dense."
            array = remarks.note(array, f"{text} where(W != 0, update, 0) keeps its pattern.")
        wanted, found = (getattr(x, "weak_type", None) for x in (aval, jax.typeof(array)))
        if wanted not in (None, found):
            array = lax.convert_element_type_p.bind(
                array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
            )
        return array
