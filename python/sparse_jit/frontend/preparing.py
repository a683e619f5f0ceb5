"""`prepare`, which stores weights in the layout that their products read."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sparse_jit_passes.support import machine
from sparse_jit_passes.support.formats import BAND_WIDTH, STRIP_ROWS

from .. import settings
from ..arrays import containers
from ..arrays.sparse_array import SparseArray
from ..backend import index_ops
from ..backend.targets import cpu_devices
from ..errors import ArgumentError
from ..planning.costs import spmm
from ..planning.costs.grouping import Grouping
from ..planning.state import indices
from .convert import asarray
from .options import check_count

T = TypeVar("T")
Buffers = list[np.ndarray[Any, Any]]

_BY_COLUMNS = {"x@W": True, "W.T@x": True, "W@x": False, "x@W.T": False}


def prepare(weights: T, use: str = "x @ W", *, batch: int = 1, static: bool | None = None) -> T:
    """Store sparse matrices in the layout that their products read, so that no call converts them.

    Each matrix becomes a `SparseArray` whose leaves are that layout, and no second copy is kept. It
    is then as fast as an argument of an outer `jit` or `scan` as it is in a direct call. Any other
    use than the one named gives the right answer, at the speed of an unsorted BCOO.

    The format is `"groups"` or, if about a quarter or more is stored, `"bitmap"`. `data` and
    `coords` are in the layout's order, with some padding among them. Values in bf16, f16 and int8
    keep their dtype. A BSR matrix stays BSR, and a complex or empty one becomes CSR or CSC.

    The layout is tuned for this CPU, and runs on any other. The shapes of the leaves follow from
    the pattern and the CPU, so restore a checkpoint into the shapes that it was saved with.

    Args:
      weights: A matrix or a stack of matrices, sparse or dense; or a pytree, whose dense leaves
        stay as they are. The arrays must not be traced.
      use: The product to prepare for: `"x @ W"`, `"W @ x"`, `"x @ W.T"` or `"W.T @ x"`.
      batch: How many vectors `x` usually holds. Any other number works too, but may be slower.
      static: Whether `data` is the only leaf, as in `asarray`. Use this for training. By default,
        an array that was static stays so.

    Returns:
      `weights`, with a `SparseArray` in place of each matrix that was prepared.

    Raises:
      SparseJitError: An option is invalid, an array is traced, a pytree has no sparse array, or
        JAX has no CPU device.

    Example:
      >>> W = prepare(np.tril(np.ones((64, 64), "f4")), batch=8)
      >>> step = jax.jit(sparse_jit(lambda W, x: jnp.tanh(x @ W)))
      >>> step(W, jnp.ones((8, 64))).shape
      (8, 64)
    """
    if (by_columns := _BY_COLUMNS.get(str(use).replace(" ", ""))) is None:
        raise ArgumentError(f"use must be 'x @ W', 'W @ x', 'x @ W.T' or 'W.T @ x', not {use!r}")
    check_count("batch", batch)
    leaves, tree = jax.tree.flatten(weights, containers.is_sparse)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(leaves)):
        raise ArgumentError(
            "prepare needs arrays that are known now. Call it outside the transform."
        )
    chosen = [containers.is_sparse(leaf) or leaf is weights for leaf in leaves]
    if not any(chosen):
        raise ArgumentError("prepare found no sparse array. Convert the pruned ones with asarray.")
    with settings.allowing_transfers(), jax.core.eval_context():
        done = [
            _prepared(leaf, by_columns, max(batch, 1), static) if is_chosen else leaf
            for leaf, is_chosen in zip(leaves, chosen, strict=True)
        ]
    result: T = jax.tree.unflatten(tree, done)
    return result


def _prepared(matrix: Any, by_columns: bool, batch: int, static: bool | None) -> SparseArray:
    is_ours = isinstance(matrix, SparseArray)
    static = is_ours and matrix._storage.is_static if static is None else static
    if is_ours and matrix.format == "bsr":  # Blocks are the fastest layout already.
        return asarray(matrix, "bsr", block=matrix._storage.block, static=static)
    plain = asarray(matrix, "csc" if by_columns else "csr")
    storage, dtype = plain._storage, indices.arithmetic_dtype(plain.dtype)
    (height, width), count = storage.extents, math.prod(storage.batch_shape)
    if dtype.kind == "c" or min(height, width, count * plain.nse) < 2:
        return SparseArray._of(storage, [plain.data, *plain._indices], static=static)
    problem = spmm.Problem(
        height, width, batch, plain.nse, dtype if dtype.kind == "f" else np.dtype(np.float32),
        inner_first=not by_columns, rows_first=not by_columns, is_unique=True,
    )  # fmt: skip
    schedule = spmm.to_prepare(problem, machine.host())
    stacked = (np.asarray(x).reshape(count, -1) for x in (plain.data, *plain._indices))
    layers = []
    for data, positions, columns in zip(*stacked, strict=True):
        csr = [positions, columns, np.zeros(0, np.int32)]
        grouping = schedule.grouping
        with _on_the_cpu():
            *index, order = _in_groups(csr, width, grouping) if grouping else _in_bitmap(csr, width)
        values = np.append(data, np.zeros(1, data.dtype))[np.minimum(order, len(data))]
        layers.append([values, *index])
    buffers = [_stacked(each, storage.batch_shape) for each in zip(*layers, strict=True)]
    storage = dataclasses.replace(storage, format=schedule.layout, by_columns=by_columns)
    return SparseArray._of(storage, buffers, static=static)


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Make the CPU the default device, since only the runtime can make these layouts."""
    if not cpu_devices():
        raise ArgumentError(
            "prepare makes layouts for the CPU, which JAX_PLATFORMS leaves out. "
            "Use asarray, which is as quick on other devices."
        )
    return jax.default_device("cpu")


