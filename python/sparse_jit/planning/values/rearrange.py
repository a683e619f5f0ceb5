"""Operations that only rename coordinates, such as reshapes, slices and pads.

A renaming is applied forward to the operand's entries, or backward to the pattern of a sample.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..state import Array, Shape, deepest, indices, inspecting, planner
from . import vectors
from .broadcasts import broadcast
from .kinds import Constant, Dense, Lazy, like
from .value import Support, Value

Mask = Array | None
# This maps coordinates to coordinates, and gives a mask of those that have a counterpart.
Rename = Callable[[list[Array]], tuple[list[Array], Mask]]


@dataclasses.dataclass(frozen=True, eq=False)
class Renaming:
    """A map from an operand's positions to a result's, one-to-one wherever it is defined."""

    shape: Shape
    dense: Callable[[Array], Array]
    forward: Rename
    backward: Rename
    varies: Callable[[frozenset[int]], frozenset[int] | None] = lambda axes: axes
    keeps_order: bool = True
    outside: Value | None = None  # the scalar at positions that do not come from the operand
    operands: Sequence[Value] = ()  # other values that the renaming depends on
    span: int = 0  # the largest number that the renaming computes with
    is_reshape: bool = False
    leading: int = 0  # the number of leading axes that stay as they are
    # This renames the other axes, in an array whose first n axes are merged into one.
    on_vectors: Callable[[Array, int], Array] | None = None

    def _renamed(self, pattern: Pattern, rename: Rename, shape: Shape) -> tuple[Pattern, Mask]:
        scopes = [operand.scope for operand in self.operands]
        with pattern.deriving(*scopes, shape=(*shape, self.span)):
            coords, keep = rename(pattern.coords)
            cached = pattern.cached and all(x.positional for x in self.operands)
            ordered = self.keeps_order and pattern.in_order()
            facts = {"unique": pattern.unique, "ordered": ordered, "cached": cached}
            return pattern.renamed(coords, shape, keep, **facts), keep

    def on_each_layer(self, stack: Stored) -> Stored:
        """Apply the renaming to each layer along the first axis of `stack`."""

        def forward(coords: list[Array]) -> tuple[list[Array], Mask]:
            renamed, keep = self.forward(coords[1:])
            return [coords[0], *renamed], keep

        old, shape = stack.pattern, (stack.pattern.shape[0], *self.shape)
        new, _ = old.entries.once((self, old.axes), lambda: self._renamed(old, forward, shape))
        return stack.moved(new)

    def __call__(self, value: Value) -> Value:
        constant = value.constant()
        if constant is not None and (self.outside is None or self.outside.constant() == constant):
            return Constant(constant, self.shape, value.dtype)

        def sample(pattern: Pattern) -> Array:
            source, inside = self._renamed(pattern, self.backward, value.shape)
            values = value.at(source)
            if inside is None or self.outside is None:
                return values
            return lax.select(inside, values, jnp.broadcast_to(self.outside.dense(), values.shape))

        def push(stored: Stored) -> Stored:
            return stored.moved(self._renamed(stored.pattern, self.forward, self.shape)[0])

        def vectors_at(pattern: Pattern, vector_axes: Axes) -> Array | None:
            first = len(self.shape) - len(vector_axes)
            if not self.on_vectors or first > self.leading or vector_axes[:1] not in ((first,), ()):
                return None
            source = pattern.project([*range(first), *[None] * (value.ndim - first)])
            each = vectors.at(value, source, tuple(range(first, value.ndim)))
            return self.on_vectors(each, first)

        def outlines() -> list[Value] | None:
            outline = vectors.Outline.of(value)
            is_kept = outline and outline.vector_axes[0] <= self.leading
            return outline.carried(range(value.ndim), self.shape) if outline and is_kept else None

        support, margin = value.support, self.outside and self.outside.constant()
        if support is None and margin is not None and _is_mostly_margin(self.shape, value):
            return self(_with_every_element(value, margin))
        if support is not None:
            fill = self(value.fill)
            bound = min(support.bound, fill.size)
            likely = support.bound * support.share * min(fill.size / value.size, 1)
            support = support.but(fill=fill, bound=bound, share=min(likely / max(bound, 1), 1))
        operands = [value, *self.operands, *([self.outside] if self.outside else [])]
        builds_sparsely = value.comes_from_sparse and value.is_sparse
        return Renamed(
            self, operands, sample=sample, support=support,
            build=None if builds_sparsely else lambda: self.dense(value.dense()),
            entries=lambda: _trimmed(push(value.stored())), summands=lambda: push(value.summands()),
            varies=self.varies(value.varies), picks_from=None if builds_sparsely else value,
            vectors=vectors_at, outlines=outlines,
        )  # fmt: skip


def _is_mostly_margin(shape: Shape, *parts: Value) -> bool:
    """Tell whether `shape` is huge, and `parts` cover only a little of it."""
    size, inside = math.prod(shape), sum(part.size for part in parts)
    is_huge = (
        size >= thresholds.LEAST_STRUCTURED
        or size * np.float32().itemsize > planner().max_dense_bytes
    )
    return is_huge and 0 < thresholds.SPARSE_ENOUGH * inside <= size and len(shape) > 1


def _with_every_element(value: Value, fill: Any) -> Value:
    """Treat every element as an entry, so that what is put around the value can be a fill."""
    support = Support(Constant(fill, value.shape, value.dtype), value.size, returns_sparse=False)
    forms = {"build": value.dense, "sample": value.at, "entries": value.every_element}
    return like(value, [value], support=support, **forms)


class Renamed(Lazy):
    def __init__(self, renaming: Renaming, operands: Sequence[Value], **forms: Any) -> None:
        super().__init__(renaming.shape, operands[0].dtype, operands, **forms)
        self.renaming, self.operand = renaming, operands[0]


def _trimmed(stored: Stored) -> Stored:
    """Drop the places that must be padding, since the shape is too small for so many entries."""
    size = math.prod(stored.pattern.shape)
    return stored.shortened(size) if 2 * size <= stored.pattern.likely else stored


def reshape(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    before, after = ([n for n, size in enumerate(s) if size != 1] for s in (value.shape, shape))
    if indices.pick(value.shape, before) == indices.pick(shape, after):
        places = dict(zip(before, after, strict=True))
        return broadcast(value, [places.get(axis) for axis in range(value.ndim)], shape)
    groups = _groups(value.shape, shape)

    def regroup(coords: list[Array], source: int) -> tuple[list[Array], None]:
        shapes, result = (value.shape, shape), []
        for group in groups:
            old, new = (indices.pick(shapes[n], group[n]) for n in (source, 1 - source))
            flat = indices.linearize(indices.pick(coords, group[source]), old, coords[0].size)
            result += indices.delinearize(flat, new)
        return result, None

    return Renaming(
        shape, lambda array: array.reshape(shape), lambda c: regroup(c, 0), lambda c: regroup(c, 1),
        lambda axes: frozenset(n for old, new in groups if axes & set(old) for n in new),
        span=max(math.prod(indices.pick(shape, new)) for _, new in groups),
        is_reshape=True, leading=_in_common(value.shape, shape),
        on_vectors=lambda array, n: array.reshape(-1, *shape[n:]),
    )(value)  # fmt: skip


def _in_common(old: Shape, new: Shape) -> int:
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Return the shortest ranges of axes that hold the same elements before and after."""
    ends = [{math.prod(s[:n]): n for n in range(1, len(s) + 1)} for s in (old, new)]
    cuts = [(0, 0), *((ends[0][size], ends[1][size]) for size in ends[0] if size in ends[1])]
    return [(range(a[0], b[0]), range(a[1], b[1])) for a, b in itertools.pairwise(cuts)]


