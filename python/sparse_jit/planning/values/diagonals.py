"""Square matrices with entries only on a diagonal, and taking the diagonal out of any square."""

from __future__ import annotations

import dataclasses

from ..kernels import joins
from ..patterns import Pattern, Stored
from ..state import Shape, planner
from .broadcasts import Broadcast
from .kinds import Lazy
from .maps import Map
from .value import Value


class MainDiagonal(Lazy):
    pass


def is_diagonal(value: Value) -> bool:
    """Tell whether `value` is known to be a matrix with entries only on its main diagonal."""
    if value.ndim != 2 or value.support is None or value.support.bound > min(value.shape):
        return False
    if isinstance(value, Broadcast):
        return value.repeats == 1 and is_diagonal(value.operand)
    if isinstance(value, Map):
        return (any if value.intersects else all)(map(is_diagonal, value.drivers))
    return isinstance(value, MainDiagonal)


def is_identity(value: Value) -> bool:
    is_cast = isinstance(value, Map) and value.op.name == "convert_element_type"
    if is_cast or (isinstance(value, Broadcast) and value.repeats == 1):
        return is_identity(value.inputs[0])
    return isinstance(value, MainDiagonal)


def pattern_of(shape: Shape, rows: int = 0, columns: int = 1, shift: int = 0) -> Pattern:
    """Return a diagonal's pattern, as the same object each time, so that loops see it unchanged."""

    def listed() -> Pattern:
        begin, end = max(0, -shift), min(shape[rows], shape[columns] - shift)
        sizes = {rows: end - begin, columns: 1}
        line = Pattern.full([sizes.get(axis, size) for axis, size in enumerate(shape)])
        with line.deriving():
            coords = line.coords
            coords[rows] = coords[rows] + begin
            coords[columns] = coords[rows] + shift
            return line.renamed(coords, shape, unique=True, ordered=len(shape) == 2)

    return planner().memo.once(("diagonal", shape, rows, columns, shift, planner().root), listed)


def diagonal_of(square: Value) -> Value:
    shape = square.shape
    return Lazy(shape[:1], square.dtype, [square], build=lambda: square.at(pattern_of(shape)))


def without_diagonal(square: Value) -> Value:
    """Return `square` with a zero diagonal, on the same pattern.

    The new values are a conversion of the old ones, so that their layout may be kept.
    """

    def entries() -> Stored:
        stored = square.stored()
        places = joins.locate(pattern_of(square.shape), stored.pattern)
        cleared = stored.converted(
            ("off the diagonal", stored.pattern.axes),
            lambda values: values.at[places].set(0, mode="drop", wrap_negative_indices=False),
        )
        return dataclasses.replace(stored, values=cleared, narrow=None)

    return Lazy(square.shape, square.dtype, [square], entries=entries, support=square.support)
