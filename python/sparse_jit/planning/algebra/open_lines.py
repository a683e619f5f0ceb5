"""Computing in full the few *open* lines of a sparse value, whose gaps no bound could settle.

An example is a row that an added mask hides altogether: its softmax is that of all its scores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..state import Array, branch, checks, indices, loop_body, planner
from ..state.indices import pick
from ..values import Dense, Lazy, Sparse, Value, like, maps, vectors, zeros
from ..values.kinds import deferred
from . import bounds


class _Block(NamedTuple):
    """A few open lines that are computed together."""

    lines: Array  # the numbers of the lines, out of range for padding
    pattern: Pattern  # one entry for each line
    fill: Array  # [lines, elements]
    # Where the value's entries lie in `fill`. Those of other lines are out of range.
    places: tuple[Array, Array]


def with_fill(value: Value, fill: Value) -> Value:
    """Return a value with the entries of `value` and the given `fill`."""
    return like(value, [value], entries=value.stored, support=value.sparsity.but(fill=fill))


def _over_blocks(value: Value, across: Axes, is_open: Array, step: Any, start: Any) -> Any:
    """Fold `step(state, block)` over the open lines, a few at a time.

    The axes `across` number the lines, and each line runs along the other axes.
    """
    vector_axes, stored_pattern, is_open = (
        indices.others(value.ndim, across),
        value.stored().pattern,
        is_open.ravel(),
    )
    total, length = is_open.size, math.prod(pick(value.shape, vector_axes))
    room = min(thresholds.OPEN_BLOCK, planner().max_dense_bytes // value.dtype.itemsize)
    at_once, shape = min(max(room // length, 1), total), list(value.shape)
    for axis in vector_axes:
        shape[axis] = 1
    message = (
        f"sparse_jit: {planner().site.call} needs the whole of {{count}} lines in which a mask "
        "hides all scores, or too few. Write softmax(scores, where=mask), which gives a line "
        "without entries zeros."
    )
    most = min(max(thresholds.MOST_IN_OPEN_LINES // length, 1), total)
    count = is_open.sum(dtype=np.int32)
    count = count if most == total else checks.at_most(count, most, message)
    line, place = stored_pattern.key(across), stored_pattern.key(vector_axes)

    @branch
    def visit() -> Any:
        ranks = jnp.where(is_open, jnp.cumsum(is_open, dtype=np.int32) - 1, total + at_once)
        listed = indices.place(indices.count_up(total), ranks, total + at_once, total)
        of_entries = indices.masked(
            indices.take(ranks, line), stored_pattern.valid, total + at_once
        )

        @loop_body
        def visit_block(number: Array, state: Any) -> Any:
            first = number * at_once
            lines = lax.dynamic_slice_in_dim(listed, first, at_once)
            facts = {"unique": True, "ordered": True, "packed": True}
            pattern = Pattern.listing(
                indices.delinearize(lines, shape), shape, lines < total, **facts
            )
            fill = vectors.at(value.fill, pattern, vector_axes).reshape(at_once, length)
            rows = jnp.where(of_entries < first, at_once, of_entries - first)
            return step(state, _Block(lines, pattern, fill, (rows, place)))

        return lax.fori_loop(0, -(-jnp.minimum(count, most) // at_once), visit_block, start)

    return lax.cond(count > 0, visit, lambda: start)


def linear(value: Value, function: Callable[[Value], Value]) -> Value | None:
    """Return `function(value)` for a linear `function`, if bounds may settle most of the fill."""
    found = bounds.stand_in(value.fill)
    if found is None or (is_open := found.is_open) is None:
        return None
    settled = function(with_fill(value, maps.where(is_open, zeros((), value.dtype), found.value)))
    across = tuple(sorted(is_open.varies))

    def add(total: Array, block: _Block) -> Array:
        gaps = block.fill.at[block.places].set(0, mode="drop").ravel()
        whole = block.pattern.with_vectors(indices.others(value.ndim, across), value.shape)
        return total + function(Sparse(Stored.here(whole, gaps))).dense()

    def build() -> Array:
        return _over_blocks(value, across, is_open.compact(), add, settled.dense())

    return Lazy(settled.shape, settled.dtype, [value], build=build)


def by_extremes(
    value: Value,
    axis: int,
    types: Sequence[Any],
    sparsely: Callable[[Value], tuple[Value, Sequence[Value]]],
    densely: Callable[[Array], Sequence[Array]],
) -> list[Value] | None:
    """Apply to masked scores an operation that reads only the largest elements of each line.

    `sparsely` returns the least element that counts in each line, and the results. `densely`
    returns the results for a matrix whose rows are whole lines. The results have the given `types`,
    in which `axis` may have any length or be absent.
    """
    across = indices.others(value.ndim, [axis])
    is_suited = value.is_sparse and axis in value.fill.varies and bounds.is_very_low(value.fill)
    if not is_suited or not (found := bounds.between(value.fill, frozenset(across))):
        return None
    low, high = found
    least, results = sparsely(with_fill(value, low))
    shape = pick(value.shape, across)

    def update(arrays: list[Array], block: _Block) -> list[Array]:
        whole = block.fill.at[block.places].set(value.stored().values, mode="drop")
        pairs = zip(arrays, densely(whole), strict=True)
        return [x.at[block.lines].set(y.reshape(len(y), -1), mode="drop") for x, y in pairs]

    def exactly() -> list[Array]:
        ceiling, differ = (lax.squeeze(x.compact(), [axis]) for x in (high, found.differ))
        is_open = differ & ~(least.dense().reshape(shape) > ceiling)
        front, back = (math.prod(x) for x in (shape[:axis], shape[axis:]))
        start = [x.dense().reshape(front, -1, back).mT.reshape(front * back, -1) for x in results]
        arrays = _over_blocks(value, across, is_open, update, start)
        return [x.reshape(front, back, -1).mT for x in arrays]

    known: list[Array] = []

    def result(n: int, aval: Any) -> Value:
        def make() -> Value:
            known.extend([] if known else exactly())
            return Dense(known[n].reshape(aval.shape))

        return deferred(aval.shape, aval.dtype, [value], make)

    return [result(n, aval) for n, aval in enumerate(types)]
