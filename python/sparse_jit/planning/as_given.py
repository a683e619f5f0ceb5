"""Most matrices are well formed, and finding that out costs far less than making them so.

A product with a pattern that serves one call only is planned twice, and chosen at run time.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import lax

from ..backend import housekeeping
from . import indices, notes
from .context import inspecting, planner
from .indices import Array
from .layouts import SparseSide
from .pattern import Entries, Given, Matrix, Pattern
from .stored import Stored

T = TypeVar("T")

_WORTH_CHECKING = 1 << 15  # entries


def checked(side: SparseSide, use: Callable[[SparseSide], Array], *, any_order: bool) -> Array:
    """`use(side)`. With `any_order`, that sorts nothing, whichever way the entries are stored."""
    pattern, entries, values = side.pattern, side.pattern.entries, side.stored.values
    axes = indices.pick(pattern.axes, side.rows), indices.pick(pattern.axes, side.columns)
    is_suited = axes == ((0,), (1,)) or (any_order and axes == ((1,), (0,)))
    # The conversions of an outer scope are made there, once.
    is_here = pattern.scope is planner().scope
    if (
        not (given := entries.given)
        or not is_suited
        or not is_here
        or entries.nse < _WORTH_CHECKING
    ):
        return use(side)
    passed, *buffers = entries.once("well formed", lambda: _check(entries, given))

    def on(own: Pattern, values: Array) -> Array:
        stored = Stored.here(Pattern(own.entries, pattern.axes), values)
        return use(dataclasses.replace(side, stored=stored))

    def as_given() -> Array:
        return on(_listed(entries, buffers), values)

    if any_order:
        return _either(passed, as_given, lambda: on(given.decode(planner().scope), values))
    *rows, order = entries.once("sorted if need be", lambda: _sorted_unless(passed, entries, given))
    return _either(
        passed, as_given, lambda: on(_listed(entries, rows), housekeeping.take(values, order))
    )


def _check(entries: Entries, given: Given) -> list[Array]:
    passed, *buffers = housekeeping.well_formed(given.buffers, *entries.extents)
    text = f"{entries.nse:,} entries checked, and converted only if out of range or order"
    return [notes.conversion(passed, text), *buffers]


def _either(passed: Array, *branches: Callable[[], T]) -> T:
    def nested(branch: Callable[[], T]) -> T:
        with planner().nested(is_loop=False):
            return branch()

    result: T = lax.cond(passed, *(functools.partial(nested, branch) for branch in branches))
    return result


def _listed(entries: Entries, rows: Sequence[Array]) -> Pattern:
    height, width = entries.extents
    with inspecting(planner().scope):
        return Pattern.of_matrix(Matrix((height, width), rows[0], rows[1]), is_canonical=False)


def _sorted_unless(passed: Array, entries: Entries, given: Given) -> list[Array]:
    """Positions, coordinates and order, for all products to share. Blank if it `passed`."""

    def sort() -> list[Array]:
        matrix = Pattern.of(given.decode(planner().scope).entries).matrix([0], [1])
        order = indices.count_up(matrix.nse) if matrix.order is None else matrix.order
        return [matrix.positions, matrix.coordinates, order]

    lengths = entries.extents[0] + 1, entries.nse, entries.nse
    return _either(passed, lambda: housekeeping.blank([((n,), np.int32) for n in lengths]), sort)
