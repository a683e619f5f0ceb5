"""Rules for `dot_general`, and so for `matmul`, `einsum` and `tensordot`."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset

from .. import tiling
from ..costs import thresholds
from ..patterns import Pattern, Stored
from ..products import thin_products
from ..products.contraction import as_product, contract
from ..products.orientation import reoriented
from ..products.product import Product
from ..state import Array, indices
from ..values import Factors, Sparse, Value
from .table import Family, Step, rule


def factors_of(left: Value, right: Value, dimension_numbers: Any) -> Factors:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right_labels = tuple(int(shared.get(axis, left.ndim + axis)) for axis in range(right.ndim))
    left_free = indices.others(left.ndim, left_summed, left_batch)
    right_free = [label for label in right_labels if label >= left.ndim]
    labels = (*map(int, left_batch), *left_free, *right_free)
    return Factors(left, tuple(range(left.ndim)), right, right_labels, labels)


@rule(Family.PRODUCTS, "dot_general")
def _dot_general(step: Step, left: Value, right: Value) -> Value:
    factors = factors_of(left, right, step.params["dimension_numbers"])
    names_algorithm = isinstance(step.params["precision"], (DotAlgorithm, DotAlgorithmPreset))

    def build() -> Array:
        product = Product(**vars(factors), dtype=step.aval.dtype)
        for quicker in () if names_algorithm else (thin_products.by_kernel, reoriented):
            if (result := quicker(product)) is not None:
                return result
        return step.builder([left, right])()

    in_tiles = tiling.contracted(Product(**vars(factors), dtype=step.aval.dtype))
    return in_tiles or as_product(contract(factors, step.aval.dtype, build))


@rule(Family.PRODUCTS, "ragged_dot_general")
def _ragged_dot(step: Step, left: Value, right: Value, sizes: Value) -> Value | None:
    _, (batch, _) = step.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    if sizes.ndim != 1 or step.params["group_offset"] or batch:
        return None
    spread = functools.partial(_spread_product, step, left, right, sizes)
    if right.is_sparse:
        return spread()

    def sample(pattern: Pattern) -> Array | None:
        """Sample the result at a few entries, as for the gradient of sparse weights."""
        is_few = thresholds.SAMPLE_ENOUGH * pattern.likely <= step.aval.size or not result.fits
        return spread().at(pattern) if is_few else None

    result = step.lazy([left, right, sizes], sample=sample)
    return result


def _spread_product(step: Step, left: Value, right: Value, sizes: Value) -> Value:
    """Compute a ragged product by spreading the rows of `left` by group into a sparse matrix."""
    numbers = step.params["ragged_dot_dimension_numbers"]
    (ragged,) = numbers.lhs_ragged_dimensions
    factors = factors_of(left, right, numbers.dot_dimension_numbers)
    group, labels = left.ndim + right.ndim, factors.labels
    for axis in numbers.rhs_group_dimensions:
        group = factors.right_labels[axis]
    labels = tuple(n for n in labels if n != group) if group in labels else (group, *labels)
    rows, shape = indices.count_up(left.shape[ragged]), (left.shape[ragged], sizes.size)
    row_groups = jnp.searchsorted(jnp.cumsum(sizes.dense()), rows, "right", method="compare_all")
    pattern = Pattern.listing(
        [rows, row_groups], shape, row_groups < sizes.size, unique=True, ordered=True
    )
    ones = Sparse(Stored.ones(pattern, left.dtype))
    spread = (ragged, group, *indices.others(left.ndim, [ragged]))
    each = contract(Factors(ones, (ragged, group), left, factors.left_labels, spread), left.dtype)
    whole = factors.but(left=each, left_labels=spread, labels=labels)
    return as_product(contract(whole, step.aval.dtype))
