"""Shardings that are part of a type. Kernels see whole arrays, so a plan's own are replicated."""

from __future__ import annotations

from typing import Any

import jax


def is_sharded(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and any(aval.sharding.spec)


def along_leading(sharding: Any, count: int, rank: int) -> Any:
    """For an array of `rank` axes, of which the first `count` stay as they are sharded."""
    return sharding.update(spec=jax.P(*tuple(sharding.spec)[:count], *[None] * (rank - count)))


def replicated(array: Any, *, but_leading: int = 0) -> Any:
    aval: Any = getattr(array, "aval", None)
    if not is_sharded(aval):
        return array
    return jax.reshard(array, along_leading(aval.sharding, but_leading, aval.ndim))


def typed_as(array: Any, aval: Any) -> Any:
    return jax.reshard(array, aval.sharding) if is_sharded(aval) else array
