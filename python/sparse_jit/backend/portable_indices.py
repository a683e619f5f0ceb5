"""The operations of `index_ops` in plain XLA. That module documents what each returns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..errors import CapacityError

Array = jax.Array
_LARGEST = np.iinfo(np.int32).max


def count_up(count: int) -> Array:
    return lax.iota(np.int32, count)


def take(values: Array, order: Array) -> Array:
    return values.at[order].get(mode="clip", wrap_negative_indices=False)


def expand(positions: Array, nse: int) -> Array:
    def rows(unbatched: Array) -> Array:
        return (
            jnp.cumsum(jnp.zeros(nse, np.int32).at[unbatched].add(1, mode="drop"), dtype=np.int32)
            - 1
        )

    result: Array = jnp.vectorize(rows, signature="(p)->(e)")(positions)
    return result


def linearize(table: Array, axes: Sequence[int], extents: Sequence[int]) -> Array:
    terms = (table[:, axis] * math.prod(extents[n + 1 :]) for n, axis in enumerate(axes))
    return functools.reduce(lax.add, terms)


def _steps(keys: Sequence[Array]) -> tuple[Array, Array]:
    """Tell, for each tuple of keys, whether the next tuple is greater and whether it is equal."""
    rises, stays = jnp.zeros(keys[0].size - 1, bool), jnp.ones(keys[0].size - 1, bool)
    for key in keys:
        rises, stays = rises | stays & (key[1:] > key[:-1]), stays & (key[1:] == key[:-1])
    return rises, stays


def sorting_order(keys: Sequence[Array]) -> Array:
    """Return the order that sorts `keys` stably.

    Most lists are sorted already, and checking that first costs far less than a sort.
    """
    places = count_up(keys[0].size)
    order: Array = lax.cond(
        lax.bitwise_or(*_steps(keys)).all(),
        lambda: places,
        lambda: lax.sort((*keys, places), num_keys=len(keys))[-1],
    )
    return order


def compress(rows: Array, columns: Array, height: int) -> list[Array]:
    rows = jnp.where((rows >= 0) & (rows < height), rows, height)
    order, counts = sorting_order([rows]), jnp.zeros(height, np.int32).at[rows].add(1, mode="drop")
    positions = jnp.cumulative_sum(counts, dtype=np.int32, include_initial=True)
    is_kept = count_up(rows.size) < positions[-1]
    coordinates = jnp.where(is_kept, take(columns, order), 0)
    return [positions, coordinates, jnp.where(is_kept, order, rows.size)]


def tidy(positions: Array, coordinates: Array, width: int) -> list[Array]:
    height, rows = positions.size - 1, expand(positions, coordinates.size)
    rows, columns = (jnp.where(x < 0, x + n, x) for x, n in ((rows, height), (coordinates, width)))
    return compress(jnp.where((columns >= 0) & (columns < width), rows, -1), columns, height)


def transpose(
    csr: Sequence[Array], width: int, order: Array | None, values: Array | None = None
) -> list[Array]:
    nse, rows = csr[1].size, expand(csr[0], csr[1].size)
    is_kept = count_up(nse) < csr[0][-1]
    positions, coordinates, moved = compress(jnp.where(is_kept, csr[1], -1), rows, width)
    moved = moved if order is None else jnp.where(is_kept, take(order, moved), nse)
    return [positions, coordinates, moved if values is None else take(values, moved)]


def offsets(counts: Array, capacity: int) -> list[Array]:
    ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, _LARGEST - a), counts.clip(0))
    ends = jnp.pad(ends, (1, 0))
    return [jnp.minimum(ends, capacity), ends[-1]]


def select_rows(
    csr: Sequence[Array], values: Array, rows: Array, width: int, capacity: int
) -> list[Array]:
    starts, columns, order = tidy(csr[0], csr[1], width)
    is_row = (rows >= 0) & (rows < starts.size - 1)
    positions, total = offsets(jnp.where(is_row, take(jnp.diff(starts), rows), 0), capacity)
    shifts = take(starts, rows) - positions[:-1]
    places = count_up(capacity) + take(shifts, expand(positions, capacity))
    return [total, positions, take(columns, places), take(values, take(order, places))]


def bisect(is_before: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the first place in each range for which `is_before` is false."""

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + (high - low) // 2
        rises = (low < high) & is_before(middle)
        return jnp.where(rises, middle + 1, low), jnp.where(rises, high, middle)

    found: Array = lax.while_loop(lambda ends: (ends[0] < ends[1]).any(), halve, (low, high))[0]
    return found


def search(csr: Sequence[Array], rows: Array, columns: Array) -> Array:
    positions, stored = csr
    start, end = take(positions, rows), take(positions, rows + 1)
    place = bisect(lambda at: take(stored, at) < columns, start, end)
    return jnp.where((place < end) & (take(stored, place) == columns), place, -1)


def rank_in_rows(positions: Array, keys: Sequence[Array], stay: Array, most: int) -> list[Array]:
    rows = expand(positions, stay.size)
    counts = (
        jnp.zeros(positions.size - 1, np.int32).at[rows].add(stay.astype(np.int32), mode="drop")
    )
    return [sorting_order([rows, ~stay, *keys]), counts]


def rank(keys: Sequence[Array], extents: Sequence[int], valid: Array) -> list[Array]:
    nse, keys = valid.size, [~valid, *(jnp.where(valid, key, 0) for key in keys)]
    order = sorting_order(keys)
    is_padding, *keys = (take(key, order) for key in keys)
    _, repeats = _steps([is_padding, *keys])
    is_first = ~is_padding & ~jnp.pad(repeats, (1, 0))
    numbers, blank = jnp.cumsum(is_first, dtype=np.int32) - 1, jnp.zeros(nse, np.int32)
    group = blank.at[order].set(jnp.where(is_padding, nse, numbers), unique_indices=True)
    first = blank.at[jnp.where(is_first, numbers, nse)].set(order, mode="drop")
    return [group, first, numbers[-1] + 1]


def require(count: Array, capacity: int, message: str) -> Array:
    checked: Array = lax.cond(
        count <= capacity, lambda: count, lambda: _fail_p.bind(count, message=message)
    )
    return checked


def _fail(count: Any, *, message: str) -> NoReturn:
    raise CapacityError(message.replace("{count}", str(count)))


def _lower_fail(context: Any, count: Any, *, message: str) -> Any:
    fail, avals = functools.partial(_fail, message=message), context.avals_in
    return mlir.emit_python_callback(
        context, fail, None, [count], avals, avals, has_side_effect=False, returns_token=False
    )[0]


# XLA cannot raise an error by itself, so Python does. `jax.pure_callback` would not serve: it
# copies its arguments to a CPU device, and `JAX_PLATFORMS=cuda` leaves none.
_fail_p = Primitive("sparse_capacity_error")
_fail_p.def_abstract_eval(lambda count, message: count)
_fail_p.def_impl(_fail)
mlir.register_lowering(_fail_p, _lower_fail, cacheable=False)
