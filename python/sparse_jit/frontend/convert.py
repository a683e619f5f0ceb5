"""`asarray`, which converts any array to a `SparseArray`."""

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
    """The format that `asarray` was asked for. Calling it gives the storage for a shape."""

    format: str
    block: tuple[int, int] | None
    n_dense: int = 0

    def __call__(self, shape: tuple[int, ...]) -> Storage:
        axes = len(shape) - self.n_dense
        rank = axes if self.format in ("coo", "csf") else 2
        if axes < max(rank, 1):
            dense = f" with n_dense={self.n_dense}" if self.n_dense else ""
            raise ArgumentError(
                f"{self.format} cannot hold an array of shape {shape}{dense}. Reshape it, "
                "or use format='coo' for one sparse axis."
            )
        if self.block and any(n % size for n, size in zip(shape[-2:], self.block, strict=True)):
            raise ArgumentError(
                f"block={self.block} does not divide the shape {shape}. Pad the array, "
                "or choose another block."
            )
        return Storage(Layout(self.format), shape, axes - rank, self.n_dense, self.block)


@functools.lru_cache(maxsize=256)
def _converter(target: _Target, nse: int | None) -> SparseJit[[Any], Any]:
    """Return the identity function under `sparse_jit`, with `target` as its output format."""

    def asarray(array: Any) -> Any:
        return array

    return SparseJit(asarray, Options(target, nse, sys.maxsize, {}), inlines=False)


def _target(format: str, block: Any, n_dense: int) -> _Target:
    if format not in NAMES:
        raise ArgumentError(f"unknown format {format!r}. Use one of {', '.join(map(repr, NAMES))}.")
    if (format == "bsr") != (block is not None):
        raise ArgumentError("format='bsr', and no other, takes block=(rows, columns)")
    if block is None:
        return _Target(format, None, n_dense)
    if n_dense:
        raise ArgumentError(
            "the entries of format='bsr' are blocks, and cannot be vectors. Use 'csr'."
        )
    if np.shape(block) != (2,) or np.asarray(block).dtype.kind not in "iu" or min(block) < 1:
        raise ArgumentError(f"block must be two positive whole numbers, not {block!r}")
    return _Target(format, (int(block[0]), int(block[1])))


def _from_triplets(values: Any, coords: Any, shape: tuple[int, ...]) -> BCOO:
    def as_array(x: Any) -> Any:
        # NumPy is used where possible, since XLA would compile for each new size.
        return jnp.asarray(x) if is_traced(x) else np.asarray(x)

    def in_range(x: Any) -> Any:
        if not is_traced(x):
            return foreign.without_wrapping(np.asarray(x), shape[:rank])
        return list(map(in_range, x)) if isinstance(x, (tuple, list)) else x

    values = as_array(values)
    count, rank = len(values) if values.ndim else -1, len(shape) - max(values.ndim - 1, 0)
    if isinstance(coords, (tuple, list)) and len(coords) == rank:
        index = as_array(in_range(coords)).T
    else:
        index = as_array(in_range(coords))
        index = index[:, None] if index.ndim == rank == 1 else index
        if index.shape == (rank, rank) == (count, rank) and rank > 1:
            raise ArgumentError(
                f"coords of shape {index.shape} could be read either way. "
                "Pass a tuple of one array for each axis."
            )
        index = index.T if index.shape == (rank, count) else index
    if rank < 1 or index.shape != (count, rank) or values.shape[1:] != shape[rank:]:
        raise ArgumentError(
            f"values of shape {values.shape} and coords of shape {index.shape} do not describe an "
            f"array of shape {shape}. Pass n values, and a tuple of {len(shape)} arrays of n "
            "coordinates. If each value is a vector, its axis comes last and has no coordinates."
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
    n_dense: int | None = None,
    nse: int | None = None,
    static: bool = False,
) -> SparseArray:
    """Make a `SparseArray` that is sorted and free of duplicates.

    This function can be traced, and differentiated in the values.

    Args:
      x: A dense array; a `SparseArray`, or a sparse array of JAX, SciPy, torch or pydata/sparse; or
        `(values, coords)`, with one array of coordinates for each axis. Duplicates add up.
        A list of sparse arrays is stacked along a new batch axis, each padded to the same `nse`.
      format: `"csr"`, `"csc"`, `"dcsr"` or `"bsr"` for matrices, where any leading axes are a
        batch; or `"coo"` or `"csf"` for any rank.
      shape: The shape of the array. It is needed with `(values, coords)`.
      block: The `(rows, columns)` of a block, for `"bsr"` only. They must divide the shape.
      n_dense: The number of trailing axes that are dense, so that each entry holds a vector or a
        larger array. These axes have no coordinates. By default the number follows from the shape
        of `values`, such as `[entries, features]`, or is that of a `SparseArray`, or else is 0.
      nse: A capacity to pad to. For `"bsr"` it counts blocks.
      static: Whether to keep the pattern out of the pytree's leaves. `data` is then the only leaf,
        so `jax.grad` and optimisers keep the pattern. The pattern must not be traced, and a
        function recompiles for each new one.

    Returns:
      A `SparseArray` in the given format.

    Raises:
      SparseJitError: The arguments contradict each other, or the format cannot hold the array.

    Example:
      >>> B = asarray((jnp.array([1.0, 2, 4]), ([1, 0, 1], [2, 0, 2])), shape=(2, 3))
      >>> B.data.tolist(), B.coords[1].tolist()
      ([2.0, 5.0], [0, 2])
    """
    for name, count in (("nse", nse), ("n_dense", n_dense)):
        check_count(name, 0 if count is None else count)
    shape = None if shape is None else tuple(map(int, shape))
    first = x[0] if isinstance(x, (list, tuple)) and x else x
    if n_dense is None and isinstance(first, SparseArray):
        n_dense = first._storage.n_dense
    if isinstance(x, (list, tuple)) and x and all(map(containers.is_sparse, x)):
        x = _stacked(x, _target(format, block, n_dense or 0), nse)
        if not static and shape in (None, x.shape):
            return x
    elif isinstance(x, tuple) and len(x) == 2:
        if shape is None:
            raise ArgumentError("asarray((values, coords)) needs shape=")
        x = _from_triplets(x[0], x[1], shape)
        n_dense = x.n_dense if n_dense is None else n_dense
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
    target = _target(format, block, n_dense or 0)
    with settings.allowing_transfers():
        result = _with_static_pattern(x, target, nse) if static else _converter(target, nse)(x)
    if nse is not None:  # Too small an `nse` then fails here, and not where the array is read.
        jax.block_until_ready(result)
    return result


def _stacked(arrays: Sequence[Any], target: _Target, nse: int | None) -> SparseArray:
    if len(shapes := {tuple(array.shape) for array in arrays}) > 1:
        raise ArgumentError(f"only arrays of one shape can be stacked, not {sorted(shapes)}")
    with settings.allowing_transfers():
        if nse is None:
            arrays = [_converter(target, None)(array) for array in arrays]
            nse = max(array.nse for array in arrays)
        stack: SparseArray = jax.tree.map(
            lambda *buffers: jnp.stack(buffers), *map(_converter(target, nse), arrays)
        )
    return stack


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
