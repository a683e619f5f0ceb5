"""The sinks that store the dense result of a matrix whose rows are in groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith

from ...support import irtools, machine
from ...support.formats import Layout
from . import prefetch
from .builders import Buffer, Index, Window, either, loop, when
from .sink import KernelFacts, Sink

_BYTES_AHEAD = 2 << 10
_NO_ROW = 0xFFFF  # the target of a member that only pads its group


class ByGroups(Sink):
    """Accumulates the members of a group in registers, and adds each to a row of its window.

    The window of a tile, or of a transposed result, is gathered in scratch.
    """

    first: Index  # the window's first row
    rows: Index

    def __init__(self, facts: KernelFacts, group_loop: ir.OpView) -> None:
        super().__init__(facts)
        self.first_rows = self.frame.next_buffer(ir.IntegerType.get_signless(32))
        self.targets = self.frame.next_buffer(ir.IntegerType.get_signless(16))
        self.buffer = self.final_buffer()
        self.partial = self.buffer.reinterpreted(self.buffer.element)
        _, self.most_rows, self.group_size = self.result.shape
        self.guarded: tuple[Buffer, Buffer, int] | None = None
        self.group_loop, self.totals = (
            group_loop,
            Buffer.local(self.result.element, self.group_size),
        )
        self.strip, (self.width, is_gathered) = None, self._shape_rows()
        if is_gathered:
            self.strip = self.frame.scratch(self.buffer.element, self.most_rows * self.width)

    def guard(self, steps: Buffer, columns: Buffer, width: int) -> None:
        """Make the kernel stay within its buffers, whatever indices they hold."""
        self.guarded = steps, columns, width

    def _keep_within_buffers(self) -> None:
        """Skip a window that has an index out of range. The check also prefetches its columns."""
        assert self.guarded is not None
        (steps, columns, width), groups = self.guarded, self.group_loop
        height = self.buffer.length() // (self.result.columns if self.result.is_tiled else 1)
        end = (self.first + self.rows).at_most(height)
        self.first = self.first.at_most(end)
        self.rows, self.height = (end - self.first).at_most(self.most_rows), height
        with ir.InsertionPoint(groups):
            last = Index(groups.upperBound).at_most(steps.length() - 1)
            first = Index(groups.lowerBound).at_most(last)
            least, most = steps.extremes(first, last + 1)
            room = columns.length() // self.group_size
            entries = (x.at_most(room) * self.group_size for x in (least, most))
            tests = [most.below(room + 1), columns.extremes(*entries)[1].below(width)]
            is_safe = functools.reduce(arith.andi, tests, Index(0).below(self.rows))
            groups.operands[0] = first.value
            groups.operands[1] = arith.select(is_safe, last.value, first.value)

    def _shape_rows(self) -> tuple[int, bool]:
        """Return the width of a window's rows, and whether the rows are gathered in scratch."""
        result = self.result
        is_in_place = not result.is_tiled or (result.width == result.columns and result.lanes_last)
        return result.width, not is_in_place

    def _row(self, total: ir.Value) -> ir.Value:
        return total

    def _window(self) -> Window:
        if self.strip is not None:
            return Window(self.strip, 0, self.width)
        return Window(self.partial, self.first * self.width, self.width)

    def start_row(self, row: Index) -> None:
        self.first = self.first_rows.index(row)
        self.rows = self.first_rows.index(row + 1) - self.first
        self.height = self.first_rows.index(self.result.shape[0])
        if self.guarded:
            self._keep_within_buffers()
        self.window = self._window()
        self._clear_window()
        with ir.InsertionPoint.at_block_begin(self.group_loop.body):
            for member in range(self.group_size):
                self.totals.store(self.facts.start_value(), member)
        with ir.InsertionPoint.at_block_terminator(self.group_loop.body):
            self._add_members(Index(self.group_loop.induction_variable) * self.group_size)
            if self.strip is not None and self.result.is_tiled and self.result.lanes_last:
                self._fetch_target()

    def _clear_window(self) -> None:
        start, sums = self._row(self.facts.start_value()), self.window.buffer
        row_bytes = self.width * irtools.itemsize(sums.element)
        with loop(0, self.rows) as row:
            sums.store(start, self.window.at(row, 0))
            if row_bytes >= machine.CACHE_LINE // 2:
                ahead = self.window.at(row + math.ceil(_BYTES_AHEAD / row_bytes), 0)
                prefetch.fetch_lines(sums, ahead, self.width, level=1)

    def _target(self) -> Window:
        return self.result.window(self.buffer, self.frame.tile, self.first, self.height)

    def _fetch_target(self) -> None:
        """Prefetch one row of the result with each of the window's first groups.

        The hardware does not follow so long a stride.
        """
        done = Index(self.group_loop.induction_variable) - self.group_loop.lowerBound
        with when(done.below(self.rows)):
            prefetch.fetch_lines(self.buffer, self._target().at(done, 0), self.width, level=2)

    def end_row(self, row: Index) -> None:
        if self.strip is None:
            self._finish_in_place()
        else:
            self.result.repack(
                self.frame.tile, self.window, self._target(), self.rows, to_tile=False
            )

    def _finish_in_place(self) -> None:
        """Store the window again, as final, while it is in the cache."""
        if self.facts.has_epilogue:
            type = self.result.element if self.width > 1 else self.buffer.element
            with loop(self.first, self.first + self.rows) as row:
                self.buffer.store(self.partial.load(row * self.width, type), row * self.width)

    def _add_members(self, first: Index) -> None:
        """Add each member's sum to its row. Padding comes last, so one test serves most groups."""
        last = self.targets.index(first + (self.group_size - 1))
        full, filled_up = either(last.differs_from(_NO_ROW))
        with full:
            for member in range(self.group_size):
                self._add(member, self.targets.index(first + member))
        with filled_up:
            for member in range(self.group_size - 1):
                target = self.targets.index(first + member)
                with when(target.differs_from(_NO_ROW)):
                    self._add(member, target)

    def _add(self, member: int, target: Index) -> None:
        target = target.at_most(self.rows - 1) if self.guarded else target
        sums, at, total = self.window.buffer, self.window.at(target, 0), self.totals.load(member)
        total = self._row(total)
        sums.store(irtools.add(sums.load(at, total.type), total), at)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(indices[2])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, indices[2])


