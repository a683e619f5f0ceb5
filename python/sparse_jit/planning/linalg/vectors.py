"""Helpers that the iterations share. A stack of vectors has one vector in each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..state import Array

T = TypeVar("T")


def times(matrix: Array, rows: Array) -> Array:
    """Multiply the matrix by one vector, or by each vector of a stack."""
    return jnp.matmul(rows, matrix.mT, precision="highest")


def adjoint_times(matrix: Array, rows: Array) -> Array:
    return times(matrix.mT, rows.conj()).conj()


def inner(left: Array, right: Array) -> Array:
    """Return the real part of each pair's inner product, as a column."""
    return (left.conj() * right).real.sum(-1, keepdims=True)


def length(vector: Array) -> Array:
    return jnp.sqrt(inner(vector, vector)[0])


def hermitian(lower: Array) -> Array:
    """Return the Hermitian matrix that has the lower triangle of `lower`."""
    below = jnp.tril(lower, -1)
    return below + below.mT.conj() + jnp.triu(jnp.tril(lower)).real


def saddle(matrix: Array, first: Array, second: Array | None) -> Array:
    """Return the block matrix `[[first * I, matrix], [matrix^H, second * I]]`. None means zero."""
    (rows, columns), dtype = matrix.shape, matrix.dtype
    corner = (
        jnp.zeros((columns, columns), dtype)
        if second is None
        else second * jnp.eye(columns, dtype=dtype)
    )
    return jnp.block([[first * jnp.eye(rows, dtype=dtype), matrix], [matrix.T.conj(), corner]])


def noise(size: int, dtype: Any) -> Array:
    """Return a random vector that is the same on every call, so that results are reproducible."""
    key = jax.random.key(0, impl="threefry2x32")
    return jax.random.uniform(key, (size,), jnp.finfo(dtype).dtype, -1, 1).astype(dtype)


def power_of_two(size: Array) -> Array:
    """Return a power of two near `size`, which divides exactly, or NaN if `size` is not finite."""
    return jnp.where(
        jnp.isfinite(size), jnp.ldexp(jnp.ones_like(size), jnp.frexp(size)[1] - 1), jnp.nan
    )


@jax.custom_batching.custom_vmap
def _any_in_batch(is_needed: Array) -> Array:
    return is_needed


_any_in_batch.def_vmap(lambda _, __, is_needed: (_any_in_batch(is_needed.any()), False))


def only_if(is_needed: Array, compute: Callable[[T], T], given: T) -> T:
    """Return `compute(given)` if `is_needed`, and otherwise `given`.

    Under `vmap`, a plain `cond` would run both branches even if nothing in the batch needed
    `compute`. Work that does not depend on `given` may be hoisted out of the branch, and then is
    always done.
    """

    def computed(old: T) -> T:
        old = lax.optimization_barrier(old)
        new: T = jax.tree.map(lambda x, y: jnp.where(is_needed, x, y), compute(old), old)
        return new

    result: T = lax.cond(_any_in_batch(is_needed), computed, lambda old: old, given)
    return result
