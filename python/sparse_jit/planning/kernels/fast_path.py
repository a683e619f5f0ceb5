"""Most matrices are well formed, and finding that out costs far less than making them so.

A product with a pattern that serves one call only is planned twice, and chosen at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from ...backend import index_ops, targets
from ..costs import thresholds
from ..patterns import Axes, Matrix, Pattern
from ..patterns.pattern import Entries, RawIndices
from ..state import Array, branch, inspecting, planner, remarks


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
    shape: Any = entries.extents
    passed, *csr = entries.once("well formed", lambda: _check(entries, given))
    spare = sorts and entries.once("spare rows", lambda: _sorted_unless(passed, entries, given))

    @branch
    def as_given() -> Array:
        with inspecting(planner().scope):
            own = Pattern.of_matrix(Matrix(shape, *csr), is_canonical=False)
        return use(Pattern(own.entries, pattern.axes))

    @branch
    def converted() -> Array:
        own = given.decode(planner().scope).entries
        if spare:
            Pattern.of(own).adopt(Matrix(shape, *spare))
        return use(Pattern(own, pattern.axes))

    return lax.cond(passed, as_given, converted)


def _check(entries: Entries, given: RawIndices) -> list[Any]:
    passed, *buffers = index_ops.well_formed(given.buffers, *entries.extents)
    text = f"{entries.nse:,} entries checked, and converted only if out of range or order"
    return [remarks.conversion(passed, text), *buffers]


def _sorted_unless(passed: Array, entries: Entries, given: RawIndices) -> list[Any]:
    """Positions, coordinates and order, for all products to share. Blank if it `passed`."""

    @branch
    def sort() -> list[Any]:
        matrix = Pattern.of(given.decode(planner().scope).entries).matrix([0], [1])
        return [*matrix.csr, matrix.entries()]

    lengths = entries.extents[0] + 1, entries.nse, entries.nse
    return lax.cond(passed, lambda: index_ops.blank([((n,), np.int32) for n in lengths]), sort)
