"""The vector shapes that the passes choose themselves. The planner needs some of them too."""

from __future__ import annotations

from .machine import Machine

SAMPLED_AT_ONCE = 4  # the entries of a row that a sampled kernel works on together
MOST_VECTORS = 8  # vectors in a tile: enough independent sums to keep the multipliers busy


def last_tile_width(machine: Machine, columns: int, width: int, itemsize: int) -> int:
    """Return the last tile's width in whole vectors. The tile may overlap the one before it."""
    return min(machine.vectors(columns % width or width, itemsize) * machine.lanes(itemsize), width)


def reduction_width(machine: Machine, length: int, itemsize: int) -> int:
    """Return how many terms of a dense sum to multiply at once. This divides `padded_length`.

    The width is small, since each further vector is a further sum to add up at the end. The work on
    neighbouring entries overlaps, so a short chain of multiply-adds does not stall.
    """
    lanes = machine.lanes(itemsize)
    if length <= MOST_VECTORS * lanes:
        return length if length % lanes else lanes
    return next((v * lanes for v in (2, 1) if length % (v * lanes) == 0), 1)


def padded_length(machine: Machine, length: int, itemsize: int) -> int:
    vectors = machine.vectors(length, itemsize)
    return length if vectors <= MOST_VECTORS else vectors * machine.lanes(itemsize)
