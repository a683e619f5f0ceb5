"""Products with one sparse operand or with two, and when XLA does better."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp

from ...backend import targets
from ..costs import gemm, thresholds
from ..kernels import layouts, spgemm, spmm
from ..patterns import Pattern, Stored
from ..reductions import monoids
from ..state import Array, planner, remarks
from ..values import Sparse, Support, Value, slices, zeros
from .product import Product, axes_of


def _is_dense_enough(product: Product) -> bool:
    left = product.left
    assert left.support is not None
    is_matmul = product.size.columns >= thresholds.LEAST_THIN_EXTENT
    density = left.support.likely / left.size if left.support.is_cheap_to_list else 0
    is_full = density >= thresholds.FULL_ENOUGH
    is_thin = _kernel_cycles(product) < _xla_cycles(product) / 2
    suits = is_matmul and is_full and not is_thin and product.terms > thresholds.LEAST_CHOSEN
    if not suits or not left.fits:
        return False
    side = _sparse_side(product)
    return not (side.pattern.entries.blocks or side.prepared)


def sparse_times_dense(product: Product) -> Value:
    left, right = product.left, product.right
    assert left.support is not None
    bound = left.support.bound * product.extent(product.right_free)

    def build() -> Array:
        is_far_larger = right.is_large and right.size > thresholds.REASSOCIATION_GAIN * bound
        if is_far_larger and not right.is_built and product.summed[1:] + product.batch:
            return product.elementwise().dense()
        if not _is_dense_enough(product):
            return _spmm(product)
        why = f"{planner().site} is XLA's matmul, which is quicker for so full a matrix."
        return remarks.note(product.by_xla(), why)

    def entries() -> Stored:
        return product.elementwise().stored()

    def sample(pattern: Pattern) -> Array | None:
        """Only the terms that meet the pattern, as for the gradient of `diag(v) @ A`."""
        is_few = thresholds.SPARSE_ENOUGH * pattern.nse <= math.prod(product.shape)
        is_costly = right.is_large and not right.is_built
        is_avoidable = pattern.nse <= max(product.shape) and is_costly
        if support or not is_few or not pattern.unique or (result.fits and not is_avoidable):
            return None
        marks = Sparse(
            Stored.here(pattern, jnp.ones(pattern.nse, product.work_dtype)), ["selection"]
        )
        return product.elementwise(marks).at(pattern)

    fill, sparse_axes = zeros(product.shape, product.dtype), len(product.batch + product.left_free)
    support = None
    if sparse_axes + len(product.right_free) > 1 and product.elementwise().support:
        support = monoids.nearly_empty_support(
            product.shape, fill, bound, left.support, sparse_axes
        )
    result = product.lazy(build=build, sample=sample, entries=entries, support=support)
    return result


def _spmm(product: Product) -> Array:
    rows, inner = product.batch + product.left_free, product.batch + product.summed
    free, own = product.right_free, product.right_labels
    # The kernel transposes either dense array as it goes, which beats a pass of XLA's.
    is_vector = product.extent(free) == 1
    inner_first, rows_first = (is_vector or x[: len(free)] != free for x in (own, product.labels))
    groups = [inner + free] if is_vector else [inner, free] if inner_first else [free, inner]
    dense = product.merged(product.right.dense(), own, *groups)
    side = _sparse_side(product)
    result = spmm.multiply(side, dense, inner_first=inner_first, rows_first=rows_first)
    return product.finished(result, rows + free if rows_first else free + rows)


def _sparse_side(product: Product) -> layouts.SparseSide:
    groups = product.left_free, product.summed
    rows, columns = (axes_of(product.left_labels, product.batch + x) for x in groups)
    is_portable = targets.current().is_portable
    if not is_portable and (layer := slices.as_layer(product.left, product.dtype)):
        own_rows, own_columns = (tuple(n + 1 for n in axes) for axes in (rows, columns))
        pattern = layer.stack.pattern
        if pattern.affords_dense(pattern.extent((0, *own_rows))):
            return layouts.SparseSide(
                layer.stack, own_rows, own_columns, product.work_dtype, layer.index
            )
    stored = product.left.summands_for(product.dtype)
    return layouts.SparseSide(stored, rows, columns, product.work_dtype)


def sparse_times_sparse(product: Product) -> Value:
    left, right = product.left, product.right
    assert left.support is not None and right.support is not None
    rows, inner = product.batch + product.left_free, product.batch + product.summed
    columns = product.right_free
    size, counts = math.prod(product.shape), (left.support.bound, right.support.bound)
    likely = left.support.likely, right.support.likely
    terms = likely[0] * likely[1] / product.extent(inner)
    reach = min(counts[0] * product.extent(columns), counts[1] * product.extent(product.left_free))
    bound = min(size, counts[0] * counts[1], reach)

    def operands() -> spgemm.Product:
        with planner().escaping(None):  # a factor may have more entries than the result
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
        is_worth_choosing = product.terms > thresholds.LEAST_CHOSEN
        best = min(costs, key=costs.__getitem__) if is_worth_choosing else None
        array = best() if best else product.finished(operands().dense(), rows + columns)
        what = f"the product of two sparse arrays at {value.site.line}"
        return remarks.made_dense(array, what, remarks.Cause.ENTRIES)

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
    value = product.lazy(build=build, sample=sample, entries=entries, support=support)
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


def _kernel_cycles(product: Product) -> float:
    """With its right operand dense."""
    assert product.left.support is not None
    entries, itemsize = product.left.support.bound, product.work_dtype.itemsize
    turns = not set(product.right_labels[-1:]) & set(product.right_free)
    return gemm.spmm_cycles(product.size, entries, itemsize, planner().machine, transposes=turns)


def _xla_cycles(product: Product) -> float:
    return gemm.xla_cycles(product.size, product.work_dtype.itemsize, planner().machine)
