"""Products with one or two sparse operands, and the cases in which XLA does better."""

from __future__ import annotations

import math
from typing import Any

from ...backend import targets
from ..costs import cycles, gemm, thresholds
from ..kernels import spgemm, spmm
from ..kernels.layouts import SparseSide
from ..patterns import Pattern, Stored
from ..reductions import monoids
from ..state import Array, planner, remarks
from ..values import Sparse, Support, Value, slices, zeros
from . import tables
from .product import Labels, Product, axes_of


def _is_dense_enough(product: Product) -> bool:
    left, is_matmul = product.left, product.size.columns >= thresholds.LEAST_THIN_EXTENT
    is_full = left.is_cheap_to_list and left.sparsity.likely / left.size >= thresholds.FULL_ENOUGH
    is_thin = _kernel_cycles(product) < _xla_cycles(product) / 2
    suits = is_matmul and is_full and not is_thin and product.terms > thresholds.LEAST_CHOSEN
    if not suits or not left.fits:
        return False
    side = _sparse_side(product)
    return not (side.pattern.entries.blocks or side.prepared)


def sparse_times_dense(product: Product) -> Value:
    sparsity, right = product.left.sparsity, product.right
    bound = sparsity.bound * product.extent(product.right_free)

    def build() -> Array:
        is_far_larger = right.is_large and right.size > thresholds.REASSOCIATION_GAIN * bound
        if is_far_larger and not right.is_built and product.summed[1:] + product.batch:
            return product.elementwise().dense()
        if (result := tables.by_picked_rows(product)) is not None:
            return result
        if not _is_dense_enough(product):
            return _spmm(product)
        why = f"{planner().site} is XLA's matmul, which is quicker for so full a matrix."
        return remarks.note(product.by_xla(), why)

    def entries() -> Stored:
        return product.elementwise().stored()

    def sample(pattern: Pattern) -> Array | None:
        """Compute only the terms that meet the pattern, as for the gradient of `diag(v) @ A`."""
        is_few = thresholds.SPARSE_ENOUGH * pattern.likely <= math.prod(product.shape)
        is_costly = right.is_large and not right.is_built
        is_avoidable = pattern.likely <= max(product.shape, default=1) and is_costly
        if support or not is_few or not pattern.unique or (result.fits and not is_avoidable):
            return None
        return product.elementwise(Sparse(Stored.ones(pattern, product.work_dtype))).at(pattern)

    fill, sparse_axes = zeros(product.shape, product.dtype), len(product.batch + product.left_free)
    if few_rows := tables.with_few_rows(product, build):
        return few_rows
    support = None
    if sparse_axes + len(product.right_free) > 1 and product.elementwise().support:
        support = monoids.nearly_empty_support(fill, bound, sparsity, sparse_axes)
    result = product.lazy(build=build, sample=sample, entries=entries, support=support)
    return result


def _spmm(product: Product) -> Array:
    rows, inner = product.batch + product.left_free, product.batch + product.summed
    free, dense_labels = product.right_free, product.right_labels
    # The kernel transposes either dense array as it goes, which beats a pass of XLA's.
    is_vector = product.extent(free) == 1
    inner_first, rows_first = (
        is_vector or x[: len(free)] != free for x in (dense_labels, product.labels)
    )
    groups = [inner + free] if is_vector else [inner, free] if inner_first else [free, inner]
    dense, side = product.swapped().merged(*groups), _sparse_side(product)
    result = spmm.multiply(side, dense, inner_first=inner_first, rows_first=rows_first)
    return product.finished(result, rows + free if rows_first else free + rows)


def _sparse_side(product: Product) -> SparseSide:
    groups = product.left_free, product.summed
    rows, columns = (axes_of(product.left_labels, product.batch + x) for x in groups)
    is_portable = targets.current().is_portable
    if not is_portable and (layer := slices.as_layer(product.left, product.dtype)):
        stack_rows, stack_columns = (tuple(n + 1 for n in axes) for axes in (rows, columns))
        if layer.stack.pattern.affords_dense(layer.stack.pattern.extent((0, *stack_rows))):
            return SparseSide(
                layer.stack, stack_rows, stack_columns, product.work_dtype, layer.number
            )
    return SparseSide(product.left.summands_for(product.dtype), rows, columns, product.work_dtype)


