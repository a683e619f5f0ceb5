"""Reductions. Kernels reduce the stored entries; the fill then counts once for each gap."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..kernels import families
from ..patterns import Axes, Matrix, Pattern, Stored
from ..patterns.stored import scatter
from ..state import Array, indices, planner
from ..state.indices import pick
from ..values import Constant, Lazy, Support, Value, maps, vectors
from . import fused
from .lines import Lines


@dataclasses.dataclass(frozen=True)
class Monoid:
    name: str  # of the `lax` reduction
    combine: Callable[[Array, Array], Array]
    repeat: Callable[[Array, Array], Array]  # an element with itself, a positive number of times

    def reduce(self, array: Array, axes: Sequence[int]) -> Array:
        result: Array = getattr(lax, self.name)(array, tuple(axes))
        return result

    @property
    def is_idempotent(self) -> bool:
        return self.repeat is _once

    def with_copies(self, total: Array, element: Array, count: Array) -> Array:
        return jnp.where(count > 0, self.combine(total, self.repeat(element, count)), total)

    def identity(self, dtype: Any) -> Any:
        if self.name in ("reduce_max", "reduce_min"):
            limits = None if dtype.kind == "f" else np.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
            return np.array(low if self.name == "reduce_max" else high, dtype)
        return np.array({"reduce_prod": 1, "reduce_and": -1}.get(self.name, 0)).astype(dtype)


def _once(x: Array, count: Array) -> Array:
    return x


def _times(x: Array, count: Array) -> Array:
    return x * count.astype(x.dtype)


def _power(x: Array, count: Array) -> Array:
    """By squaring, which is exact for integers and for negative bases."""
    result = jnp.ones_like(x)
    for bit in range(8 * count.dtype.itemsize - 1):
        result, x = jnp.where((count >> bit) & 1 == 1, result * x, result), x * x
    return result


MONOIDS = {
    monoid.name: monoid
    for monoid in (
        Monoid("reduce_sum", lax.add, _times),
        Monoid("reduce_prod", lax.mul, _power),
        Monoid("reduce_max", lax.max, _once),
        Monoid("reduce_min", lax.min, _once),
        Monoid("reduce_or", lax.bitwise_or, _once),
        Monoid("reduce_and", lax.bitwise_and, _once),
        Monoid("reduce_xor", lax.bitwise_xor, lambda x, count: _times(x, count & 1)),
    )
}
SUM = MONOIDS["reduce_sum"]


def nearly_empty_support(
    shape: Sequence[int], fill: Value, bound: int, source: Support, sparse_axes: int
) -> Support | None:
    """For a reduction or a product that is dense by the contract, but nearly empty."""
    likely = bound * source.likely / source.bound if source.expected else bound
    has_few_entries = thresholds.SPARSE_ENOUGH * likely < math.prod(shape) and fill.is_large
    if not has_few_entries or (
        sparse_axes < 2 and fill.nbytes <= max(thresholds.HUGE_BYTES, planner().max_dense_bytes)
    ):
        return None
    return Support(fill, min(bound, fill.size), likely, False, source.sources)


def can_reduce(value: Value, axes: Axes) -> bool:
    return value.is_sparse and not value.fill.varies & set(axes)


def reduce(monoid: Monoid, value: Value, axes: Axes) -> Value:
    """`can_reduce` must hold."""
    assert value.support is not None
    kept = indices.others(value.ndim, axes)
    shape, length = pick(value.shape, kept), math.prod(pick(value.shape, axes))
    dtype = indices.arithmetic_dtype(value.dtype)
    fill_matters = not (monoid is SUM and value.has_zero_fill)

    def operand() -> Stored:
        return value.stored() if fill_matters else value.summands()

    def finish(total: Array, counts: Array, fill: Array) -> Array:
        if fill_matters:
            total = _with_gaps(monoid, total, fill.astype(dtype), counts, length)
        return (total & 1 if value.dtype == bool else total).astype(value.dtype)

    def by_rows(stored: Stored, matrix: Matrix, fill: Array) -> Array:
        total = families.reduce_rows(monoid.name, matrix, stored.arranged(matrix, dtype))
        return finish(total, matrix.positions[1:] - matrix.positions[:-1], fill)

    def build() -> Array:
        fill = jnp.broadcast_to(lax.squeeze(value.fill.compact(), axes), shape).reshape(-1)
        if totals := fused.over_entries(monoid.name, value, axes):
            return finish(*totals, fill).reshape(shape)
        if not fill_matters and (sums := fused.summed_lanes(value, axes)):
            return scatter(sums.pattern, sums.values, fill.reshape(shape))
        if outline and value.dtype.kind == "f":
            return finish(*_over_vectors(monoid, value, outline, axes), fill).reshape(shape)
        stored = operand()
        if math.prod(shape) > 1:
            return by_rows(stored, stored.pattern.lines(kept), fill).reshape(shape)
        values = indices.masked(
            stored.values.astype(dtype), stored.pattern.valid, monoid.identity(dtype)
        )
        total = monoid.reduce(values, [0])[None]
        return finish(total, stored.pattern.count()[None], fill).reshape(shape)

    outline = vectors.Outline.of(value)
    within = outline if outline and set(axes) <= set(outline.lanes) else None

    def vectors_at(pattern: Pattern, lanes: Axes) -> Array | None:
        return _vectors_reduced(monoid, value, axes, pattern, lanes) if within else None

    def outlines() -> list[Value] | None:
        places = [kept.index(n) if n in kept else None for n in range(value.ndim)]
        return within.carried(places, shape) if within else None

    def sample(pattern: Pattern) -> Array | None:
        sums = fused.summed_at(value, axes, pattern) if monoid is SUM else None
        return vectors_at(pattern, ()) if sums is None else sums

    def entries() -> Stored:
        if not fill_matters and (sums := fused.summed_lanes(value, axes)):
            return sums
        if found := outlines():
            return vectors.listed(result, found)
        stored = operand()
        form = stored.pattern.project(kept).canonical()
        with stored.pattern.deriving():
            nse = stored.pattern.nse
            rows = indices.count_up(nse) if form.group is None else form.group
            matrix = stored.pattern.compressed(rows, rows, (nse, nse))
        return Stored.here(form.pattern, by_rows(stored, matrix, jnp.full(nse, constant, dtype)))

    support, constant = None, value.fill.constant()
    if constant is not None and (constant == 0 or monoid.is_idempotent):
        own = Constant(constant, shape, value.dtype)
        bound = value.support.bound // (length if within else 1)
        support = nearly_empty_support(shape, own, bound, value.support, len(kept))
    result = Lazy(
        shape, value.dtype, [value], build=build, sample=sample, entries=entries, support=support,
        vectors=vectors_at, outlines=outlines,
    )  # fmt: skip
    return result


def _over_vectors(
    monoid: Monoid, value: Value, outline: vectors.Outline, axes: Axes
) -> fused.Totals:
    """First along the lanes, by XLA, and then over the entries of each line."""
    pattern, lanes, dtype = outline.pattern, outline.lanes, indices.arithmetic_dtype(value.dtype)
    inner, rows = [n for n in lanes if n in axes], indices.others(value.ndim, axes, lanes)
    each = vectors.at(value, pattern, lanes).astype(dtype)
    each = monoid.reduce(each, [1 + lanes.index(n) for n in inner]).reshape(pattern.nse, -1)
    if pattern.extent(rows) > 1:
        matrix = pattern.lines(rows)
        totals, counts = (
            families.reduce_vectors(monoid.name, matrix, each),
            jnp.diff(matrix.positions),
        )
    else:
        each = jnp.where(pattern.mask()[:, None], each, monoid.identity(dtype))
        totals, counts = monoid.reduce(each, [0])[None], pattern.count()[None]
    counts = jnp.broadcast_to(counts[:, None] * math.prod(pick(value.shape, inner)), totals.shape)
    return fused.Totals(totals.ravel(), counts.ravel())


def _with_gaps(monoid: Monoid, total: Array, fill: Array, counts: Array, length: int) -> Array:
    if length <= np.iinfo(np.int32).max:
        gaps = length - counts
    elif monoid is SUM and total.dtype.kind in "fc":
        return total + fill * (float(length) - counts.astype(total.dtype))
    else:
        # Integers wrap, and a power this high depends on the parity of its exponent alone.
        with jax.enable_x64(True):
            gaps = np.int64(length % (1 << 62) + (1 << 62)) - counts.astype(np.int64)
            return monoid.combine(total, monoid.repeat(fill, gaps))
    return monoid.with_copies(total, fill, gaps)


def sum_over(value: Value, axes: Sequence[int]) -> Value:
    """Of any kind of value, without building what is large on paper alone."""
    axes = tuple(axes)
    if not axes:
        return value
    if can_reduce(value, axes):
        return reduce(MONOIDS["reduce_or"] if value.dtype == bool else SUM, value, axes)
    shape = pick(value.shape, indices.others(value.ndim, axes))
    monoid = MONOIDS["reduce_or"] if value.dtype == bool else SUM
    if any(size > 1 and axis not in value.varies for axis, size in enumerate(value.shape)):
        repeated = [axis for axis in axes if axis not in value.varies]
        copies = math.prod(pick(value.shape, repeated))
        copies = copies % (1 << 63) if np.dtype(value.dtype).kind in "iu" else float(copies)

        def build() -> Array:
            return jnp.broadcast_to(monoid.reduce(value.compact(), axes), shape)

        total = Lazy(shape, value.dtype, [value], build=build)
        return maps.multiply(total, Constant(copies, shape, value.dtype))
    return lazily(monoid, value, axes)


def lazily(monoid: Monoid, value: Value, axes: Axes) -> Value:
    """Of a dense value. Under a sparse mask, only the lines that it keeps are evaluated."""
    kept = indices.others(value.ndim, axes)
    shape = pick(value.shape, kept)
    vectors_at = functools.partial(_vectors_reduced, monoid, value, axes)

    def sample(pattern: Pattern) -> Array | None:
        if monoid is SUM and (sums := fused.summed_at(value, axes, pattern)) is not None:
            return sums
        is_few = thresholds.SPARSE_ENOUGH * pattern.nse <= math.prod(shape)
        can_list = pattern.nse * math.prod(pick(value.shape, axes)) < 2**31 - 1
        return vectors_at(pattern, ()) if is_few and can_list and not value.is_built else None

    def build() -> Array:
        return monoid.reduce(value.dense(), axes)

    return Lazy(shape, value.dtype, [value], build=build, sample=sample, vectors=vectors_at)


def _vectors_reduced(monoid: Monoid, value: Value, axes: Axes, at: Pattern, lanes: Axes) -> Array:
    kept = indices.others(value.ndim, axes)
    pattern = at.project([kept.index(n) if n in kept else None for n in range(value.ndim)])
    own = tuple(sorted(axes + pick(kept, lanes)))
    return monoid.reduce(vectors.at(value, pattern, own), [1 + own.index(n) for n in axes])


def arg_extreme(value: Value, axis: int, largest: bool, index_dtype: Any) -> Value:
    """As `argmax` and `argmin` have it: the first of equals wins, and so does a NaN."""
    kept, length = indices.others(value.ndim, [axis]), value.shape[axis]
    shape = pick(value.shape, kept)
    best_of = reduce(MONOIDS["reduce_max" if largest else "reduce_min"], value, (axis,))

    def is_best(candidates: Array, best: Array) -> Array:
        return (candidates == best) | (candidates != candidates)

    def build() -> Array:
        lines, best = Lines([value], axis), best_of.dense().reshape(-1)
        matrix, row, at = lines.matrix, lines.rows, lines.columns

        def first(where: Array, place: Array) -> Array:
            return families.reduce_rows("reduce_min", matrix, indices.masked(place, where, length))

        first_stored = first(is_best(lines.values[0], indices.take(best, row)), at)
        # In a sorted row, the first gap is where an entry's place in the row falls behind.
        place = indices.count_up(len(row)) - indices.take(matrix.positions, row)
        place = place.astype(at.dtype)
        counts = matrix.positions[1:] - matrix.positions[:-1]
        first_gap = jnp.minimum(first(place != at, place), counts)
        is_gap_best = is_best(lines.fills[0], best)
        found = jnp.minimum(first_stored, jnp.where(is_gap_best, first_gap, length))
        return found.astype(index_dtype).reshape(shape)

    return Lazy(shape, np.dtype(index_dtype), [value], build=build)
