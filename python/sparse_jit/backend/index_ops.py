"""Work on indices in the runtime, as traceable functions. Indices are int32 unless said.

Those without a portable twin serve only CPU kernels and their fast paths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sparse_jit_passes.support.formats import RUN_LENGTH, STRIP_ROWS

from . import portable_indices as portable
from . import targets
from .custom_call import Results, call_index_op
from .targets import Target, portably

MOST_ENTRIES = 2**31 - 2  # a count of INT32_MAX stands for any larger one
LONGEST_PIECE = 128  # as in runtime/indices/row_groups.h


def _call(
    name: str, buffers: Sequence[jax.Array], shapes: Sequence[tuple[int, ...]], **settings: object
) -> list[jax.Array]:
    return call_index_op(name, buffers, [(shape, np.int32) for shape in shapes], **settings)


@portably(portable.expand)
def expand(positions: jax.Array, nse: int) -> jax.Array:
    """The row of each entry, as `BCSR.todense` has it: -1 before the first, its count after."""
    if positions.ndim > 1 and targets.current() == Target.DIVIDED:  # XLA can shard its own
        return portable.expand(positions, nse)
    return _call("expand", [positions], [(*positions.shape[:-1], nse)])[0]


@portably(portable.linearize)
def linearize(table: jax.Array, axes: Sequence[int], extents: Sequence[int]) -> jax.Array:
    """As `indices.linearize`, from some columns of a table of coordinates.

    XLA would compile a loop for each length, and each layer of a pruned network has its own.
    """
    weights = [0] * table.shape[1]
    for n, axis in enumerate(axes):
        weights[axis] += math.prod(extents[n + 1 :])
    return _call("weigh", [table], [table.shape[:1]], weights=tuple(weights))[0]


def stack_panels(rows: jax.Array, columns: jax.Array, height: int, panel: int) -> jax.Array:
    """The row of each entry, once every `panel` columns are moved below those before."""
    return _call("stack_panels", [rows, columns], [rows.shape], height=height, panel=panel)[0]


@portably(portable.compress)
def compress(rows: jax.Array, columns: jax.Array, height: int) -> list[jax.Array]:
    """Positions, coordinates and order, by a stable sort that drops the rows out of range."""
    return _call("compress", [rows, columns], [(height + 1,), rows.shape, rows.shape])


@portably(portable.tidy)
def tidy(positions: jax.Array, coordinates: jax.Array, width: int) -> list[jax.Array]:
    """As `compress`, from the buffers of a BCSR. It is quick where they are well formed."""
    shapes = [positions.shape, coordinates.shape, coordinates.shape]
    return _call("tidy", [positions, coordinates], shapes, width=width)


@portably(portable.transpose)
def transpose(
    csr: Sequence[jax.Array], width: int, order: jax.Array | None, values: jax.Array | None = None
) -> list[jax.Array]:
    """As `compress`, from safe buffers. Any `values`, of four bytes, come in place of the order."""
    nothing = jax.numpy.zeros(0, np.int32)
    order, items = (nothing if x is None else x for x in (order, values))
    results = [((width + 1,), np.int32), (csr[1].shape, np.int32), (csr[1].shape, items.dtype)]
    return call_index_op("transpose", [*csr, order, items], results)


@portably(portable.select_rows)
def select_rows(
    csr: Sequence[jax.Array], values: jax.Array, rows: jax.Array, width: int, capacity: int
) -> list[jax.Array]:
    """How many entries those `rows` of a BCSR have; then their positions, coordinates and values.

    A row that is out of range is empty. The padding holds anything, and costs nothing.
    """
    shapes = (), (rows.size + 1,), (capacity,)
    results = [*((shape, np.int32) for shape in shapes), ((capacity,), values.dtype)]
    return call_index_op("select_rows", [*csr, values, rows], results, width=width)


@portably(portable.search)
def search(csr: Sequence[jax.Array], rows: jax.Array, columns: jax.Array) -> jax.Array:
    """The place of each entry in a matrix with sorted rows, or -1."""
    return _call("search", [*csr, rows, columns], [rows.shape])[0]


def is_canonical(buffers: Sequence[jax.Array], extents: tuple[int, ...]) -> jax.Array:
    """Of a BCSR's or a BCOO's indices."""
    return call_index_op("is_canonical", buffers, [((), bool)], extents=extents)[0]


def well_formed(buffers: Sequence[jax.Array], height: int, width: int) -> list[jax.Array]:
    """Whether a BCSR's or a BCOO's indices are in range and the rows in order, any padding last.

    Then the positions and the coordinates, which are safe only if so.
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
    """The buffers of `RowGroups` in runtime/indices/row_groups.h, the columns before the order.

    `csr` is positions, coordinates, and an order, which may be empty. `bands` is the most that a
    window can have, or 0. Each of the `layers` has `windows` of its own.
    """
    ends, windows = layers * (windows + 1), layers * windows
    steps = csr[1].size // group_size + windows * max(bands, 1)
    # Each group finishes a piece of a row, but for those that take a window's leftovers.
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
    """The starts, words and order of a `bitmap`. `csr` is as for `group_rows`, with no duplicates.

    The order has a strip's worth of padding, so that a whole vector can be loaded at any entry.
    """
    strips, length = math.ceil((csr[0].size - 1) / STRIP_ROWS), csr[1].size + STRIP_ROWS
    results = [((strips,), np.int32), ((strips, width), np.uint16), ((length,), np.int32)]
    return call_index_op("pack_bits", csr, results)


