"""Arithmetic on vectors of coordinates."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend.index_ops import MOST_ENTRIES
from ...backend.portable_indices import count_up as count_up
from ...errors import CapacityError
from ..costs import thresholds

Array = jax.Array
Shape = tuple[int, ...]


def index_dtype(extent: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if extent <= MOST_ENTRIES + 1 else np.int64)


def on_host(buffer: Any) -> np.ndarray[Any, Any]:
    """Return a buffer as a program will see it: without `jax_enable_x64`, 64 bits become 32."""
    return np.asarray(buffer).astype(jax.dtypes.canonicalize_dtype(buffer.dtype), copy=False)


def wide_enough(*extents: int) -> contextlib.AbstractContextManager[None]:
    """Return a context that allows 64-bit integers, if coordinates within `extents` need them."""
    is_wide = max(extents, default=0) > MOST_ENTRIES
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def check_count(count: int, what: object) -> None:
    """Raise if a static `count` exceeds the most entries. The runtime checks a counted one."""
    if not jax.export.is_symbolic_dim(count) and count > MOST_ENTRIES:
        raise CapacityError(
            f"{what} would have {count:,} entries; the most is {MOST_ENTRIES:,}. "
            "Split the array, for instance by rows with shard_map."
        )


def affordable_span(entries: int) -> int:
    """Return the length of a dense array that costs no more than this many entries do."""
    return min(max(thresholds.SPAN_PER_ENTRY * entries, thresholds.LEAST_SPAN), MOST_ENTRIES)


def take(array: Array, index: Array) -> Array:
    """Gather along the first axis. An index out of range reads an arbitrary element."""
    rest = array.shape[1:]
    if index.dtype == np.int32:
        index = index.astype(np.uint32)  # XLA then clamps the index on one side only.
    numbers = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return lax.gather(array, lax.expand_dims(index, [1]), numbers, (1, *rest), mode="clip")


def take_or(values: Array, places: Array, otherwise: Array) -> Array:
    """Gather as `take` does, but use `otherwise` where the place is -1."""
    return lax.select(places >= 0, take(values, places), otherwise)


def place(values: Array, index: Array, length: int, start: Any = 0) -> Array:
    """Scatter, as the inverse of `take`. An index of `length` or more drops its value."""
    blank = jnp.full((length, *values.shape[1:]), start, values.dtype)
    return blank.at[index].set(values, mode="drop", wrap_negative_indices=False)


def resized(array: Array, length: int) -> Array:
    """Cut a vector to `length`, or pad it with zeros."""
    return lax.pad(array, np.zeros((), array.dtype), [(0, length - array.shape[0], 0)])


def masked(values: Array, valid: Array | None, otherwise: Any = 0) -> Array:
    return values if valid is None else lax.select(valid, values, lax.full_like(values, otherwise))


def both(left: Array | None, right: Array | None) -> Array | None:
    """Return the conjunction of two masks, where None is all true."""
    return right if left is None else left if right is None else left & right


def linearize(coords: Sequence[Array], extents: Sequence[int], nse: int) -> Array:
    dtype = index_dtype(math.prod(extents))
    flat = None
    for coord, extent in zip(coords, extents, strict=True):
        if extent > 1:
            flat = coord.astype(dtype) if flat is None else flat * extent + coord.astype(dtype)
    return jnp.zeros(nse, dtype) if flat is None else flat


def delinearize(flat: Array, extents: Sequence[int]) -> list[Array]:
    coords = []
    for extent in reversed(extents[1:]):
        size = np.array(extent, flat.dtype)
        coords.append(lax.rem(flat, size).astype(index_dtype(extent)))
        flat = lax.div(flat, size)
    return [flat.astype(index_dtype(extents[0])), *reversed(coords)] if extents else []


def pick(items: Sequence[Any] | Mapping[int, Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[place] for place in places)


def find(items: Sequence[Any], wanted: Iterable[Any]) -> tuple[int | None, ...]:
    """Return the index in `items` of each wanted item, or None where it is absent."""
    return tuple(items.index(each) if each in items else None for each in wanted)


def replaced(items: Sequence[int], place: int, item: int) -> list[int]:
    return [item if n == place else old for n, old in enumerate(items)]


def others(rank: int, *taken: Collection[int]) -> tuple[int, ...]:
    """Return the axes below `rank` that are in none of `taken`."""
    return tuple(axis for axis in range(rank) if not any(axis in axes for axes in taken))


def arithmetic_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the dtype that kernels compute in: float32 for narrow floats, int32 for bools."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype if dtype.kind in "iufc" else np.dtype(np.int32)


def is_full_size(shape: Shape, sparse_shapes: Collection[Shape], *, or_merged: bool = True) -> bool:
    """Tell whether `shape` has all the axes of one of `sparse_shapes`, and perhaps more.

    With `or_merged`, those axes may have been merged. A size that merely divides is no evidence,
    since a tall batch of activations often has one.
    """
    merged, axes = (math.prod(shape), *shape) * or_merged, collections.Counter(shape)
    return any(
        math.prod(full) in merged or collections.Counter(n for n in full if n > 1) <= axes
        for full in sparse_shapes
        if math.prod(full) > 1
    )
