"""Where a matrix that follows from positions differs from one constant, as a band mask does.

The matrix is cut into square cells. Interval arithmetic shows most of them to be constant, and the
others are cut again. So the time follows the length of the mask's edges, and any formula will do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..costs import thresholds
from . import known, terms
from .broadcasts import Broadcast, broadcast
from .kinds import Lazy
from .value import Value

Numbers = np.ndarray[Any, Any]
Range = tuple[Any, Any]  # the least and the most in each cell; NaN where nothing is known
Sides = tuple[int | None, int | None]  # the axes of a value that the rows and the columns lie along


class Mask(Lazy):
    """A positional `formula`, with the support that was found for it."""

    formula: Value


def formula_of(value: Value) -> Value:
    if isinstance(value, Broadcast) and isinstance(value.operand, Mask):
        return broadcast(value.operand.formula, value.axes, value.shape)
    return value.formula if isinstance(value, Mask) else value


def _sure(holds: Numbers, fails: Numbers) -> Range:
    """Return the range of a test, given where it surely holds and where it surely fails."""
    return 1.0 * holds, 1.0 - fails


def _equal(a: Range, b: Range) -> Range:
    return _sure((a[0] == b[1]) & (a[1] == b[0]), (a[1] < b[0]) | (b[1] < a[0]))


def _at_corners(function: Callable[..., Any], a: Range, b: Range) -> Range:
    corners = [function(x, y) for x in a for y in b]
    return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)


def _product(a: Range, b: Range) -> Range:
    is_zero = (a[0] == 0) & (a[1] == 0) | (b[0] == 0) & (b[1] == 0)
    low, high = (np.where(is_zero, 0, end) for end in _at_corners(np.multiply, a, b))
    return low, high


def _selection(test: Range, a: Range, b: Range) -> Range:
    low, high = (
        np.where(test[1] == 0, x, np.where(test[0] == 1, y, either(x, y)))
        for x, y, either in zip(a, b, (np.minimum, np.maximum), strict=True)
    )
    return low, high


_ON_NUMBERS: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _product,
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])),
    "min": functools.partial(_at_corners, np.minimum),
    "max": functools.partial(_at_corners, np.maximum),
    "lt": lambda a, b: _sure(a[1] < b[0], a[0] >= b[1]),
    "le": lambda a, b: _sure(a[1] <= b[0], a[0] > b[1]),
    "gt": lambda a, b: _sure(a[0] > b[1], a[1] <= b[0]),
    "ge": lambda a, b: _sure(a[0] >= b[1], a[1] < b[0]),
    "eq": _equal,
    "ne": lambda a, b: tuple(1 - end for end in _equal(a, b)[::-1]),
    "select_n": lambda *x: _selection(*x) if len(x) == 3 else (np.nan, np.nan),
    "convert_element_type": lambda a: a,
}
_ON_TRUTHS: dict[str, Callable[..., Range]] = {
    "and": _ON_NUMBERS["min"],
    "or": _ON_NUMBERS["max"],
    "not": lambda a: (1 - a[1], 1 - a[0]),
    "convert_element_type": lambda a: _ON_NUMBERS["ne"](a, (0, 0)),
}


class Cells(NamedTuple):
    """Square cells of one size, given by their rows and columns in a grid of such cells."""

    size: int
    rows: Numbers
    columns: Numbers

    def picked(self, keep: Numbers) -> Cells:
        return Cells(self.size, self.rows[keep], self.columns[keep])

    def sides(self, shape: tuple[int, int]) -> list[Numbers]:
        starts = self.rows * self.size, self.columns * self.size
        return [np.minimum(n - start, self.size) for n, start in zip(shape, starts, strict=True)]

    def area(self, shape: tuple[int, int]) -> int:
        return int(np.dot(*self.sides(shape)))

    def quartered(self, shape: tuple[int, int]) -> Cells:
        rows = 2 * self.rows[:, None] + [0, 0, 1, 1]
        columns = 2 * self.columns[:, None] + [0, 1, 0, 1]
        quarters = Cells(self.size // 2, rows.ravel(), columns.ravel())
        return quarters.picked(np.minimum(*quarters.sides(shape)) > 0)

    def range_of(self, value: Value, sides: Sides, found: dict[Any, Range]) -> Range:
        """Return bounds on `value` in each cell. `found` memoizes the bounds of its parts."""
        value = formula_of(value)
        if (key := terms.identity(value)) not in found:
            low, high = self._unrounded(value, sides, found)
            if value.dtype == bool:
                low, high = np.nan_to_num(low, nan=0), np.nan_to_num(high, nan=1)
            elif value.dtype.kind in "iu":  # An integer that may have wrapped is unknown.
                limits = np.iinfo(value.dtype)
                fits = (low >= max(limits.min, -(2**52))) & (high <= min(limits.max, 2**52))
                low, high = (np.where(fits, np.trunc(end), np.nan) for end in (low, high))
            elif value.dtype.kind != "c":  # Rounding keeps the order.
                low, high = (np.asarray(x).astype(value.dtype).astype(float) for x in (low, high))
            found[key] = low, high
        return found[key]

    def _unrounded(self, value: Value, sides: Sides, found: dict[Any, Range]) -> Range:
        if value.dtype.kind == "c" or len(found) > thresholds.TERM_OPERATIONS:
            return np.nan, np.nan
        if value.varies <= set(sides) and (line := known.line(value)) is not None:
            places = self.rows if sides[0] in value.varies else self.columns if value.varies else 0
            starts = np.arange(0, len(line), self.size)
            low, high = (x.reduceat(line.astype(float), starts) for x in (np.minimum, np.maximum))
            return low[places], high[places]
        is_open = len(value.varies) > 1 and value.depth < thresholds.DEEPEST_CHAIN
        parts = terms.parts_of(value) if is_open else None
        rules = _ON_NUMBERS | _ON_TRUTHS if value.dtype == bool else _ON_NUMBERS
        if parts is None or parts[0].op.name not in rules:
            return np.nan, np.nan
        return rules[parts[0].op.name](*(self.range_of(x, sides, found) for x in parts[1]))


def search(matrix: Value) -> tuple[float, list[Cells]] | None:
    """Return the fill of `matrix` and cells that cover all else, or None if they cover much."""
    (row_axis, column_axis), fill, kept = sorted(matrix.varies), None, list[Cells]()
    shape = matrix.shape[row_axis], matrix.shape[column_axis]
    size = 1 << (max(shape) // thresholds.COARSEST_CELLS).bit_length()
    cells = Cells(size, *np.indices([math.ceil(n / size) for n in shape]).reshape(2, -1))
    while True:
        with np.errstate(all="ignore"):
            ends = cells.range_of(matrix, (row_axis, column_axis), {})
        low, high = (np.broadcast_to(end, cells.rows.shape) for end in ends)
        if fill is None:
            constants, counts = np.unique(low[low == high], return_counts=True)
            if 2 * counts.max(initial=0) < len(low):
                return None
            fill = float(constants[counts.argmax()])
        kept.append(cells.picked((low == high) & (low != fill)))
        cells = cells.picked(low != high)
        sure, unsure = sum(each.area(shape) for each in kept), cells.area(shape)
        is_last = cells.size == 1 or not 0 < len(cells.rows) <= thresholds.MOST_CELLS
        is_late = len(cells.rows) > thresholds.MANY_CELLS
        covered = sure + unsure * (is_last or is_late / 2)
        if thresholds.FIXED_SPARSITY * covered > math.prod(shape):
            return None
        if is_last:
            return fill, [*kept, cells]
        cells = cells.quartered(shape)


def compressed(covering: list[Cells], shape: tuple[int, int]) -> tuple[Numbers, Numbers]:
    """Return the elements of the `covering` cells as sorted CSR positions and columns."""

    def ranges(starts: Numbers, lengths: Numbers) -> Numbers:
        shifts = (starts - lengths.cumsum() + lengths).astype(np.int32)
        return np.repeat(shifts, lengths) + np.arange(lengths.sum(), dtype=np.int32)

    runs = []
    for cells in covering:
        heights, widths = cells.sides(shape)
        along = (np.repeat(x, heights) for x in (cells.columns * cells.size, widths))
        runs.append([ranges(cells.rows * cells.size, heights), *along])
    rows, starts, lengths = map(np.concatenate, zip(*runs, strict=True))
    order, counts = np.lexsort((starts, rows)), np.bincount(rows, lengths, shape[0])
    return np.append(0, counts.cumsum()).astype(np.int32), ranges(starts[order], lengths[order])
