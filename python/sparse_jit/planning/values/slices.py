"""Slicing a sparse array along one axis, in time proportional to the slice's entries.

The layers of a stacked weight and the batches of a data set are such slices.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..patterns import CANONICAL, Pattern, Stored
from ..state import Array, Shape, branch, checks, counts, deepest, indices, inspecting
from . import maps, rearrange
from .broadcasts import Broadcast
from .kinds import Constant, Lazy, Sparse
from .value import Value


class Slices:
    """The slices of length `size` along a pattern's first axis."""

    def __init__(self, pattern: Pattern, size: int = 1) -> None:
        self.form = pattern.canonical()
        self.pattern, self.shape = self.form.pattern, (size, *pattern.shape[1:])
        self.positions = self.pattern.lines((0,)).positions
        slots, entries = pattern.slots, counts.most(pattern.nse)
        self.capacity = min(slots * size if slots else entries, math.prod(self.shape))
        if slots or self.capacity <= thresholds.SMALL_CAPACITY:
            return
        with self.pattern.deriving():
            longest = (self.positions[size:] - self.positions[:-size]).max()
            usual = 2 * math.ceil(pattern.likely * size / pattern.shape[0])
            self.capacity, check = checks.reserve(
                lambda _: longest, self.capacity, usual, self.capacity, 1, is_cached=pattern.cached
            )
            self.positions += check

    @classmethod
    def of(cls, pattern: Pattern, size: int = 1) -> Slices:
        return pattern.entries.once(("stretches", pattern.axes, size), lambda: cls(pattern, size))

    def at(self, start: Array, *, cached: bool = False) -> tuple[Pattern, Array]:
        """Return the pattern of the slice at `start`, and its places in the canonical pattern."""
        first, end = (self.positions[start + n] for n in (0, self.shape[0]))
        places = first + indices.count_up(self.capacity)
        coords = [indices.take(coord, places) for coord in self.pattern.coords]
        coords[0] -= start
        return Pattern.listing(coords, self.shape, places < end, cached=cached, **CANONICAL), places


