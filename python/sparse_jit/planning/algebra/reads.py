"""What is read of a virtual product is one more factor of it, and so takes part in its order."""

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
    """A product of two dense arrays is not: any of its elements can be had from those."""
    if not is_virtual(value) or value.is_sparse_by_contract:
        return False
    parts = parts_of(reading(value).structure)
    return any(x.is_sparse or x.work_per_column or _is_costly_to_pick_from(x) for x in parts)


def window(value: Value, starts: Sequence[Value], shape: Shape) -> Value | None:
    """A few of its lines, as a product with the matrix that selects them."""
    cut = [axis for axis, size in enumerate(shape) if size < value.shape[axis]]
    is_few = all(thresholds.SPARSE_ENOUGH * shape[axis] <= value.shape[axis] for axis in cut)
    if not cut or not is_few or not _is_costly_to_pick_from(value):
        return None
    own = tuple(range(value.ndim))
    for axis in cut:
        size, whole = shape[axis], value.shape[axis]
        with inspecting(starts[axis].scope, whole):
            places = indices.count_up(size)
            coords = places, clamp_start(jnp.asarray(starts[axis].dense()), whole - size) + places
            picks = Pattern.listing(coords, (size, whole), None, unique=True, ordered=True)
        with planner().within(picks.scope):
            ones = Sparse(Stored.ones(picks, value.dtype))
        labels = tuple(indices.replaced(own, axis, value.ndim))
        value = contract(Factors(ones, (value.ndim, axis), value, own, labels), value.dtype)
    return as_product(value)


def diagonal(value: Value, labels: Sequence[int], shape: Shape) -> Value | None:
    """`labels` has the result's axis for each of its own, and so has one of those twice."""
    if not _is_costly_to_pick_from(value):
        return None
    result = regrouped([Factor(value, tuple(labels))], tuple(range(len(shape))), shape, value.dtype)
    return result and as_product(result)
