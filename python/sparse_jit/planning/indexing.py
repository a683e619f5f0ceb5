"""Gather and scatter, as products with matrices that select.

Both are described by an `Addressing`: for each axis of the indexed array, its coordinate as a
lazy value over the gathered array or the updates. Axes that are indexed independently, as by
`ix_`, get a selection each, so the cost follows the index vectors and not their outer product.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..backend import housekeeping
from . import contraction, indices, joins, maps
from .context import planner
from .indices import Array, Shape, pick
from .pattern import Axes, Pattern
from .rearrange import reshape, window
from .spread import spread
from .values import (
    Constant,
    Deferred,
    Dense,
    Factors,
    Sparse,
    Stored,
    Support,
    Value,
    viewed,
    zeros,
)


@dataclasses.dataclass(frozen=True)
class Coordinate:
    """`start + offset`. A start whose window would not fit is clamped, or else dropped."""

    start: Value | None
    offset_axis: int | None
    most: int = 0  # the largest start that fits

    def varies(self, shape: Shape) -> frozenset[int]:
        own = (
            {self.offset_axis}
            if self.offset_axis is not None and shape[self.offset_axis] > 1
            else set()
        )
        return frozenset(own | (self.start.varies if self.start else set()))


@dataclasses.dataclass(frozen=True)
class Group:
    """Axes of the indexed array (`targets`) whose coordinates vary along the same `axes`."""

    targets: Axes
    axes: Axes


@dataclasses.dataclass(frozen=True)
class Addressing:
    shape: Shape  # of the gathered array, or of the updates
    target: Shape
    coordinates: Sequence[Coordinate]
    drops: bool

    @property
    def operands(self) -> list[Value]:
        return [each.start for each in self.coordinates if each.start]

    def resolve(self, pattern: Pattern, targets: Sequence[int]) -> tuple[list[Array], Array | None]:
        """Where the entries of `pattern` point along `targets`, and which of them are in range."""
        coords, inside = [], None
        for target in targets:
            each = self.coordinates[target]
            coord = jnp.zeros(pattern.nse, indices.index_dtype(self.target[target]))
            if each.start is not None:
                start = each.start.at(pattern)
                clamped = jnp.clip(start, 0, min(each.most, np.iinfo(start.dtype).max))
                inside = indices.both(inside, clamped == start if self.drops else None)
                coord = clamped.astype(coord.dtype)
            coords.append(
                coord if each.offset_axis is None else coord + pattern.coords[each.offset_axis]
            )
        return coords, inside

    def deriving(self, pattern: Pattern) -> Any:
        return pattern.deriving(*(x.scope for x in self.operands), shape=self.target)

    def pointed_at(self, pattern: Pattern) -> tuple[Pattern, Array | None]:
        with self.deriving(pattern):
            coords, inside = self.resolve(pattern, range(len(self.target)))
            return pattern.renamed(coords, self.target, inside, unique=False, lasting=False), inside

    @functools.cached_property
    def passed_through(self) -> dict[int, int]:
        """The target axes that are taken whole, each with its axis here."""
        found: dict[int, int] = {}
        for target, each in enumerate(self.coordinates):
            axis = each.offset_axis
            if axis is not None and each.start is None and self.shape[axis] == self.target[target]:
                elsewhere = any(
                    axis in x.varies(self.shape) for x in self.coordinates if x is not each
                )
                found |= {} if elsewhere else {target: axis}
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
        """Those along which it points at the same places again."""
        used = [list(self.passed_through.values()), *(group.axes for group in self.groups)]
        return indices.others(len(self.shape), *used)

    def selection(self, group: Group) -> Pattern:
        """Over `group.axes` and then `group.targets`: one entry for each index that is in range."""
        grid = Pattern.full([size if n in group.axes else 1 for n, size in enumerate(self.shape)])
        with self.deriving(grid):
            coords, inside = self.resolve(
                grid.renamed(grid.coords, self.shape, unique=False), group.targets
            )
            shape = pick(self.shape, group.axes) + pick(self.target, group.targets)
            return grid.renamed(
                [*pick(grid.coords, group.axes), *coords],
                shape,
                inside,
                ordered=True,
                lasting=False,
            )

    def through_selections(self, value: Value) -> Value:
        """The gather of `value`, with each group's targets contracted away."""
        rank = len(self.shape)
        target_labels = tuple(self.passed_through.get(n, rank + n) for n in range(len(self.target)))
        labels, every = target_labels, (*range(rank), *target_labels)
        result = maps.convert(value, np.dtype(np.int32)) if value.dtype == bool else value
        for group in self.groups:
            pattern = self.selection(group)
            with planner().within(pattern.scope):
                ones = Sparse(
                    Stored.here(pattern, jnp.ones(pattern.nse, result.dtype)), ["selection"]
                )
            own = group.axes + pick(target_labels, group.targets)
            after = tuple(n for n in dict.fromkeys(every) if (n in own) != (n in labels))
            result = contraction.contract(Factors(ones, own, result, labels, after), result.dtype)
            if result.support:  # so that it stays sparse, however small
                result = viewed(result, dataclasses.replace(result.support, natural=True))
            labels = after
        return spread(maps.convert(result, value.dtype), labels, self.shape)


