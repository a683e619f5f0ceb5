"""A product of two values, with its axes sorted into batch, summed and free ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs.gemm import Extents
from ..patterns import Axes
from ..reductions import monoids
from ..state import Array, indices, planner
from ..state.rewriting import rewritten
from ..values import Factors, Lazy, Value, broadcast, maps

Labels = tuple[int, ...]


def axes_of(labels: Sequence[int], wanted: Sequence[int]) -> Axes:
    return tuple(labels.index(label) for label in wanted)


class Sum(NamedTuple):
    value: Value
    axes: tuple[int, ...]
    is_ordered: bool = False  # The sum is a step of an order that was chosen by cost.


@dataclasses.dataclass(frozen=True)
class Product(Factors):
    """Two factors, with each label in at least two of the left, the right and the result."""

    dtype: Any = None
    is_ordered: bool = False  # The product is a step of an order that was chosen by cost.
    precision: Any = dataclasses.field(default_factory=lambda: planner().site.precision)

    @property
    def batch(self) -> Labels:
        return tuple(n for n in self.labels if n in self.left_labels and n in self.right_labels)

    @property
    def summed(self) -> Labels:
        return tuple(n for n in self.right_labels if n not in self.labels)

    @property
    def left_free(self) -> Labels:
        return tuple(n for n in self.labels if n not in self.right_labels)

    @property
    def right_free(self) -> Labels:
        return tuple(n for n in self.labels if n not in self.left_labels)

    @property
    def has_one_dtype(self) -> bool:
        return bool(self.left.dtype == self.right.dtype == self.dtype)

    def extent(self, labels: Sequence[int]) -> int:
        return math.prod(self.extents(labels))

    @property
    def size(self) -> Extents:
        groups = self.batch, self.left_free, self.right_free, self.summed
        return Extents(*map(self.extent, groups))

    @property
    def terms(self) -> int:
        """Return the number of terms in the dense product."""
        return self.extent(self.labels + self.summed)

    @property
    def work_dtype(self) -> Any:
        dtypes = (self.left.dtype, self.right.dtype, self.dtype)
        if jnp.issubdtype(self.dtype, jnp.inexact):
            return jnp.result_type(*map(indices.arithmetic_dtype, dtypes))
        return indices.arithmetic_dtype(self.dtype)

    def merged(self, *groups: Labels) -> Array:
        """Return the left operand's array, with one axis for each group of labels."""
        order = axes_of(self.left_labels, [label for group in groups for label in group])
        shape = [self.extent(group) for group in groups]
        return lax.transpose(self.left.dense(), order).reshape(shape).astype(self.work_dtype)

    def finished(self, array: Array, labels: Labels) -> Array:
        """Convert an array whose merged axes have `labels` to the product's shape and dtype."""
        unmerged = array.reshape(self.extents(labels)).astype(self.dtype)
        return lax.transpose(unmerged, axes_of(labels, self.labels))

    def by_xla(self, then: Callable[[Array], Array] = lambda array: array) -> Array:
        summed, batch = [
            (axes_of(self.left_labels, x), axes_of(self.right_labels, x))
            for x in (self.summed, self.batch)
        ]
        left, right = (value.dense().astype(self.work_dtype) for value in (self.left, self.right))
        free = [
            n for n in self.left_labels + self.right_labels if n not in self.summed + self.batch
        ]
        result = then(lax.dot_general(left, right, (summed, batch), self.precision))
        return self.finished(result, (*self.batch, *free))

    def elementwise(self, mask: Value | None = None) -> Value:
        """Return the product as a sum over broadcast operands.

        That form is slower, but needs no dense array.
        """
        every = self.labels + self.summed
        shape = self.extents(every)
        left, right = (
            broadcast(maps.convert(x.left, self.work_dtype), axes_of(every, x.left_labels), shape)
            for x in (self, self.swapped())
        )
        if mask is not None:
            left = maps.multiply(left, broadcast(mask, range(mask.ndim), shape))
        terms, axes = maps.multiply(left, right), axes_of(every, self.summed)
        total = rewritten(Sum(terms, axes, is_ordered=True)) or monoids.sum_over(terms, axes)
        return maps.convert(total, self.dtype)

    def lazy(self, **forms: Any) -> Value:
        return Lazy(self.shape, self.dtype, [self.left, self.right], factors=lambda: self, **forms)
