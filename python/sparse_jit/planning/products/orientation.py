"""Choosing the order of a dense product's operands for XLA, by how they lie in memory.

XLA's quickest matmul wants the summed axis innermost in the left operand. Otherwise XLA repacks
that operand, and takes up to twice as long. Gradients and `einsum` often have it the other way
round.
"""

from __future__ import annotations

import numpy as np
from jax import lax

from ..costs import thresholds
from ..state import Array
from ..values import Value
from ..values.broadcasts import untransposed
from .product import Product


def reoriented(product: Product) -> Array | None:
    """Return the product in XLA's quicker orientation, or None if the user's does as well."""
    shorter = min(map(product.extent, (product.left_free, product.right_free)))
    # The result may have to be transposed, so it must be smaller than an operand.
    is_long_sum = 1 < shorter <= product.extent(product.summed) / 2
    is_plain = product.has_one_dtype and product.dtype == np.float32
    if not (is_plain and is_long_sum and product.terms > thresholds.LEAST_CHOSEN):
        return None
    sides = product, product.swapped()
    suited = [x for x in sides if x.left_labels[_innermost(x.left)] in product.summed]
    if len(suited) != 1:
        return None
    if suited[0] is product and _innermost(product.left) == product.left.ndim - 1:
        return None
    # Without the barrier, XLA folds the result's transpose into the product, and undoes the swap.
    return suited[0].by_xla(lax.optimization_barrier)


def _innermost(value: Value) -> int:
    _, axes = untransposed(value, range(value.ndim))
    return next((axis for axis in reversed(axes) if value.shape[axis] > 1), value.ndim - 1)
