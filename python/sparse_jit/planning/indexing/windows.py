"""Pooling, which sends each entry to the windows that contain it and combines the entries there.

A tap is a position within a window.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..costs import thresholds
from ..kernels.monoid import Monoid
from ..patterns import Pattern, Stored
from ..state import Array, Shape, indices
from ..values import Constant, Lazy, Support, Value
from .combining import combined


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of `lax.reduce_window` over an operand of the given `shape`."""

    shape: Shape
    sizes: Sequence[int]
    strides: Sequence[int]
    before: Sequence[int]  # the padding before each axis
    spacing: Sequence[int]  # the step between the operand's elements
    dilation: Sequence[int]  # the step between the window's taps

    def _each(self, *more: Any) -> Any:
        fields = self.shape, self.sizes, self.strides, self.before, self.spacing, self.dilation
        return zip(*more, *fields, strict=True)

    def taps(self, pattern: Pattern) -> Pattern:
        """Return the positions in the window at each entry of `pattern`, one tap after another."""
        with pattern.deriving(shape=self.shape):
            coords, valid = [], pattern.mask()[None]
            grid = np.indices(self.sizes, np.int32).reshape(len(self.sizes), -1, 1)
            for coord, tap, *each in self._each(pattern.coords, grid):
                length, _, stride, before, spacing, dilation = each
                index, rest = jnp.divmod(coord[None] * stride + tap * dilation - before, spacing)
                valid = valid & (rest == 0) & (index >= 0) & (index < length)
                coords.append(index.ravel())
            return Pattern.listing(coords, self.shape, valid.ravel(), cached=pattern.cached)

    @property
    def overlaps(self) -> list[int]:
        """Return, for each axis, the most windows that span one element."""
        return [(size - 1) * gap // stride + 1 for _, size, stride, _, _, gap in self._each()]

    def covering(self, pattern: Pattern, result: Shape) -> tuple[Pattern, Array]:
        """Return the windows that contain each entry, and which tap the entry is in each.

        The returned pattern holds one copy of the entries after another.
        """
        with pattern.deriving(shape=result):
            coords, taps, valid = [], [], pattern.mask()[None]
            grid = np.indices(self.overlaps, np.int32).reshape(len(result), -1, 1)
            for coord, n, count, *each in self._each(pattern.coords, grid, result):
                _, size, stride, before, spacing, dilation = each
                place = coord[None] * spacing + before
                window = place // stride - n
                tap, rest = jnp.divmod(place - window * stride, dilation)
                valid = valid & (rest == 0) & (tap < size) & (window >= 0) & (window < count)
                coords.append(window.ravel())
                taps.append(tap.ravel())
            found = Pattern.listing(coords, result, valid.ravel(), cached=pattern.cached)
            return found, indices.linearize(taps, self.sizes, found.nse)

    def elements_in(self, pattern: Pattern) -> Array:
        """Count the elements, other than padding, in the window at each entry of `pattern`."""
        count = jnp.ones(pattern.nse, np.int32)
        for coord, length, size, stride, before, *_ in self._each(pattern.coords):
            start = coord * stride - before
            count *= jnp.minimum(start + size, length) - jnp.maximum(start, 0)
        return count

    def are_plain(self, result: Shape) -> bool:
        """Tell whether each window is a stretch of one or more of the operand's elements."""
        return all(
            spacing == dilation == 1 and before < size and (count - 1) * stride - before < length
            for count, length, size, stride, before, spacing, dilation in self._each(result)
        )


def pooled(
    monoid: Monoid, value: Value, windows: Windows, shape: Shape, build: Callable[[], Array]
) -> Value:
    dtype, fill = indices.arithmetic_dtype(value.dtype), value.fill.constant()
    identity, support = monoid.identity(dtype), None
    counts_gaps = fill != identity and monoid.is_idempotent and windows.are_plain(shape)

    def sample(pattern: Pattern) -> Array | None:
        if math.prod(windows.sizes) > thresholds.MOST_TAPS or support or value.is_built:
            return None
        taps = windows.taps(pattern)
        elements = indices.masked(value.at(taps).astype(dtype), taps.valid, identity)
        return monoid.reduce(elements.reshape(-1, pattern.nse), [0]).astype(value.dtype)

    def entries() -> Stored:
        stored = value.stored()
        pattern, _ = windows.covering(stored.pattern, shape)
        copies = Stored.here(pattern, jnp.tile(stored.values, pattern.nse // stored.pattern.nse))
        return combined(monoid, copies, fill, windows.elements_in if counts_gaps else None)

    if value.support and value.is_sparse and fill is not None and (fill == identity or counts_gaps):
        bound = value.support.bound * math.prod(windows.overlaps)
        if bound < value.size or not value.fits:
            support = Support.joint(Constant(fill, shape, value.dtype), [value], bound)
            support = support.but(returns_sparse=False)
    return Lazy(
        shape, value.dtype, [value], build=None if support else build, sample=sample,
        entries=entries, support=support,
    )  # fmt: skip


def routed(source: Value, value: Value, windows: Windows, select: Any, pattern: Pattern) -> Array:
    """Return the gradient of a pooled maximum at `pattern`.

    Each window's gradient goes to the tap that the window picks.
    """
    covering, entry_tap = windows.covering(pattern, source.shape)
    taps = windows.taps(covering)
    elements, valid = (x.reshape(-1, covering.nse) for x in (value.at(taps), taps.mask()))
    best, tap = elements[0], jnp.where(valid[0], 0, -1)
    for n in range(1, len(elements)):
        wins = valid[n] & ((tap < 0) | ~select.bind(best, elements[n]))
        best, tap = jnp.where(wins, elements[n], best), jnp.where(wins, n, tap)
    shares = indices.masked(source.at(covering), covering.mask() & (tap == entry_tap))
    return shares.reshape(-1, pattern.nse).sum(0)
