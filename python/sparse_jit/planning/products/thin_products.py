"""Our kernels for the dense products that XLA runs far below its usual speed.

These products come with sparse models: a graph's tall features times a small weight, the gradient
of that weight, and the heads of attention. XLA repacks their operands, which takes as long as such
a thin product does. It also runs a batch of small products on one thread.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np

from sparse_jit_passes.support.attributes import LoopOptions
from sparse_jit_passes.support.formats import Format, Layout, Strides

from ...backend import targets
from ...backend.kernel import Operand
from ...backend.targets import Target
from ..costs import gemm, thresholds
from ..kernels import record
from ..kernels.arguments import Argument
from ..state import Array, planner
from ..values.broadcasts import untransposed
from .product import Labels, Product

_DTYPE = np.dtype(np.float32)


class _Side(NamedTuple):
    """An operand as it lies in memory, with the strides of its batch, free and summed axes."""

    array: Array
    batch: int
    free: int
    summed: int


def by_kernel(product: Product) -> Array | None:
    """Return the product as computed by our kernel, or None where XLA does as well."""
    is_plain = product.has_one_dtype and product.dtype == _DTYPE
    # XLA can divide its matmul among several devices, but cannot divide a kernel.
    if not is_plain or targets.current() != Target.KERNELS or jax.device_count("cpu") > 1:
        return None
    if (schedule := gemm.strips(product.size, _DTYPE.itemsize, planner().machine)) is None:
        return None
    left, right = _side(product, product.summed), _side(product.swapped(), product.summed)
    parts, _, _, each = schedule.size
    if schedule.size == product.size:
        result = _multiply(left, right, schedule)
    else:
        left, right = (x._replace(batch=x.summed * each) for x in (left, right))
        result = _multiply(left, right, schedule, parts * each - product.size.summed).sum(0)
    return product.finished(result, product.batch + product.left_free + product.right_free)


def _side(product: Product, summed: Labels) -> _Side:
    """Return the left operand with its strides.

    The operand is copied unless the axes of each kind are adjacent, and no batch axis is last.
    """
    source, labels = untransposed(product.left, product.left_labels)
    groups = product.batch, product.left_free, summed
    in_memory, *kinds = ([n for n in x if product.extent([n]) > 1] for x in (labels, *groups))
    ends = [in_memory.index(kind[-1]) + 1 if kind else 0 for kind in kinds]
    are_whole = all(in_memory[end - len(x) : end] == x for x, end in zip(kinds, ends, strict=True))
    strides = [product.extent(in_memory[end:]) for end in ends]
    if are_whole and 1 in strides[1:]:
        return _Side(source.dense(), *strides)
    array = product.merged(*groups)
    return _Side(array, math.prod(array.shape[1:]), array.shape[2], 1)


def _multiply(left: _Side, right: _Side, schedule: gemm.Strips, overlap: int = 0) -> Array:
    (batches, rows, columns, summed), at_once, width, work, reason = schedule
    if batches == 1 and right.free != 1:
        # Transpose once here: a kernel that transposes tiles rereads the tall operand for each.
        right = _Side(right.array.reshape(columns, summed).T, 0, 1, columns)
    transposes = right.free != 1
    strides = Strides(
        batches, rows, overlap, left.batch, left.free, left.summed,
        right.batch, max(right.free, right.summed),
    )  # fmt: skip
    strips = Operand((math.ceil(rows / at_once), summed, at_once), _DTYPE, Format(Layout.STRIPS))
    whole = Operand((columns, summed) if transposes else (summed, columns), _DTYPE)
    pack = batches > 1 and right.summed >= thresholds.COLLIDING_PITCH
    return record.reduce(
        "tkl,nk->tln" if transposes else "tkl,kn->tln",
        [Argument(strips, (left.array,)), Argument(whole, (right.array,))],
        (batches, rows, columns), work,
        options=LoopOptions(width, pack), strides=strides, reason=reason,
    )  # fmt: skip
