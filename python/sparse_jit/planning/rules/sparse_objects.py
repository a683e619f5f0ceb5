"""Rules for the primitives of BCOO and BCSR objects that the function closes over or builds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from sparse_jit_passes.support.formats import Layout

from ..interface import boundary, encode
from ..products import contraction
from ..state import deepest, indices, inspecting, planner, remarks
from ..state.jaxprs import bind
from ..state.signature import Storage
from ..values import Dense, Value, like
from .products import factors_of
from .table import Family, Step, rule


def _storage(shape: Sequence[int], index: Sequence[Value]) -> Storage:
    """Describe an object's storage. `index` is BCOO's indices, or BCSR's indptr and indices."""
    if len(index) == 2:
        batch = index[1].ndim - 1
        return Storage(Layout.CSR, tuple(shape), batch, len(shape) - batch - 2, container="BCSR")
    batch, levels = index[0].ndim - 2, index[0].shape[-1]
    return Storage(Layout.COO, tuple(shape), batch, len(shape) - batch - levels, container="BCOO")


def _array(shape: Sequence[int], data: Value, *index: Value) -> Value:
    """Return an object's value. `index` is in JAX's order: indices, and then any indptr."""
    if product := planner().memo.get(("product", data, *index)):
        return product
    storage = _storage(shape, index[::-1])
    return boundary.sparse_from(storage, boundary.pattern_from(storage, index[::-1]), data)


def _product(step: Step, left: Value, right: Value) -> Value:
    factors = factors_of(left, right, step.params["dimension_numbers"])
    if not left.size or not right.size:
        return boundary.empty(factors.shape, step.aval.dtype, ())
    return contraction.as_product(contraction.contract(factors, step.aval.dtype))


def _extracted(step: Step, value: Value, *index: Value) -> Value:
    storage = _storage(value.shape, index[::-1])
    pattern = boundary.pattern_from(storage, index[::-1])
    data = boundary.sampled(value, storage, pattern, storage.nse(index[::-1]))
    if not step.params.get("assume_unique", True) and data.size:
        form = pattern.canonical()  # Among duplicates, the first gets the value.
        if form.first is not None:
            is_first = form.backward(form.first) == indices.count_up(pattern.nse)
            data = jnp.where(is_first.reshape(data.shape), data, jnp.zeros_like(data))
    return Dense(data)


@rule(Family.OBJECTS, "bcoo_todense", "bcsr_todense", takes_anything=True)
def _to_dense(step: Step, *buffers: Value) -> Value:
    return _array(step.aval.shape, *buffers)


@rule(Family.OBJECTS, "todense", takes_anything=True)
def _any_to_dense(step: Step, *buffers: Value) -> Value | None:
    array: Any = jax.tree.unflatten(step.params["tree"], buffers)
    if isinstance(array, (sparse.BCOO, sparse.BCSR)):
        return _array(array.shape, *buffers)
    return array if isinstance(array, Value) else None


@rule(Family.OBJECTS, "bcoo_dot_general", "bcsr_dot_general", takes_anything=True)
def _times_dense(step: Step, *operands: Value) -> Value:
    return _product(step, _array(step.params["lhs_spinfo"].shape, *operands[:-1]), operands[-1])


@rule(Family.OBJECTS, "bcoo_dot_general_sampled", takes_anything=True)
def _sampled_product(step: Step, left: Value, right: Value, index: Value) -> Value:
    return _extracted(step, _product(step, left, right), index)


@rule(Family.OBJECTS, "bcoo_extract", "bcsr_extract", takes_anything=True)
def _extract(step: Step, *operands: Value) -> Value:
    return _extracted(step, operands[-1], *operands[:-1])


@rule(Family.OBJECTS, "bcoo_transpose", takes_anything=True)
def _transpose(step: Step, data: Value, index: Value) -> list[Value]:
    scope = deepest(data.scope, index.scope)
    with planner().within(scope):
        arrays = [data.dense(), index.dense()]
        with inspecting(scope):
            new_data, new_index = bind(step.equation, arrays)
        cached = all(isinstance(x, Dense) and x.cached for x in (index, data))
        return [
            Dense(new_data, given=data.is_given, cached=cached),
            Dense(new_index, cached=cached),
        ]


@rule(Family.OBJECTS, "bcoo_spdot_general", takes_anything=True)
def _times_sparse(step: Step, *buffers: Value) -> Sequence[Value]:
    """Multiply two objects. JAX sizes the buffers for the worst case, so they are built lazily."""
    left = _array(step.params["lhs_spinfo"].shape, *buffers[:2])
    product = _product(step, left, _array(step.params["rhs_spinfo"].shape, *buffers[2:]))
    storage = _storage(product.shape, step.avals[1:])
    nse = storage.nse(step.avals[1:])

    def buffer(n: int) -> jax.Array:
        array = encode.encode(encode.entries_of(product, nse), storage, nse).buffers[n]
        what = "the buffers of a BCOO product"
        return remarks.made_dense(array.astype(step.avals[n].dtype), what, remarks.Cause.OTHER)

    results = [like(x, [product], build=partial(buffer, n)) for n, x in enumerate(step.avals)]
    planner().memo["product", *results] = product
    return results
