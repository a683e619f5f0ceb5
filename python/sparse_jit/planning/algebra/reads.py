"""Slices and diagonals of a virtual product.

Such a read becomes part of the product's normal form, and so takes part in the choice of order.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from ..costs import thresholds
from ..patterns import Pattern, Stored
from ..products.contraction import as_product, contract
from ..state import Shape, indices, inspecting, planner
from ..values import Factor, Factors, Sparse, Value
from ..values.rearrange import clamp_start
from .regrouping import regrouped
from .structure import is_virtual, parts_of, reading


def _is_costly_to_pick_from(value: Value) -> bool:
    """Tell whether `value` is a virtual product whose single elements are expensive to compute.

    Any element of a product of two dense arrays is cheap to compute from those arrays.
    """
    if not is_virtual(value) or value.is_sparse_by_contract:
        return False
    parts = parts_of(reading(value).structure)
    return any(x.is_sparse or x.work_per_column or _is_costly_to_pick_from(x) for x in parts)


def window(value: Value, starts: Sequence[Value], shape: Shape) -> Value | None:
    """Return a few lines of `value`, as a product with the matrix that selects them."""
    cut = [axis for axis, size in enumerate(shape) if size < value.shape[axis]]
    is_few = all(thresholds.SPARSE_ENOUGH * shape[axis] <= value.shape[axis] for axis in cut)
    if not cut or not is_few or not _is_costly_to_pick_from(value):
        return None
    all_axes = tuple(range(value.ndim))
    for axis in cut:
        size, whole = shape[axis], value.shape[axis]
        with inspecting(starts[axis].scope, whole):
            places = indices.count_up(size)
            coords = places, clamp_start(jnp.asarray(starts[axis].dense()), whole - size) + places
            picks = Pattern.listing(coords, (size, whole), None, unique=True, ordered=True)
        with planner().within(picks.scope):
            ones = Sparse(Stored.ones(picks, value.dtype))
        labels = tuple(indices.replaced(all_axes, axis, value.ndim))
        value = contract(Factors(ones, (value.ndim, axis), value, all_axes, labels), value.dtype)
    return as_product(value)


def diagonal(value: Value, labels: Sequence[int], shape: Shape) -> Value | None:
    """Return a diagonal of a virtual product, or None if regrouping does not pay.

    `labels` gives the result's axis for each axis of `value`, and so names one axis twice.
    """
    if not _is_costly_to_pick_from(value):
        return None
    result = regrouped([Factor(value, tuple(labels))], tuple(range(len(shape))), shape, value.dtype)
    return result and as_product(result)
