"""`dot_general`, and with it `matmul`, `einsum` and `tensordot`."""

from __future__ import annotations

from typing import Any

from jax.lax import DotAlgorithm, DotAlgorithmPreset

from ..products import contraction, thin_products
from ..products.orientation import reoriented
from ..products.product import Product
from ..state import Array, indices
from ..values import Factors, Value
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

    return contraction.as_product(contraction.contract(factors, step.aval.dtype, build))
