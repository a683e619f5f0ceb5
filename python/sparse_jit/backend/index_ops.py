"""The runtime's operations on indices, as traceable functions. Indices are int32 by default.

An *order* gives, for each entry of a result, the place of that entry in the input. Buffers are
*safe* if a kernel can follow them without reading out of bounds. The functions that have no
portable twin serve only CPU kernels and their fast paths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sparse_jit_passes.support.formats import LONGEST_PIECE, RUN_LENGTH, STRIP_ROWS

from . import portable_indices as portable
from . import targets
from .custom_call import Results, call_index_op
from .targets import Target, portably

MOST_ENTRIES = 2**31 - 2  # A count of INT32_MAX stands for any larger count.


def _call(
    name: str, buffers: Sequence[jax.Array], shapes: Sequence[tuple[int, ...]], **settings: object
) -> list[jax.Array]:
    return call_index_op(name, buffers, [(shape, np.int32) for shape in shapes], **settings)


@portably(portable.expand)
def expand(positions: jax.Array, nse: int) -> jax.Array:
    """Return the row of each entry, as `BCSR.todense` finds it.

    An entry before the first row gets -1, and an entry after the last gets the number of rows.
    """
    if positions.ndim > 1 and targets.current() == Target.DIVIDED:
        # XLA can shard its own operations, but not our custom call.
        return portable.expand(positions, nse)
    return _call("expand", [positions], [(*positions.shape[:-1], nse)])[0]


@portably(portable.linearize)
def linearize(table: jax.Array, axes: Sequence[int], extents: Sequence[int]) -> jax.Array:
    """Return flat indices as `indices.linearize` does, from the columns `axes` of `table`.

    XLA would compile a loop for each length of table, and the layers of a pruned network all differ
    in length.
    """
    weights = [0] * table.shape[1]
    for n, axis in enumerate(axes):
        weights[axis] += math.prod(extents[n + 1 :])
    return _call("weigh", [table], [table.shape[:1]], weights=tuple(weights))[0]


def stack_panels(rows: jax.Array, columns: jax.Array, height: int, panel: int) -> jax.Array:
    """Return each entry's row after moving each range of `panel` columns below the previous one."""
    return _call("stack_panels", [rows, columns], [rows.shape], height=height, panel=panel)[0]


@portably(portable.compress)
def compress(rows: jax.Array, columns: jax.Array, height: int) -> list[jax.Array]:
    """Sort entries stably by row, and return the positions, the coordinates and the order.

    Entries whose rows are out of range are dropped.
    """
    return _call("compress", [rows, columns], [(height + 1,), rows.shape, rows.shape])


@portably(portable.tidy)
def tidy(positions: jax.Array, coordinates: jax.Array, width: int) -> list[jax.Array]:
    """Do what `compress` does, from the buffers of a BCSR. This is fast if they are well formed."""
    shapes = [positions.shape, coordinates.shape, coordinates.shape]
    return _call("tidy", [positions, coordinates], shapes, width=width)


@portably(portable.transpose)
def transpose(
    csr: Sequence[jax.Array], width: int, order: jax.Array | None, values: jax.Array | None = None
) -> list[jax.Array]:
    """Return the positions, the coordinates and the order of the transpose of safe buffers.

    If `values` are given, they are returned in the new order, in place of the order itself. Each
    must have four bytes.
    """
    nothing = jax.numpy.zeros(0, np.int32)
    order, items = (nothing if x is None else x for x in (order, values))
    results = [((width + 1,), np.int32), (csr[1].shape, np.int32), (csr[1].shape, items.dtype)]
    return call_index_op("transpose", [*csr, order, items], results)


@portably(portable.select_rows)
def select_rows(
    csr: Sequence[jax.Array], values: jax.Array, rows: jax.Array, width: int, capacity: int
) -> list[jax.Array]:
    """Select `rows` of a BCSR, and return the count of entries, positions, coordinates and values.

    A row that is out of range is empty. The padding holds arbitrary numbers, and costs nothing.
    """
    shapes = (), (rows.size + 1,), (capacity,)
    results = [*((shape, np.int32) for shape in shapes), ((capacity,), values.dtype)]
    return call_index_op("select_rows", [*csr, values, rows], results, width=width)


