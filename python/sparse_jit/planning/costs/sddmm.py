"""Choosing the schedule of a dense product that is computed at a mask's entries (SDDMM)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from sparse_jit_passes.support import tuning
from sparse_jit_passes.support.attributes import LoopOptions
from sparse_jit_passes.support.machine import Machine

from . import thresholds, tiles
from .gemm import Extents


class Schedule(NamedTuple):
    length: int  # the padded length of the summed axis
    options: LoopOptions
    work: float  # estimated cycles
    reason: str


def prefers_xla(size: Extents, entries: int, itemsize: int, machine: Machine) -> bool:
    """Tell whether XLA's matmul, followed by a gather, beats our kernel."""
    fits = size.summed / machine.lanes(itemsize) <= machine.registers // 2
    density = thresholds.FULL_MASK_IN_REGISTERS if fits else thresholds.FULL_MASK
    is_full = entries >= density * (size.batches * size.rows * size.columns)
    return is_full and math.prod(size) > thresholds.LEAST_CHOSEN


def schedule(size: Extents, entries: int, dtype: Any, machine: Machine) -> Schedule:
    """Choose the schedule. The caller counts any batches among the rows and the columns."""
    length = tuning.padded_length(machine, size.summed, dtype.itemsize)
    width = 0 if dtype.kind == "c" else tuning.reduction_width(machine, length, dtype.itemsize)
    row_bytes = length * dtype.itemsize
    panels = _panels(size, entries, row_bytes, machine) if width > 1 else 1
    prefetch = tiles.prefetch_distance(machine, size.columns * row_bytes // panels)
    reason = "the product is read only at the entries of a mask"
    reason += ", whose rows are long enough for panels that stay cached" * (panels > 1)
    options = LoopOptions(width, prefetch=prefetch, panels=panels * (panels > 1))
    return Schedule(length, options, entries * (8 + length / machine.lanes(dtype.itemsize)), reason)


def _panels(size: Extents, entries: int, row_bytes: int, machine: Machine) -> int:
    """Return the number of panels to cut the mask's columns into.

    Each panel reads the left operand again, and needs enough entries in a row to repay that.
    """
    right_bytes = size.columns * row_bytes
    if size.rows * row_bytes > thresholds.OUTER_CACHE_BYTES // 2:
        return 1
    if right_bytes <= 2 * machine.level_1:
        return 1
    least = max(thresholds.LEAST_SAMPLED_PANEL // row_bytes, 2 * tuning.SAMPLED_AT_ONCE)
    most = min(right_bytes // machine.level_1, entries // (size.rows * least))
    # Rounding to a power of two leaves few distinct values, so that kernels are shared.
    return 1 << (max(most, 1).bit_length() - 1)
