"""Sums and products of any values: first the rewrites are tried, and then a basic form is taken."""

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
    """`build` is the user's own operation, for the case that it has nothing sparse about it."""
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
    """An array with few rows is no larger than a product that may then be read in part."""
    is_optional = factor.sparsity.expected and not factor.sparsity.returns_sparse and factor.fits
    least = factor.size * (thresholds.SPARSE_ENOUGH if factor.has_zero_fill else 1)
    is_built = is_optional and least <= result_size and vectors.has_vectors(factor)
    return View(factor, None) if is_built else factor


def as_product(value: Value) -> Value:
    """By the contract a product is dense, whatever it was rewritten to."""
    own = value.sparsity
    return View(value, own.but(returns_sparse=False)) if own.returns_sparse else value


def _summed_to(factors: Factors, other: Labels) -> tuple[Value, Labels]:
    """The left one, without the axes that neither the result nor the `other` factor has."""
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
    """A sum, after any rewrite of it. `unless_rewritten` may give it in place of the basic form."""
    if not axes:
        return value
    if all(value.shape[axis] == 1 for axis in axes):  # as a move, it keeps its factors
        kept = indices.others(value.ndim, axes)
        places = indices.find(kept, range(value.ndim))
        return as_product(broadcast(value, places, indices.pick(value.shape, kept)))
    found = rewritten(Sum(value, tuple(axes), is_ordered)) or unless_rewritten()
    return found or monoids.sum_over(value, axes)
