"""Fetching the dense row that a later entry will need, across the ends of sparse rows."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import memref

from .. import irtools
from .builders import Index
from .repack import Window

_CACHE_LINE = 64


def coordinate_ahead(coordinate: ir.Value, distance: int) -> Index | None:
    """The one `distance` entries on, if `coordinate` was read from a buffer. It may be anything."""
    while (cast := irtools.producer(coordinate, "arith.index_cast", "arith.extui")) is not None:
        coordinate = cast.operands[0]
    if (load := irtools.producer(coordinate, "memref.load")) is None:
        return None
    buffer, entry = load.operands
    last = Index(memref.dim(buffer, Index(0).value)) - 1
    return Index(memref.load(buffer, [(Index(entry) + distance).at_most(last).value]))


def fetch(window: Window, row: Index, width: int) -> None:
    """A prefetch never faults, so the row needs no check."""
    for column in range(0, width, _CACHE_LINE // irtools.itemsize(window.buffer.element)):
        memref.prefetch(window.buffer.memory, [window.at(row, column).value], False, 3, True)
