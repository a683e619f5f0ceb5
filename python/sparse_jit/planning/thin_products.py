"""The dense products that XLA runs far below its usual speed, as kernels of ours.

They are those that come with sparse models: a graph's tall features times a small weight, the
gradient of that weight, and the heads of attention. XLA repacks their operands, which takes as long
as so thin a product does, and runs a batch of small ones on one thread.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sparse_jit_passes import tuning
from sparse_jit_passes.formats import Format, Strides

from ..backend.kernel import Operand
from . import kernels
from .indices import Array
from .kernels import Argument
from .product import Labels, Product
from .spread import untransposed
from .values import Value

_DTYPE = np.dtype(np.float32)
_WORTH_COMPILING = 1 << 21  # multiplications
_LEAST_EXTENT, _LONGEST_SUM = 4, 1024
_MOST_IN_A_BATCH = 1 << 26  # multiplications; XLA shares a larger product among its threads
_SMALL_SIDE = 128  # of a matrix that stays in the caches
_COLLIDING_PITCH = 256  # elements; rows so far apart compete for the same cache sets


class _Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    summed: int

    @classmethod
    def of(cls, product: Product) -> _Extents:
        groups = product.batch, product.left_free, product.right_free, product.summed
        return cls(*map(product.extent, groups))


@dataclasses.dataclass(frozen=True)
class _Side:
    """An operand as it lies in memory, with the strides of its batch, free and summed axes."""

    array: Array
    batch: int
    free: int
    summed: int


def by_kernel(product: Product) -> Array | None:
    """None where XLA does as well."""
    dtypes = {product.left.dtype, product.right.dtype, product.dtype}
    if dtypes != {_DTYPE} or product.terms < _WORTH_COMPILING:
        return None
    if jax.device_count("cpu") > 1:
        return None  # XLA can divide its own matmul among devices, and not a kernel
    size = _Extents.of(product)
    # Either the right operand is turned, or the result is.
    is_result_smaller = size.summed > 2 * size.rows
    if is_result_smaller and _lies_by_terms(product) and not _lies_by_terms(product.swapped()):
        product = product.swapped()
        size = _Extents.of(product)
    if not _is_thin(size):
        return None
    left = _side(product, product.left, product.left_labels, product.left_free)
    right = _side(product, product.right, product.right_labels, product.right_free)
    if size.summed > _LONGEST_SUM:
        result = _in_parts(left, right, size)
    else:
        result = _multiply(left, right, size)
    return product.finished(result, product.batch + product.left_free + product.right_free)


def _is_thin(size: _Extents) -> bool:
    batches, rows, columns, summed = size
    if min(rows, columns, summed) < _LEAST_EXTENT:
        return False
    if summed > _LONGEST_SUM:
        return batches == 1 and max(rows, columns) <= _SMALL_SIDE
    is_one_of_many = batches > 1 and rows * columns * summed <= _MOST_IN_A_BATCH
    return is_one_of_many or summed * columns <= _SMALL_SIDE**2


def _lies_by_terms(product: Product) -> bool:
    """Whether what the left operand gives to one term of the sum is contiguous."""
    _, labels = untransposed(product.left, product.left_labels)
    strides = _strides(product, labels, product.left_free)
    return strides is not None and strides[1] == 1


def _strides(product: Product, labels: Labels, free: Labels) -> list[int] | None:
    """As in `_Side`. None unless the axes of each kind lie together, and no batch is innermost."""

    def longer_than_one(given: Sequence[int]) -> list[int]:
        return [label for label in given if product.extent([label]) > 1]

    own, strides = longer_than_one(labels), []
    for group in map(longer_than_one, (product.batch, free, product.summed)):
        first = own.index(group[0]) if group else 0
        if own[first : first + len(group)] != group:
            return None
        strides.append(product.extent(own[first + len(group) :]))
    return strides if 1 in strides[1:] else None


def _side(product: Product, value: Value, labels: Labels, free: Labels) -> _Side:
    source, order = untransposed(value, labels)
    if (strides := _strides(product, order, free)) is not None:
        return _Side(source.dense(), *strides)
    array = product.merged(value.dense(), labels, product.batch, free, product.summed)
    return _Side(array, math.prod(array.shape[1:]), array.shape[2], 1)


def _in_parts(left: _Side, right: _Side, size: _Extents) -> Array:
    """A long sum, as a batch of shorter ones whose operands stay in level 2."""
    room = tuning.cache_bytes(2) // 2 // _DTYPE.itemsize // (size.rows + size.columns)
    parts = math.ceil(size.summed / max(min(room, _LONGEST_SUM // 2), _SMALL_SIDE))
    each = math.ceil(size.summed / parts)
    left, right = (dataclasses.replace(x, batch=x.summed * each) for x in (left, right))
    cut = size._replace(batches=parts, summed=each)
    return _multiply(left, right, cut, overlap=parts * each - size.summed).sum(0)


def _multiply(left: _Side, right: _Side, size: _Extents, overlap: int = 0) -> Array:
    batches, rows, columns, summed = size
    if batches == 1 and right.free != 1:
        # Once for all: a kernel that turns its tiles reads the tall operand again for each.
        right = _Side(right.array.reshape(columns, summed).T, 0, 1, columns)
    at_once, width = tuning.strip_shape(rows, columns, _DTYPE.itemsize)
    turns = right.free != 1
    strides = Strides(
        batches, rows, overlap, left.batch, left.free, left.summed,
        right.batch, max(right.free, right.summed),
    )  # fmt: skip
    strips = Operand((math.ceil(rows / at_once), summed, at_once), _DTYPE, Format("strips"))
    whole = Operand((columns, summed) if turns else (summed, columns), _DTYPE)
    work = math.prod(size) / tuning.target().lanes(_DTYPE.itemsize) / 2
    (result,) = kernels.product_by_strips(
        [Argument(strips, (left.array,)), Argument(whole, (right.array,))],
        [((batches, rows, columns), _DTYPE)], work, int(turns), True,
        width=width, pack=batches > 1 and right.summed >= _COLLIDING_PITCH, strides=strides,
    )  # fmt: skip
    return result
