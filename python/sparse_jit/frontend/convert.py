"""`asarray`."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from sparse_jit_passes.support.formats import NAMES, Layout

from .. import settings
from ..arrays import containers, foreign
from ..arrays.sparse_array import SparseArray, is_traced
from ..errors import ArgumentError
from ..planning.state.signature import Storage
from .api import SparseJit
from .options import Options, check_count


@dataclasses.dataclass(frozen=True)
class _Target:
    format: str
    block: tuple[int, int] | None

    def __call__(self, shape: tuple[int, ...]) -> Storage:
        rank = len(shape) if self.format in ("coo", "csf") else 2
        if len(shape) < max(rank, 1):
            raise ArgumentError(
                f"{self.format} cannot hold an array of shape {shape}. Reshape it, "
                "or use format='coo' for a vector."
            )
        if self.block and any(n % size for n, size in zip(shape[-2:], self.block, strict=True)):
            raise ArgumentError(
                f"block={self.block} does not divide the shape {shape}. Pad the array, "
                "or choose another block."
            )
        return Storage(Layout(self.format), shape, len(shape) - rank, block=self.block)


@functools.lru_cache(maxsize=256)
def _converter(target: _Target, nse: int | None) -> SparseJit[[Any], Any]:
    def asarray(array: Any) -> Any:
        return array

    return SparseJit(asarray, Options(target, nse, sys.maxsize, {}), inlines=False)


def _target(format: str, block: Any) -> _Target:
    if format not in NAMES:
        raise ArgumentError(f"unknown format {format!r}. Use one of {', '.join(map(repr, NAMES))}.")
    if (format == "bsr") != (block is not None):
        raise ArgumentError("format='bsr', and no other, takes block=(rows, columns)")
    if block is None:
        return _Target(format, None)
    if np.shape(block) != (2,) or np.asarray(block).dtype.kind not in "iu" or min(block) < 1:
        raise ArgumentError(f"block must be two positive whole numbers, not {block!r}")
    return _Target(format, (int(block[0]), int(block[1])))


def _from_triplets(values: Any, coords: Any, shape: tuple[int, ...]) -> BCOO:
    def as_array(x: Any) -> Any:  # NumPy where possible: each new size would have XLA compile
        return jnp.asarray(x) if is_traced(x) else np.asarray(x)

    def in_range(x: Any) -> Any:
        if not is_traced(x):
            return foreign.without_wrapping(np.asarray(x), shape)
        return list(map(in_range, x)) if isinstance(x, (tuple, list)) else x

    values, rank = as_array(values), len(shape)
    if isinstance(coords, (tuple, list)) and len(coords) == rank:
        index = as_array(in_range(coords)).T
    else:
        index = as_array(in_range(coords))
        index = index[:, None] if index.ndim == rank == 1 else index
        if index.shape == (rank, rank) == (values.size, rank) and rank > 1:
            raise ArgumentError(
                f"coords of shape {index.shape} could be read either way. "
                "Pass a tuple of one array for each axis."
            )
        index = index.T if index.shape == (rank, values.size) else index
    if values.ndim != 1 or index.shape != (values.size, rank):
        raise ArgumentError(
            f"values of shape {values.shape} and coords of shape {index.shape} do not describe an "
            "array "
            f"of shape {shape}. Pass n values, and a tuple of {rank} arrays of n coordinates."
        )
    if index.size and index.dtype.kind not in "iu":
        raise ArgumentError(f"coords must be integers, not {index.dtype}")
    facts = {"shape": shape, "indices_sorted": False, "unique_indices": False}
    array: BCOO = BCOO.tree_unflatten(
        facts, (values, index if index.size else index.astype(np.int32))
    )
    return array


def asarray(
    x: Any,
    format: str = "csr",
    *,
    shape: Sequence[int] | None = None,
    block: tuple[int, int] | None = None,
    nse: int | None = None,
    static: bool = False,
) -> SparseArray:
    """Make a `SparseArray`, sorted and free of duplicates.

    It is traceable, and differentiable in the values.

    Args:
      x: A dense array, or a sparse one of JAX, SciPy, torch or pydata/sparse; or
        `(values, coords)` with one array of coordinates for each axis. Duplicates add up.
      format: `"coo"`, `"csr"`, `"csc"`, `"dcsr"`, `"csf"` or `"bsr"`. For the matrix formats, any
        leading axes are a batch.
      shape: Needed with `(values, coords)`.
      block: For `"bsr"`.
      nse: A capacity to pad to. For `"bsr"` it counts blocks.
      static: Keep the pattern out of the pytree's leaves, so that `jax.grad` and optimisers see
        `data` alone. A new pattern then recompiles.
    """
    target = _target(format, block)
    if nse is not None:
        check_count("nse", nse)
    shape = None if shape is None else tuple(map(int, shape))
    if isinstance(x, tuple) and len(x) == 2:
        if shape is None:
            raise ArgumentError("asarray((values, coords)) needs shape=")
        x = _from_triplets(x[0], x[1], shape)
    elif isinstance(x, tuple) and shape is not None:
        raise ArgumentError(
            f"with shape=, asarray takes (values, coords), not {len(x)} items. For CSR buffers, "
            "make a BCSR or a SciPy array of them first."
        )
    elif not containers.is_sparse(x) and not hasattr(x, "shape"):
        x = jnp.asarray(x)
    if shape is not None and shape != tuple(x.shape):
        raise ArgumentError(
            f"shape={shape} is not that of the array, {tuple(x.shape)}. Leave it out."
        )
    with settings.own_transfers():
        return _with_static_pattern(x, target, nse) if static else _converter(target, nse)(x)


def _with_static_pattern(x: Any, target: _Target, nse: int | None) -> SparseArray:
    known = x
    if is_traced(x):
        data, *index = jax.tree.leaves(x)
        if not containers.is_sparse(x) or is_traced(index):
            raise ArgumentError(
                "static=True needs a pattern that is known now, and this one is traced. "
                "Call asarray outside the transform."
            )
        known = jax.tree.unflatten(
            jax.tree.structure(x), [np.zeros(data.shape, data.dtype), *index]
        )
    with jax.core.eval_context():
        template = _converter(target, nse)(known)
    data = template.data if known is x else _converter(target, template.nse)(x).data
    return SparseArray._of(template._storage, [data, *template._indices], static=True)
