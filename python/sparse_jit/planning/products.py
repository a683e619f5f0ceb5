"""The three basic products of two values, by which of them are sparse."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from sparse_jit_passes import tuning

from . import indices, kernels, layouts, maps, notes, reductions, spgemm, spmm
from .context import planner
from .indices import Array, Shape
from .pattern import Axes, Pattern
from .spread import spread
from .values import Deferred, Factors, Sparse, Stored, Support, Value, zeros

Labels = tuple[int, ...]

_DENSE_ENOUGH = 0.55  # beyond this density XLA's matmul wins
_WORTH_CHOOSING = 1 << 18  # multiplications; for fewer, a call costs the same either way


def axes_of(labels: Sequence[int], wanted: Sequence[int]) -> Axes:
    return tuple(labels.index(label) for label in wanted)


@dataclasses.dataclass(frozen=True)
class Product(Factors):
    """Factors in which each label stands in two places at least."""

    dtype: Any = None

    def swapped(self) -> Product:
        return Product(
            self.right, self.right_labels, self.left, self.left_labels, self.labels, self.dtype
        )

    @property
    def batch(self) -> Labels:
        return tuple(n for n in self.labels if n in self.left_labels and n in self.right_labels)

    @property
    def summed(self) -> Labels:
        return tuple(n for n in self.right_labels if n not in self.labels)

    @property
    def left_free(self) -> Labels:
        return tuple(n for n in self.labels if n not in self.right_labels)

    @property
    def right_free(self) -> Labels:
        return tuple(n for n in self.labels if n not in self.left_labels)

    def extents(self, labels: Sequence[int]) -> Shape:
        sizes = dict(
            zip(
                self.left_labels + self.right_labels,
                self.left.shape + self.right.shape,
                strict=True,
            )
        )
        return tuple(sizes[label] for label in labels)

    def extent(self, labels: Sequence[int]) -> int:
        return math.prod(self.extents(labels))

    @property
    def shape(self) -> Shape:
        return self.extents(self.labels)

    @property
    def terms(self) -> int:
        """Of the dense product."""
        return self.extent(self.labels + self.summed)

    @property
    def work_dtype(self) -> Any:
        dtypes = (self.left.dtype, self.right.dtype, self.dtype)
        if jnp.issubdtype(self.dtype, jnp.inexact):
            return jnp.result_type(*map(indices.arithmetic_dtype, dtypes))
        return indices.arithmetic_dtype(self.dtype)

    def entries_of(self, value: Value) -> Stored:
        # Duplicates of a narrow integer wrap as they add up, before any widening.
        is_linear = value.dtype == self.dtype or jnp.issubdtype(value.dtype, jnp.inexact)
        return value.summands() if is_linear else value.stored()

    def merged(self, array: Array, labels: Labels, *groups: Labels) -> Array:
        """`array`, with one axis for each group of labels."""
        order = axes_of(labels, [label for group in groups for label in group])
        return (
            lax.transpose(array, order)
            .reshape([self.extent(g) for g in groups])
            .astype(self.work_dtype)
        )

    def finished(self, array: Array, labels: Labels) -> Array:
        unmerged = array.reshape(self.extents(labels)).astype(self.dtype)
        return lax.transpose(unmerged, axes_of(labels, self.labels))

    def by_xla(self) -> Array:
        summed, batch = [
            (axes_of(self.left_labels, x), axes_of(self.right_labels, x))
            for x in (self.summed, self.batch)
        ]
        left, right = (value.dense().astype(self.work_dtype) for value in (self.left, self.right))
        free = [
            n for n in self.left_labels + self.right_labels if n in self.left_free + self.right_free
        ]
        return self.finished(lax.dot_general(left, right, (summed, batch)), (*self.batch, *free))

    def elementwise(self) -> Value:
        """The same, as a sum of broadcast operands: slower, but it needs no dense array."""
        every = self.labels + self.summed
        left, right = (
            spread(
                maps.convert(value, self.work_dtype), axes_of(every, labels), self.extents(every)
            )
            for value, labels in ((self.left, self.left_labels), (self.right, self.right_labels))
        )
        total = reductions.sum_over(maps.multiply(left, right), axes_of(every, self.summed))
        return maps.convert(total, self.dtype)

    def deferred(self, **forms: Any) -> Value:
        return Deferred(
            self.shape, self.dtype, [self.left, self.right], factors=lambda: self, **forms
        )


class DenseProduct(Deferred):
    """XLA's, unless it is wanted at few entries."""

    def __init__(self, product: Product, build: Callable[[], Array] | None) -> None:
        super().__init__(
            product.shape, product.dtype, [product.left, product.right],
            build=build or product.by_xla, sample=self._by_kernel, factors=lambda: product,
        )  # fmt: skip
        self.product, self._was_fused = product, False

    def _by_kernel(self, pattern: Pattern, factor: Value | None = None) -> Array | None:
        product = self.product
        if self.fits and self.size <= 3 * pattern.nse and product.terms > _WORTH_CHOOSING:
            return None
        if product.extent(product.summed) == 1:
            return None if factor else _outer_at(product, pattern)
        sampled = _sampled(product, pattern, factor)
        return None if sampled is None else sampled.astype(product.dtype)

    def times_at(self, other: Value, pattern: Pattern) -> Array | None:
        # Only a mask as it was given: a computed one needs a pass of XLA's anyway.
        is_mask = isinstance(other, Sparse) and other.summands().pattern == pattern
        is_needed_anyway = self.is_built or pattern in self._samples or self._was_fused
        is_exact = other.dtype == self.dtype == self.product.work_dtype
        if not is_mask or is_needed_anyway or not is_exact or not pattern.unique:
            return None
        self._was_fused = True
        with planner().within(planner().scope, self.site):
            return self._by_kernel(pattern, other)