def order_rows(csr: Sequence[jax.Array], width: int, cached: int) -> list[jax.Array]:
    """The rows in an order that suits a cache of `cached` dense rows, and the place of each."""
    return _call("order_rows", csr, [(csr[0].size - 1,)] * 2, width=width, cached=cached)


def find_runs(
    csr: Sequence[jax.Array], width: int, capacity: int, *, diagonal: bool
) -> list[jax.Array]:
    """The buffers of `Runs` in runtime/indices/runs.h, from canonical positions and coordinates."""
    rows = math.ceil((csr[0].size - 1) / (RUN_LENGTH if diagonal else 1))
    shapes = [(rows + 1,), (capacity,), (capacity, RUN_LENGTH)]
    return _call("find_runs", csr, shapes, width=width, diagonal=diagonal)


@portably(portable.offsets)
def offsets(counts: jax.Array, capacity: int) -> list[jax.Array]:
    """Positions that stop at `capacity`, and the total of `counts`."""
    capacity = MOST_ENTRIES if jax.export.is_symbolic_dim(capacity) else capacity
    return _call("offsets", [counts], [(counts.size + 1,), ()], capacity=capacity)


@portably(portable.rank)
def rank(keys: Sequence[jax.Array], extents: Sequence[int], valid: jax.Array) -> list[jax.Array]:
    """Each entry's place among the distinct keys, the first entry of each, and their count."""
    bits = tuple((extent - 1).bit_length() for extent in extents)
    return _call("rank", [valid, *keys], [valid.shape, valid.shape, ()], bits=bits)


@portably(portable.rank_in_rows)
def rank_in_rows(
    positions: jax.Array, keys: Sequence[jax.Array], stay: jax.Array, most: int
) -> list[jax.Array]:
    """In each row's places, its entries that `stay`, stably sorted; and how many those are.

    The keys are unsigned, with 32 or 64 bits. Only the first `most` of a row need be right.
    """
    shapes = [stay.shape, (positions.size - 1,)]
    return _call("rank_in_rows", [positions, stay, *keys], shapes, most=min(most, MOST_ENTRIES))


def sort_rows(positions: jax.Array, coordinates: jax.Array) -> jax.Array:
    return _call("sort_rows", [positions, coordinates], [coordinates.shape])[0]


@portably(portable.take)
def take(values: jax.Array, order: jax.Array) -> jax.Array:
    """As `indices.take`, for whole bytes. XLA need not compile it, or run it asynchronously."""
    results = [((order.size, *values.shape[1:]), values.dtype)]
    return call_index_op("take", [values, order], results)[0]


def blank(results: Results) -> list[jax.Array]:
    """Arrays that hold anything, and cost nothing until they are written."""
    return call_index_op("blank", [], results)


@portably(portable.require)
def require(count: jax.Array, capacity: int, message: str) -> jax.Array:
    """`count`, or a run-time error if it exceeds `capacity`. It fills `{count}` in `message`."""
    return _call("require", [count], [()], capacity=capacity, message=message)[0]