class LayerByLayer:
    """A sample of a stack, of which each iteration of a loop computes one layer.

    A layer's number of entries may be unknown, so they are taken in pieces the size of a usual
    layer.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.form = pattern.canonical()
        self.positions = self.form.pattern.lines((0,)).positions
        self.at_once = pattern.slots or math.ceil(
            thresholds.LAYER_SLACK * pattern.likely / pattern.shape[0]
        )

    def blank(self, dtype: Any) -> Array:
        return jnp.zeros(self.form.pattern.nse + self.at_once, dtype)

    def with_layer(self, sample: Array, index: Array, layer: Value) -> Array:
        first, end = self.positions[index], self.positions[index + 1]

        @branch
        def add(piece: Array, sample: Array) -> Array:
            start = first + piece * self.at_once
            places = start + indices.count_up(self.at_once)
            coords = [indices.take(coord, places) for coord in self.form.pattern.coords[1:]]
            values = layer.at(Pattern.listing(coords, layer.shape, places < end, **CANONICAL))
            old = lax.dynamic_slice_in_dim(sample, start, self.at_once)
            return lax.dynamic_update_slice(sample, jnp.where(places < end, values, old), [start])

        return lax.fori_loop(np.int32(0), (end - first - 1) // self.at_once + 1, add, sample)

    def finished(self, sample: Array) -> Array:
        return self.form.backward(sample[: -self.at_once])


class Slice(Lazy):
    """The value `window`, known to be a cut of `whole` along one axis alone."""

    def __init__(self, window: Value, whole: Value, axis: int, start: Value) -> None:
        super().__init__(
            window.shape, window.dtype, [whole, start], sample=self._sample_whole,
            support=window.support, varies=window.varies,
        )  # fmt: skip
        self.window, self.whole, self.axis, self._start = window, whole, axis, start

    def start(self) -> Array:
        most = self.whole.shape[self.axis] - self.shape[self.axis]
        with inspecting(self._start.scope):
            return rearrange.clamp_start(jnp.asarray(self._start.dense()), most)

    def _sample_whole(self, pattern: Pattern) -> Array | None:
        """Sample `whole` through the window, or return None to use the slice's entries.

        The entries are used only if those of `whole` exist already. A broadcast, for one, may have
        too many to list.
        """
        is_at_hand = self.whole.is_listed or isinstance(self.whole, Sparse)
        is_searched = thresholds.SEARCHED_RATIO * pattern.likely <= self.whole.sparsity.bound
        return None if is_at_hand and not is_searched else self.window.at(pattern)

    def _repays_sorting(self, whole: Pattern) -> bool:
        """Tell whether one sort serves many calls or iterations.

        Otherwise a pass over the entries is quicker.
        """
        return whole.cached or whole.scope is not self.scope

    def _list_summands(self) -> Stored:
        repays = self._repays_sorting(self.whole.summands().pattern)
        return self.stored() if repays else self.window.summands()

    def _list(self) -> Stored:
        order = [self.axis, *indices.others(self.ndim, [self.axis])]
        whole, is_fixed = self.whole.stored().project(order), self._start.positional
        if not self._repays_sorting(whole.pattern):
            return self.window.stored()
        slices, start = Slices.of(whole.pattern, self.shape[self.axis]), self.start()
        with inspecting(deepest(whole.pattern.scope, self._start.scope)):
            pattern, places = slices.at(start, cached=is_fixed and whole.pattern.cached)
        pattern, whole = pattern.project(np.argsort(order).tolist()), whole.canonical()
        if not is_fixed:
            return Stored.here(pattern, indices.take(whole.values, places))
        values = whole.converted(pattern, lambda all_values: indices.take(all_values, places))
        return dataclasses.replace(whole, pattern=pattern, values=values, narrow=None)


def window(value: Value, starts: Sequence[int], shape: Sequence[int], steps: Shape = ()) -> Value:
    if max(steps, default=1) == 1 and (axis := _axis_to_cut(value, shape)) is not None:
        size, start = shape[axis], Constant(starts[axis], (), np.dtype(np.int32))
        value = Slice(rearrange.slice_along(value, axis, starts[axis], size), value, axis, start)
        starts = indices.replaced(starts, axis, 0)
    return rearrange.window(value, starts, shape, steps)


def slice_along(value: Value, axis: int, start: int, size: int) -> Value:
    starts = indices.replaced([0] * value.ndim, axis, start)
    return window(value, starts, indices.replaced(value.shape, axis, size))


def moving_window(value: Value, starts: Sequence[Value], shape: Sequence[int]) -> Value:
    if (axis := _axis_to_cut(value, shape)) is not None:
        cut = indices.replaced(value.shape, axis, shape[axis])
        value = Slice(rearrange.moving_window(value, starts, cut), value, axis, starts[axis])
        if value.shape == tuple(shape):
            return value
    return rearrange.moving_window(value, starts, shape)


def _axis_to_cut(whole: Value, shape: Sequence[int]) -> int | None:
    """Return the first axis that is cut to half or less, and is short enough to have positions."""
    if not whole.is_cheap_to_list or whole.ndim < 2:
        return None
    longest = indices.affordable_span(whole.sparsity.bound)
    return next((n for n, size in enumerate(shape) if 2 * size <= whole.shape[n] <= longest), None)


class Layer(NamedTuple):
    """A value as layer `number` along the first axis of `stack`."""

    stack: Stored
    number: Array


def as_layer(value: Value, dtype: Any) -> Layer | None:
    """Return `value` as a layer of a stack, or None.

    A product in `dtype` then uses the layer's part of one conversion of the whole stack.
    """
    if not value.has_zero_fill:
        return None
    if isinstance(value, Slice) and value.shape[value.axis] == 1:
        axes = [value.axis, *(None if n == value.axis else n for n in range(value.ndim))]
        return Layer(value.whole.summands_for(dtype).project(axes), value.start())
    if isinstance(value, Slice):
        return as_layer(value.window, dtype)
    if isinstance(value, rearrange.Renamed) and not value.renaming.operands:
        inner = as_layer(value.operand, dtype)
        return inner and Layer(value.renaming.on_each_layer(inner.stack), inner.number)
    if isinstance(value, Broadcast) and value.repeats == 1:
        inner = as_layer(value.operand, dtype)
        axes = [0, *(None if n is None else n + 1 for n in value.origins)]
        return inner and Layer(inner.stack.project(axes), inner.number)
    if isinstance(value, maps.Map) and value.is_cast:
        inner = as_layer(value.operands[0], dtype)
        return inner and Layer(inner.stack.cast(value.dtype), inner.number)
    return None