def _outer_at(product: Product, pattern: Pattern) -> Array:
    left, right = (
        value.at(
            pattern.project(
                [product.labels.index(n) if n in product.labels else None for n in labels]
            )
        )
        for value, labels in (
            (product.left, product.left_labels),
            (product.right, product.right_labels),
        )
    )
    return (left.astype(product.work_dtype) * right.astype(product.work_dtype)).astype(
        product.dtype
    )


def _sampled(product: Product, pattern: Pattern, factor: Value | None) -> Array | None:
    def sides(p: Product) -> tuple[Labels, Labels, Axes, Axes]:
        rows, columns = p.batch + p.left_free, p.batch + p.right_free
        return rows, columns, axes_of(p.labels, rows), axes_of(p.labels, columns)

    if pattern.in_order(sides(product.swapped())[2]) and not pattern.in_order(sides(product)[2]):
        product = product.swapped()
    rows, columns, row_axes, column_axes = sides(product)
    blocks = layouts.block_pattern(pattern, row_axes, column_axes)
    if blocks and product.work_dtype.kind != "c":
        upright = product.swapped() if blocks[1] else product
        return None if factor else _sampled_blocks(upright, pattern, blocks[0])
    u = product.merged(product.left.dense(), product.left_labels, rows, product.summed)
    v = product.merged(product.right.dense(), product.right_labels, columns, product.summed)
    matrix = pattern.matrix(row_axes, column_axes)
    factors = layouts.arranged(factor.summands(), matrix, u.dtype) if factor else None
    return matrix.restored(kernels.masked_product(matrix, u, v, factors), pattern.scope)


def _sampled_blocks(product: Product, pattern: Pattern, blocks: Pattern) -> Array:
    assert pattern.entries.blocks is not None
    height, width = pattern.entries.blocks[1]
    rows, operands = tuning.block_rows(height, width, product.work_dtype.itemsize), []
    for side, size in ((product, rows), (product.swapped(), width)):
        array = side.merged(side.left.dense(), side.left_labels, product.summed, side.left_free)
        operands.append(array.reshape(len(array), -1, size).transpose(1, 0, 2))
    matrix = layouts.block_slices(blocks, height // rows)
    return matrix.restored(kernels.masked_blocks(matrix, *operands), blocks.scope).reshape(-1)


def _is_dense_enough(product: Product) -> bool:
    left = product.left
    assert left.support is not None
    is_matmul = product.extent(product.right_free) >= 4 and product.terms > _WORTH_CHOOSING
    is_full = left.support.is_firm and left.support.bound >= _DENSE_ENOUGH * left.size
    return is_matmul and is_full and left.fits and left.summands().pattern.entries.blocks is None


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
    stored = product.entries_of(product.left)
    result = spmm.multiply(
        layouts.SparseSide(stored, row_axes, inner_axes, product.work_dtype), side
    )
    return product.finished(result, rows + free if rows_first else free + rows)


def sparse_times_sparse(product: Product) -> Value:
    left, right = product.left, product.right
    assert left.support is not None and right.support is not None
    rows, inner, columns = (
        product.batch + product.left_free,
        product.batch + product.summed,
        product.right_free,
    )
    size, counts = math.prod(product.shape), (left.support.bound, right.support.bound)
    likely = [support.expected or support.bound for support in (left.support, right.support)]
    terms = likely[0] * likely[1] / product.extent(inner)
    reach = min(counts[0] * product.extent(columns), counts[1] * product.extent(product.left_free))
    bound = min(size, counts[0] * counts[1], reach)

    def operands() -> spgemm.Product:
        with planner().crossing(None):  # a factor may have more entries than the result
            a, b = product.entries_of(left), product.entries_of(right)
        left_side = spgemm.Side(
            a.pattern, *(axes_of(product.left_labels, x) for x in (rows, inner))
        )
        right_side = spgemm.Side(
            b.pattern, *(axes_of(product.right_labels, x) for x in (inner, columns))
        )
        return spgemm.Product(a, left_side, b, right_side, product.work_dtype)

    def build() -> Array:
        costs = {None: 3 * terms + 6 * counts[0] + size / 4} | _costs_once_dense(product)
        best = min(costs, key=costs.__getitem__) if product.terms > _WORTH_CHOOSING else None
        array = best() if best else product.finished(operands().dense(), rows + columns)
        return notes.made_dense(array, f"the product of two sparse arrays at {value.site}")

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
    lanes = tuning.target().lanes(product.work_dtype.itemsize)
    costs: dict[Any, float] = {}

    def conversion(value: Value) -> float:
        stored = value.summands()
        is_kept = stored.as_given and stored.pattern.entries.lasting
        return value.size / lanes if is_kept else value.size / 2 + 4 * stored.pattern.nse

    for side in (product, product.swapped()):
        if side.right.fits and side.left.support:
            per_entry = max(2, side.extent(side.right_free) / lanes)
            costs[lambda side=side: _spmm(side)] = side.left.support.bound * per_entry + conversion(
                side.right
            )
    if product.left.fits and product.right.fits:
        costs[product.by_xla] = (
            product.terms / lanes + conversion(product.left) + conversion(product.right)
        )
    return costs