def _in_bitmap(csr: list[Any], width: int) -> Buffers:
    """Return the index buffers of the `bitmap` layout, followed by the order of the values.

    The order gives the place of each value in `csr`. For padding, it gives one past the last place.
    """
    starts, words, order = map(np.array, index_ops.pack_bits(csr, width))
    order[csr[0][-1] :] = len(csr[1])
    return [starts, words, order]


def _in_groups(csr: list[Any], width: int, grouping: Grouping) -> Buffers:
    """Return the index buffers of the `groups` layout, followed by an order as in `_in_bitmap`."""
    height, nse, group_size = len(csr[0]) - 1, len(csr[1]), grouping.group_size
    panels = math.ceil(width / (grouping.panel or width))
    if panels > 1:
        rows = index_ops.expand(csr[0], nse)
        stacked = index_ops.stack_panels(rows, csr[1], height, grouping.panel)
        csr = index_ops.compress(jnp.where(rows < height, stacked, -1), csr[1], panels * height)
    first_rows, first_groups, steps, targets, columns, order, _ = map(
        np.array,
        index_ops.group_rows(
            csr, np.uint16 if width <= BAND_WIDTH else np.uint32,
            grouping.windows, group_size, 0, 1,
            panels=panels, row_cost=max(grouping.row_cost, math.ceil(nse / height)),
        ),
    )  # fmt: skip
    groups = max(first_groups[-1], 1)
    steps, targets = steps[: groups + 1], targets.reshape(-1, group_size)[:groups]
    is_filler = np.repeat(targets == np.iinfo(np.uint16).max, np.diff(steps), axis=0).ravel()
    length = math.lcm(group_size, STRIP_ROWS) * (
        is_filler.size // math.lcm(group_size, STRIP_ROWS) + 1
    )
    padding = (0, length - is_filler.size)
    order = np.pad(np.where(is_filler, nse, order[: is_filler.size]), padding, constant_values=nse)
    columns = np.pad(columns[: is_filler.size], padding)
    return [first_rows, first_groups, steps, targets, columns, order]


def _stacked(layers: tuple[np.ndarray[Any, Any], ...], batch_shape: tuple[int, ...]) -> jax.Array:
    """Stack a buffer of each layer. A short one repeats its last element, which adds no entry."""
    length = max(map(len, layers))
    padded = [
        x[np.minimum(np.arange(length), len(x) - 1)] if len(x) < length else x for x in layers
    ]
    return jnp.asarray(np.stack(padded).reshape(*batch_shape, *padded[0].shape))
