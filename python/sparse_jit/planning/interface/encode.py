"""Encoding a value as the buffers of a sparse array: sorted, free of duplicates, and padded."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.formats import Layout

from ...backend.index_ops import MOST_ENTRIES
from ...errors import TooDenseError
from ..costs import thresholds
from ..patterns import Pattern, Stored
from ..state import Array, checks, counts, indices, planner, remarks
from ..state.signature import Kind, Output, Storage
from ..values import Value


class Settled(NamedTuple):
    """A result, with its format and capacity settled."""

    output: Output
    buffers: list[Array]  # the data, and then the index buffers
    # An index into the planner's `resizables`. A direct call trims the buffers to that count.
    resizable: int | None = None


def entries_of(value: Value, nse: int | None) -> Stored:
    """Return what a sparse result stores: the value's entries if it has any, or its nonzeros."""
    if not value.size or (value.is_zero and not value.support):
        return Stored.nothing([max(n, 1) for n in value.shape], value.dtype)
    if value.has_zero_fill:
        return value.escaping("a sparse result", nse)
    is_huge = value.size > MOST_ENTRIES or not value.fits
    if is_huge and value.support and value.fill.is_broadcast and value.fill.constant() is None:
        message = (
            f"sparse_jit: {value.site.call} is not zero where nothing is stored, so it is no "
            "sparse result. Keep the zeros, as in where(A != 0, f(A), 0)."
        )
        stored = value.escaping("a sparse result", nse)
        return stored.unless((value.fill.compact() != 0).any(), message)
    if value.size > MOST_ENTRIES:
        fix = "If only a sparse array's entries matter, write where(A != 0, f(A), 0)"
        raise TooDenseError(
            f"{value.site.call} loses track of the zeros, and a dense {remarks.type_text(value)} "
            f"is too large to search for a sparse result's entries. {fix}."
        )
    if nse is None and value.size > thresholds.STATIC_CAPACITY and not planner().can_resize:
        raise checks.needs_nse("a sparse result", value.size)
    values = value.dense().reshape(-1)
    return Stored.here(Pattern.full(value.shape).selected(values != 0, cached=False), values)


def encode(stored: Stored, storage: Storage, nse: int | None) -> Settled:
    order = list(range(len(storage.shape)))
    if storage.is_transposed:
        order[storage.n_batch : storage.n_batch + 2] = storage.n_batch + 1, storage.n_batch
    flat = stored.project(order)
    if storage.entry_shape:
        pattern, places = _blocks_of(flat.pattern, storage)
    else:
        flat = flat.canonical()
        pattern = flat.pattern
    batch = tuple(range(storage.n_batch))
    with pattern.deriving():
        starts = (
            pattern.lines(batch).positions if batch else jnp.stack([np.int32(0), pattern.count()])
        )
        lengths = starts[1:] - starts[:-1]
        count = lengths.max()
        capacity, resizable = _capacity(storage, pattern, count, nse)
        if resizable is None and capacity < _bound(storage, counts.most(pattern.nse)):
            lengths = jnp.minimum(lengths, checks.within_capacity(count, capacity))
        slots = lax.broadcasted_iota(np.int32, (len(lengths), capacity), 1)
        valid, source = slots < lengths[:, None], starts[:-1, None] + slots

        def picked(array: Array) -> Array:
            if not batch:
                return indices.resized(array, capacity)[None]
            return indices.take(array, source.reshape(-1)).reshape(source.shape)

        coords = [picked(coord) for coord in pattern.coords[storage.n_batch :]]
        levels = _levels(storage, pattern, coords, valid, lengths)
    if storage.entry_shape:
        block, within = places
        batch_index = indices.take(pattern.key(batch), block)
        slot = batch_index * capacity + block - indices.take(starts, batch_index)
        slot = indices.masked(slot, flat.pattern.valid, valid.size)
        data = jnp.zeros((valid.size, math.prod(storage.entry_shape)), flat.values.dtype)
        data = data.at[slot, within].set(flat.values, mode="drop")
        data = data.reshape(*valid.shape, data.shape[1])
        data = jnp.where(valid[..., None], data, jnp.zeros((), data.dtype))
    else:
        is_full = pattern.valid is None and not batch and capacity <= pattern.nse
        is_cleared = flat.cleared == pattern and flat.values is stored.values and not batch
        data = indices.masked(picked(flat.values), None if is_full or is_cleared else valid)
    if not math.prod(storage.batch_shape):
        data, levels = data[:0], [level[:0] for level in levels]
    shaped = [level.reshape(*storage.batch_shape, *level.shape[1:]) for level in levels]
    output = Output(Kind.NEW, storage=storage, nse=capacity)
    return Settled(output, [data.reshape(storage.data_shape(capacity)), *shaped], resizable)


