"""Sums and products of any values. The rewrites are tried first, and then a basic form is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..costs import thresholds
from ..reductions import monoids
from ..state import Array, indices
from ..state.rewriting import rewritten
from ..values import Factors, Value, View, broadcast, vectors
from . import sparse_products
from .dense_products import DenseProduct
from .product import Labels, Product, Sum


def contract(
    factors: Factors,
    dtype: Any,
    build: Callable[[], Array] | None = None,
    *,
    is_ordered: bool = False,
) -> Value:
    """Return the product of `factors`.

    `build` runs the user's operation, and is used if nothing about the product is sparse.
    """
    left, left_labels = _summed_to(factors, factors.right_labels)
    right, right_labels = _summed_to(factors.swapped(), left_labels)
    size = math.prod(factors.shape)
    left, right = (_built_if_smaller(operand, size) for operand in (left, right))
    product = Product(left, left_labels, right, right_labels, factors.labels, dtype, is_ordered)
    if result := rewritten(product, product.swapped()):
        return result
    if not left.is_sparse and not right.is_sparse:
        return DenseProduct(product, build)
    if left.is_sparse and right.is_sparse and product.left_free + product.right_free:
        return sparse_products.sparse_times_sparse(product)
    if not product.summed or (left.is_sparse and right.is_sparse):
        return as_product(product.elementwise())
    return sparse_products.sparse_times_dense(product if left.is_sparse else product.swapped())


def _built_if_smaller(factor: Value, result_size: int) -> Value:
    """Treat a factor with few stored rows as dense, if it is small beside the result.

    Its array is then no larger than the product, which may in turn be read only in part.
    """
    is_optional = factor.sparsity.expected and not factor.sparsity.returns_sparse and factor.fits
    least = factor.size * (thresholds.SPARSE_ENOUGH if factor.has_zero_fill else 1)
    is_built = is_optional and least <= result_size and vectors.has_vectors(factor)
    return View(factor, None) if is_built else factor


def as_product(value: Value) -> Value:
    """Mark `value` to come back dense, as by the contract even a rewritten product does."""
    support = value.sparsity
    return View(value, support.but(returns_sparse=False)) if support.returns_sparse else value


def _summed_to(factors: Factors, other: Labels) -> tuple[Value, Labels]:
    """Sum the left factor over the axes that neither the result nor the `other` factor has."""
    labels, needed = factors.left_labels, factors.labels + other
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return total(factors.left, axes), tuple(label for label in labels if label in needed)


def total(
    value: Value,
    axes: Sequence[int],
    *,
    is_ordered: bool = False,
    unless_rewritten: Callable[[], Value | None] = lambda: None,
) -> Value:
    """Sum `value` over `axes`.

    If no rewrite applies, `unless_rewritten` may return a value to use instead of the basic form.
    """
    if not axes:
        return value
    if all(value.shape[axis] == 1 for axis in axes):  # A mere move keeps the value's factors.
        kept = indices.others(value.ndim, axes)
        places = indices.find(kept, range(value.ndim))
        return as_product(broadcast(value, places, indices.pick(value.shape, kept)))
    found = rewritten(Sum(value, tuple(axes), is_ordered)) or unless_rewritten()
    return found or monoids.sum_over(value, axes)
