"""The shapes of vectors that the passes choose themselves. The planner has to know some of them."""

from __future__ import annotations

from .machine import Machine

SAMPLED_AT_ONCE = 4  # entries of a row
MOST_VECTORS = 8  # of a tile: enough independent sums to keep the multipliers busy


def last_tile_width(machine: Machine, columns: int, width: int, itemsize: int) -> int:
    """What is left for it, in whole vectors. So it may overlap the tile before."""
    return min(machine.vectors(columns % width or width, itemsize) * machine.lanes(itemsize), width)


def reduction_width(machine: Machine, length: int, itemsize: int) -> int:
    """How many terms of a dense sum to multiply at once. It divides `padded_length`.

    Few, since each further vector is a further sum to add up at the end. Neighbouring entries
    overlap, so a short chain of multiply-adds does not wait.
    """
    lanes = machine.lanes(itemsize)
    if length <= MOST_VECTORS * lanes:
        return length if length % lanes else lanes
    return next((v * lanes for v in (2, 1) if length % (v * lanes) == 0), 1)


def padded_length(machine: Machine, length: int, itemsize: int) -> int:
    vectors = machine.vectors(length, itemsize)
    return length if vectors <= MOST_VECTORS else vectors * machine.lanes(itemsize)
