"""Reductions. Kernels reduce the stored entries; the fill then counts once for each gap."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..kernels.monoid import MAX, MIN, OR, SUM, Monoid
from ..kernels.rows import reduce_rows, reduce_vectors
from ..patterns import Axes, Matrix, Pattern, Stored
from ..patterns.stored import scatter
from ..state import Array, indices, planner
from ..state.indices import pick
from ..values import Constant, Lazy, Support, Value, maps, vectors
from . import fused
from .fused import Totals
from .lines import Lines


def nearly_empty_support(fill: Value, bound: int, source: Support, axes: int) -> Support | None:
    """Return a support for a result that is dense by the contract, if it is nearly empty.

    The result is that of a reduction or a product. `axes` is the number of its axes that come from
    sparse ones.
    """
    likely = bound * source.likely / source.bound if source.expected or source.merges else bound
    has_few_entries = thresholds.SPARSE_ENOUGH * likely < fill.size and fill.is_large
    is_huge = fill.nbytes > max(thresholds.HUGE_BYTES, planner().max_dense_bytes)
    if not has_few_entries or (axes < 2 and not is_huge):
        return None
    return Support(
        fill,
        min(bound, fill.size),
        likely,
        False,
        source.sources,
        merges=source.merges,
    )


def can_reduce(value: Value, axes: Axes) -> bool:
    return value.is_sparse and not value.fill.varies & set(axes)


def reduce(monoid: Monoid, value: Value, axes: Axes) -> Value:
    """Reduce a sparse value over `axes`. `can_reduce` must hold."""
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
        total = reduce_rows(monoid, matrix, stored.arranged(matrix, dtype))
        return finish(total, matrix.lengths(), fill)

    def build() -> Array:
        fill = jnp.broadcast_to(lax.squeeze(value.fill.compact(), axes), shape).reshape(-1)
        if totals := fused.over_entries(monoid, value, axes):
            return finish(*totals, fill).reshape(shape)
        if not fill_matters and (sums := fused.summed_vectors(value, axes)):
            return scatter(sums.pattern, sums.values, fill.reshape(shape))
        if outline and value.dtype.kind == "f":
            return finish(*_over_vectors(monoid, value, outline, axes), fill).reshape(shape)
        stored = operand()
        if math.prod(shape) > 1:
            return by_rows(stored, stored.pattern.lines(kept), fill).reshape(shape)
        values, pattern = stored.values.astype(dtype), stored.pattern
        total = monoid.reduce(indices.masked(values, pattern.valid, monoid.identity(dtype)), [0])
        return finish(total[None], pattern.count()[None], fill).reshape(shape)

    outline = vectors.Outline.of(value)
    within = outline if outline and set(axes) <= set(outline.vector_axes) else None

    def vectors_at(pattern: Pattern, vector_axes: Axes) -> Array | None:
        return _vectors_reduced(monoid, value, axes, pattern, vector_axes) if within else None

    def outlines() -> list[Value] | None:
        return within and within.carried(indices.find(kept, range(value.ndim)), shape)

    def sample(pattern: Pattern) -> Array | None:
        sums = fused.summed_at(value, axes, pattern) if monoid is SUM else None
        return vectors_at(pattern, ()) if sums is None else sums

    def entries() -> Stored:
        if not fill_matters and (sums := fused.summed_vectors(value, axes)):
            return sums
        if found := outlines():
            return vectors.listed(result, found)
        stored = operand()
        form = stored.pattern.project(kept).canonical()
        matrix, fill = form.duplicates(), jnp.full(stored.pattern.nse, constant, dtype)
        return Stored.here(form.pattern, by_rows(stored, matrix, fill))

    support, constant = None, value.fill.constant()
    if constant is not None and (constant == 0 or monoid.is_idempotent):
        result_fill = Constant(constant, shape, value.dtype)
        bound = value.sparsity.bound // (length if within else 1)
        support = nearly_empty_support(result_fill, bound, value.sparsity, len(kept))
        if within and vectors.has_vectors(value) and kept:  # The result has the outline's pattern.
            expected = value.sparsity.expected / length
            support = value.sparsity.but(
                fill=result_fill, bound=bound, expected=expected, returns_sparse=False
            )
    result = Lazy(
        shape, value.dtype, [value], build=build, sample=sample, entries=entries, support=support,
        vectors=vectors_at, outlines=outlines,
    )  # fmt: skip
    return result


def _over_vectors(monoid: Monoid, value: Value, outline: vectors.Outline, axes: Axes) -> Totals:
    """Reduce along the vector axes in XLA, and then over the entries of each line."""
    pattern, vector_axes, dtype = (
        outline.pattern,
        outline.vector_axes,
        indices.arithmetic_dtype(value.dtype),
    )
    inner, rows = (
        [n for n in vector_axes if n in axes],
        indices.others(value.ndim, axes, vector_axes),
    )
    each = vectors.at(value, pattern, vector_axes).astype(dtype)
    # A product with the same vectors also clears their padding, so XLA can share the array.
    if monoid is SUM:
        each = vectors.without_padding(each, pattern)
    each = monoid.reduce(each, [1 + vector_axes.index(n) for n in inner]).reshape(pattern.nse, -1)
    if pattern.extent(rows) > 1:
        matrix = pattern.lines(rows)
        totals, counts = reduce_vectors(monoid, matrix, each), jnp.diff(matrix.positions)
    else:
        each = jnp.where(pattern.mask()[:, None], each, monoid.identity(dtype))
        totals, counts = monoid.reduce(each, [0])[None], pattern.count()[None]
    counts = jnp.broadcast_to(counts[:, None] * math.prod(pick(value.shape, inner)), totals.shape)
    return Totals(totals.ravel(), counts.ravel())


def _with_gaps(monoid: Monoid, total: Array, fill: Array, counts: Array, length: int) -> Array:
    """Combine `total` with one copy of `fill` for each gap in a line of `length` elements."""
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
    """Sum any kind of value over `axes`, without building one that is large only in its shape."""
    axes, monoid = tuple(axes), OR if value.dtype == bool else SUM
    if not axes:
        return value
    if can_reduce(value, axes):
        return reduce(monoid, value, axes)
    if value.is_broadcast:
        shape = pick(value.shape, indices.others(value.ndim, axes))
        repeated = [axis for axis in axes if axis not in value.varies]
        copies = math.prod(pick(value.shape, repeated))
        copies = copies % (1 << 63) if np.dtype(value.dtype).kind in "iu" else float(copies)

        def build() -> Array:
            return jnp.broadcast_to(monoid.reduce(value.compact(), axes), shape)

        total = Lazy(shape, value.dtype, [value], build=build)
        return maps.multiply(total, Constant(copies, shape, value.dtype))
    return lazily(monoid, value, axes)


def lazily(monoid: Monoid, value: Value, axes: Axes) -> Value:
    """Reduce a dense value.

    Under a sparse mask, only the lines that the mask keeps are computed.
    """
    shape = pick(value.shape, indices.others(value.ndim, axes))
    vectors_at = functools.partial(_vectors_reduced, monoid, value, axes)

    def sample(pattern: Pattern) -> Array | None:
        if monoid is SUM and (sums := fused.summed_at(value, axes, pattern)) is not None:
            return sums
        is_few = thresholds.SPARSE_ENOUGH * pattern.likely <= math.prod(shape)
        can_list = pattern.likely * math.prod(pick(value.shape, axes)) < 2**31 - 1
        return vectors_at(pattern, ()) if is_few and can_list and not value.is_built else None

    def build() -> Array:
        return monoid.reduce(value.dense(), axes)

    return Lazy(shape, value.dtype, [value], build=build, sample=sample, vectors=vectors_at)


def _vectors_reduced(
    monoid: Monoid, value: Value, axes: Axes, at: Pattern, vector_axes: Axes
) -> Array:
    kept = indices.others(value.ndim, axes)
    pattern = at.project(indices.find(kept, range(value.ndim)))
    all_axes = tuple(sorted(axes + pick(kept, vector_axes)))
    return monoid.reduce(
        vectors.at(value, pattern, all_axes), [1 + all_axes.index(n) for n in axes]
    )


def arg_extreme(value: Value, axis: int, largest: bool, index_dtype: Any) -> Value:
    """Return `argmax` or `argmin`.

    As in JAX, the first of equal elements wins, and so does a NaN.
    """
    best_of = reduce(MAX if largest else MIN, value, (axis,))
    shape, length = best_of.shape, value.shape[axis]

    def is_best(candidates: Array, best: Array) -> Array:
        return (candidates == best) | (candidates != candidates)

    def build() -> Array:
        lines, best = Lines([value], axis), best_of.dense().reshape(-1)
        matrix, row, at = lines.matrix, lines.rows, lines.columns

        def first(where: Array, place: Array) -> Array:
            return reduce_rows(MIN, matrix, indices.masked(place, where, length))

        first_stored = first(is_best(lines.values[0], indices.take(best, row)), at)
        # In a sorted row, the first gap is where an entry's place in the row falls behind.
        place = indices.count_up(row.size) - indices.take(matrix.positions, row)
        place = place.astype(at.dtype)
        counts = matrix.lengths()
        first_gap = jnp.minimum(first(place != at, place), counts)
        is_gap_best = is_best(lines.fills[0], best)
        found = jnp.minimum(first_stored, jnp.where(is_gap_best, first_gap, length))
        return found.astype(index_dtype).reshape(shape)

    return Lazy(shape, np.dtype(index_dtype), [value], build=build)
