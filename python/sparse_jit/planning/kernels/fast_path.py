"""Most matrices are well formed, and finding that out costs far less than making them so.

A product with a pattern that serves one call only is planned twice, and chosen at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax import lax

from ...backend import index_ops, targets
from ..costs import thresholds
from ..patterns import Axes, Matrix, Pattern
from ..patterns.pattern import Entries, RawIndices
from ..state import Array, indices, inspecting, planner, remarks

T = TypeVar("T")


def checked(
    pattern: Pattern, rows: Axes, columns: Axes, use: Callable[[Pattern], Array], *, sorts: bool
) -> Array:
    """`use(pattern)`, where that sees it as a matrix, and needs compressed rows if it `sorts`."""
    entries, given = pattern.entries, pattern.entries.given
    transposed = pattern.is_transposed(rows, columns)
    is_suited = transposed is not None and not (sorts and transposed)
    # The conversions of an outer scope are made there, once.
    is_here = pattern.scope is planner().scope
    is_suited &= not targets.current().is_portable  # whose sorts look for order by themselves
    if given is None or not is_suited or not is_here or entries.nse < thresholds.LEAST_CHECKED:
        return use(pattern)
    height, width = entries.extents
    passed, positions, coordinates = entries.once("well formed", lambda: _check(entries, given))
    spare = sorts and entries.once("spare rows", lambda: _sorted_unless(passed, entries, given))

    def as_given() -> Array:
        with inspecting(planner().scope):
            matrix = Matrix((height, width), positions, coordinates)
            own = Pattern.of_matrix(matrix, is_canonical=False)
        return use(Pattern(own.entries, pattern.axes))

    def converted() -> Array:
        own = given.decode(planner().scope).entries
        if spare:
            sorted_positions, sorted_coordinates, order = spare
            matrix = Matrix((height, width), sorted_positions, sorted_coordinates, order)
            Pattern.of(own).adopt(matrix)
        return use(Pattern(own, pattern.axes))

    return _either(passed, as_given, converted)


def _check(entries: Entries, given: RawIndices) -> list[Array]:
    passed, *buffers = index_ops.well_formed(given.buffers, *entries.extents)
    text = f"{entries.nse:,} entries checked, and converted only if out of range or order"
    return [remarks.conversion(passed, text), *buffers]


def _either(passed: Array, *branches: Callable[[], T]) -> T:
    def nested(branch: Callable[[], T]) -> T:
        with planner().nested(is_loop=False):
            return branch()

    result: T = lax.cond(passed, *(functools.partial(nested, branch) for branch in branches))
    return result


def _sorted_unless(passed: Array, entries: Entries, given: RawIndices) -> list[Array]:
    """Positions, coordinates and order, for all products to share. Blank if it `passed`."""

    def sort() -> list[Array]:
        matrix = Pattern.of(given.decode(planner().scope).entries).matrix([0], [1])
        order = indices.count_up(matrix.nse) if matrix.order is None else matrix.order
        return [matrix.positions, matrix.coordinates, order]

    lengths = entries.extents[0] + 1, entries.nse, entries.nse
    return _either(passed, lambda: index_ops.blank([((n,), np.int32) for n in lengths]), sort)
