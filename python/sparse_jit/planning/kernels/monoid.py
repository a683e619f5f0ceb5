"""The ways in which a reduction combines elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..state import Array


class Monoid(NamedTuple):
    name: str  # the name of the `lax` reduction
    combine: Callable[[Array, Array], Array]
    repeat: Callable[[Array, Array], Array]  # combines a positive number of copies of an element
    scatter: str = ""  # the method of `.at[]`, if there is one

    def reduce(self, array: Array, axes: Sequence[int]) -> Array:
        return getattr(lax, self.name)(array, tuple(axes))

    @property
    def is_idempotent(self) -> bool:
        return self.repeat is _once

    def block(self, dtype: Any) -> int:
        """Return how many terms a long row adds up at a time, as in XLA's sums, or 0 for all."""
        return thresholds.REDUCTION_BLOCK if self is SUM and dtype.kind in "fc" else 0

    def with_copies(self, total: Array, element: Array, count: Array) -> Array:
        return jnp.where(count > 0, self.combine(total, self.repeat(element, count)), total)

    def identity(self, dtype: Any) -> Any:
        if self in (MAX, MIN):
            limits = None if jnp.issubdtype(dtype, jnp.floating) else np.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
            return np.array(low if self is MAX else high, dtype)
        return np.array({PRODUCT: 1, AND: -1}.get(self, 0)).astype(dtype)


def _once(x: Array, count: Array) -> Array:
    return x


def _times(x: Array, count: Array) -> Array:
    return x * count.astype(x.dtype)


def _power(x: Array, count: Array) -> Array:
    """Raise `x` to `count` by squaring, which is exact for integers and for negative bases."""
    result = jnp.ones_like(x)
    for bit in range(8 * count.dtype.itemsize - 1):
        result, x = jnp.where((count >> bit) & 1 == 1, result * x, result), x * x
    return result


SUM = Monoid("reduce_sum", lax.add, _times, "add")
PRODUCT = Monoid("reduce_prod", lax.mul, _power, "multiply")
MAX = Monoid("reduce_max", lax.max, _once, "max")
MIN = Monoid("reduce_min", lax.min, _once, "min")
OR = Monoid("reduce_or", lax.bitwise_or, _once)
AND = Monoid("reduce_and", lax.bitwise_and, _once)
XOR = Monoid("reduce_xor", lax.bitwise_xor, lambda x, count: _times(x, count & 1))
MONOIDS = {monoid.name: monoid for monoid in (SUM, PRODUCT, MAX, MIN, OR, AND, XOR)}
