"""The sinks that store a dense result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from mlir import ir

from .builders import Buffer, Index, Window, linearize, loop
from .row_sums import RowSums
from .sink import KernelFacts, Sink

_STRIP_BYTES = 128 << 10  # bytes of the result's tile that stay in the level-2 cache


class InMemory(Sink):
    """Accumulates in the result itself, and first clears the part that the loops will write."""

    def __init__(self, facts: KernelFacts, *, by_rows: bool) -> None:
        super().__init__(facts)
        self.buffer = self.frame.next_buffer(self.result.element)
        self.row_size = math.prod(self.result.shape[1:]) * facts.block_rows
        self.by_rows = by_rows
        if not by_rows:
            self.buffer.fill(facts.start_value(), 0, math.prod(self.result.shape))

    def start_row(self, row: Index) -> None:
        if self.by_rows:
            first = row * self.row_size
            self.buffer.fill(self.facts.start_value(), first, first + self.row_size)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.buffer.load(linearize(indices, self.result.shape))

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.buffer.store(value, linearize(indices, self.result.shape))


class InWideRows(Sink):
    """Accumulates a row of a matrix in twice the precision, and writes it once."""

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.row, self.width = RowSums(facts, wide=True), self.result.shape[1]
        self.buffer = self.frame.next_buffer(self.result.element)

    def end_row(self, row: Index) -> None:
        with loop(0, self.width) as column:
            self.buffer.store(self.row.total(column), row * self.width + column)
            self.row.clear(column)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.row.load(indices[1])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.row.store(value, indices[1])


class Scattered(Sink):
    """Accumulates one part of a matrix's columns, in a separate copy of the result.

    A tile is gathered in scratch, unless the tile is the whole result as that lies in memory.
    """

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        result, stored = self.result, self.result.stored_type
        whole = self.frame.next_buffer(stored.element_type)
        self.part_result = whole.tail(self.frame.batch * math.prod(stored.shape))
        self.rows = math.prod(result.shape)
        self.is_gathered = result.is_tiled and (result.tiles > 1 or not result.lanes_last)
        count = self.rows * result.width
        sums = self.frame.scratch(whole.element, count) if self.is_gathered else self.part_result
        self.window = Window(sums, 0, result.width)

    @contextlib.contextmanager
    def around_loops(self) -> Iterator[tuple[Index, Index]]:
        with loop(0, self.rows) as row:
            self.window.buffer.store(self.facts.start_value(), self.window.at(row, 0))
        yield self.frame.begin, self.frame.end
        if self.is_gathered:
            target = self.result.window(self.part_result, self.frame.tile)
            self.result.repack(self.frame.tile, self.window, target, self.rows, to_tile=False)

    def _place(self, indices: Sequence[ir.Value]) -> Index:
        return self.window.at(linearize(indices, self.result.shape), 0)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.window.buffer.load(self._place(indices), self.result.element)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.window.buffer.store(value, self._place(indices))


class InRegisters(Sink):
    """Accumulates a row, or a block of rows, in registers, and writes it once."""

    def __init__(self, facts: KernelFacts, *, bypass: bool = False) -> None:
        super().__init__(facts)
        self.bypass = bypass
        self.buffer = self.final_buffer()
        self.totals = Buffer.local(self.result.element, facts.block_rows)
        self.window = Window(self.buffer, 0, 1)
        if self.result.is_tiled:
            self.window = self.result.window(self.buffer, self.frame.tile)

    def start_row(self, row: Index) -> None:
        self.first_row = row * self.facts.block_rows
        for n in range(self.facts.block_rows):
            self.totals.store(self.facts.start_value(), n)

    def _target(self, row: Index) -> Index:
        return row

    def end_row(self, row: Index) -> None:
        for n in range(self.facts.block_rows):
            total, at = self.totals.load(n), self.window.at(self._target(self.first_row + n), 0)
            store = self.buffer.store_past_caches if self.bypass else self.window.buffer.store
            store(total, at)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(Index(indices[0]) - self.first_row)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, Index(indices[0]) - self.first_row)


class Reordered(InRegisters):
    """Writes each row of the sparse operand to the row of the result that a buffer names."""

    def __init__(self, facts: KernelFacts, *, bypass: bool = False) -> None:
        self.targets = facts.frame.next_buffer(ir.IntegerType.get_signless(32))
        super().__init__(facts, bypass=bypass)

    def _target(self, row: Index) -> Index:
        return self.targets.index(row)


class Transposed(InRegisters):
    """Gathers a strip of rows in scratch, and then writes the strip transposed."""

    @contextlib.contextmanager
    def around_loops(self) -> Iterator[tuple[Index, Index]]:
        width, block_rows = self.result.width, self.facts.block_rows
        iterations = max(_STRIP_BYTES // (4 * width * block_rows) // 16 * 16, 16)
        strip = self.frame.scratch(self.buffer.element, iterations * block_rows * width)
        with loop(self.frame.begin, self.frame.end, iterations) as begin:
            end = (begin + iterations).at_most(self.frame.end)
            first, rows = begin * block_rows, (end - begin) * block_rows
            self.window = Window(strip, Index(0) - first * width, width)
            yield begin, end
            target = self.result.window(self.buffer, self.frame.tile, first)
            self.result.repack(
                self.frame.tile, Window(strip, 0, width), target, rows, to_tile=False
            )
