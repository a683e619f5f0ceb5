"""The index buffers of a prepared array, which its kernel reads as they are.

`Format` describes the two layouts. After any batch axes, the buffers have these shapes:

    groups  first rows [windows + 1], first groups [windows + 1], first steps [groups + 1],
            rows within the window [groups, group size], columns [nse]
    bitmap  starts [strips], words [strips, columns]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.formats import STRIP_ROWS, Layout

from ..state import Array, Shape
from ..state.signature import Storage

# Given positions and a number of children, this returns the segment that each child lies in.
Parents = Callable[[Array, int], Array]


def index_types(storage: Storage, buffers: Sequence[Any]) -> list[tuple[Shape, Any]]:
    """Return the shapes and dtypes that the index buffers must have.

    They follow from the array's shape, and from the sizes that `buffers` imply.
    """
    height, width = storage.extents
    if storage.format == Layout.BITMAP:
        strips = math.ceil(height / STRIP_ROWS)
        return [((strips,), np.int32), ((strips, width), np.uint16)]
    ends, (groups, group_size) = max(buffers[0].shape[-1], 3), (1, *buffers[3].shape)[-2:]
    columns = np.uint16 if width <= 1 << 16 else np.uint32
    counts = [((count,), np.int32) for count in (ends, ends, groups + 1)]
    return [*counts, ((groups, group_size), np.uint16), ((storage.capacity,), columns)]


def coordinates(storage: Storage, buffers: Sequence[Array], parents: Parents) -> list[Array]:
    """Return the coordinates of each level, shaped as the batch and then the entries.

    Padding has the extents as its coordinates.
    """
    decode = _of_bitmap if storage.format == Layout.BITMAP else _of_groups
    is_stored, *coords = decode(storage.capacity, parents, *buffers)
    for coord, extent in zip(coords, storage.extents, strict=True):
        is_stored &= (coord >= 0) & (coord < extent)
    return [jnp.where(is_stored, c, n) for c, n in zip(coords, storage.extents, strict=True)]


def _pick(array: Array, places: Array) -> Array:
    return jnp.take_along_axis(array, places, -1, mode="clip").astype(np.int32)


def _flat(array: Array) -> Array:
    return array.reshape(*array.shape[:-2], -1)


def _of_groups(nse: int, parents: Parents, *buffers: Array) -> list[Array]:
    first_rows, first_groups, first_steps, targets, columns = buffers
    groups, group_size = targets.shape[-2:]
    group, entry = parents(first_steps * group_size, nse), lax.iota(np.int32, nse)
    first_row = _pick(first_rows, parents(first_groups, groups))
    target = _pick(_flat(targets), group * group_size + entry % group_size)
    is_stored = (group < first_groups[..., -1:]) & (target != np.iinfo(np.uint16).max)
    return [is_stored, _pick(first_row, group) + target, columns.astype(np.int32)]


def _of_bitmap(nse: int, parents: Parents, _: Array, words: Array) -> list[Array]:
    width, words = words.shape[-1], _flat(words).astype(np.int32)
    counts = lax.population_count(words)
    positions = jnp.cumulative_sum(counts, axis=-1, dtype=np.int32, include_initial=True)
    word = parents(positions, nse)
    bits, rank = _pick(words, word), lax.iota(np.int32, nse) - _pick(positions, word)
    lane = jnp.zeros_like(rank)
    for step in (8, 4, 2, 1):  # Find the set bit of that rank by bisection.
        passed = lax.population_count(bits & ((1 << (lane + step)) - 1))
        lane = jnp.where(passed <= rank, lane + step, lane)
    return [word < words.shape[-1], word // width * STRIP_ROWS + lane, word % width]
