"""The entries of each line along one axis, in order, for the operations that depend on that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...backend import portable_indices
from ..patterns import Pattern
from ..state import Array, indices
from ..values import Lazy, Value, union_of


class Lines:
    """Of values of one shape, whose fills do not vary along the axis."""

    def __init__(self, values: Sequence[Value], axis: int) -> None:
        self.axis, self.length = axis, values[0].shape[axis]
        self.kept = indices.others(values[0].ndim, [axis])
        order, shape = [*self.kept, axis], indices.pick(values[0].shape, self.kept)
        own = union_of(values)
        form = own.project(order).canonical()
        self.pattern, leading = form.pattern, tuple(range(len(shape)))
        self.matrix, self.rows = self.pattern.lines(leading), self.pattern.key(leading)
        self.columns = self.pattern.coords[-1]
        self.values = [form.forward(value.at(own)) for value in values]
        self.fills = [
            jnp.broadcast_to(lax.squeeze(value.fill.compact(), [axis]), shape).reshape(-1)
            for value in values
        ]

    def locate(self, pattern: Pattern) -> tuple[Array, Array]:
        """The line of each of its entries, and the place in that."""
        return pattern.key(self.kept), pattern.coords[self.axis]


def bisect(positions: Array, rows: Array, holds: Callable[[Array, Array], Array]) -> Array:
    """For how many of each row's first entries it `holds`, given each one and its place there."""
    first = indices.take(positions, rows)
    low, high = jnp.zeros_like(first), indices.take(positions, rows + 1) - first
    return portable_indices.bisect(lambda place: holds(first + place, place), low, high)


class ReadInPlaces(Lazy):
    """It is dense, but a few of its elements cost only what its operands store."""

    def __init__(self, like: Value, operands: Sequence[Value], **forms: Any) -> None:
        super().__init__(like.shape, like.dtype, operands, **forms)
        self.prefers_sampling = True
