"""A call's operands as values, and its program's results as buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sparse_jit_passes.support.formats import Layout

from ...errors import ArgumentError
from ..costs import thresholds
from ..patterns import Pattern, decode
from ..state import Array, deepest, indices, ordering, planner, remarks, sharding
from ..state.index_facts import IndexFacts, inspect_indices
from ..state.signature import DENSE, Call, Kind, Output, Storage
from ..state.sites import Site
from ..values import Dense, Sparse, Support, Value, zeros
from . import encode


def pattern_from(
    storage: Storage,
    buffers: Sequence[Value],
    found: IndexFacts | None = None,
    *,
    uniform: bool = False,
) -> Pattern:
    """Decoded once, however often the program mentions the same buffers."""

    def decoded(found: IndexFacts | None = found, uniform: bool = uniform) -> Pattern:
        if found is None and all(isinstance(buffer, Dense) and buffer.cached for buffer in buffers):
            known = [buffer.known for buffer in buffers if isinstance(buffer, Dense)]
            is_known = all(x is not None for x in known)
            found = inspect_indices(storage, known) if is_known else IndexFacts()
            uniform = True
        scope = deepest(*(buffer.scope for buffer in buffers))
        with planner().within(scope):
            arrays = [buffer.dense() for buffer in buffers]
        return decode.decode_pattern(storage, arrays, scope, found, uniform=uniform)

    return planner().once(("pattern", storage, *buffers), decoded)


def sparse_from(storage: Storage, pattern: Pattern, data: Value) -> Value:
    def decoded() -> Value:
        planner().sparse_shapes.add(storage.shape)
        scope = deepest(pattern.scope, data.scope)
        with planner().within(scope):
            cached = data in planner().kept_values or (isinstance(data, Dense) and data.cached)
            stored = decode.decode_values(
                storage, pattern, data.dense(), scope, is_argument=data.is_given, cached=cached
            )
            if pattern.shape != storage.shape:
                return empty(storage.shape, data.dtype, [storage.format])
            return Sparse(stored, [storage.format])

    return planner().once(("sparse", storage, pattern, data), decoded)


def empty(shape: Sequence[int], dtype: Any, sources: Sequence[str] | frozenset[str]) -> Value:
    """An array without elements, which remembers that it is sparse."""
    value = zeros(shape, dtype)
    value.support = Support(zeros(shape, dtype), 0, sources=frozenset(sources))
    return value


def sampled(value: Value, storage: Storage, pattern: Pattern, nse: int) -> Array:
    """One number for each stored entry, in the caller's order, and zero for padding."""
    shape = storage.data_shape(nse)
    if 0 in shape or not value.size:
        return jnp.zeros(shape, value.dtype)
    values = value.at(pattern)
    return indices.masked(values, pattern.valid).reshape(shape)


class Settled(NamedTuple):
    """A result, with its format and capacity settled."""

    output: Output
    buffers: list[Array]
    resizable: int | None = None  # the planner's, whose count a direct call trims the buffers to


