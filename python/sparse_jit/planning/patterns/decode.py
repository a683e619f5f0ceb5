"""Decoding a sparse array's buffers into entries that are safe, whatever the buffers hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.formats import Layout

from ...backend import index_ops
from ..state import Array, Scope, indices, inspecting
from ..state.index_facts import IndexFacts
from ..state.signature import Storage
from . import prepared
from .pattern import Matrix, Pattern, RawIndices


def _in_range(index: Array, extent: int, surely: bool) -> tuple[Array, Array | None]:
    """Return the index, and a mask of where it is in range, or None if it `surely` is.

    A negative index wraps once, as in `todense`.
    """
    dtype = indices.index_dtype(extent)
    if surely:
        return index.astype(dtype), None
    is_narrow = index.dtype.itemsize < dtype.itemsize
    if is_narrow or (index.dtype.kind == "u" and extent > np.iinfo(index.dtype).max):
        index = index.astype(dtype)
    if index.dtype.kind == "i":
        index = jnp.where(index < 0, index + extent, index)
    return index.astype(dtype), (index >= 0) & (index < extent)


def _as_int32(index: Array, extent: int) -> Array:
    """Cast to int32, so that an index that is out of range even after wrapping stays so."""
    if index.dtype.itemsize > 4 or index.dtype == np.uint32:
        index = jnp.clip(index, 0 if index.dtype.kind == "u" else -extent - 1, extent)
    return index.astype(np.int32)


def _parents(positions: Array, children: int) -> Array:
    return index_ops.expand(_as_int32(positions, children), children)


def _given_matrix(storage: Storage, buffers: Sequence[Array], known: IndexFacts) -> Matrix:
    """Return the matrix of buffers that are compressed rows already."""
    shape: Any = storage.extents
    positions, stored = _as_int32(buffers[0], buffers[1].size), _as_int32(buffers[1], shape[1])
    if known.canonical:
        return Matrix(shape, positions, stored)
    positions, stored, order = index_ops.tidy(positions, stored, shape[1])
    return Matrix(shape, positions, stored, None if storage.container == "SparseArray" else order)


def _raw_coords(storage: Storage, buffers: Sequence[Array]) -> list[Array]:
    """Return each level's unchecked coordinates, shaped as the batch and then the entries."""
    if storage.is_prepared:
        return prepared.coordinates(storage, buffers, _parents)
    if storage.format == Layout.COO:
        return [buffers[0][..., axis] for axis in range(buffers[0].shape[-1])]
    if storage.format not in (Layout.DCSR, Layout.CSF):
        return [_parents(buffers[0], buffers[1].shape[-1]), buffers[1]]
    coords: list[Array] = []
    for positions, level_coords, extent in zip(
        buffers[::2], buffers[1::2], storage.extents, strict=True
    ):
        parent = _parents(positions, level_coords.shape[-1])
        is_node = (parent >= 0) & (parent < positions.shape[-1] - 1)
        coords = [jnp.take_along_axis(coord, parent, -1, mode="clip") for coord in coords]
        coords.append(jnp.where(is_node, level_coords, extent))
    return coords


