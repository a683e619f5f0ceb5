"""Padding operands to a few sizes, and trimming results, on the host: neither compiles anything."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..backend.index_ops import MOST_ENTRIES
from ..planning.costs import thresholds
from ..planning.state import indices
from ..planning.state.signature import Storage


def bucket(count: int, existing: Collection[int] = ()) -> int:
    """A size for `count`. One that is compiled already is worth some more padding."""
    size = thresholds.SMALL_CAPACITY
    while size < count:
        size *= thresholds.BUCKET_GROWTH
    usable = [old for old in existing if count <= old <= thresholds.BUCKET_GROWTH * size]
    return min(usable, default=size if 2 * size <= MOST_ENTRIES else count)


def can_pad(storage: Storage) -> bool:
    # Batches and blocks would multiply the padding; without a sparse axis none can be marked.
    is_plain = not (storage.n_batch or storage.n_dense or storage.is_prepared)
    return is_plain and bool(storage.sparse_shape)


def _devices_of(source: Any) -> Any:
    """Those that it is committed to, or None. Each gets all: another length may not divide."""
    if not isinstance(source, jax.Array) or not source.committed:
        return None
    if isinstance(sharding := source.sharding, jax.sharding.NamedSharding):
        return sharding.update(spec=jax.sharding.PartitionSpec())
    return sharding if sharding.is_fully_replicated else None


def _beside(source: Any, array: np.ndarray[Any, Any]) -> Any:
    devices = _devices_of(source)
    return array if devices is None else jax.device_put(array, devices)


def padded_data(data: Any, nse: int) -> Any:
    return _beside(data, _extended(np.asarray(data), nse, 0))


def padded_indices(storage: Storage, buffers: Sequence[Any], nse: int) -> list[Any]:
    arrays = [indices.on_host(buffer) for buffer in buffers]
    arrays = [array.astype(np.int32) if array.itemsize < 4 else array for array in arrays]
    beyond = [np.iinfo(array.dtype).max for array in arrays]
    lengths = storage.index_lengths(nse)
    for n in range(0, len(arrays) - 1, 2):  # positions
        children, positions = len(arrays[n + 1]), arrays[n]
        if positions.dtype.kind == "i" and positions.min() < 0:  # these count from the old end
            wrapped = np.where(positions < 0, positions + children, positions)
            arrays[n] = np.where(wrapped < 0, beyond[n], wrapped).astype(positions.dtype)
        beyond[n] = arrays[n][-1]
    return list(map(_beside, buffers, map(_extended, arrays, lengths, beyond)))


def _extended(array: np.ndarray[Any, Any], length: int, filler: Any) -> np.ndarray[Any, Any]:
    extended = np.empty((length, *array.shape[1:]), array.dtype)
    extended[: len(array)], extended[len(array) :] = array, filler
    return extended


def trimmed(storage: Storage, buffers: Sequence[Any], nse: int) -> list[Any]:
    """The data, and any index buffers after it."""
    batch = (slice(None),) * storage.n_batch
    lengths = [nse, *storage.index_lengths(nse)]
    views = {
        n: np.asarray(buffer)[(*batch, slice(length))]
        for n, (buffer, length) in enumerate(zip(buffers, lengths, strict=False))
        if buffer.shape[storage.n_batch] != length
    }
    if views:
        with jax.enable_x64(True):  # so that no dtype changes
            views = jax.device_put(views, {n: _devices_of(buffers[n]) for n in views})
    return [views.get(n, buffer) for n, buffer in enumerate(buffers)]
