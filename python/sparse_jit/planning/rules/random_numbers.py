"""Random numbers at a pattern's entries, as for dropping edges.

JAX's default generator hashes the key with each element's position, so no others need be drawn.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from ... import settings
from ...backend.index_ops import MOST_ENTRIES
from ..patterns import Pattern
from ..state import Array, indices
from ..values import Value
from .table import Family, Step, rule


def _bits_at(words: Sequence[Array], position: Array, dtype: Any) -> Array:
    low = position.astype(np.uint32)
    high = (position >> 32).astype(np.uint32) if position.dtype.itemsize > 4 else 0 * low
    first, second = threefry2x32_p.bind(*words, high, low)
    if dtype.itemsize == 8:
        return jnp.asarray(first.astype(dtype) << 32 | second.astype(dtype))
    return jnp.asarray((first ^ second).astype(dtype))


@functools.cache
def _agrees_with_jax(dtype: Any, is_partitionable: bool) -> bool:
    """Tell whether `_bits_at` matches JAX, whose random numbers may change between versions."""

    def compare() -> Array:
        key = jax.random.key(2**40 + 5, impl="threefry2x32")
        with jax.threefry_partitionable(is_partitionable):
            drawn = jax.random.bits(key, (2, 3), dtype).reshape(-1)
        return (drawn == _bits_at(list(jax.random.key_data(key)), jnp.arange(6), dtype)).all()

    return settings.isolated(lambda: bool(jax.jit(compare)()))


@rule(Family.RANDOM, "random_bits", takes_anything=True)
def _random_bits(step: Step, keys: Value) -> Value | None:
    shape, dtype, batch = step.aval.shape, step.aval.dtype, range(keys.ndim)
    if len(shape) < 2:
        return None

    def sample(pattern: Pattern) -> Array | None:
        with step.equation.ctx.manager:
            is_partitionable = jax.threefry_partitionable.value
        is_default = jax.random.key_impl(keys.dense()) == "threefry2x32"
        if not is_default or not _agrees_with_jax(dtype, is_partitionable):
            return None
        words = indices.take(jax.random.key_data(keys.dense()).reshape(-1, 2), pattern.key(batch))
        drawn_axes = indices.others(len(shape), batch)
        position = pattern.key(drawn_axes)
        with jax.enable_x64(settings.is_x64() or math.prod(shape) > MOST_ENTRIES):
            return _bits_at([words[:, 0], words[:, 1]], position, dtype)

    value = step.lazy([keys], sample=sample)
    return value if value.is_large else None
