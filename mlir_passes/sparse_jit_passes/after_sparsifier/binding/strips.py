"""A product of dense operands, which are read in place. The left operand is in `strips`."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import scf

from ...support.formats import Strides
from . import operands, prefetch
from .builders import Buffer, Index, Window
from .dense_sinks import InRegisters
from .frame import Frame
from .operands import Argument
from .sink import KernelFacts

_STRIPS_AHEAD = 2


class Product:
    """Locates the operands of one task's batch in their buffers."""

    def __init__(self, frame: Frame, strides: Strides, left: Argument, right: Argument) -> None:
        self.frame, self.strides, self.left, self.right = frame, strides, left, right
        self.rows = left.shape[2]
        frame.split_off_batch(right.tiles)
        self.batch = frame.batch
        # The last part of a sum is moved back to end with the sum, and skips the repeated terms.
        self.skipped = (self.batch + 1) // strides.batches * strides.overlap

    def first_row(self, strip: Index) -> Index:
        return (strip * self.rows).at_most(self.strides.height - self.rows)

    def bind_left(self, loops: Sequence[scf.ForOp]) -> Buffer:
        buffer, strides = self.frame.next_buffer(self.left.element), self.strides
        origin = self.batch * strides.left_batch - self.skipped * strides.left_column
        strip, column, row = (Index(each.induction_variable) for each in loops)
        if strides.overlap:
            loops[1].operands[0] = self.skipped.value

        def read(_: Sequence[ir.Value]) -> ir.Value:
            start = origin + self.first_row(strip) * strides.left_row
            return buffer.load(start + column * strides.left_column + row * strides.left_row)

        operands.replace_loads(operands.value_loads(self.left), read)
        if strides.left_row == (length := self.left.shape[1]):  # The strips follow each other.
            with ir.InsertionPoint.at_block_begin(loops[1].body):
                later = ((strip + _STRIPS_AHEAD) * length + column) * self.rows
                prefetch.fetch_lines(buffer, origin + later, 1, level=1)
        return buffer

    def bind_right(self, *, pack: bool) -> None:
        right, pitch = self.right, self.strides.right_row
        buffer = self.frame.next_buffer(right.stored_type.element_type)
        along_lanes, along_sum = (1, pitch) if right.lanes_last else (pitch, 1)
        origin = self.batch * self.strides.right_batch - self.skipped * along_sum
        window = Window(buffer, origin + right.first_lane(self.frame.tile) * along_lanes, pitch)
        operands.read_through(self.frame, right, window, pack=pack)


class Strip(InRegisters):
    """Accumulates the rows of a strip in registers."""

    def __init__(self, facts: KernelFacts, product: Product) -> None:
        super().__init__(facts)
        self.product = product

    def start_row(self, row: Index) -> None:
        super().start_row(row)
        before = self.product.batch * self.product.strides.height
        self.first_row = before + self.product.first_row(row)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(indices[1])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, indices[1])