class ByRuns(ByGroups):
    """Adds up the lanes of each member's sum, since all places of its runs belong to one row."""

    def _row(self, total: ir.Value) -> ir.Value:
        return irtools.add_lanes(total)

    def _shape_rows(self) -> tuple[int, bool]:
        return 1, False


class ByDiagonals(ByGroups):
    """Treats each row of the window as a strip of the result.

    The last strip may reach beyond the result's end, so its window is gathered in scratch.
    """

    def _shape_rows(self) -> tuple[int, bool]:
        return self.result.width, True

    def _window(self) -> Window:
        assert self.strip is not None
        self.origin = self.first * self.width
        self.overhangs = (self.buffer.length() - self.origin).below(self.rows * self.width)
        memory = arith.select(self.overhangs, self.strip.memory, self.partial.memory)
        origin = arith.select(self.overhangs, Index(0).value, self.origin.value)
        return Window(Buffer(memory), origin, self.width)

    def end_row(self, row: Index) -> None:
        gathered, in_place = either(self.overhangs)
        with gathered, loop(0, self.buffer.length() - self.origin) as each:
            self.buffer.store(self.window.buffer.load(each), self.origin + each)
        with in_place:
            self._finish_in_place()


BY_FORMAT = {
    Layout.GROUPS: ByGroups,
    Layout.BANDS: ByGroups,
    Layout.RUNS: ByRuns,
    Layout.DIAGONALS: ByDiagonals,
}