def _last_for_each(pattern: Pattern, axes: Sequence[int]) -> Pattern:
    form = pattern.project(axes).canonical()
    if form.group is None:
        return pattern
    with pattern.deriving():
        numbers = indices.count_up(pattern.nse)
        last = jnp.zeros_like(numbers).at[form.group].max(numbers, mode="drop")
        return pattern.selected(indices.take(last, form.group) == numbers)


def gather(
    value: Value, addressing: Addressing, outside: object, build: Callable[[], Array]
) -> Value:
    """`outside` stands where an index is dropped."""
    shape, operands = addressing.shape, [value, *addressing.operands]
    filler = Constant(outside if addressing.drops else 0, shape, value.dtype)

    def sample(pattern: Pattern) -> Array:
        source, inside = addressing.pointed_at(pattern)
        return indices.masked(value.at(source), inside, filler.constant())

    if not value.comes_from_sparse or not value.is_sparse:
        return Deferred(shape, value.dtype, operands, build=build, sample=sample, picks_from=value)
    assert value.support is not None
    if not addressing.groups:
        return addressing.through_selections(value)
    if not value.has_zero_fill:
        return _gather_with_fill(value, addressing, outside, sample)
    if len(addressing.groups) == 1 and not addressing.passed_through:
        return _points(value, addressing, filler, sample)

    selected = addressing.through_selections(value)

    def in_range() -> Value:
        masks = [
            _reached(addressing.selection(g), g.axes, shape, range(len(g.axes)))
            for g in addressing.groups
        ]
        return functools.reduce(maps.multiply, masks)

    if selected.support is None:
        return maps.where(in_range(), selected, filler)
    support = dataclasses.replace(
        selected.support, natural=value.support.natural, sources=value.support.sources
    )
    if filler.is_zero:
        return Deferred(
            shape, value.dtype, operands, build=_builder(selected), sample=sample,
            entries=selected.stored, factors=selected.factors, support=support,
        )  # fmt: skip

    def entries() -> Stored:
        stored = selected.stored()
        return Stored.here(stored.pattern, _unless_dropped(stored.values, addressing))

    return Deferred(
        shape, value.dtype, operands, sample=sample, entries=entries, support=support,
        build=lambda: lax.select(in_range().dense(), _builder(selected)(), filler.dense()),
    )  # fmt: skip


def _builder(selected: Value) -> Callable[[], Array]:
    """Goes by the entries, since the dense forms of a product may make its factors dense."""
    return Deferred(
        selected.shape,
        selected.dtype,
        [selected],
        entries=selected.stored,
        support=selected.support,
    ).dense


def _unless_dropped(values: Array, addressing: Addressing) -> Array:
    message = (
        f"sparse_jit: {planner().site} has an index out of range, where the dense program gives "
        "its fill value, and a sparse array cannot. Pass mode='clip' or fill_value=0."
    )
    selections = [addressing.selection(group) for group in addressing.groups]
    dropped = functools.reduce(lax.add, (each.nse - each.count() for each in selections))
    return lax.select(
        housekeeping.require(dropped, 0, message) == 0, values, jnp.zeros_like(values)
    )


def _points(
    value: Value, addressing: Addressing, filler: Value, sample: Callable[[Pattern], Array]
) -> Value:
    assert value.support is not None

    def entries() -> Stored:
        grid, stored = Pattern.full(addressing.shape), value.stored()
        source, inside = addressing.pointed_at(grid)
        found = joins.locate(source, stored.pattern)
        values = indices.masked(indices.take(stored.values, found), inside, filler.constant())
        with source.deriving(stored.pattern.scope):
            keep = found >= 0 if inside is None or filler.is_zero else (found >= 0) | ~inside
            return dataclasses.replace(
                Stored.here(grid.selected(keep, lasting=False), values), scope=result.scope
            )

    def build() -> Array:
        return result.at(Pattern.full(addressing.shape)).reshape(addressing.shape)

    # One value for each index is no more than the indices take, so building it needs no note.
    size = math.prod(addressing.shape)
    support = dataclasses.replace(
        value.support, fill=zeros(addressing.shape, value.dtype), bound=size, expected=size
    )
    result = Deferred(
        addressing.shape, value.dtype, [value, *addressing.operands], build=build, sample=sample,
        entries=entries, support=support,
    )  # fmt: skip
    return result


