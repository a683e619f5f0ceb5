"""Products with one sparse operand or with two, and when XLA does better."""

from __future__ import annotations

import math
from typing import Any

from sparse_jit_passes import tuning

from . import layouts, notes, reductions, slices, spgemm, spmm
from .context import planner
from .indices import Array
from .pattern import Axes, Pattern
from .product import WORTH_CHOOSING, Product, axes_of
from .stored import Stored
from .values import Support, Value, zeros

_DENSE_ENOUGH = 0.55  # beyond this density XLA's matmul wins, unless the product is thin
_ONE_THREADS_RESULT = 1 << 12  # elements


def _is_dense_enough(product: Product) -> bool:
    left = product.left
    assert left.support is not None
    is_matmul = product.extent(product.right_free) >= 4 and product.terms > WORTH_CHOOSING
    is_full = left.support.is_firm and left.support.likely >= _DENSE_ENOUGH * left.size
    is_thin = _kernel_cycles(product) < _xla_cycles(product) / 2
    suits = is_matmul and is_full and not is_thin
    return suits and left.fits and left.summands().pattern.entries.blocks is None


def sparse_times_dense(product: Product) -> Value:
    left, right = product.left, product.right
    assert left.support is not None
    bound = left.support.bound * product.extent(product.right_free)

    def build() -> Array:
        if (
            not right.is_built
            and right.is_large
            and right.size > 8 * bound
            and product.summed[1:] + product.batch
        ):
            return product.elementwise().dense()
        return product.by_xla() if _is_dense_enough(product) else _spmm(product)

    def entries() -> Stored:
        return product.elementwise().stored()

    fill, sparse_axes = zeros(product.shape, product.dtype), len(product.batch + product.left_free)
    support = None
    if sparse_axes + len(product.right_free) > 1 and product.elementwise().support:
        support = reductions.thin_support(product.shape, fill, bound, left.support, sparse_axes)
    return product.deferred(build=build, entries=entries, support=support)


def _spmm(product: Product) -> Array:
    rows, inner, free = (
        product.batch + product.left_free,
        product.batch + product.summed,
        product.right_free,
    )
    own = product.right_labels
    # The kernel transposes either dense array as it goes, which beats a pass of XLA's.
    k_first, rows_first = own[: len(free)] != free, product.labels[: len(free)] != free
    if product.extent(free) == 1:
        side = spmm.DenseSide(product.merged(product.right.dense(), own, inner + free))
        rows_first = True
    else:
        groups = (inner, free) if k_first else (free, inner)
        side = spmm.DenseSide(
            product.merged(product.right.dense(), own, *groups), k_first, rows_first
        )
    row_axes, inner_axes = (axes_of(product.left_labels, labels) for labels in (rows, inner))
    result = spmm.multiply(_sparse_side(product, row_axes, inner_axes), side)
    return product.finished(result, rows + free if rows_first else free + rows)


def _sparse_side(product: Product, rows: Axes, columns: Axes) -> layouts.SparseSide:
    if layer := slices.as_layer(product.left, product.dtype):
        own_rows, own_columns = (tuple(n + 1 for n in axes) for axes in (rows, columns))
        pattern = layer.stack.pattern
        if pattern.is_modest(pattern.extent((0, *own_rows))):
            return layouts.SparseSide(
                layer.stack, own_rows, own_columns, product.work_dtype, layer.index
            )
    stored = product.left.summands_for(product.dtype)
    return layouts.SparseSide(stored, rows, columns, product.work_dtype)


