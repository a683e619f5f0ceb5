"""Keeping very long sums accurate in loops that have one running total for each sum.

In f32 such a total errs by 1% over a million terms. Loops that finish one row at a time add the row
up in blocks instead, with `LoopOptions.block`. Other loops sum in f64 if a row may be that long.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..costs.spmm import SINGLE_PRECISION
from ..patterns import Matrix
from ..state import Array, branch, counts


def may_be_long(factors: Sequence[Matrix], dtype: Any) -> bool:
    """Tell whether a sum in a product of two matrices may need twice the precision of `dtype`."""
    left, right = factors
    most_terms = min(map(counts.most, (left.shape[1], left.nse, right.nse)))
    return dtype in SINGLE_PRECISION and most_terms > thresholds.LONG_ROW


def has_a_long_row(rows: Array, height: int, length: int) -> Array:
    """Tell, from a sample of the entries, whether some row has about `length` entries or more.

    Counting all entries would take as long as a product with a vector. `rows` has the row of each
    entry, and `height` for padding.
    """
    sample = rows[:: thresholds.ROW_SAMPLING]
    bins = min(height, 2 * counts.likely(sample.size) + 1)
    found = jnp.zeros(bins, np.int32).at[sample % bins].add((sample < height).astype(np.int32))
    return found.max() >= length // thresholds.ROW_SAMPLING


def widened(compute: Callable[..., Array], *operands: Array) -> Array:
    """Return `compute(*operands)`, computed in twice the operands' precision."""
    dtype = operands[0].dtype
    with jax.enable_x64(True):
        wide = np.promote_types(dtype, np.float64)
        return compute(*(operand.astype(wide) for operand in operands)).astype(dtype)


def widened_if(is_long: Array, compute: Callable[..., Array], *operands: Array) -> Array:
    ways = functools.partial(widened, compute, *operands), functools.partial(compute, *operands)
    return lax.cond(is_long, *map(branch, ways))


def in_pieces(product: Callable[[Array, Array], Array], u: Array, v: Array, most: int) -> Array:
    """Return `product(u, v)`, which sums over the second axis, taking `most` terms at a time."""
    pieces = (np.s_[:, start : start + most] for start in range(0, u.shape[1], most))
    return functools.reduce(lax.add, (product(u[piece], v[piece]) for piece in pieces))
