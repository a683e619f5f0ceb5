"""Register tiling: how many dense columns, and how many rows, a kernel sums at once."""

from __future__ import annotations

import math

from sparse_jit_passes.support.machine import CACHE_LINE, Machine
from sparse_jit_passes.support.tuning import MOST_VECTORS

from . import thresholds


def tile_width(
    machine: Machine, columns: int, itemsize: int, rows_at_once: int = 1, **panels: float
) -> int:
    """Return the number of dense columns to keep in registers along a sparse row.

    `panels` is passed on to `cost_in_tiles`.
    """
    most = max(min(MOST_VECTORS, _registers_for_sums(machine) // rows_at_once), 1)
    widths = (min(vectors * machine.lanes(itemsize), columns) for vectors in range(1, most + 1))
    return min(widths, key=lambda x: cost_in_tiles(machine, columns, x, itemsize, **panels))


def cost_in_tiles(
    machine: Machine,
    columns: int,
    width: int,
    itemsize: int,
    entries_in_cache: float = math.inf,
    copies: float = 0,
) -> float:
    """Return the cost of a product in tiles of `width` columns, in loads for each entry.

    The cost counts the entry itself once in each tile, the dense vectors, and the data that is
    moved.

    With panels, `entries_in_cache` is the number of entries that a row would have in one panel if a
    tile had one column. `copies` is the number of rows that are copied into and out of tiles for
    each entry. Nothing is copied if one tile holds all the columns.
    """
    # Sums come from level 2 and go back there, which hides poorly behind loads of whole lines.
    reload = 5 if machine.vector_bytes == CACHE_LINE else 2
    for_a_vector = 1 + reload * (width / entries_in_cache + copies * (width < columns))
    entry = 1 if width.bit_count() == 1 else 1.5  # A shift is enough to find the dense row.
    total = math.ceil(columns / width) * entry + machine.vectors(columns, itemsize) * for_a_vector
    if entries_in_cache == math.inf:
        return total
    # Panels have long rows, so the few sums of a narrow last tile wait for each other.
    last = entry + machine.vectors(columns % width or width, itemsize) * for_a_vector
    return total + max(MOST_VECTORS / group_rows(machine, width, itemsize) - last, 0)


def cost_in_place(machine: Machine, rows: int, columns: int, itemsize: int) -> float:
    """Return the cost of a product without panels, in the unit of `cost_in_tiles`.

    The entries are assumed to pick at random among `rows` dense rows.
    """
    width = tile_width(machine, columns, itemsize)
    beyond_1 = max(1 - machine.level_1 / (rows * width * itemsize), 0)
    beyond_2 = max(1 - machine.level_2 / (rows * columns * itemsize), 0)
    for_a_vector = 1 + beyond_1 + 4.5 * beyond_2
    if columns * itemsize % machine.vector_bytes:  # Some vectors then straddle two cache lines.
        for_a_vector *= 1 + machine.vector_bytes / CACHE_LINE / 4
    return math.ceil(columns / width) + machine.vectors(columns, itemsize) * for_a_vector


def group_rows(machine: Machine, width: int, itemsize: int) -> int:
    """Return how many rows to sum at once in a panel, so that they share a short loop's cost.

    A row with nearly the most vectors that a tile can have does better alone, since no row is then
    cut to fit another.
    """
    vectors = machine.vectors(width, itemsize)
    if 8 * vectors <= machine.registers:
        return 4
    return 2 if 3 * vectors < machine.registers and vectors < MOST_VECTORS - 1 else 1


def _registers_for_sums(machine: Machine) -> int:
    return machine.registers * 3 // 4  # The rest are for the operands.


def rows_in_registers(machine: Machine, columns: int, itemsize: int) -> int:
    return max(_registers_for_sums(machine) // machine.vectors(columns, itemsize), 1)


def block_rows(machine: Machine, rows: int, columns: int, itemsize: int) -> int:
    """Return how many of a block's rows to sum at once, each in `columns` lanes.

    The result divides `rows`.
    """
    most = min(rows, rows_in_registers(machine, columns, itemsize))
    return max(count for count in range(1, most + 1) if rows % count == 0)


def prefetch_distance(machine: Machine, dense_bytes: int) -> int:
    """Return how many entries ahead to prefetch dense rows, or 0 for no prefetching.

    Intel's cores reach the outer cache in time by themselves, so prefetching from that cache would
    only take up their slots.
    """
    near = thresholds.OUTER_CACHE_BYTES if machine.is_intel else machine.level_2
    return thresholds.PREFETCH_DISTANCE if dense_bytes > near // 2 else 0
