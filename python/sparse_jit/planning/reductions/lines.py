"""The entries of each line along one axis, in order, for operations that depend on order."""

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
    """The lines of some values of one shape, whose fills do not vary along the axis."""

    def __init__(self, values: Sequence[Value], axis: int) -> None:
        self.axis, self.length = axis, values[0].shape[axis]
        self.kept = indices.others(values[0].ndim, [axis])
        order, shape = [*self.kept, axis], indices.pick(values[0].shape, self.kept)
        union = union_of(values)
        form = union.project(order).canonical()
        self.pattern, leading = form.pattern, tuple(range(len(shape)))
        self.matrix, self.rows = self.pattern.lines(leading), self.pattern.key(leading)
        self.columns = self.pattern.coords[-1]
        self.values = [form.forward(value.at(union)) for value in values]
        self.fills = [
            jnp.broadcast_to(lax.squeeze(value.fill.compact(), [axis]), shape).reshape(-1)
            for value in values
        ]

    def locate(self, pattern: Pattern) -> tuple[Array, Array]:
        """Return the line of each entry of `pattern`, and the entry's place in that line."""
        return pattern.key(self.kept), pattern.coords[self.axis]


def bisect(positions: Array, rows: Array, holds: Callable[[Array, Array], Array]) -> Array:
    """Count the leading entries of each of `rows` for which `holds` is true.

    `holds` gets an entry's index, and that entry's place in its row.
    """
    first = indices.take(positions, rows)
    low, high = jnp.zeros_like(first), indices.take(positions, rows + 1) - first
    return portable_indices.bisect(lambda place: holds(first + place, place), low, high)


class ReadInPlaces(Lazy):
    """A dense value that can be sampled at a cost that follows its operands' stored entries."""

    def __init__(self, like: Value, operands: Sequence[Value], **forms: Any) -> None:
        super().__init__(like.shape, like.dtype, operands, **forms)
        self.prefers_sampling = True
