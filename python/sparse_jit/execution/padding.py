"""Pad the sparse operands of a direct call to a few sizes, so that new patterns share plans.

This runs on the host and compiles nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..backend.index_ops import MOST_ENTRIES
from ..planning.costs import thresholds
from ..planning.state import indices
from ..planning.state.signature import Call, Storage


class Padder:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._planned_sizes: list[set[int]] = [set() for _ in call.patterns]
        self._buckets: list[set[int]] = [set() for _ in call.patterns]

    def note_plan(self, avals: Sequence[Any]) -> None:
        """Record that operands of these types have a plan, and so need no padding."""
        call = self._call
        for sizes, slot, buffers in zip(
            self._planned_sizes, call.patterns, call.index_buffers(avals), strict=True
        ):
            sizes.update([slot.storage.nse(buffers)] if buffers else [])

    def padded(self, operands: list[Any]) -> list[Any]:
        """Pad the sparse operands whose sizes have no plan.

        The first size of each pattern stays as it is, since it may be the only one.
        """
        call = self._call
        data = operands[: len(call.inputs)]
        patterns: list[Any] = []
        for n, (slot, buffers) in enumerate(
            zip(call.patterns, call.index_buffers(operands), strict=True)
        ):
            nse, planned = slot.storage.nse(buffers) if buffers else 0, self._planned_sizes[n]
            if buffers and planned and nse not in planned and _can_pad(slot.storage):
                size = bucket(nse, self._buckets[n])
                self._buckets[n].add(size)
                buffers = _padded_indices(slot.storage, buffers, size)
                data = [
                    _padded_data(x, size) if each.pattern == n else x
                    for x, each in zip(data, call.inputs, strict=True)
                ]
            patterns += buffers
        return data + patterns


def bucket(count: int, existing: Collection[int] = ()) -> int:
    """Round `count` up. Prefer an `existing` size, which is compiled, even if it pads more."""
    size = thresholds.SMALL_CAPACITY
    while size < count:
        size *= thresholds.BUCKET_GROWTH
    usable = [old for old in existing if count <= old <= thresholds.BUCKET_GROWTH * size]
    return min(usable, default=size if 2 * size <= MOST_ENTRIES else count)


def _can_pad(storage: Storage) -> bool:
    # Batches and blocks would multiply the padding, and marking it needs a sparse axis.
    is_plain = not (storage.n_batch or storage.n_dense or storage.is_prepared)
    return is_plain and bool(storage.sparse_shape)


def devices_of(source: Any) -> Any:
    """Return a replicated sharding on the devices that `source` is committed to, or None.

    The sharding is replicated because an array of another length may not divide among the devices.
    """
    if not isinstance(source, jax.Array) or not source.committed:
        return None
    if isinstance(sharding := source.sharding, jax.sharding.NamedSharding):
        return sharding.update(spec=jax.sharding.PartitionSpec())
    return sharding if sharding.is_fully_replicated else None


def _beside(source: Any, array: np.ndarray[Any, Any]) -> Any:
    """Put `array` on the devices that `source` is committed to, if there are any."""
    devices = devices_of(source)
    return array if devices is None else jax.device_put(array, devices)


def _padded_data(data: Any, nse: int) -> Any:
    return _beside(data, _extended(np.asarray(data), nse, 0))


def _padded_indices(storage: Storage, buffers: Sequence[Any], nse: int) -> list[Any]:
    arrays = [indices.on_host(buffer) for buffer in buffers]
    arrays = [array.astype(np.int32) if array.itemsize < 4 else array for array in arrays]
    beyond = [np.iinfo(array.dtype).max for array in arrays]
    lengths = storage.index_lengths(nse)
    for n in range(0, len(arrays) - 1, 2):  # These buffers are the positions.
        children, positions = len(arrays[n + 1]), arrays[n]
        if positions.dtype.kind == "i" and positions.min() < 0:
            # Negative positions count from the end as it was before padding.
            wrapped = np.where(positions < 0, positions + children, positions)
            arrays[n] = np.where(wrapped < 0, beyond[n], wrapped).astype(positions.dtype)
        beyond[n] = arrays[n][-1]
    return list(map(_beside, buffers, map(_extended, arrays, lengths, beyond)))


def _extended(array: np.ndarray[Any, Any], length: int, filler: Any) -> np.ndarray[Any, Any]:
    extended = np.empty((length, *array.shape[1:]), array.dtype)
    extended[: len(array)], extended[len(array) :] = array, filler
    return extended