def sparse_times_sparse(product: Product) -> Value:
    left, right = product.left, product.right
    rows, inner = product.batch + product.left_free, product.batch + product.summed
    columns = product.right_free
    size, counts = math.prod(product.shape), (left.sparsity.bound, right.sparsity.bound)
    terms = left.sparsity.likely * right.sparsity.likely / product.extent(inner)
    reach = min(counts[0] * product.extent(columns), counts[1] * product.extent(product.left_free))
    bound = min(size, counts[0] * counts[1], reach)

    @planner().setting(escape=None)  # A factor may have more entries than the result.
    def side(oriented: Product, *groups: Labels) -> SparseSide:
        rows, columns = (axes_of(oriented.left_labels, group) for group in groups)
        return SparseSide(
            oriented.left.summands_for(oriented.dtype), rows, columns, oriented.work_dtype
        )

    def sides(oriented: Product = product) -> spgemm.Sides:
        first = side(oriented, oriented.batch + oriented.left_free, inner)
        return first, side(oriented.swapped(), inner, oriented.right_free)

    def sorted_entries(oriented: Product) -> float:
        """Estimate the entries to sort in this orientation, in the operands and in the result."""
        is_transposed = oriented.batch + oriented.left_free + oriented.right_free != product.labels
        return (
            sum(x.pattern.likely for x in sides(oriented) if not x.lies_by_rows)
            + is_transposed * terms
        )

    def build() -> Array:
        costs = {None: cycles.into_dense(terms, counts[0], size)} | _costs_once_dense(product)
        is_worth_choosing = product.terms > thresholds.LEAST_CHOSEN
        best = min(costs, key=costs.__getitem__) if is_worth_choosing else None
        array = best() if best else product.finished(spgemm.dense(sides()), rows + columns)
        what = f"the product of two sparse arrays at {value.site.line}"
        return remarks.made_dense(array, what, remarks.Cause.ENTRIES)

    def sample(pattern: Pattern) -> Array:
        axes = (axes_of(product.labels, group) for group in (rows, columns))
        return spgemm.at(sides(), pattern, *axes).astype(product.dtype)

    def entries() -> Stored:
        oriented = min(product, product.swapped(), key=sorted_entries)
        found = spgemm.entries(sides(oriented), bound)
        labels = oriented.batch + oriented.left_free + oriented.right_free
        pattern = found.pattern.project(axes_of(labels, product.labels))
        return Stored.here(pattern, found.values.astype(product.dtype))

    fill, sources = zeros(product.shape, product.dtype), left.sources | right.sources
    support = Support(fill, bound, max(min(terms, bound), 1), False, sources)
    value = product.lazy(build=build, sample=sample, entries=entries, support=support)
    return value


def _costs_once_dense(product: Product) -> dict[Any, float]:
    """Return the ways to multiply after making one or both operands dense, with their cycles."""
    costs: dict[Any, float] = {}

    def conversion(value: Value) -> float:
        stored = value.summands()
        return 0 if stored.is_kept else cycles.making_dense(value.size, stored.pattern.likely)

    for side in (product, product.swapped()):
        if side.right.fits and side.left.support:
            costs[lambda side=side: _spmm(side)] = _kernel_cycles(side) + conversion(side.right)
    if product.left.fits and product.right.fits:
        conversions = conversion(product.left) + conversion(product.right)
        costs[product.by_xla] = _xla_cycles(product) + conversions
    return costs


def _kernel_cycles(product: Product) -> float:
    """Estimate the cycles of our kernel, with the right operand dense."""
    entries, itemsize = product.left.sparsity.bound, product.work_dtype.itemsize
    transposes = not set(product.right_labels[-1:]) & set(product.right_free)
    return gemm.spmm_cycles(
        product.size, entries, itemsize, planner().machine, transposes=transposes
    )


def _xla_cycles(product: Product) -> float:
    return gemm.xla_cycles(product.size, product.work_dtype.itemsize, planner().machine)
