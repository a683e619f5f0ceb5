"""Prefetches, chiefly of the dense row that a later entry will need, even in a later sparse row."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import memref, scf

from ...support import irtools
from ...support.machine import CACHE_LINE, host
from .builders import Buffer, Index, Window

_MOST_FETCHES = 8  # prefetches for one row; the hardware follows a longer row by itself


def fetch_ahead(window: Window, coordinate: ir.Value, distance: int, length: int) -> None:
    """Prefetch the start of the row of `length` scalars that the entry `distance` ahead reads.

    This does nothing unless `coordinate` was read from a buffer, in a loop over the entries. A
    prefetch never faults, so the row needs no check.
    """
    while (cast := irtools.producer(coordinate, "arith.index_cast", "arith.extui")) is not None:
        coordinate = cast.operands[0]
    if (load := irtools.producer(coordinate, "memref.load")) is None:
        return
    size = irtools.itemsize(window.buffer.element)
    # A prefetch takes the slot of a load, and the hardware brings a line's neighbour along.
    step = max(2 * host().vector_bytes, CACHE_LINE)
    (buffer, entry), entries = load.operands, load.parent.opview
    if not isinstance(entries, scf.ForOp) or entry != entries.induction_variable:
        return
    # The bound is computed once for a row, and not for each entry.
    with ir.InsertionPoint(entries):
        reach = (Buffer(buffer).length() - entries.upperBound).at_most(distance)
    with ir.InsertionPoint(load):
        row = Buffer(buffer).index(reach + entry)
        for column in range(0, length, step // size)[:_MOST_FETCHES]:
            memref.prefetch(window.buffer.memory, [window.at(row, column).value], False, 3, True)


def fetch_stream(
    steps: ir.OpView, buffers: Sequence[Buffer], group_size: int, distance: int
) -> None:
    """In each of a group's `steps`, prefetch the entries of `buffers` that are `distance` ahead."""
    with ir.InsertionPoint.at_block_begin(steps.body):
        entry = Index(steps.induction_variable) * group_size + distance
        for buffer in buffers:
            fetch_lines(buffer, entry, group_size, level=1)


def fetch_lines(buffer: Buffer, first: Index, length: int, *, level: int) -> None:
    """Prefetch `length` elements into cache `level`.

    Stores need this too, since stores that miss the cache hardly overlap.
    """
    for at in range(0, length, CACHE_LINE // irtools.itemsize(buffer.element)):
        memref.prefetch(buffer.memory, [(first + at).value], False, 4 - level, True)
