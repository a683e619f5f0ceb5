"""Dense products (GEMM): what they cost in XLA, and where a kernel of ours does better."""

from __future__ import annotations

import math
from typing import NamedTuple

from sparse_jit_passes.support.machine import Machine
from sparse_jit_passes.support.tuning import MOST_VECTORS

from . import thresholds, tiles


class Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    summed: int


class Strips(NamedTuple):
    """The schedule of a thin product."""

    size: Extents  # A long sum is cut into a batch of shorter ones, which XLA adds up.
    rows: int  # the number of rows that are summed at once, in registers
    width: int
    work: float  # estimated cycles
    reason: str


def strips(size: Extents, itemsize: int, machine: Machine) -> Strips | None:
    """Return the schedule of a thin product, or None where XLA does as well."""
    batches, rows, columns, summed = size
    side = thresholds.THIN_SIDE
    if math.prod(size) < thresholds.LEAST_THIN or min(size[1:]) < thresholds.LEAST_THIN_EXTENT:
        return None
    reason = "XLA would take as long to repack the operands as to multiply them"
    if summed > thresholds.LONGEST_THIN_SUM:
        if batches > 1 or max(rows, columns) > side:
            return None
        in_level_2 = machine.level_2 // 2 // itemsize // (rows + columns)
        parts = math.ceil(summed / max(min(in_level_2, thresholds.LONGEST_THIN_SUM // 2), side))
        size = size._replace(batches=parts, summed=math.ceil(summed / parts))
    elif batches > 1 and rows * columns * summed <= thresholds.MOST_IN_BATCH:
        reason = "XLA would run a batch of such small products on one thread"
    elif summed * columns > side**2:
        return None
    width = min(columns, machine.lanes(itemsize) * machine.registers // 8)
    at_once = min(tiles.rows_in_registers(machine, width, itemsize), MOST_VECTORS, rows)
    return Strips(size, at_once, width, math.prod(size) / machine.lanes(itemsize) / 2, reason)


def xla_cycles(size: Extents, itemsize: int, machine: Machine) -> float:
    """Estimate the cycles of XLA's matmul.

    XLA pads narrow rows to whole SIMD vectors, and gives a small result to one thread.
    """
    elements, vectors = size.rows * size.columns, machine.vectors(size.columns, itemsize)
    per_vector = 1.7 if elements <= thresholds.ONE_THREADS_RESULT else 0.85
    return size.batches * (elements + (25 + size.rows * vectors * per_vector) * size.summed)


def spmm_cycles(
    size: Extents, entries: int, itemsize: int, machine: Machine, *, transposes: bool
) -> float:
    """Estimate the cycles of our kernel for a sparse matrix times a dense one.

    With too few rows for panels, each entry fetches its row of a large dense operand from beyond
    the level-2 cache.
    """
    dense = size.batches * size.summed * size.columns
    is_near = dense * itemsize <= machine.level_2 // 2 or size.rows >= thresholds.LEAST_PANEL_ROWS
    fetching = 0 if is_near else 2.25 * size.columns / machine.lanes(itemsize)
    for_an_entry = 1.25 * (1 + machine.vectors(size.columns, itemsize)) + fetching
    return dense * (0.75 if transposes else 0.1) + entries * for_an_entry


def prefers_sliding(entries: int, patches: int, outputs: int, with_margins: int) -> bool:
    """Tell whether a sliding filter's slower loads cost less than copying the image's patches.

    The copy would take `patches` elements for each output.
    """
    extra = entries * (thresholds.SLIDING_COST * with_margins - outputs)
    return extra < thresholds.PATCH_COST * patches * outputs
