"""Operations along the rows of a large sparse product, a block of rows at a time.

The best few of each row of `R.T @ R` then take the memory of one block, and not of the product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..products.contraction import contract
from ..state import Array, checks, indices, loop_body
from ..values import Broadcast, Constant, Dense, Value, broadcast, maps, slices
from ..values.kinds import deferred


def in_blocks(
    function: Callable[[Value, list[Any]], list[Value]],
    value: Value,
    along: Sequence[int],
    types: Sequence[Any],
    least: int,
) -> list[Value] | None:
    """Return `function(value, types)`, computed a block of rows at a time.

    `function` works `along` the given axes, which are shorter or absent in the `types` of its
    results. Return None unless `value` is expected to list at least `least` entries and can be cut.
    """
    expected, across = value.sparsity.expected, indices.others(value.ndim, along)
    if expected < least or not across or not checks.can_count():
        return None
    axis = max(across, key=value.shape.__getitem__)
    whole = value.shape[axis]
    size = math.ceil(whole * thresholds.ROW_BLOCK / expected)
    if 2 * size > whole or not _can_be_cut(value, axis):
        return None
    place = axis if types[0].ndim == value.ndim else across.index(axis)
    of_block = [x.update(shape=tuple(indices.replaced(x.shape, place, size))) for x in types]

    @loop_body
    def compute_block(number: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(number * size, whole - size)  # The last block overlaps.
        parts = function(_rows(value, axis, Dense(start), size), of_block)
        return [
            lax.dynamic_update_slice_in_dim(result, part.dense(), start, place)
            for result, part in zip(results, parts, strict=True)
        ]

    @functools.cache
    def arrays() -> list[Array]:
        blank = [jnp.zeros(x.shape, x.dtype) for x in types]
        found: list[Array] = lax.fori_loop(0, math.ceil(whole / size), compute_block, blank)
        return found

    def result(n: int, aval: Any) -> Value:
        return deferred(aval.shape, aval.dtype, [value], lambda: Dense(arrays()[n]))

    return [result(n, aval) for n, aval in enumerate(types)]


def _can_be_cut(value: Value, axis: int) -> bool:
    """Tell whether each product in `value` has factors that can be listed without a product."""
    if not value.sparsity.expected:
        return True
    if isinstance(value, maps.Map):
        return all(_can_be_cut(operand, axis) for operand in value.operands)
    if (factors := value.factors()) is None:
        return False
    return not any(factor.sparsity.expected for factor in (factors.left, factors.right))


def _rows(value: Value, axis: int, start: Value, size: int) -> Value:
    """Return `size` rows of `value` from `start`, by slicing the operands of maps and products."""
    shape = indices.replaced(value.shape, axis, size)
    if isinstance(value, maps.Map):
        return value.on([_rows(operand, axis, start, size) for operand in value.operands])
    if isinstance(value, Broadcast):
        origin, inner = value.origins[axis], value.operand
        inner = inner if origin is None else _rows(inner, origin, start, size)
        return broadcast(inner, value.axes, shape)
    if value.sparsity.expected and (factors := value.factors()):
        label = factors.labels[axis]
        for _ in range(2):
            if label in factors.left_labels:
                left_axis = factors.left_labels.index(label)
                factors = factors.but(left=_rows(factors.left, left_axis, start, size))
            factors = factors.swapped()
        return contract(factors, value.dtype, is_ordered=True)
    zero = Constant(0, (), np.dtype(start.dtype))
    starts = [start if n == axis else zero for n in range(value.ndim)]
    return slices.moving_window(value, starts, shape)
