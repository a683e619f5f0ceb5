"""The sinks that store a sparse result. Rows are independent, so any thread may assemble any."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from mlir import ir

from ...support import irtools, scalar_rules, tuning
from .builders import Buffer, Index, linearize, loop, when
from .row_sums import RowSums
from .sink import KernelFacts, Sink


def _int32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _clear_padding(
    facts: KernelFacts, positions: Buffer, values: Buffer, per_entry: int = 1
) -> None:
    """Let the last task clear the values after the last row.

    With wrong indices, an entry that no row holds may still be counted.
    """
    with when(Index(facts.result.shape[0] - 1).below(facts.frame.end)):
        first = positions.index(facts.frame.end) * per_entry
        values.fill(irtools.constant(values.element, 0), first, values.length())


class Sampled(Sink):
    """Stores one value, or one block, for each entry of the first operand."""

    def __init__(
        self, facts: KernelFacts, entry_marks: list[ir.Operation], *, may_skip: bool
    ) -> None:
        """Each of `entry_marks` stands where the loops reach an entry, and holds its number."""
        super().__init__(facts)
        self.buffer = self.frame.next_buffer(self.result.stored_type.element_type)
        self.block_shape = self.result.shape[2:]
        count = math.prod(self.block_shape)
        self.totals = Buffer.local(self.result.element, count)
        width = self.result.width if self.result.is_tiled else 1
        _clear_padding(facts, facts.positions, self.buffer, count * width)
        if may_skip:
            first, end = (facts.positions.index(row) for row in (self.frame.begin, self.frame.end))
            zero = irtools.constant(self.buffer.element, 0)
            self.buffer.fill(zero, first * (count * width), end * (count * width))
        for mark in entry_marks:
            with ir.InsertionPoint.at_block_begin(mark.block):
                for n in range(count):
                    self.totals.store(facts.start_value(), n)
            with ir.InsertionPoint.at_block_terminator(mark.block):
                for n in range(count):
                    total = self.totals.load(n)
                    if width < self.result.width:
                        total = irtools.add_lanes(total)
                    if facts.factors is not None:
                        factor = facts.factors.load(mark.operands[0])
                        total = scalar_rules.apply("multiply", factor.type, factor, total)
                    self.buffer.store(total, (Index(mark.operands[0]) * count + n) * width)

    def cut_into_panels(self, entries: ir.OpView, count: int) -> None:
        """Give each tile an equal part of each row. Sorted rows then meet similar columns."""
        if count <= 1:
            return
        self.panels = count
        with ir.InsertionPoint(entries):
            begin, end = map(Index, list(entries.operands)[:2])
            steps = (end - begin + (tuning.SAMPLED_AT_ONCE - 1)) // tuning.SAMPLED_AT_ONCE
            for side in (0, 1):
                offset = steps * (self.frame.tile + side) // count * tuning.SAMPLED_AT_ONCE
                entries.operands[side] = (begin + offset).at_most(end).value

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals.load(linearize(indices[2:], self.block_shape))

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.totals.store(value, linearize(indices[2:], self.block_shape))


class _NewPattern(Sink):
    """Visits each distinct coordinate of a row once."""

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.cursor = Buffer.local(ir.IndexType.get())
        # For each column, `seen` holds the last row that had the column, plus one.
        if facts.sums:
            self.seen = self.frame.scratch(_int32(), self.result.shape[1], zeroed=True)

    def advance(self, indices: Sequence[ir.Value]) -> None:
        step = Index(1)
        if self.facts.sums:
            stamp = Index(indices[0]) + 1
            step = Index(self.seen.index(indices[1]).differs_from(stamp))
            self.seen.store(stamp, indices[1])
        self.cursor.store(self.cursor.index() + step)


class Count(_NewPattern):
    """Counts the entries in each row of a new pattern."""

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.counts = self.frame.next_buffer(_int32())

    def start_row(self, row: Index) -> None:
        self.cursor.store(Index(0))

    def end_row(self, row: Index) -> None:
        self.counts.store(self.cursor.index(), row)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.advance(indices)


class Fill(_NewPattern):
    """Writes coordinates no further than the positions allow, so a small capacity does no harm."""

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.positions = self.frame.next_buffer(_int32())
        self.coordinates = self.frame.next_buffer(_int32())

    def start_row(self, row: Index) -> None:
        self.cursor.store(self.positions.index(row))
        self.row_end = self.positions.index(row + 1)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        # A repeated coordinate is written too, and then overwritten: that saves a branch.
        at = self.cursor.index()
        with when(at.below(self.row_end)):
            self.write(at, Index(indices[1]), value)
        self.advance(indices)

    def write(self, at: Index, column: Index, value: ir.Value) -> None:
        self.coordinates.store(column, at)


def _write_padding(sink: Fill, zero: ir.Value) -> None:
    """Write column 0 in the padding, so that no reader has to mask it. Each task writes a share."""
    rows = sink.result.shape[0]
    count = sink.positions.index(rows)
    padding = Index(sink.coordinates.length()) - count
    share = (count + padding * row // rows for row in (sink.frame.begin, sink.frame.end))
    with loop(*share) as at:
        sink.write(at, Index(0), zero)


class Entries(Fill):
    """Writes the coordinates and the values of a merge, which meets each coordinate once."""

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.values = self.frame.next_buffer(self.result.element)
        _write_padding(self, irtools.constant(self.result.element, 0))

    def write(self, at: Index, column: Index, value: ir.Value) -> None:
        super().write(at, column, value)
        self.values.store(value, at)

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        """Write in every iteration, and advance the cursor only where the two rows meet.

        Whether the rows meet cannot be predicted, so a branch would be slower.
        """
        block = ir.InsertionPoint.current.block
        branch = block.owner.operation
        if (
            branch.name != "scf.if"
            or branch.parent.name != "scf.while"
            or len(block.operations) > 2
        ):
            return super().store(value, indices)
        with ir.InsertionPoint(branch):
            at = self.cursor.index()
            with when(at.below(self.row_end)):
                self.write(at, Index(indices[1]), value)
            return self.cursor.store(at + Index(branch.operands[0]))


class Places(Fill):
    """Writes the coordinates, and where each entry is in the two operands.

    The halves of each int64 value are the numbers of two entries, counted from 1. The sink stores
    them counted from 0, so padding has the places -1.
    """

    def __init__(self, facts: KernelFacts) -> None:
        super().__init__(facts)
        self.places = [self.frame.next_buffer(_int32()) for _ in range(2)]
        _write_padding(self, Index(0).value)

    def write(self, at: Index, column: Index, value: ir.Value) -> None:
        super().write(at, column, value)
        for half, places in enumerate(self.places):
            places.store(Index(value) // (1 << 32 * half) - 1, at)


class ThroughWorkspace(Sink):
    """Accumulates a whole row in scratch, and keeps what a given pattern asks for."""

    def __init__(self, facts: KernelFacts, *, wide: bool) -> None:
        super().__init__(facts)
        self.row = RowSums(facts, wide=wide)
        self.positions = self.frame.next_buffer(_int32())
        self.coordinates = self.frame.next_buffer(_int32())
        self.values = self.frame.next_buffer(self.result.element)
        _clear_padding(facts, self.positions, self.values)

    @contextlib.contextmanager
    def _wanted(self, row: Index) -> Iterator[tuple[Index, Index]]:
        with loop(self.positions.index(row), self.positions.index(row + 1)) as entry:
            yield entry, self.coordinates.index(entry)

    def start_row(self, row: Index) -> None:
        with self._wanted(row) as (_, column):
            self.row.clear(column)

    def end_row(self, row: Index) -> None:
        with self._wanted(row) as (entry, column):
            self.values.store(self.row.total(column), entry)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.row.load(indices[1])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        self.row.store(value, indices[1])
