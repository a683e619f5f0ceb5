"""Make a call under an outer transform: sizes become static, and the primitive is bound."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import transforms
from ..arrays import containers
from ..arrays.sparse_array import SparseArray, is_traced
from ..planning.plan import CallFacts, first_plan
from ..planning.state import sharding
from ..planning.state.signature import Call, Input, Kind, PatternSlot
from .tracing import Traced


def normalized(leaf: Any) -> Any:
    """Give a sparse leaf the types that the primitive needs, by differentiable operations."""
    if not isinstance(leaf, containers.OURS):
        return leaf
    # The dense array that the leaf stands for has no axis of entries to shard.
    buffers, tree = jax.tree.flatten(leaf)
    n_batch = leaf._n_batch if isinstance(leaf, SparseArray) else leaf.n_batch
    data, *index = (sharding.replicated(buffer, but_leading=n_batch) for buffer in buffers)
    varying = frozenset().union(*(jax.typeof(buffer).mat.varying for buffer in index))
    if missing := varying - jax.typeof(data).mat.varying:
        data = lax.pcast(data, tuple(missing), to="varying")
    return jax.tree.unflatten(tree, [data, *index])


def _with_static_sizes(call: Call, operands: Sequence[Any]) -> Call:
    avals = tuple(map(jax.typeof, operands))
    if all(output.kind == Kind.DENSE for output in call.outputs):
        return call

    def settle() -> Call:
        outputs = first_plan(call.for_arrays(operands), avals, CallFacts()).outputs
        return call.memo.once(outputs, lambda: dataclasses.replace(call, outputs=outputs))

    return call.memo.once(("settled", avals), settle)


def _with_constants(call: Call, operands: Sequence[Any]) -> tuple[Call, list[Any]]:
    """Move sparse arrays that an outer `jit` closes over into the call, to be converted once."""
    buffers = call.index_buffers(operands)
    known = [not is_traced(group) for group in buffers]
    # A new iota is a tracer only if an outer `jit` is staging this call.
    if not any(known) or not is_traced(lax.iota(jnp.int32, 1)):
        return call, list(operands)
    patterns = tuple(
        PatternSlot(slot.storage, tuple(group)) if is_known else slot
        for slot, group, is_known in zip(call.patterns, buffers, known, strict=True)
    )
    inputs = tuple(
        Input(each.pattern, x)
        if each.pattern is not None and known[each.pattern] and not is_traced(x)
        else each
        for each, x in zip(call.inputs, operands, strict=False)
    )
    index = [
        buffer
        for group, is_known in zip(buffers, known, strict=True)
        if not is_known
        for buffer in group
    ]
    return dataclasses.replace(call, patterns=patterns, inputs=inputs), [
        *operands[: len(inputs)],
        *index,
    ]


def apply(traced: Traced, operands: Sequence[Any], leaves: Sequence[Any]) -> Any:
    call, operands = traced.call, [*traced.closure, *operands]
    call = _with_static_sizes(call, operands)
    for n, each in enumerate(call.inputs):
        storage = None if each.pattern is None else call.patterns[each.pattern].storage
        if storage is not None and operands[n].shape[: storage.n_batch] != storage.batch_shape:
            shape = storage.data_shape(operands[n].shape[storage.n_batch])
            operands[n] = jnp.broadcast_to(operands[n], shape)  # The gradient is then a sum.
    return traced.results(call.outputs, transforms.bind(*_with_constants(call, operands)), leaves)
