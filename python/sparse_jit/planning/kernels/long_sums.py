"""Keeping very long sums accurate in loops that have one running total for each of them.

In f32 such a total errs by 1% over a million terms. Loops that finish one row at a time add it up
in blocks instead, with `LoopOptions.block`. The others run as they are unless a row is that long.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..state import Array, branch


def has_a_long_row(rows: Array, height: int, length: int) -> Array:
    """Judged by a sample, since counting them all takes as long as a product with a vector.

    `rows` has the row of each entry, and `height` for padding.
    """
    sample = rows[:: thresholds.ROW_SAMPLING]
    bins = min(height, 2 * len(sample) + 1)
    counts = jnp.zeros(bins, np.int32).at[sample % bins].add((sample < height).astype(np.int32))
    return counts.max() >= length // thresholds.ROW_SAMPLING


def widened_if(is_long: Array, compute: Callable[..., Array], *operands: Array) -> Array:
    """`compute(*operands)`, which then works in twice their precision."""
    dtype = operands[0].dtype

    def widened() -> Array:
        with jax.enable_x64(True):
            wide = np.promote_types(dtype, np.float64)
            return compute(*(operand.astype(wide) for operand in operands)).astype(dtype)

    return lax.cond(is_long, branch(widened), branch(functools.partial(compute, *operands)))


def in_pieces(product: Callable[[Array, Array], Array], u: Array, v: Array, most: int) -> Array:
    """`product(u, v)`, which sums over their second axis, with at most so many terms at a time."""
    pieces = (np.s_[:, start : start + most] for start in range(0, u.shape[1], most))
    return functools.reduce(lax.add, (product(u[piece], v[piece]) for piece in pieces))