def _blocks_of(pattern: Pattern, storage: Storage) -> tuple[Pattern, tuple[Array, Array]]:
    """Return the pattern of the blocks or vectors that have an entry.

    Also return, for each entry, its block or vector and its place within that.
    """
    if storage.block is None:
        rank = len(storage.shape) - storage.n_dense
        vector_axes = range(rank, len(storage.shape))
        outer, found_axes = pattern.without_vectors() or (pattern, ())
        outer = outer if all(axis >= rank for axis in found_axes) else pattern
        form = outer.project(range(rank)).canonical()
        with pattern.deriving():
            repeats = 1 if outer is pattern else pattern.extent(found_axes)
            places = lax.broadcast_in_dim(form.new_places(), (outer.nse, repeats), [0])
            return form.pattern, (places.reshape(-1), pattern.key(vector_axes))
    height, width = storage.block
    with pattern.deriving():
        *batch, row, column = pattern.coords
        shape = [max(n, 1) for n in storage.batch_shape + storage.sparse_shape]
        form = pattern.renamed([*batch, row // height, column // width], tuple(shape)).canonical()
        return form.pattern, (form.new_places(), row % height * width + column % width)


def _bound(storage: Storage, entries: int) -> int:
    return min(entries, math.prod(storage.sparse_shape))


def _capacity(
    storage: Storage, pattern: Pattern, count: Array, nse: int | None
) -> tuple[int, int | None]:
    """Return the capacity, and its index among the planner's `resizables` if it is resizable."""
    if nse is not None:
        return nse, None
    bound = _bound(storage, counts.room(pattern.nse))
    is_exact = pattern.valid is None and not storage.n_batch
    if is_exact or not bound or not planner().can_resize:
        return bound, None
    most, likely = (_bound(storage, x) for x in (counts.most(pattern.nse), pattern.likely))
    return planner().resizable(lambda _: count, most, likely), len(planner().resizables) - 1


def _levels(
    storage: Storage, pattern: Pattern, coords: list[Array], valid: Array, lengths: Array
) -> list[Array]:
    """Return the index buffers, each with one batch axis."""
    extents = storage.extents
    if storage.format == Layout.COO:
        dtype = indices.index_dtype(max(extents, default=0) + 1)
        padded = [indices.masked(c.astype(dtype), valid, extents[n]) for n, c in enumerate(coords)]
        return [jnp.stack(padded, -1) if padded else jnp.zeros((*valid.shape, 0), dtype)]
    if storage.format in (Layout.DCSR, Layout.CSF):
        sizes = storage.index_lengths(valid.shape[1])
        return jax.vmap(lambda c, v: _fibers(c, v, sizes))(coords, valid)
    if storage.n_batch or not all(extents) or extents[1] > np.iinfo(np.int32).max:
        positions = jax.vmap(lambda rows, v: _positions(rows, v, extents[0]))(coords[0], valid)
    else:
        matrix = pattern.matrix([0], [1])
        if matrix.is_cleared and matrix.order is None and matrix.nse == valid.size:
            # The matrix's buffers serve as they are, without a copy.
            return [matrix.positions[None], matrix.coordinates[None]]
        positions = jnp.minimum(matrix.positions, lengths[0])[None]
    return [positions, indices.masked(coords[1], valid)]


def _positions(parents: Array, valid: Array, length: int) -> Array:
    lengths = jnp.zeros(length + 1, np.int32)
    lengths = lengths.at[parents + 1].add(valid.astype(np.int32), mode="drop")
    return jnp.cumsum(lengths, dtype=np.int32)


def _fibers(coords: list[Array], valid: Array, lengths: list[int]) -> list[Array]:
    """Return the positions and the coordinates of each level of a DCSR or CSF array."""
    buffers = []
    is_new, parents = indices.count_up(valid.size) == 0, jnp.zeros(valid.size, np.int32)
    for coord, positions, nodes in zip(coords, lengths[::2], lengths[1::2], strict=True):
        is_new = valid & (is_new | (coord != jnp.roll(coord, 1)))
        numbers = jnp.cumsum(is_new, dtype=np.int32) - 1
        buffers.append(_positions(parents, is_new, positions - 1))
        buffers.append(indices.place(coord, indices.masked(numbers, is_new, nodes), nodes))
        parents = numbers
    return buffers
