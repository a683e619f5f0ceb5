"""Where a gather reads or a scatter writes.

The *target* is the indexed array. For each axis of the target, an `Addressing` has the coordinate
as a lazy value over the gathered array or the updates. A *selection* is a pattern with one entry
for each index, which pairs the place of the index with the place that it points at. Axes that are
indexed independently, as by `ix_`, get a selection each, so the cost follows the index vectors and
not their outer product.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..products import contraction
from ..products.tables import touches_few_rows
from ..state import Array, Shape, indices, planner
from ..state.indices import pick
from ..values import Constant, Dense, Factors, Sparse, Value, View, broadcast, known, maps


class Coordinate(NamedTuple):
    """The coordinate `start + offset`. A start whose window would not fit is clamped or dropped."""

    start: Value | None
    offset_axis: int | None
    most: int = 0  # the largest start that fits

    def varies(self, shape: Shape) -> frozenset[int]:
        offset_axes = [n for n in [self.offset_axis] if n is not None and shape[n] > 1]
        return frozenset(offset_axes).union(self.start.varies if self.start else ())


class Group(NamedTuple):
    """Axes of the indexed array (`targets`) whose coordinates vary along the same `axes`."""

    targets: Axes
    axes: Axes


@dataclasses.dataclass(frozen=True)
class Addressing:
    shape: Shape  # the shape of the gathered array, or of the updates
    target: Shape
    coordinates: Sequence[Coordinate]
    drops: bool

    @property
    def operands(self) -> list[Value]:
        return [each.start for each in self.coordinates if each.start]

    @property
    def varies(self) -> frozenset[int]:
        return frozenset().union(*(each.varies(self.shape) for each in self.coordinates))

    @property
    def has_sparse_starts(self) -> bool:
        return any(start.is_sparse for start in self.operands)

    @property
    def layer(self) -> Value | None:
        """Return the sparse indices that pick one of a few layers at each position, or None.

        `jnp.choose` indexes in this way.
        """
        first, *rest = self.coordinates
        is_short = self.target[0] <= thresholds.SHORT_AXIS and self.target[1:] == self.shape
        if not (is_short and first.start and first.start.is_sparse and first.offset_axis is None):
            return None
        is_aligned = all(
            known.is_iota(x.start, n) and x.offset_axis is None if x.start else x.offset_axis == n
            for n, x in enumerate(rest)
        )
        ends = (Constant(end, (), first.start.dtype) for end in (0, first.most))
        clamped = maps.binary(lax.min, maps.binary(lax.max, first.start, next(ends)), next(ends))
        return (first.start if self.drops else clamped) if is_aligned else None

    def with_starts(self, change: Callable[[Value], Value], shape: Shape = ()) -> Addressing:
        changed = [x._replace(start=x.start and change(x.start)) for x in self.coordinates]
        return dataclasses.replace(self, shape=shape or self.shape, coordinates=changed)

    def resolve(self, pattern: Pattern, targets: Sequence[int]) -> tuple[list[Array], Array | None]:
        """Return where the entries of `pattern` point along `targets`, and which are in range."""
        coords, inside = [], None
        for target in targets:
            each = self.coordinates[target]
            coord = jnp.zeros(pattern.nse, indices.index_dtype(self.target[target]))
            if each.start is not None:
                start = each.start.at(pattern)
                clamped = jnp.clip(start, 0, min(each.most, np.iinfo(start.dtype).max))
                inside = indices.both(inside, clamped == start if self.drops else None)
                coord = clamped.astype(coord.dtype)
            offset = each.offset_axis
            coords.append(coord if offset is None else coord + pattern.coords[offset])
        return coords, inside

    def deriving(self, pattern: Pattern) -> Any:
        return pattern.deriving(*(x.scope for x in self.operands), shape=self.target)

    def _keeps(self, pattern: Pattern) -> bool:
        """Tell whether a pattern that is derived from `pattern` is the same on each call."""
        return pattern.cached and all(start.from_constants for start in self.operands)

    def pointed_at(self, pattern: Pattern) -> tuple[Pattern, Array | None]:
        with self.deriving(pattern):
            coords, inside = self.resolve(pattern, range(len(self.target)))
            return pattern.renamed(coords, self.target, inside, cached=self._keeps(pattern)), inside

    @functools.cached_property
    def passed_through(self) -> dict[int, int]:
        """Map each target axis that is taken whole to the matching axis of `shape`."""
        found: dict[int, int] = {}
        for target, each in enumerate(self.coordinates):
            axis = each.offset_axis
            if axis is not None and each.start is None and self.shape[axis] == self.target[target]:
                others = (x.varies(self.shape) for x in self.coordinates if x is not each)
                found |= {} if any(axis in varies for varies in others) else {target: axis}
        return found

    @functools.cached_property
    def groups(self) -> list[Group]:
        merged: list[tuple[set[int], set[int]]] = []
        for target, each in enumerate(self.coordinates):
            if target in self.passed_through:
                continue
            targets, axes = {target}, set(each.varies(self.shape))
            for group in [g for g in merged if g[1] & axes or not g[1] | axes]:
                merged.remove(group)
                targets, axes = targets | group[0], axes | group[1]
            merged.append((targets, axes))
        return [Group(tuple(sorted(targets)), tuple(sorted(axes))) for targets, axes in merged]

    @property
    def unused_axes(self) -> Axes:
        """Return the axes of `shape` along which the same places are addressed again."""
        used = [list(self.passed_through.values()), *(group.axes for group in self.groups)]
        return indices.others(len(self.shape), *used)

    @property
    def diagonal_axes(self) -> Axes | None:
        """Return the axis of `shape` for each target axis, if a whole main diagonal is indexed."""
        starts = {n: x.start for n, x in enumerate(self.coordinates) if x.start}
        axes = {min(start.varies, default=-1) for start in starts.values()}
        if len(starts) != 2 or len(axes) != 1 or (axis := axes.pop()) < 0:
            return None
        found = dict.fromkeys(starts, axis) | self.passed_through
        if (
            len(found) < len(self.target)
            or pick(self.shape, pick(found, sorted(found))) != self.target
        ):
            return None
        is_whole = all(known.is_iota(start, axis) for start in starts.values())
        return pick(found, sorted(found)) if is_whole and not self.unused_axes else None

    def selection(self, group: Group) -> Pattern:
        """Return a pattern with one entry for each index of `group` that is in range.

        The pattern's axes are `group.axes`, and then `group.targets`.
        """
        grid = Pattern.full([size if n in group.axes else 1 for n, size in enumerate(self.shape)])
        with self.deriving(grid):
            coords, inside = self.resolve(grid.renamed(grid.coords, self.shape), group.targets)
            shape = pick(self.shape, group.axes) + pick(self.target, group.targets)
            coords = [*pick(grid.coords, group.axes), *coords]
            return grid.renamed(
                coords, shape, inside, unique=True, ordered=True, cached=self._keeps(grid)
            )

    def _ones(self, group: Group, dtype: Any) -> Value:
        pattern = self.selection(group)
        with planner().within(pattern.scope):
            return Sparse(Stored.ones(pattern, dtype))

    @property
    def _target_labels(self) -> Axes:
        """Return the labels of the target's axes. The axes of `shape` are labelled by number."""
        rank = len(self.shape)
        return tuple(self.passed_through.get(n, rank + n) for n in range(len(self.target)))

    def as_product(self, value: Value, *, scatters: bool) -> Factors | None:
        """Return the gather or scatter as a product, if it picks whole matrices many times over.

        The weights of a mixture of experts are picked in this way.
        """
        is_repeated = math.prod(self.shape) > thresholds.REASSOCIATION_GAIN * math.prod(self.target)
        if len(self.groups) != 1 or len(self.passed_through) < 2 or self.unused_axes:
            return None
        if not is_repeated or value.dtype.kind not in "fc":
            return None
        target, (group,) = self._target_labels, self.groups
        source, result = (tuple(range(len(self.shape))), target)[:: 1 if scatters else -1]
        selection_labels = group.axes + pick(target, group.targets)
        return Factors(self._ones(group, value.dtype), selection_labels, value, source, result)

    @property
    def picks_few_rows(self) -> bool:
        """Tell whether the indices pick whole rows of a table that has far more rows."""
        length = math.prod(pick(self.target, list(self.passed_through)))
        is_table = len(self.groups) == 1 and not self.unused_axes
        return is_table and touches_few_rows(
            math.prod(self.shape) // length, math.prod(self.target) // length, length
        )

    def from_selections(self, updates: Value) -> Value:
        """Scatter and add `updates`, as one product for each group.

        There must be no `unused_axes`.
        """
        labels, every = (
            tuple(range(len(self.shape))),
            (*self._target_labels, *range(len(self.shape))),
        )
        for group in self.groups:
            selection_labels = group.axes + pick(self._target_labels, group.targets)
            after = tuple(
                n for n in dict.fromkeys(every) if (n in selection_labels) != (n in labels)
            )
            factors = Factors(
                self._ones(group, updates.dtype), selection_labels, updates, labels, after
            )
            updates, labels = contraction.contract(factors, updates.dtype), after
        return updates

    def through_selections(self, value: Value) -> Value:
        """Gather from `value`, by contracting each group's targets with that group's selection."""
        labels, every = self._target_labels, (*range(len(self.shape)), *self._target_labels)
        result = maps.convert(value, np.dtype(np.int32)) if value.dtype == bool else value
        for group in self.groups:
            ones = self._ones(group, result.dtype)
            selection_labels = group.axes + pick(self._target_labels, group.targets)
            after = tuple(
                n for n in dict.fromkeys(every) if (n in selection_labels) != (n in labels)
            )
            result = contraction.contract(
                Factors(ones, selection_labels, result, labels, after), result.dtype
            )
            if result.support:  # The result must stay sparse, however small it is.
                result = View(result, result.support.but(returns_sparse=True))
            labels = after
        return broadcast(maps.convert(result, value.dtype), labels, self.shape)


def reached(selection: Pattern, axes: Axes, shape: Shape, selection_axes: Sequence[int]) -> Value:
    """Return a mask over `shape` that is true where `selection` has an entry.

    The `selection_axes` of the selection correspond to the `axes` of the mask.
    """
    with planner().within(selection.scope):
        marks = Stored.ones(selection.project(selection_axes), bool)
        mask: Value = Sparse(marks)
        if marks.pattern.affords_dense(mask.size):
            where = indices.masked(marks.pattern.key(range(mask.ndim)), selection.valid, mask.size)
            flat = indices.place(marks.values, where, mask.size)
            mask = Dense(flat.reshape(mask.shape), given=True)
    return broadcast(View(mask, None), axes, shape)