def sparse_times_sparse(product: Product) -> Value:
    left, right = product.left, product.right
    assert left.support is not None and right.support is not None
    rows, inner, columns = (
        product.batch + product.left_free,
        product.batch + product.summed,
        product.right_free,
    )
    size, counts = math.prod(product.shape), (left.support.bound, right.support.bound)
    likely = left.support.likely, right.support.likely
    terms = likely[0] * likely[1] / product.extent(inner)
    reach = min(counts[0] * product.extent(columns), counts[1] * product.extent(product.left_free))
    bound = min(size, counts[0] * counts[1], reach)

    def operands() -> spgemm.Product:
        with planner().crossing(None):  # a factor may have more entries than the result
            a, b = left.summands_for(product.dtype), right.summands_for(product.dtype)
        left_side = spgemm.Side(
            a.pattern, *(axes_of(product.left_labels, x) for x in (rows, inner))
        )
        right_side = spgemm.Side(
            b.pattern, *(axes_of(product.right_labels, x) for x in (inner, columns))
        )
        return spgemm.Product(a, left_side, b, right_side, product.work_dtype)

    def build() -> Array:
        costs = {None: 3 * terms + 6 * counts[0] + size / 4} | _costs_once_dense(product)
        best = min(costs, key=costs.__getitem__) if product.terms > WORTH_CHOOSING else None
        array = best() if best else product.finished(operands().dense(), rows + columns)
        what = f"the product of two sparse arrays at {value.site.line}"
        return notes.made_dense(array, what, notes.Cause.ENTRIES)

    def sample(pattern: Pattern) -> Array:
        mask = spgemm.Side(pattern, *(axes_of(product.labels, x) for x in (rows, columns)))
        return operands().at(mask).astype(product.dtype)

    def entries() -> Stored:
        found = operands().entries(bound)
        pattern = found.pattern.project(axes_of(rows + columns, product.labels))
        return Stored.here(pattern, found.values.astype(product.dtype))

    sources = left.support.sources | right.support.sources
    support = Support(
        zeros(product.shape, product.dtype), bound, max(min(terms, bound), 1), False, sources
    )
    value = product.deferred(build=build, sample=sample, entries=entries, support=support)
    return value


def _costs_once_dense(product: Product) -> dict[Any, float]:
    """Ways to multiply two sparse operands after making one or both dense, with their cycles."""
    costs: dict[Any, float] = {}

    def conversion(value: Value) -> float:
        stored = value.summands()
        return 0 if stored.is_kept else value.size / 2 + 4 * stored.pattern.nse

    for side in (product, product.swapped()):
        if side.right.fits and side.left.support:
            costs[lambda side=side: _spmm(side)] = _kernel_cycles(side) + conversion(side.right)
    if product.left.fits and product.right.fits:
        conversions = conversion(product.left) + conversion(product.right)
        costs[product.by_xla] = _xla_cycles(product) + conversions
    return costs


def _vectors_in_row(product: Product) -> int:
    lanes = tuning.target().lanes(product.work_dtype.itemsize)
    return math.ceil(product.extent(product.right_free) / lanes)


def _kernel_cycles(product: Product) -> float:
    """With its right operand dense. Too few rows for panels fetch that from afar, each anew."""
    assert product.left.support is not None
    is_cached = product.right.nbytes <= tuning.cache_bytes(2) // 2
    has_panels = product.extent(product.left_free) >= spmm.LEAST_ROWS_FOR_PANELS
    lanes = tuning.target().lanes(product.work_dtype.itemsize)
    fetching = 0 if is_cached or has_panels else 2.25 * product.extent(product.right_free) / lanes
    is_turned = not set(product.right_labels[-1:]) & set(product.right_free)
    packing = product.right.size * (0.75 if is_turned else 0.1)
    return packing + product.left.support.bound * (1.25 * (1 + _vectors_in_row(product)) + fetching)


def _xla_cycles(product: Product) -> float:
    """It fills narrow rows up to whole vectors, and gives a small result to one thread."""
    rows = product.extent(product.left_free)
    size = rows * product.extent(product.right_free)
    per_step = 25 + rows * _vectors_in_row(product) * (1.7 if size <= _ONE_THREADS_RESULT else 0.85)
    return product.extent(product.batch) * (size + per_step * product.extent(product.summed))
