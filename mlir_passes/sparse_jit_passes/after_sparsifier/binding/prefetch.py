"""Fetching the dense row that a later entry will need, across the ends of sparse rows."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import memref, scf

from ...support import irtools
from ...support.machine import CACHE_LINE, host
from .builders import Buffer, Index, Window

_MOST_FETCHES = 8  # for a row; the hardware follows a longer one by itself


def fetch_ahead(window: Window, coordinate: ir.Value, distance: int, length: int) -> None:
    """The start of the row of `length` scalars that the entry `distance` further on picks.

    Only if `coordinate` was read from a buffer, in a loop over the entries. A prefetch never
    faults, so the row needs no check.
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
    with ir.InsertionPoint(entries):  # once for a row, rather than a bound for each entry
        reach = (Buffer(buffer).length() - entries.upperBound).at_most(distance)
    with ir.InsertionPoint(load):
        row = Buffer(buffer).index(reach + entry)
        for column in range(0, length, step // size)[:_MOST_FETCHES]:
            memref.prefetch(window.buffer.memory, [window.at(row, column).value], False, 3, True)


def fetch_stream(steps: ir.OpView, buffers: Sequence[Buffer], lanes: int, distance: int) -> None:
    """In each of a group's `steps`, the entries that are `distance` further on in `buffers`."""
    with ir.InsertionPoint.at_block_begin(steps.body):
        entry = Index(steps.induction_variable) * lanes + distance
        for buffer in buffers:
            fetch_lines(buffer, entry, lanes, level=1)


def fetch_lines(buffer: Buffer, first: Index, length: int, *, level: int) -> None:
    """Into that level of the caches. Stores need it too: those that miss hardly overlap."""
    for at in range(0, length, CACHE_LINE // irtools.itemsize(buffer.element)):
        memref.prefetch(buffer.memory, [(first + at).value], False, 4 - level, True)
