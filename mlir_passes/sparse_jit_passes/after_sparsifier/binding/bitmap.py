"""A product with a matrix in the format `bitmap`.

The sparsifier sees dense levels whose elements are vectors. Loading such a vector means taking one
packed value for each bit that is set in its word, and spreading the values to those bits' lanes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, llvm, math, memref, scf, vector

from ...support import irtools, machine
from ...support.formats import STRIP_ROWS
from . import narrow_values, operands, prefetch
from .builders import Buffer, Index, either
from .frame import Frame
from .operands import Argument
from .sink import KernelFacts, Sink

_BYTES_AHEAD = 1 << 10
# Spreading a word takes less time than a multiply-add, but more than half as long.
_SUMS_IN_FLIGHT = 2
_HALF = STRIP_ROWS // 2


class Bitmap:
    """Reads a bitmap matrix word by word. Loads stay in the values' buffer, whatever the bits."""

    def __init__(self, frame: Frame, matrix: Argument) -> None:
        self.frame, self.element, self.narrow = frame, matrix.element, matrix.format.narrow_values
        self.strips, self.passes, self.length = matrix.shape
        self.starts = frame.next_buffer(ir.IntegerType.get_signless(32))
        self.words = frame.next_buffer(ir.IntegerType.get_signless(STRIP_ROWS))
        stored = narrow_values.stored_type(self.narrow, self.element.element_type)
        self.values, self.cursor = frame.next_buffer(stored), Buffer.local(ir.IndexType.get())
        self.itemsize = irtools.itemsize(stored)
        (self.load,) = operands.value_loads(matrix)
        self.columns: scf.ForOp = self.load.parent.opview

    def current_pass(self) -> Index:
        return Index(self.columns.parent.opview.induction_variable if self.passes > 1 else 0)

    def bind(self, strip: Index) -> None:
        """Replace the matrix's load. Later passes find the strip in scratch, already spread."""
        self.cursor.store(self.starts.index(strip))
        column = Index(self.columns.induction_variable)

        def read(_: Sequence[ir.Value]) -> ir.Value:
            if self.passes == 1:
                return self._next(strip * self.length + column)
            spread = self.frame.scratch(self.element, self.length)
            _, first = either(self.current_pass().differs_from(0))
            with first:
                spread.store(self._next(strip * self.length + column), column)
            return spread.load(column)

        operands.replace_loads([self.load], read)

    def _next(self, place: Index) -> ir.Value:
        at, isa = self.cursor.index().at_most(self.values.length() - STRIP_ROWS), machine.host().isa
        prefetch.fetch_lines(self.values, at + _BYTES_AHEAD // self.itemsize, 1, level=1)
        if isa == "avx2":
            halves = self.words.reinterpreted(ir.IntegerType.get_signless(_HALF))
            low, high = (Index(halves.load(place * 2 + n)) for n in range(2))
            self.cursor.store((middle := at + _count(low)) + _count(high))
            spread = self._shuffled(at, low), self._shuffled(middle, high)
            return vector.shuffle(*spread, list(range(STRIP_ROWS)))
        word = self.words.load(place)
        self.cursor.store(at + _count(Index(word)))
        mask = llvm.bitcast(_vector(STRIP_ROWS, 1), word)
        stored = ir.VectorType.get([STRIP_ROWS], self.values.element)
        if isa == "avx512":
            packed = narrow_values.widened(self.values.load(at, stored), self.narrow)
            zeros = irtools.constant(self.element, 0)
            return _intrinsic("llvm.x86.avx512.mask.expand", packed, zeros, mask)
        zeros = irtools.constant(stored, 0)
        loaded = vector.expandload(stored, self.values.memory, [at.value], mask, zeros)
        return narrow_values.widened(loaded, self.narrow)

    def _shuffled(self, at: Index, bits: Index) -> ir.Value:
        """Spread 8 values by a table of byte shuffles, since AVX2 cannot spread by a mask.

        AVX2 shuffles bytes only within each half of a register.
        """
        raw, size = self.values.reinterpreted(ir.IntegerType.get_signless(8)), self.itemsize
        length = min(_HALF * size, 16)
        starts = at, at + _count(bits % (1 << _HALF // 2)) if size == 4 else at
        halves = [raw.load(start * size, _vector(length, 8)) for start in starts]
        packed = vector.shuffle(*halves, [n % (2 * length) for n in range(32)])
        sources = _byte_sources(self.frame.function, size).load(bits * 32, packed.type)
        lanes = llvm.bitcast(
            _vector(_HALF, 32), _intrinsic("llvm.x86.avx2.pshuf.b", packed, sources)
        )
        lanes = lanes if size == 4 else arith.trunci(_vector(_HALF, 8 * size), lanes)
        stored = arith.bitcast(ir.VectorType.get([_HALF], self.values.element), lanes)
        return narrow_values.widened(stored, self.narrow)


def _vector(length: int, bits: int) -> ir.Type:
    return ir.VectorType.get([length], ir.IntegerType.get_signless(bits))


def _count(bits: Index) -> Index:
    return Index(math.ctpop(bits.cast(ir.IntegerType.get_signless(64))))


def _intrinsic(name: str, *arguments: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(arguments[0].type, name, arguments, [], [])


def _byte_sources(function: ir.OpView, size: int) -> Buffer:
    """Return the shuffle table for `_shuffled`.

    For each mask of 8 bits, it gives the source of each byte of the 8 lanes, or -1 for a zero.
    """

    def source(bits: int, lane: int, byte: int) -> int:
        first = lane // 4 * 4 if size == 4 else 0  # Each half then has a separate load.
        rank = (bits % (1 << lane) >> first).bit_count()
        return rank * size + byte if bits >> lane & 1 and byte < size else -1

    type = ir.MemRefType.get([32 << _HALF], ir.IntegerType.get_signless(8))
    if not irtools.walk(function.parent, "memref.global"):
        table = [source(*each) for each in itertools.product(*map(range, (1 << _HALF, _HALF, 4)))]
        numbers = ir.Attribute.parse(f"dense<{table}> : tensor<{len(table)}xi8>")
        with ir.InsertionPoint(function):
            memref.GlobalOp(
                "sources", type, sym_visibility="private", initial_value=numbers, constant=True,
                alignment=machine.CACHE_LINE,
            )  # fmt: skip
    return Buffer(memref.get_global(type, "sources"))


class Passes(Sink):
    """Accumulates a strip's products with a few dense rows in each pass, in registers.

    If the rows are too few to keep the multipliers busy, each row alternates between several sums.
    """

    def __init__(
        self, facts: KernelFacts, matrix: Bitmap, dense: Argument, elements: Buffer
    ) -> None:
        super().__init__(facts)
        self.matrix, self.dense, self.elements = matrix, dense, elements
        self.buffer, self.rows = self.final_buffer(), dense.shape[-1]
        vectors = self.rows * machine.host().vectors(STRIP_ROWS, 4)
        copies = range(max(_SUMS_IN_FLIGHT // vectors, 1))
        self.totals = [Buffer.local(self.result.element, self.rows) for _ in copies]

    def start_row(self, row: Index) -> None:
        matrix = self.matrix
        matrix.bind(row)
        if self.rows == 1:
            unrolled = "#llvm.loop_annotation<unroll = <count = 4 : i32>>"
            matrix.columns.attributes["loop_annotation"] = ir.Attribute.parse(unrolled)
        with ir.InsertionPoint(matrix.columns):
            # The last pass is moved back to end where the dense rows do.
            last = self.elements.length() // matrix.length - self.rows
            first = (matrix.current_pass() * self.rows).at_most(last)
            for totals in self.totals:
                totals.fill(self.facts.start_value(), 0, self.rows)
        operands.replace_loads(
            self.dense.loads(),
            lambda at: self.elements.load((first + at[2]) * matrix.length + at[1]),
        )
        with ir.InsertionPoint.after(matrix.columns):
            for n in range(self.rows):
                total, *others = (totals.load(n) for totals in self.totals)
                for other in others:
                    total = irtools.add(total, other)
                self.buffer.store(total, ((first + n) * matrix.strips + row) * STRIP_ROWS)

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.totals[0].load(indices[-1])

    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None:
        waiting = [totals.load(indices[-1]) for totals in self.totals[1:]]
        for totals, total in zip(self.totals, [*waiting, value], strict=True):
            totals.store(total, indices[-1])