@portably(portable.search)
def search(csr: Sequence[jax.Array], rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Return the place of each (row, column) in a matrix with sorted rows, or -1 for a gap."""
    return _call("search", [*csr, rows, columns], [rows.shape])[0]


def is_canonical(buffers: Sequence[jax.Array], extents: tuple[int, ...]) -> jax.Array:
    """Tell whether the index buffers of a BCSR or a BCOO are canonical."""
    return call_index_op("is_canonical", buffers, [((), bool)], extents=extents)[0]


def well_formed(buffers: Sequence[jax.Array], height: int, width: int) -> list[jax.Array]:
    """Check the index buffers of a BCSR or a BCOO, and return a flag, positions and coordinates.

    The flag tells whether the indices are in range, the rows are in order, and any padding is last.
    The positions and the coordinates are safe only if the flag is true.
    """
    if len(buffers) == 2:
        return [*call_index_op("check_rows", buffers, [((), bool)], width=width), *buffers]
    results = [((), bool), ((height + 1,), np.int32), (buffers[0].shape[:1], np.int32)]
    return call_index_op("split_pairs", buffers, results, width=width)


def group_rows(
    csr: Sequence[jax.Array],
    column_dtype: Any,
    windows: int,
    group_size: int,
    bands: int,
    layers: int,
    **settings: int,
) -> list[jax.Array]:
    """Return the buffers of `RowGroups` in runtime/indices/row_groups.h, for the `groups` layout.

    The columns are returned too, just before the order. `csr` holds positions, coordinates and an
    order, which may be empty. `bands` is the most bands that a window can have, or 0. Each of the
    `layers` has `windows` windows.
    """
    ends, windows = layers * (windows + 1), layers * windows
    steps = csr[1].size // group_size + windows * max(bands, 1)
    # Each group finishes a piece of a row, except the groups that take a window's leftovers.
    pieces = csr[0].size + csr[1].size // LONGEST_PIECE
    groups = steps if bands else min(steps, pieces + windows * LONGEST_PIECE)
    results: list[Any] = [((count,), np.int32) for count in (ends, ends, groups + 1)]
    results.append(((groups * group_size,), np.uint16))
    results += [((steps * group_size,), dtype) for dtype in (column_dtype, np.int32)]
    results.append(((groups if bands else 0,), np.int32))
    return call_index_op(
        "group_rows", csr, results, group_size=group_size, layers=layers, **settings
    )


def pack_bits(csr: Sequence[jax.Array], width: int) -> list[jax.Array]:
    """Return the starts, the words and the order of the `bitmap` layout.

    `csr` is as for `group_rows`, and has no duplicates. The order has a strip's worth of padding,
    so that a whole vector can be loaded at any entry.
    """
    strips, length = math.ceil((csr[0].size - 1) / STRIP_ROWS), csr[1].size + STRIP_ROWS
    results = [((strips,), np.int32), ((strips, width), np.uint16), ((length,), np.int32)]
    return call_index_op("pack_bits", csr, results)


def order_rows(csr: Sequence[jax.Array], width: int, cached: int) -> list[jax.Array]:
    """Return the rows in an order that suits a cache of `cached` dense rows, and its inverse."""
    return _call("order_rows", csr, [(csr[0].size - 1,)] * 2, width=width, cached=cached)


def find_runs(
    csr: Sequence[jax.Array], width: int, capacity: int, *, diagonal: bool
) -> list[jax.Array]:
    """Return the buffers of `Runs` in runtime/indices/runs.h. `csr` must be canonical."""
    rows = math.ceil((csr[0].size - 1) / (RUN_LENGTH if diagonal else 1))
    shapes = [(rows + 1,), (capacity,), (capacity, RUN_LENGTH)]
    return _call("find_runs", csr, shapes, width=width, diagonal=diagonal)


@portably(portable.offsets)
def offsets(counts: jax.Array, capacity: int) -> list[jax.Array]:
    """Return the positions of rows with `counts` entries, clipped to `capacity`, and the total."""
    capacity = MOST_ENTRIES if jax.export.is_symbolic_dim(capacity) else capacity
    return _call("offsets", [counts], [(counts.size + 1,), ()], capacity=capacity)


@portably(portable.rank)
def rank(keys: Sequence[jax.Array], extents: Sequence[int], valid: jax.Array) -> list[jax.Array]:
    """Return each entry's rank among the distinct keys, each key's first entry, and the count."""
    bits = tuple((extent - 1).bit_length() for extent in extents)
    return _call("rank", [valid, *keys], [valid.shape, valid.shape, ()], bits=bits)


@portably(portable.rank_in_rows)
def rank_in_rows(
    positions: jax.Array, keys: Sequence[jax.Array], stay: jax.Array, most: int
) -> list[jax.Array]:
    """Sort each row's entries that `stay`, stably, and return the order and each row's count.

    A row's sorted entries stand at the start of that row's places. The keys are unsigned, with 32
    or 64 bits. Only the first `most` entries of a row need be right.
    """
    shapes = [stay.shape, (positions.size - 1,)]
    return _call("rank_in_rows", [positions, stay, *keys], shapes, most=min(most, MOST_ENTRIES))


def sort_rows(positions: jax.Array, coordinates: jax.Array) -> jax.Array:
    return _call("sort_rows", [positions, coordinates], [coordinates.shape])[0]


@portably(portable.take)
def take(values: jax.Array, order: jax.Array) -> jax.Array:
    """Gather as `indices.take` does, for elements of whole bytes.

    XLA then need not compile the gather, or run it asynchronously.
    """
    results = [((order.size, *values.shape[1:]), values.dtype)]
    return call_index_op("take", [values, order], results)[0]


def blank(results: Results) -> list[jax.Array]:
    """Return uninitialised arrays, which cost nothing until they are written."""
    return call_index_op("blank", [], results)


@portably(portable.require)
def require(count: jax.Array, capacity: int, message: str) -> jax.Array:
    """Return `count`, or raise an error at run time if it exceeds `capacity`.

    The error is `message`, with the count in place of `{count}`.
    """
    return _call("require", [count], [()], capacity=capacity, message=message)[0]
