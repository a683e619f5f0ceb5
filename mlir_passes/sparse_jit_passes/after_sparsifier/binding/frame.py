"""The function that the runtime calls: one task, its scratch, and its buffers as bytes."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from ...support import irtools
from ...support.machine import CACHE_LINE
from .builders import Buffer, Index

TILE_ARGUMENT, SCRATCH_ARGUMENT = 2, 3


class Frame:
    """Builds the function `@kernel(first row, end row, tile, scratch, buffers...)`.

    Buffers are added in the order in which the custom call has them: operands, then results.
    Each thread has its own scratch, which lasts from one of its tasks to the next.
    """

    def __init__(self) -> None:
        index, self._bytes = ir.IndexType.get(), _bytes_type()
        self.function = func.FuncOp("kernel", ([index, index, index, self._bytes], []))
        self.block = self.function.add_entry_block()
        self.begin, self.end, self.tile = (Index(self.block.arguments[n]) for n in range(3))
        self.tile_of_all = self.batch = self.tile
        # The first byte is a flag: the runtime fails the call if the kernel sets it.
        self.scratch_bytes = self.zeroed_bytes = CACHE_LINE

    @property
    def has_scratch(self) -> bool:
        return self.scratch_bytes > CACHE_LINE

    def split_off_batch(self, tiles: int) -> None:
        """Split the runtime's tile number, which runs through all batches, into batch and tile."""
        self.tile = self.tile_of_all % tiles
        self.batch = self.tile_of_all // tiles

    def next_buffer(self, element: ir.Type) -> Buffer:
        return Buffer.view(self.block.add_argument(self._bytes, ir.Location.current), element)

    def scratch(self, element: ir.Type, count: int, *, zeroed: bool = False) -> Buffer:
        """Reserve scratch. Ask for zeroed scratch first: zeroing covers all earlier scratch too."""
        offset, size = self.scratch_bytes, count * irtools.itemsize(element)
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        if zeroed:
            self.zeroed_bytes = self.scratch_bytes
        return Buffer.view(self.block.arguments[SCRATCH_ARGUMENT], element, offset, count)


def _bytes_type() -> ir.Type:
    return ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], ir.IntegerType.get_signless(8))