def decode_pattern(
    storage: Storage, buffers: Sequence[Array], known: IndexFacts, scope: Scope
) -> Pattern:
    nse, extents = storage.nse(buffers), storage.extents
    total = math.prod(storage.data_shape(nse))
    indices.check_count(total, "a sparse array")
    if not total or not math.prod(storage.shape):
        return Pattern.empty([max(size, 1) for size in storage.shape])
    is_canonical = known.canonical or storage.container == "SparseArray"
    facts: dict[str, Any] = {
        "cached": known.cached,
        "uniform": known.uniform,
        "unique": is_canonical,
        "runs": known.runs,
        "slots": math.prod(storage.batch_shape[1:]) * nse if storage.n_batch else 0,
    }
    is_matrix = len(extents) == 2 and not storage.n_batch and max(extents) < index_ops.MOST_ENTRIES
    if storage.is_prepared:
        facts["prepared"], is_canonical, is_matrix = (storage, buffers), False, False
    is_plain = storage.format in (Layout.COO, Layout.CSR, Layout.CSC) and not storage.entry_shape
    is_unknown = not known.canonical and not known.cached
    if is_matrix and is_plain and is_unknown and all(x.dtype == np.int32 for x in buffers):
        facts["given"] = RawIndices(
            tuple(buffers), partial(decode_pattern, storage, buffers, known)
        )
    with inspecting(scope, *storage.shape):
        is_table = storage.format == Layout.COO and known.full and buffers[0].dtype == np.int32
        if is_table and known.cached:
            facts["table"] = buffers[0]
            raw = [index_ops.linearize(buffers[0], [n], [x]) for n, x in enumerate(extents)]
        else:
            raw = _raw_coords(storage, buffers)
        if is_matrix and len(buffers) == 4:
            rows = jnp.clip(buffers[1], 0, extents[0] - 1).astype(np.int32)
            facts["fibers"] = _parents(buffers[2], nse), rows
        grid, batch, valid = (*storage.batch_shape, nse), range(storage.n_batch), None
        if known.canonical and not known.full and len(buffers) == 2:
            facts["length"] = buffers[0][-1].astype(np.int32)
            valid = indices.count_up(nse) < facts["length"]
        surely = known.full or valid is not None
        checked = [_in_range(index, n, surely) for index, n in zip(raw, extents, strict=True)]
        for _, mask in checked:
            valid = indices.both(valid, mask)
        coords = [lax.broadcasted_iota(np.int32, grid, axis) for axis in batch]
        pattern = Pattern.of_grid(
            grid, coords + [coord for coord, _ in checked], storage.batch_shape + extents, valid,
            ordered=is_canonical, packed=valid is None or (is_canonical and not batch), **facts,
        )  # fmt: skip
        if is_matrix and len(buffers) == 2:
            pattern.adopt(_given_matrix(storage, buffers, known))
        if storage.is_transposed:
            pattern = pattern.project([*batch, len(batch) + 1, len(batch)])
        if storage.entry_shape:
            pattern = _with_dense_entries(pattern, storage)
            pattern.adopt_vectors()
        return pattern


def _with_dense_entries(outer: Pattern, storage: Storage) -> Pattern:
    """Expand each entry of `outer` into the elements of its block or vector."""
    grid = (outer.nse, *storage.entry_shape)
    coords = [lax.broadcast_in_dim(coord, grid, [0]) for coord in outer.coords]
    within = [lax.broadcasted_iota(np.int32, grid, axis) for axis in range(1, len(grid))]
    if storage.block:
        coords[-2:] = (coords[n] * storage.block[n] + within[n] for n in (-2, -1))
    else:
        coords += within
    old, first = outer.entries, len(outer.axes)
    vector_axes = tuple(n for n, size in enumerate(storage.shape) if n >= first and size > 1)
    vectors = outer.project([*range(first), *[None] * storage.n_dense]), vector_axes
    valid = None if old.valid is None else lax.broadcast_in_dim(old.valid, grid, [0])
    return Pattern.of_grid(
        grid, coords, storage.shape, valid, unique=old.unique, packed=old.packed,
        ordered=old.ordered and (storage.block or (1,))[0] == 1, cached=old.cached,
        uniform=old.uniform, slots=old.slots * math.prod(storage.entry_shape),
        blocks=(old, storage.block) if storage.block and not storage.n_batch else None,
        outer=None if storage.block else vectors,
    )  # fmt: skip


def decode_values(storage: Storage, data: Array, scope: Scope) -> Array:
    with inspecting(scope):
        shape = storage.data_shape(data.shape[storage.n_batch])
        if math.prod(shape) and math.prod(storage.shape):
            return jnp.broadcast_to(data, shape).reshape(-1)
        # A zero made from `data` is kept as a conversion. XLA would remake a constant on each call.
        return jnp.pad(data.reshape(-1)[:0], (0, 1))