def _inward(starts: Sequence[Any], steps: Sequence[int], shape: Shape, outer: Shape) -> Rename:
    """Return the renaming from `start + step * n` to `n`."""
    sizes = list(zip(shape, outer, strict=True))

    def rename(coords: list[Array]) -> tuple[list[Array], Mask]:
        result, keep = [], None
        for coord, start, step, (size, whole) in zip(coords, starts, steps, sizes, strict=True):
            if isinstance(start, int) and (start, step, size) == (0, 1, whole):
                result.append(coord)
                continue
            offset = coord.astype(indices.index_dtype(max(size, whole))) - start
            result.append(offset // step)
            keep = indices.both(keep, (offset >= 0) & (offset % step == 0) & (result[-1] < size))
        return result, keep

    return rename


def _outward(starts: Sequence[Any], steps: Sequence[int], outer: Shape, may_leave: bool) -> Rename:
    """Return the renaming from `n` to `start + step * n`."""

    def rename(coords: list[Array]) -> tuple[list[Array], Mask]:
        result, keep = [], None
        for coord, start, step, whole in zip(coords, starts, steps, outer, strict=True):
            dtype = jnp.promote_types(coord.dtype, indices.index_dtype(whole))
            result.append(coord.astype(dtype) * step + start)
            if may_leave:
                keep = indices.both(keep, (result[-1] >= 0) & (result[-1] < whole))
        return result, keep

    return rename


def window(value: Value, starts: Sequence[int], shape: Sequence[int], steps: Shape = ()) -> Value:
    shape, starts, steps = tuple(shape), list(map(int, starts)), steps or (1,) * value.ndim
    if shape == value.shape:
        return value
    limits = [starts[n] + (size - 1) * steps[n] + 1 for n, size in enumerate(shape)]

    def sliced(array: Array, n: int) -> Array:
        return lax.slice(array, [0, *starts[n:]], [array.shape[0], *limits[n:]], [1, *steps[n:]])

    return Renaming(
        shape, lambda array: lax.slice(array, starts, limits, steps),
        _inward(starts, steps, shape, value.shape), _outward(starts, steps, value.shape, False),
        leading=_in_common(value.shape, shape), on_vectors=sliced,
    )(value)  # fmt: skip


def slice_along(value: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    starts = indices.replaced([0] * value.ndim, axis, start)
    steps = tuple(indices.replaced([1] * value.ndim, axis, step))
    return window(value, starts, indices.replaced(value.shape, axis, size), steps)


def moving_window(value: Value, starts: Sequence[Value], shape: Sequence[int]) -> Value:
    shape, steps = tuple(shape), [1] * value.ndim

    def clamped() -> list[Any]:
        return [
            0 if size == whole else clamp_start(start.dense(), whole - size)
            for start, size, whole in zip(starts, shape, value.shape, strict=True)
        ]

    def sliced(array: Array) -> Array:
        corner = [start.dense() for start in starts]
        return lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)

    return Renaming(
        shape, sliced,
        lambda coords: _inward(clamped(), steps, shape, value.shape)(coords),
        lambda coords: _outward(clamped(), steps, value.shape, False)(coords),
        operands=starts,
    )(value)  # fmt: skip


def embed(value: Value, starts: Sequence[Array], shape: Shape) -> Value:
    """Return zeros of `shape`, with `value` placed at `starts`."""
    steps = [1] * value.ndim
    return Renaming(
        shape, lambda array: lax.dynamic_update_slice(jnp.zeros(shape, array.dtype), array, starts),
        _outward(starts, steps, shape, False), _inward(starts, steps, value.shape, shape),
        lambda axes: None, outside=Constant(0, (), value.dtype),
        operands=[Dense(x) for x in starts],
    )(value)  # fmt: skip


def clamp_start(start: Array, most: int) -> Array:
    clamped = jnp.clip(start, 0, min(most, np.iinfo(start.dtype).max))
    return clamped.astype(indices.index_dtype(most + 1))


def pad(value: Value, outside: Value, config: Sequence[tuple[int, int, int]]) -> Value:
    padded = {axis for axis, each in enumerate(config) if any(each)}
    if not padded:
        return value
    starts, steps = [int(low) for low, _, _ in config], [int(gap) + 1 for _, _, gap in config]
    shape = tuple(
        int(low + high + (size - 1) * step + 1)
        for size, (low, high, _), step in zip(value.shape, config, steps, strict=True)
    )
    crops = any(min(low, high) < 0 for low, high, _ in config)
    return Renaming(
        shape, lambda array: lax.pad(array, outside.dense(), config),
        _outward(starts, steps, shape, crops), _inward(starts, steps, value.shape, shape),
        lambda axes: axes | padded, outside=outside, leading=min(padded),
        on_vectors=lambda array, n: lax.pad(array, outside.dense(), [(0, 0, 0), *config[n:]]),
    )(value)  # fmt: skip


def reverse(value: Value, axes: Sequence[int]) -> Value:
    def flip(coords: list[Array]) -> tuple[list[Array], None]:
        return [value.shape[n] - 1 - c if n in axes else c for n, c in enumerate(coords)], None

    dense = functools.partial(lax.rev, dimensions=axes)
    return Renaming(value.shape, dense, flip, flip, keeps_order=False)(value)


class Concatenation(Lazy):
    def __init__(self, parts: Sequence[Value], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        shape = tuple(indices.replaced(parts[0].shape, axis, self.starts[-1]))
        self.whole: list[Value] = []  # the dense parts that are listed, element by element
        varies = frozenset([axis]).union(*(part.varies for part in parts))
        support = self._derive_support(shape)
        super().__init__(
            shape, parts[0].dtype, parts, sample=self._sample_parts, support=support, varies=varies
        )

    def vectors_at(self, pattern: Pattern, vector_axes: Axes) -> Array | None:
        if self.axis not in vector_axes:
            return None
        parts = [vectors.at(part, pattern, vector_axes) for part in self.parts]
        return lax.concatenate(parts, 1 + vector_axes.index(self.axis))

    def outlines(self) -> list[Value] | None:
        found = [vectors.Outline.of(part) for part in self.parts if part.support]
        suited = [x for x in found if x and self.axis in x.vector_axes]
        if self.whole or len(suited) < len(found):
            return None
        return [x for each in suited for x in each.carried(range(self.ndim), self.shape)]

    def _derive_support(self, shape: Shape) -> Support | None:
        if not (sparse := [part for part in self.parts if part.support]):
            return None
        constant = sparse[0].fill.constant()
        odd = [part for part in self.parts if constant is None or part.fill.constant() != constant]
        extra = sum(part.size for part in odd)
        if constant is None or thresholds.SAMPLE_ENOUGH * extra > math.prod(shape):
            return Support.joint(concatenate([x.fill for x in self.parts], self.axis), sparse)
        self.whole = odd
        joint = Support.joint(Constant(constant, shape, self.parts[0].dtype), sparse)
        return joint.but(bound=joint.bound + extra, returns_sparse=joint.returns_sparse and not odd)

    def _build(self) -> Array:
        if self.comes_from_sparse and self.is_sparse:
            return self._scatter()
        return lax.concatenate([part.dense() for part in self.parts], self.axis)

    def _shifted(self, pattern: Pattern, by: int) -> list[Array]:
        dtype = indices.index_dtype(self.shape[self.axis])
        return [c.astype(dtype) + by if n == self.axis else c for n, c in enumerate(pattern.coords)]

    def _sample_parts(self, pattern: Pattern) -> Array:
        result = jnp.zeros(pattern.nse, self.dtype)
        for part, start in zip(self.parts, self.starts, strict=False):
            with pattern.deriving():
                coords = self._shifted(pattern, -start)
                inside = (coords[self.axis] >= 0) & (coords[self.axis] < part.shape[self.axis])
                facts = {"unique": pattern.unique, "ordered": pattern.in_order()}
                source = pattern.renamed(coords, part.shape, inside, **facts)
            result = lax.select(inside, part.at(source), result)
        return result

    def _list(self) -> Stored:
        pieces = []
        for part, start in zip(self.parts, self.starts, strict=False):
            if part in self.whole:
                pieces.append((part.every_element(), start))
            elif part.support:
                pieces.append((part.stored(), start))
        patterns = [stored.pattern for stored, _ in pieces]
        indices.check_count(sum(pattern.nse for pattern in patterns), planner().site.call)
        is_outermost = math.prod(self.shape[: self.axis]) == 1
        with inspecting(deepest(*(pattern.scope for pattern in patterns)), *self.shape):
            shifted = [self._shifted(stored.pattern, start) for stored, start in pieces]
            joined = Pattern.listing(
                [jnp.concatenate(each) for each in zip(*shifted, strict=True)], self.shape,
                jnp.concatenate([pattern.mask() for pattern in patterns]), unique=True,
                ordered=is_outermost and all(p.in_order() for p in patterns),
                cached=all(pattern.cached for pattern in patterns),
            )  # fmt: skip
        return Stored.here(joined, jnp.concatenate([stored.values for stored, _ in pieces]))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis]]
    margins = [x.constant() for x in parts if x.constant() is not None]
    inside = [x for x in parts if x.constant() is None]
    shape = indices.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    if margins and not any(x.support for x in inside) and _is_mostly_margin(tuple(shape), *inside):
        parts = [_with_every_element(x, margins[0]) if x in inside else x for x in parts]
    return parts[0] if len(parts) == 1 else Concatenation(parts, axis)
