"""A fast path for matrices that turn out to be well formed.

Most matrices are well formed, and checking that costs far less than converting them. So a product
with a pattern that serves only one call is planned twice, and a check chooses at run time.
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
    """Return `use(pattern)`, on the buffers as given if they pass a check at run time.

    `use` reads the pattern as a matrix of `rows` and `columns`. `sorts` says that it needs
    compressed rows.
    """
    entries, given = pattern.entries, pattern.entries.given
    transposed = pattern.is_transposed(rows, columns)
    is_suited = transposed is not None and not (sorts and transposed)
    # The conversions of an outer scope are made there, once.
    is_here = pattern.scope is planner().scope
    is_suited &= not targets.current().is_portable  # Portable sorts check the order themselves.
    if given is None or not is_suited or not is_here or entries.nse < thresholds.LEAST_CHECKED:
        return use(pattern)
    shape: Any = entries.extents
    passed, *csr = entries.once("well formed", lambda: _check(entries, given))
    spare = sorts and entries.once("spare rows", lambda: _sorted_unless(passed, entries, given))

    @branch
    def as_given() -> Array:
        with inspecting(planner().scope):
            unconverted = Pattern.of_matrix(Matrix(shape, *csr), is_canonical=False)
        return use(Pattern(unconverted.entries, pattern.axes))

    @branch
    def converted() -> Array:
        decoded = given.decode(planner().scope).entries
        if spare:
            Pattern.of(decoded).adopt(Matrix(shape, *spare))
        return use(Pattern(decoded, pattern.axes))

    return lax.cond(passed, as_given, converted)


def _check(entries: Entries, given: RawIndices) -> list[Any]:
    passed, *buffers = index_ops.well_formed(given.buffers, *entries.extents)
    text = f"{entries.nse:,} entries checked, and converted only if out of range or order"
    return [remarks.conversion(passed, text), *buffers]


def _sorted_unless(passed: Array, entries: Entries, given: RawIndices) -> list[Any]:
    """Sort the entries into positions, coordinates and an order, which all products share.

    The buffers are blank if the check has `passed`.
    """

    @branch
    def sort() -> list[Any]:
        matrix = Pattern.of(given.decode(planner().scope).entries).matrix([0], [1])
        return [*matrix.csr, matrix.entries()]

    lengths = entries.extents[0] + 1, entries.nse, entries.nse
    return lax.cond(passed, lambda: index_ops.blank([((n,), np.int32) for n in lengths]), sort)
