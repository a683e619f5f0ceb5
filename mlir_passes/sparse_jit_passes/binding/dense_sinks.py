"""Storing a dense result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import scf

from .. import irtools
from . import repack
from .builders import Buffer, Index, linearize, loop, when
from .sink import Sink, Site

_NO_ROW = 0xFFFF  # the target of a lane that only fills its group up
_STRIP_BYTES = 128 << 10  # of the result's tile: it stays in the level-2 cache


class InMemory(Sink):
    """Accumulates in the result itself, having cleared the part that the loops are about to hit."""

    def __init__(self, site: Site, *, by_rows: bool) -> None:
        super().__init__(site)
        self.buffer = self.frame.next_buffer(self.result.element)
        self.row_size = math.prod(self.result.shape[1:]) * site.block_rows
        self.by_rows = by_rows
        if not by_rows:
            self.buffer.fill(site.start_value(), 0, math.prod(self.result.shape))

    def start_row(self, row: Index) -> None:
        if self.by_rows:
            first = row * self.row_size
            self.buffer.fill(self.site.start_value(), first, first + self.row_size)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.buffer.load(linearize(indices, self.result.shape))

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.buffer.store(value, linearize(indices, self.result.shape))


class InRegisters(Sink):
    """Accumulates a row, or a block of rows, in registers, and writes it once."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.buffer = self.frame.next_buffer(self.result.stored_type.element_type)
        self.totals = Buffer.local(self.result.element, site.block_rows)
        self.window = repack.Window(self.buffer, 0, 1)
        if self.result.is_tiled:
            self.window = self.result.window(self.buffer, self.frame.tile)

    def start_row(self, row: Index) -> None:
        self.first_row = row * self.site.block_rows
        for n in range(self.site.block_rows):
            self.totals.store(self.site.start_value(), n)

    def end_row(self, row: Index) -> None:
        for n in range(self.site.block_rows):
            self.window.buffer.store(self.totals.load(n), self.window.at(self.first_row + n, 0))

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(Index(indices[0]) - self.first_row)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, Index(indices[0]) - self.first_row)


class Transposed(InRegisters):
    """Gathers a strip of rows in scratch, to write it transposed."""

    @contextlib.contextmanager
    def around_loops(self) -> Iterator[tuple[Index, Index]]:
        width, block_rows = self.result.width, self.site.block_rows
        turns = max(_STRIP_BYTES // (4 * width * block_rows) // 16 * 16, 16)
        strip = self.frame.scratch(self.buffer.element, turns * block_rows * width)
        with loop(self.frame.begin, self.frame.end, turns) as begin:
            end = (begin + turns).at_most(self.frame.end)
            first, rows = begin * block_rows, (end - begin) * block_rows
            self.window = repack.Window(strip, Index(0) - first * width, width)
            yield begin, end
            target = self.result.window(self.buffer, self.frame.tile, first)
            repack.transpose(repack.Window(strip, 0, width), target, rows, width, to_tile=False)


class ByGroups(Sink):
    """Accumulates the lanes of a group in registers, and adds each to a row of its window.

    The window of a tile, or of a transposed result, is gathered in scratch.
    """

    def __init__(self, site: Site, group_loop: ir.OpView) -> None:
        super().__init__(site)
        self.first_rows = self.frame.next_buffer(ir.IntegerType.get_signless(32))
        self.targets = self.frame.next_buffer(ir.IntegerType.get_signless(16))
        self.buffer = self.frame.next_buffer(self.result.stored_type.element_type)
        _, most_rows, self.lanes = self.result.shape
        self.group_loop, self.totals = group_loop, Buffer.local(self.result.element, self.lanes)
        self.strip, width = None, self.result.width
        if self.result.is_tiled and (width < self.result.columns or not self.result.lanes_last):
            self.strip = self.frame.scratch(self.buffer.element, most_rows * width)

    def start_row(self, row: Index) -> None:
        self.first = self.first_rows.index(row)
        self.rows, width = self.first_rows.index(row + 1) - self.first, self.result.width
        self.window = repack.Window(self.buffer, self.first * width, width)
        if self.strip is not None:
            self.window = repack.Window(self.strip, 0, width)
        with loop(0, self.rows) as each:
            self.window.buffer.store(self.site.start_value(), self.window.at(each, 0))
        with ir.InsertionPoint.at_block_begin(self.group_loop.body):
            for lane in range(self.lanes):
                self.totals.store(self.site.start_value(), lane)
        with ir.InsertionPoint.at_block_terminator(self.group_loop.body):
            self._add_lanes(Index(self.group_loop.induction_variable) * self.lanes)

    def end_row(self, row: Index) -> None:
        if self.strip is not None:
            height = self.first_rows.index(self.result.shape[0])
            target = self.result.window(self.buffer, self.frame.tile, self.first, height)
            if self.result.lanes_last:
                repack.copy(self.window, target, self.rows, self.result.width)
            else:
                repack.transpose(self.window, target, self.rows, self.result.width, to_tile=False)

    def _add_lanes(self, first: Index) -> None:
        """Lanes without a row come last, so one test serves nearly every group."""
        last = self.targets.index(first + (self.lanes - 1))
        either = scf.IfOp(last.differs_from(_NO_ROW), has_else=True)
        with ir.InsertionPoint(either.then_block):
            for lane in range(self.lanes):
                self._add(lane, self.targets.index(first + lane))
            scf.yield_([])
        with ir.InsertionPoint(either.else_block):
            for lane in range(self.lanes - 1):
                target = self.targets.index(first + lane)
                with when(target.differs_from(_NO_ROW)):
                    self._add(lane, target)
            scf.yield_([])

    def _add(self, lane: int, target: Index) -> None:
        sums, at, total = self.window.buffer, self.window.at(target, 0), self.totals.load(lane)
        sums.store(irtools.add(sums.load(at, total.type), total), at)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(indices[2])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, indices[2])
