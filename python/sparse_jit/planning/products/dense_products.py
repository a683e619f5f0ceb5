"""A product of two dense values, which is computed only where a sparse consumer reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...backend import targets
from ...backend.targets import Target
from ..costs import sddmm, tiles
from ..kernels import dividing, fast_path, layouts
from ..kernels.sddmm import masked_blocks, masked_product
from ..patterns import Axes, Pattern
from ..state import Array, planner
from ..state.indices import find
from ..values import Lazy, Sparse, Value
from . import vector_products
from .product import Labels, Product, axes_of


class DenseProduct(Lazy):
    """A dense product that XLA computes, unless only a few of its elements are wanted."""

    def __init__(self, product: Product, build: Callable[[], Array] | None) -> None:
        super().__init__(
            product.shape, product.dtype, [product.left, product.right],
            build=build or product.by_xla, sample=self._by_kernel, factors=lambda: product,
            vectors=functools.partial(vector_products.vectors_at, product),
        )  # fmt: skip
        self.product, self._was_fused = product, False

    def _by_kernel(self, pattern: Pattern, factor: Value | None = None) -> Array | None:
        product = self.product
        if _has_a_vector_for_each_element(product, pattern):
            if factor:
                return None
            is_dot = not (product.left_free and product.right_free)  # A dot may be one kernel.
            return product.elementwise().at(pattern) if is_dot else self.vectors_at(pattern, ())
        itemsize = product.work_dtype.itemsize
        if self.fits and sddmm.prefers_xla(
            product.size, pattern.likely, itemsize, planner().machine
        ):
            return None
        may_be_divided = product.batch and targets.current() == Target.DIVIDED
        if product.extent(product.summed) == 1 and not may_be_divided:
            return None if factor else _outer_at(product, pattern)
        sampled = _sampled(product, pattern, factor)
        return None if sampled is None else sampled.astype(product.dtype)

    def times_at(self, other: Value, pattern: Pattern) -> Array | None:
        # Only a mask that was given is fused, since a computed one needs a pass of XLA's anyway.
        is_mask = isinstance(other, Sparse) and other.summands().pattern == pattern
        is_needed_anyway = self.is_built or pattern in self._samples or self._was_fused
        is_exact = other.dtype == self.dtype == self.product.work_dtype
        if not is_mask or is_needed_anyway or not is_exact or not pattern.unique:
            return None
        self._was_fused = True
        with planner().within(site=self.site):
            return self._by_kernel(pattern, other)


def _has_a_vector_for_each_element(product: Product, pattern: Pattern) -> bool:
    """Tell whether a lazy operand has more lines than the pattern has entries."""
    return any(
        side.left.is_large
        and not side.left.is_built
        and sum(size > 1 for size in side.extents(side.batch + side.left_free)) > 1
        and side.extent(side.batch + side.left_free) > 2 * pattern.likely
        for side in (product, product.swapped())
    )


def _outer_at(product: Product, pattern: Pattern) -> Array:
    sides, dtype = (product, product.swapped()), product.work_dtype
    left, right = (x.left.at(pattern.project(find(x.labels, x.left_labels))) for x in sides)
    return (left.astype(dtype) * right.astype(dtype)).astype(product.dtype)


def _sampled(product: Product, pattern: Pattern, factor: Value | None) -> Array | None:
    def sides(p: Product) -> tuple[Labels, Labels, Axes, Axes]:
        rows, columns = p.batch + p.left_free, p.batch + p.right_free
        return rows, columns, axes_of(p.labels, rows), axes_of(p.labels, columns)

    if pattern.in_order(sides(product.swapped())[2]) and not pattern.in_order(sides(product)[2]):
        product = product.swapped()
    rows, columns, row_axes, column_axes = sides(product)
    blocks = layouts.block_pattern(pattern, row_axes, column_axes)
    if blocks and product.work_dtype.kind != "c":
        upright = product.swapped() if blocks.is_transposed else product
        return None if factor else _sampled_blocks(upright, blocks.pattern, *blocks.shape)
    u, v = product.merged(rows, product.summed), product.swapped().merged(columns, product.summed)
    stored = factor.summands() if factor else None
    if batch := dividing.ShardableBatch.of(pattern, row_axes, column_axes):
        return None if factor else batch.apply(_sample_batch, u, v)

    def at(mask: Pattern) -> Array:
        matrix = mask.matrix(row_axes, column_axes)
        factors = stored.on(mask).arranged(matrix, u.dtype) if stored else None
        return matrix.restored(masked_product(matrix, u, v, factors), mask.scope)

    return fast_path.checked(pattern, row_axes, column_axes, at, sorts=True)


def _sample_batch(pattern: Pattern, u: Array, v: Array) -> Array:
    matrix = pattern.matrix((0, 1), (0, 2))
    return matrix.restored(masked_product(matrix, u, v, None), pattern.scope)


def _sampled_blocks(product: Product, blocks: Pattern, height: int, width: int) -> Array:
    rows = tiles.block_rows(planner().machine, height, width, product.work_dtype.itemsize)
    operands = []
    for side, size in ((product, rows), (product.swapped(), width)):
        array = side.merged(product.summed, side.left_free)
        operands.append(array.reshape(array.shape[0], -1, size).transpose(1, 0, 2))
    matrix = layouts.block_slices(blocks, height // rows)
    return matrix.restored(masked_blocks(matrix, *operands), blocks.scope).reshape(-1)
