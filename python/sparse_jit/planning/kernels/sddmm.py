"""A product of two dense arrays at the entries of a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp

from sparse_jit_passes.support.attributes import LoopOptions, Result

from ...backend import targets
from ...backend.targets import Target
from ..costs import sddmm, thresholds
from ..costs.gemm import Extents
from ..patterns import Matrix
from ..state import Array, counts, planner
from . import dividing, long_sums, record
from .arguments import Argument


def _summed_over_devices(product: Callable[..., Array], mask: Matrix, u: Array, v: Array) -> Array:
    """Return `product(mask, u, v)`, where each device may hold a share of the terms.

    That happens in the gradient of a weight over a sharded batch.
    """

    def on_one_device(positions: Array, coordinates: Array, u: Array, v: Array) -> Array:
        return product(Matrix(mask.shape, positions, coordinates), u, v)

    return dividing.divided(on_one_device, [*mask.csr, u, v], [{}, {}, {1: "n"}, {1: "n"}], {})


def masked_product(mask: Matrix, u: Array, v: Array, factors: Array | None) -> Array:
    """Return `u @ v.T` at each entry of `mask`, times that entry's factor if there is one."""
    lanes = 1 if u.dtype.kind == "c" else planner().machine.lanes(u.dtype.itemsize)
    unscaled, most = functools.partial(masked_product, factors=None), lanes * thresholds.LONG_ROW
    is_portable = targets.current().is_portable  # XLA then handles SIMD and long sums.
    if targets.current() == Target.DIVIDED:
        sums = _summed_over_devices(unscaled, mask, u, v)
        return sums if factors is None else sums * factors
    if u.shape[1] > most and not is_portable:
        sums = long_sums.in_pieces(functools.partial(unscaled, mask), u, v, most)
        return sums if factors is None else sums * factors
    size, entries = Extents(1, *mask.shape, u.shape[1]), counts.likely(mask.nse)
    length, options, work, why = sddmm.schedule(size, entries, u.dtype, planner().machine)
    if not is_portable and (extra := length - u.shape[1]):
        u, v = (jnp.pad(x, ((0, 0), (0, extra))) for x in (u, v))
    first = Argument.pattern(mask, u.dtype, "ones" if factors is None else "factors")
    first = first if factors is None else first._replace(buffers=(*first.buffers, factors))
    result: Array = record.reduce(
        "ij,ik,jk->ij", [first, Argument.dense(u), Argument.dense(v)], [mask.nse], work,
        result=Result.SAMPLED, options=options, reason=why,
    )  # fmt: skip
    return result


def masked_blocks(mask: Matrix, u: Array, v: Array) -> Array:
    """Return `u[i].T @ v[j]` at each entry (i, j) of `mask`."""
    if targets.current() == Target.DIVIDED:
        return _summed_over_devices(masked_blocks, mask, u, v)
    if u.shape[1] > (most := thresholds.LONG_ROW):
        return long_sums.in_pieces(functools.partial(masked_blocks, mask), u, v, most)
    arguments = [Argument.pattern(mask, u.dtype), Argument.dense(u), Argument.dense(v)]
    result: Array = record.reduce(
        "ij,ika,jkb->ijab", arguments, (mask.nse, u.shape[2], v.shape[2]),
        mask.nse * u.shape[1] * u.shape[2], result=Result.SAMPLED, options=LoopOptions(v.shape[2]),
        reason="the mask is stored in blocks",
    )  # fmt: skip
    return result