def _gather_with_fill(
    value: Value, addressing: Addressing, outside: object, sample: Callable[[Pattern], Array]
) -> Value:
    assert value.support is not None
    stored, shape = value.stored(), addressing.shape
    masks = Sparse(
        Stored.here(stored.pattern, jnp.ones(stored.pattern.nse, bool)), value.support.sources
    )

    def everywhere(of: Value) -> Value:
        result: Value = gather(
            of, addressing, outside, lambda: result.at(Pattern.full(shape)).reshape(shape)
        )
        return result

    constant = value.fill.constant()
    is_plain = constant is not None and not addressing.drops
    fill = Constant(constant, shape, value.dtype) if is_plain else everywhere(value.fill)
    values = Sparse(stored, value.support.sources)
    unreachable = functools.partial(jnp.zeros, shape)
    picked = [gather(x, addressing, 0, unreachable) for x in (masks, values)]
    return maps.where(picked[0], picked[1], fill)


def _reached(selection: Pattern, axes: Axes, shape: Shape, own: Sequence[int]) -> Value:
    """A mask over `shape`: whether `selection` has an entry at the coordinates along `axes`."""
    with planner().within(selection.scope):
        marks = Stored.here(selection.project(own), jnp.ones(selection.nse, bool))
        mask: Value = Sparse(marks, ["selection"])
        if marks.pattern.is_modest(mask.size):
            where = indices.masked(marks.pattern.key(range(mask.ndim)), selection.valid, mask.size)
            mask = Dense(
                indices.place(marks.values, where, mask.size).reshape(mask.shape), given=True
            )
    return spread(viewed(mask, None), axes, shape)


def _scattered(updates: Value, addressing: Addressing, last_wins: bool) -> Value:
    """Zero, but for the updates."""
    if updates.is_zero:
        return zeros(addressing.target, updates.dtype)
    if unused := addressing.unused_axes:
        shape = [1 if n in unused else size for n, size in enumerate(updates.shape)]
        starts = [size - 1 if n in unused else 0 for n, size in enumerate(updates.shape)]
        once = (
            window(updates, starts, shape, [1] * updates.ndim)
            if last_wins
            else contraction.total(updates, unused)
        )
        addressing = dataclasses.replace(
            addressing,
            shape=tuple(shape),
            coordinates=[
                dataclasses.replace(
                    x, start=x.start and window(x.start, starts, shape, [1] * updates.ndim)
                )
                for x in addressing.coordinates
            ],
        )
        updates = reshape(once, shape)
    is_sparse = updates.is_sparse and updates.has_zero_fill

    def summands() -> Stored:
        stored = (
            updates.summands()
            if is_sparse
            else Stored.here(Pattern.full(updates.shape), updates.dense().reshape(-1))
        )
        pattern = stored.pattern
        for group in addressing.groups if last_wins else ():
            winners = addressing.selection(group)
            winners = _last_for_each(winners, range(len(group.axes), len(winners.shape)))
            with pattern.deriving(winners.scope):
                pattern = pattern.selected(
                    indices.take(winners.mask(), pattern.key(group.axes)), lasting=False
                )
        return stored.moved(addressing.pointed_at(pattern)[0])

    def sample(pattern: Pattern) -> Array | None:
        if is_sparse or not updates.is_large or updates.is_built or not addressing.passed_through:
            return result._look_up(pattern)
        return _pulled(updates, addressing, pattern, last_wins)

    given = updates.support if is_sparse and updates.support else Support(updates, updates.size)
    support = dataclasses.replace(given, fill=zeros(addressing.target, updates.dtype), natural=True)
    result = Deferred(
        addressing.target, updates.dtype, [updates, *addressing.operands], summands=summands,
        sample=sample, support=support,
    )  # fmt: skip
    return result


def _pulled(updates: Value, addressing: Addressing, pattern: Pattern, last_wins: bool) -> Array:
    """A sample of lazy updates, which are evaluated only where they land on `pattern`."""
    marks = Sparse(Stored.here(pattern, jnp.ones(pattern.nse, bool)), ["selection"])
    landing = gather(marks, addressing, 0, functools.partial(jnp.zeros, addressing.shape))
    needed = landing.stored().pattern
    sparse = Sparse(Stored.here(needed, updates.at(needed)), ["selection"])
    return _scattered(sparse, addressing, last_wins).at(pattern)


def scatter(value: Value, updates: Value, addressing: Addressing, *, adds: bool) -> Value:
    if not adds:
        hit: Value = Constant(True, addressing.target, np.dtype(bool))
        for group in addressing.groups:
            selection = addressing.selection(group)
            own = range(len(group.axes), len(selection.shape))
            hit = maps.multiply(hit, _reached(selection, group.targets, addressing.target, own))
        value = maps.where(hit, zeros(value.shape, value.dtype), value)
    new = _scattered(updates, addressing, last_wins=not adds)
    return value if new.is_zero else maps.add(value, new)