@dataclasses.dataclass
class Interface:
    """The patterns of a call, between which its program runs."""

    call: Call
    patterns: list[Pattern]
    nses: list[int]
    inputs: list[Value]

    @classmethod
    def of(
        cls,
        call: Call,
        operands: Sequence[Value],
        index_facts: Sequence[IndexFacts | None] = (),
        uniform: Sequence[bool] = (),
    ) -> Interface:
        patterns, nses = [], []
        planner().sparse_shapes.update(slot.storage.shape for slot in call.patterns)
        for n, (slot, buffers) in enumerate(
            zip(call.patterns, call.index_buffers(operands), strict=True)
        ):
            if slot.constants is not None:
                buffers = [Dense.of_constant(constant) for constant in slot.constants]
            found = index_facts[n] if index_facts else None
            patterns.append(
                pattern_from(slot.storage, buffers, found, uniform=bool(uniform and uniform[n]))
            )
            nses.append(slot.storage.nse(buffers))
        inputs = []
        for each, value in zip(call.inputs, operands, strict=False):
            if each.pattern is not None:
                data = value if each.constant is None else Dense.of_constant(each.constant)
                value = sparse_from(
                    call.patterns[each.pattern].storage, patterns[each.pattern], data
                )
            inputs.append(value)
        return cls(call, patterns, nses, inputs)

    def results(self, values: Sequence[Value]) -> list[Settled]:
        program, given = self.call.program, {}
        for n in ordering.result_order(program):
            value, aval = values[n], program.out_avals[n]
            with planner().planning(Site("the result", caller=value.site)):
                output = self.decide(self.call.outputs[n], value)
                output, buffers, resizable = self.give(output, value, aval)
            given[n] = Settled(output, self._sharded(output, buffers, aval), resizable)
        return [given[n] for n in range(len(values))]

    def decide(self, output: Output, value: Value) -> Output:
        """The contract's rules for a result's format."""
        if output.kind not in (Kind.AUTO, Kind.SPARSE):
            return output
        support = value.support
        if not value.shape or not (value.is_sparse_by_contract or output.kind == Kind.SPARSE):
            if output.if_dense:
                raise ArgumentError(output.if_dense)
            return DENSE
        nse = output.nse
        if value.has_zero_fill and value.size:
            kept = encode.entries_of(value, nse).pattern
            for n, (slot, pattern) in enumerate(
                zip(self.call.patterns, self.patterns, strict=True)
            ):
                if kept == pattern and slot.storage.container == "SparseArray":
                    return Output(Kind.SAMPLED, n)
                if kept in (pattern, pattern.canonical().pattern):
                    nse = None  # its pattern is not new
        is_csr = value.ndim == 2 and support is not None and support.sources == {"csr"}
        format, container = (Layout.CSR, "BCSR") if is_csr else (Layout.COO, "BCOO")
        if output.is_own:
            format, container = Layout.CSR if value.ndim == 2 else Layout.COO, "SparseArray"
        return Output(Kind.NEW, storage=Storage(format, value.shape, container=container), nse=nse)

    def _sharded(self, output: Output, buffers: Sequence[Array], aval: Any) -> list[Array]:
        """As their types have it."""
        storage = output.storage
        if output.pattern is not None:
            storage = self.call.patterns[output.pattern].storage
        return [
            sharding.typed_as(x, storage.typed_like(aval, x.shape) if storage else aval)
            for x in buffers
        ]

    def give(self, output: Output, value: Value, aval: Any) -> Settled:
        if output.kind == Kind.DENSE:
            return Settled(output, [self._dense(value, aval)])
        if (n := output.pattern) is not None:
            storage = self.call.patterns[n].storage
            return Settled(output, [sampled(value, storage, self.patterns[n], self.nses[n])])
        assert output.storage is not None
        nse = output.nse
        if nse is not None and output.storage.n_batch:
            nse *= math.prod(output.storage.batch_shape)
        whole = None if nse is None else nse * math.prod(output.storage.entry_shape)
        encoded = encode.encode(encode.entries_of(value, whole), output.storage, output.nse)
        return Settled(
            dataclasses.replace(output, nse=encoded.nse), encoded.buffers, encoded.resizable
        )

    @property
    def limit(self) -> int:
        """On a dense array that the program itself asks for. It is there to stop a huge one."""
        given = [x.nbytes for x in self.inputs if not x.support and x.dtype is not None]
        return max(planner().max_dense_bytes, thresholds.HUGE_BYTES, *given)

    def _dense(self, value: Value, aval: Any) -> Array:
        limit = self.limit
        with planner().building(value, limit):
            array = value.dense()
            is_full_size = indices.is_full_size(value.shape, planner().sparse_shapes)
            if (value.comes_from_sparse or is_full_size) and value.nbytes > limit:
                what = "what has a sparse array's size"
                array = remarks.made_dense(array, what, remarks.Cause.of(value), limit)
        is_update = any(x.support and x.shape == value.shape for x in self.inputs)
        if is_update and value.comes_from_sparse and value.fill.varies:
            array = remarks.note(
                array,
                f"{value.site} updates a sparse argument everywhere, so that comes back dense. "
                "where(W != 0, update, 0) keeps its pattern.",
            )
        wanted, found = (getattr(x, "weak_type", None) for x in (aval, jax.typeof(array)))
        if wanted not in (None, found):
            array = lax.convert_element_type_p.bind(
                array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
            )
        return array
