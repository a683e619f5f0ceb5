"""Cumulative sums and other cumulative reductions.

Each element combines a prefix of a line's entries with a prefix of the line's gaps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ..kernels.monoid import SUM, Monoid
from ..patterns import Pattern
from ..state import Array, indices, planner
from ..values import Value
from .lines import Lines, ReadInPlaces, bisect


class Cumulative(ReadInPlaces):
    def __init__(self, monoid: Monoid, value: Value, axis: int, build: Callable[[], Array]) -> None:
        super().__init__(value, [value], build=build, sample=self._prefixes_at)
        self.monoid, self.operand, self.axis = monoid, value, axis

    @property
    def is_stepwise(self) -> bool:
        """Tell whether this is a vector that changes only at its operand's entries."""
        is_sum = self.ndim == 1 and self.monoid is SUM
        return is_sum and self.operand.has_zero_fill

    @functools.cached_property
    def lines(self) -> Lines:
        with planner().within(self.scope):
            return Lines([self.operand], self.axis)

    @functools.cached_property
    def _prefixes(self) -> Array:
        """Return the running total at each entry.

        The reach doubles in each pass, so that rounding errors stay small.
        """
        lines, dtype = self.lines, indices.arithmetic_dtype(self.dtype)

        def double(state: tuple[Array, Array]) -> tuple[Array, Array]:
            totals, reach = state
            joined = self.monoid.combine(jnp.roll(totals, reach), totals)
            return jnp.where(place >= reach, joined, totals), 2 * reach

        with planner().within(self.scope):
            first = indices.take(lines.matrix.positions, lines.rows)
            place = indices.masked(indices.count_up(first.size) - first, lines.pattern.valid)
            start = lines.values[0].astype(dtype), jnp.ones((), place.dtype)
            last = place.max()
            return lax.while_loop(lambda x: (x[1] > 0) & (x[1] <= last), double, start)[0]

    def _prefixes_at(self, pattern: Pattern) -> Array:
        lines, monoid, prefixes = self.lines, self.monoid, self._prefixes
        with indices.wide_enough(*self.shape):
            (row, place), positions = lines.locate(pattern), lines.matrix.positions
            count = bisect(positions, row, lambda at, _: indices.take(lines.columns, at) <= place)
            total = indices.take(prefixes, indices.take(positions, row) + count - 1)
            total = indices.masked(total, count > 0, monoid.identity(total.dtype))
            fill = indices.take(lines.fills[0], row).astype(total.dtype)
            return monoid.with_copies(total, fill, place + 1 - count).astype(self.dtype)
