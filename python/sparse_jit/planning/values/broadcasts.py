"""Lazy values that only say which axis goes where: broadcasts, transposes and iotas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from ..costs import thresholds
from ..patterns import Pattern, Stored
from ..state import Array, Shape, checks, counts, indices
from .kinds import Constant
from .value import Factors, Value


class Iota(Value):
    """The coordinate along one axis, plus an offset."""

    def __init__(self, shape: Sequence[int], dtype: Any, axis: int, offset: int = 0) -> None:
        super().__init__(shape, dtype, varies=[axis], positional=True)
        self.axis, self.offset = axis, offset

    def _shifted(self, array: Array) -> Array:
        return array + self.offset if self.offset else array

    def dense(self) -> Array:
        return self._shifted(lax.broadcasted_iota(self.dtype, self.shape, self.axis))

    def _sample(self, pattern: Pattern) -> Array:
        with pattern.deriving():
            return self._shifted(pattern.coords[self.axis].astype(self.dtype))


class Broadcast(Value):
    """`operand` with its axis n as `axes[n]`, repeated along the rest. None drops a unit axis."""

    def __init__(self, operand: Value, axes: Sequence[int | None], shape: Shape) -> None:
        self.operand, self.axes = operand, tuple(axes)
        self.added = [n for n in range(len(shape)) if n not in axes and shape[n] != 1]
        self.repeats = math.prod(indices.pick(shape, self.added))
        self.origins = indices.find(self.axes, range(len(shape)))  # each axis's operand axis
        if support := operand.support:
            bound, expected = support.bound * self.repeats, support.expected * self.repeats
            fill = broadcast(operand.fill, axes, shape)
            support = support.but(fill=fill, bound=bound, expected=expected)
        varies = [self.axes[axis] for axis in operand.varies]
        super().__init__(
            shape, operand.dtype, [operand], support=support, positional=operand.positional,
            varies=[axis for axis in varies if axis is not None],
        )  # fmt: skip
        self.scope = operand.scope

    def constant(self) -> Any:
        return self.operand.constant()

    def factors(self) -> Factors | None:
        return self.moved_factors(self.operand.factors())

    def moved_factors(self, inner: Factors | None) -> Factors | None:
        """Return the factors of this broadcast, given the factors of its operand."""
        if inner is None or self.repeats > 1:
            return None
        # Axes of length one come and go freely. The left factor takes the new ones.
        moved, fresh = dict(zip(self.axes, inner.labels, strict=True)), inner.fresh_label
        labels = tuple(moved.get(axis, fresh + axis) for axis in range(self.ndim))
        added = tuple(label for label in labels if label >= fresh)

        def relabeled(value: Value, old_labels: Shape, extra: Shape) -> tuple[Value, Shape]:
            kept = [n for n in old_labels if n in labels or n not in inner.labels]
            shape = [value.shape[old_labels.index(n)] for n in kept] + [1] * len(extra)
            return broadcast(value, indices.find(kept, old_labels), shape), (*kept, *extra)

        left = relabeled(inner.left, inner.left_labels, added)
        return Factors(*left, *relabeled(inner.right, inner.right_labels, ()), labels)

    def dense(self) -> Array:
        if self.is_cheap_to_list:
            return super().dense()
        # Each use emits the broadcast anew, so that XLA fuses it and does not carry it into a loop.
        array = self.operand.dense()
        if dropped := [n for n, axis in enumerate(self.axes) if axis is None]:
            array = lax.squeeze(array, dropped)
        kept = [axis for axis in self.axes if axis is not None]
        if kept != sorted(kept):
            array = lax.transpose(array, [kept.index(axis) for axis in sorted(kept)])
        if len(kept) < self.ndim:
            array = lax.broadcast_in_dim(array, self.shape, sorted(kept))
        return array

    def _choose_sampler(self, pattern: Pattern) -> Any:
        return self._look_up if self.is_listed and self.repeats > 1 else self._sample

    def _sample(self, pattern: Pattern) -> Array:
        return self.operand.at(pattern.project(self.axes))

    def _list(self) -> Stored:
        return self._moved(self.operand.stored())

    def _list_summands(self) -> Stored:
        return self._moved(self.operand.summands())

    def _moved(self, stored: Stored) -> Stored:
        if self.repeats == 1:
            return stored.project(self.origins)
        stored = _without_padding(stored, self.repeats, self.sparsity.likely)
        pattern = stored.pattern.project(self.origins)
        nse, extents = pattern.nse * self.repeats, indices.pick(self.shape, self.added)
        indices.check_count(nse, f"the broadcast at {self.site.call}")
        # The repeats go first or last, whichever can keep the entries in order.
        leading = self.added[0] < min((n for n in self.axes if n is not None), default=0)
        grid = (self.repeats, pattern.nse) if leading else (pattern.nse, self.repeats)

        def repeat(array: Array, per_entry: bool = True) -> Array:
            return lax.broadcast_in_dim(array, grid, [int(leading == per_entry)]).reshape(nse)

        def derive() -> Pattern:
            coords = [repeat(coord) for coord in pattern.coords]
            copies = indices.delinearize(indices.count_up(self.repeats), extents)
            for axis, coord in zip(self.added, copies, strict=True):
                coords[axis] = repeat(coord, per_entry=False)
            kept = [n for n in range(self.ndim) if pattern.shape[n] > 1]
            order = self.added + kept if leading else kept + self.added
            return Pattern.listing(
                coords, self.shape, None if pattern.valid is None else repeat(pattern.valid),
                unique=pattern.unique, ordered=pattern.in_order() and order == sorted(order),
                cached=pattern.cached,
            )  # fmt: skip

        repeated = pattern.entries.once(("spread", pattern.axes, self.shape), derive)
        return Stored.here(repeated, repeat(stored.values))


def _without_padding(stored: Stored, repeats: int, likely: float) -> Stored:
    """Shorten a slice that has room for far more than it holds, such as one column of `eye`."""
    if stored.pattern.likely * repeats <= thresholds.STATIC_GROWTH * max(likely, repeats):
        return stored
    stored = stored.canonical()
    pattern, room = (
        stored.pattern,
        max(thresholds.STATIC_CAPACITY, thresholds.STATIC_GROWTH * likely),
    )
    if pattern.likely * repeats <= room:
        return stored

    def derive() -> Pattern:
        static = math.ceil(room / repeats)
        bound = counts.most(pattern.nse)
        capacity, check = checks.reserve(
            lambda _: pattern.count(), bound, 1, static, 1, is_cached=pattern.cached
        )
        return stored.shortened(capacity, check).pattern

    short = pattern.entries.once(("without padding", pattern.axes, repeats), derive)
    return Stored.here(short, indices.resized(stored.values, short.nse))


def broadcast(value: Value, axes: Sequence[int | None], shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    axes = [None if size == 1 else axis for size, axis in zip(value.shape, axes, strict=True)]
    if shape == value.shape and all(axis in (None, n) for n, axis in enumerate(axes)):
        return value
    if isinstance(value, Constant):
        return Constant(value.constant(), shape, value.dtype)
    if isinstance(value, Iota) and (axis := axes[value.axis]) is not None:
        return Iota(shape, value.dtype, axis, value.offset)
    if isinstance(value, Broadcast):
        return broadcast(value.operand, [None if n is None else axes[n] for n in value.axes], shape)
    return Broadcast(value, axes, shape)


def broadcast_to(value: Value, shape: Sequence[int]) -> Value:
    """Broadcast a scalar, or a value of the same rank, to `shape`."""
    return broadcast(value, range(value.ndim), shape)


def transpose(value: Value, permutation: Sequence[int]) -> Value:
    axes = [list(permutation).index(axis) for axis in range(value.ndim)]
    return broadcast(value, axes, indices.pick(value.shape, permutation))


def untransposed(value: Value, labels: Sequence[int]) -> tuple[Value, tuple[int, ...]]:
    """Return `value` as it lies in memory, with its `labels` in that order.

    The labels of axes of length one may be left out.
    """
    if isinstance(value, Broadcast) and value.repeats == 1:
        return value.operand, tuple(labels[axis] for axis in value.axes if axis is not None)
    return value, tuple(labels)
