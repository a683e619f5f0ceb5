"""A vector for each entry: a sample at a pattern that keeps some dense axes, its *lanes*.

`mlp(h[:, None] - h[None])` under an adjacency is then what a list of edges would make of it: rows
gathered into an array of entries by features, and ordinary operations on that.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..state import Array, Shape, indices, planner
from ..state.indices import pick
from . import terms
from .broadcasts import Broadcast, broadcast
from .kinds import View
from .maps import Map
from .value import Value, union_of


class Outline(NamedTuple):
    """Of a sparse value that repeats one pattern along its lanes."""

    drivers: list[Value]  # of length one along those
    lanes: Axes

    @classmethod
    def of(cls, value: Value) -> Outline | None:
        """None unless it has lanes, after all its other axes."""
        if value.support is None or value.ndim < 3:
            return None
        drivers = terms.drivers(value, {})
        last = max((axis for driver in drivers for axis in driver.varies), default=value.ndim)
        lanes = tuple(range(last + 1, value.ndim))
        if math.prod(pick(value.shape, lanes)) >= thresholds.LEAST_VECTOR:
            with contextlib.suppress(terms.Unsuitable):
                return cls([terms.narrowed(driver, lanes) for driver in drivers], lanes)
        return None

    @property
    def pattern(self) -> Pattern:
        return union_of(self.drivers)

    def carried(self, axes: Sequence[int | None], shape: Sequence[int]) -> list[Value]:
        """For a value of that shape, in which its own axes are `axes`."""
        return [broadcast(driver, axes, shape) for driver in self.drivers]


def at(value: Value, pattern: Pattern, lanes: Axes) -> Array:
    """`[entries, *lanes]`. The pattern has the value's rank, and length one along the lanes."""

    def compute() -> Array:
        with planner().within(site=value.site):
            found = _computed(value, pattern, lanes)
        return jnp.broadcast_to(found, (pattern.nse, *pick(value.shape, lanes)))

    return planner().memo.once(("vectors", value, pattern, lanes, planner().scope), compute)


def _computed(value: Value, pattern: Pattern, lanes: Axes) -> Array:
    across = sorted(value.varies.difference(lanes))
    if value.varies.isdisjoint(lanes):
        with contextlib.suppress(terms.Unsuitable):
            return terms.narrowed(value, lanes).at(pattern).reshape(-1, *[1] * len(lanes))
    if isinstance(value, Broadcast):
        own = {axis: n for n, axis in enumerate(value.axes) if axis in lanes}
        inner = at(value.operand, pattern.project(value.axes), tuple(own.values()))
        inner = inner.transpose(0, *(1 + list(own).index(axis) for axis in sorted(own)))
        return lax.expand_dims(inner, [1 + n for n, axis in enumerate(lanes) if axis not in own])
    has_few_rows = pattern.extent(across) <= pattern.likely and not value.is_sparse
    if has_few_rows or (value.is_built and not value.comes_from_sparse):
        array = value.compact().transpose(*indices.others(value.ndim, lanes), *lanes)
        rows = array.reshape(-1, *array.shape[value.ndim - len(lanes) :])
        return indices.take(rows, pattern.key(across)) if across else rows
    if isinstance(value, Map):
        return value.op(*(at(operand, pattern, lanes) for operand in value.operands))
    if isinstance(value, View):
        return at(value.inner, pattern, lanes)
    if (own_way := value.vectors_at(pattern, lanes)) is not None:
        return own_way
    return value.at(spread(pattern, lanes, value.shape)).reshape(-1, *pick(value.shape, lanes))


def spread(pattern: Pattern, lanes: Axes, shape: Shape) -> Pattern:
    """With an entry for each element of each vector."""
    grid = pattern.nse, math.prod(pick(shape, lanes))
    indices.check_count(math.prod(grid), planner().site.call)

    def derive() -> Pattern:
        along = dict(zip(lanes, Pattern.full(pick(shape, lanes)).coords, strict=True))
        coords = [along.get(n, coord[:, None]) for n, coord in enumerate(pattern.coords)]
        is_last = all(size == 1 for size in pattern.shape[min(lanes, default=len(shape)) :])
        facts = {"unique": pattern.unique, "cached": pattern.cached}
        facts |= dict.fromkeys(
            ["ordered", "packed"], is_last and pattern.unique and pattern.in_order()
        )
        return Pattern.of_grid(grid, coords, shape, pattern.mask()[:, None], **facts)

    return pattern.entries.once(("with lanes", pattern.axes, lanes, shape), derive)


def listed(value: Value, outlines: Sequence[Value]) -> Stored:
    """Its entries one by one, for a use that knows nothing of vectors."""
    lanes = indices.others(value.ndim, *(x.varies for x in outlines))
    pattern = union_of([terms.narrowed(x, lanes) for x in outlines])
    return Stored.here(spread(pattern, lanes, value.shape), at(value, pattern, lanes).ravel())
