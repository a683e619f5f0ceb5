"""What the iterations share. A stack of vectors has one in each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..state import Array

T = TypeVar("T")


def times(matrix: Array, rows: Array) -> Array:
    """The matrix times one vector, or times each of a stack."""
    return jnp.matmul(rows, matrix.mT, precision="highest")


def adjoint_times(matrix: Array, rows: Array) -> Array:
    return times(matrix.mT, rows.conj()).conj()


def inner(left: Array, right: Array) -> Array:
    """The real part of each pair's inner product, as a column."""
    return (left.conj() * right).real.sum(-1, keepdims=True)


def length(vector: Array) -> Array:
    return jnp.sqrt(inner(vector, vector)[0])


def hermitian(lower: Array) -> Array:
    """The matrix that its lower triangle stands for."""
    below = jnp.tril(lower, -1)
    return below + below.mT.conj() + jnp.triu(jnp.tril(lower)).real


def saddle(matrix: Array, first: Array, second: Array | None) -> Array:
    """The matrix above its adjoint, with those numbers on the two parts of the diagonal."""
    (rows, columns), dtype = matrix.shape, matrix.dtype
    corner = (
        jnp.zeros((columns, columns), dtype)
        if second is None
        else second * jnp.eye(columns, dtype=dtype)
    )
    return jnp.block([[first * jnp.eye(rows, dtype=dtype), matrix], [matrix.T.conj(), corner]])


def noise(size: int, dtype: Any) -> Array:
    """The same on every call, so that results are too."""
    key = jax.random.key(0, impl="threefry2x32")
    return jax.random.uniform(key, (size,), jnp.finfo(dtype).dtype, -1, 1).astype(dtype)


def power_of_two(size: Array) -> Array:
    """One near that size, by which dividing rounds nothing. It is NaN if the size is not finite."""
    return jnp.where(
        jnp.isfinite(size), jnp.ldexp(jnp.ones_like(size), jnp.frexp(size)[1] - 1), jnp.nan
    )


@jax.custom_batching.custom_vmap
def _for_any_member(is_needed: Array) -> Array:
    return is_needed


_for_any_member.def_vmap(lambda _, __, is_needed: (_for_any_member(is_needed.any()), False))


def only_if(is_needed: Array, compute: Callable[[T], T], given: T) -> T:
    """Under `vmap`, a plain `cond` would run both branches even if no member needed it.

    Work that does not follow from what is `given` may leave the branch, and then is always done.
    """

    def computed(old: T) -> T:
        old = lax.optimization_barrier(old)
        new: T = jax.tree.map(lambda x, y: jnp.where(is_needed, x, y), compute(old), old)
        return new

    result: T = lax.cond(_for_any_member(is_needed), computed, lambda old: old, given)
    return result
