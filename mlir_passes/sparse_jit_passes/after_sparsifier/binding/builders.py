"""Builders for index arithmetic, loops and flat buffers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from mlir import ir
from mlir.dialects import arith, memref, scf, vector

from ...support import irtools
from ...support.machine import CACHE_LINE


class Index:
    """A value of type `index`, with Python's operators."""

    def __init__(self, value: IndexLike) -> None:
        if isinstance(value, Index):
            value = value.value
        elif isinstance(value, int):
            value = arith.constant(ir.IndexType.get(), value)
        elif not isinstance(value.type, ir.IndexType):
            value = arith.index_castui(ir.IndexType.get(), value)
        self.value: ir.Value = value

    def __add__(self, other: IndexLike) -> Index:
        return self if _is(other, 0) else Index(arith.addi(self.value, Index(other).value))

    def __sub__(self, other: IndexLike) -> Index:
        return Index(arith.subi(self.value, Index(other).value))

    def __mul__(self, other: IndexLike) -> Index:
        return self if _is(other, 1) else Index(arith.muli(self.value, Index(other).value))

    def __floordiv__(self, other: IndexLike) -> Index:
        return self if _is(other, 1) else Index(arith.divui(self.value, Index(other).value))

    def __mod__(self, other: IndexLike) -> Index:
        return Index(arith.remui(self.value, Index(other).value))

    def at_most(self, other: IndexLike) -> Index:
        return Index(arith.minsi(self.value, Index(other).value))

    def below(self, other: IndexLike) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.slt, self.value, Index(other).value)

    def differs_from(self, other: IndexLike) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.ne, self.value, Index(other).value)

    def cast(self, type: ir.Type) -> ir.Value:
        return arith.index_cast(type, self.value)


IndexLike: TypeAlias = Index | int | ir.Value


def _is(value: IndexLike, number: int) -> bool:
    return isinstance(value, int) and value == number


def linearize(indices: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    flat = Index(0)
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return flat


@contextlib.contextmanager
def loop(begin: IndexLike, end: IndexLike, step: IndexLike = 1) -> Iterator[Index]:
    op = scf.ForOp(*(Index(bound).value for bound in (begin, end, step)))
    with ir.InsertionPoint(op.body):
        yield Index(op.induction_variable)
        scf.yield_([])


def peel_steps(original: scf.ForOp, step: int, carried: Sequence[ir.Value] = ()) -> scf.ForOp:
    """Return an empty loop over the whole steps of `original`, which keeps only the remainder."""
    begin, end = map(Index, list(original.operands)[:2])
    original.operands[0] = whole = (begin + (end - begin) // step * step).value
    return scf.ForOp(begin.value, whole, Index(step).value, list(carried))


@contextlib.contextmanager
def when(condition: ir.Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition).then_block):
        yield
        scf.yield_([])


def either(condition: ir.Value) -> tuple[ir.InsertionPoint, ir.InsertionPoint]:
    """Emit an `scf.if`, and return the insertion points of its `then` and `else` blocks."""
    op = scf.IfOp(condition, has_else=True)
    then, otherwise = (
        ir.InsertionPoint(scf.YieldOp([], ip=ir.InsertionPoint(block)))
        for block in (op.then_block, op.else_block)
    )
    return then, otherwise


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A one-dimensional memref. A vector may start at any of its scalars, aligned or not."""

    memory: ir.Value

    @classmethod
    def view(cls, raw: ir.Value, element: ir.Type, offset: int = 0, count: int = -1) -> Buffer:
        """View the bytes `raw` as `count` elements, or by default as all the elements that fit."""
        size = Index(count)
        if count < 0:
            size = cls(raw).length() // irtools.itemsize(element)
        type = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], element)
        return cls(memref.view(type, raw, Index(offset).value, [size.value]))

    @classmethod
    def local(cls, element: ir.Type, count: int = 1) -> Buffer:
        """Allocate stack slots, which LLVM moves to registers."""
        return cls(memref.alloca(ir.MemRefType.get([count], element), [], []))

    def reinterpreted(self, element: ir.Type) -> Buffer:
        """View the same bytes with another element type. This buffer must view all the bytes."""
        return Buffer.view(self.memory.owner.operands[0], element)

    def tail(self, first: Index) -> Buffer:
        """View the elements from `first` on. This buffer must view all the underlying bytes."""
        raw, offset = self.memory.owner.operands[0], first * irtools.itemsize(self.element)
        return Buffer(
            memref.view(self.memory.type, raw, offset.value, [(self.length() - first).value])
        )

    @property
    def element(self) -> ir.Type:
        return self.memory.type.element_type

    def length(self) -> Index:
        return Index(memref.dim(self.memory, Index(0).value))

    def load(self, at: IndexLike = 0, type: ir.Type | None = None) -> ir.Value:
        if type is None or type == self.element:
            return memref.load(self.memory, [Index(at).value])
        return vector.load(type, self.memory, [Index(at).value])

    def store(self, value: ir.Value | Index, at: IndexLike = 0) -> None:
        if isinstance(value, Index):
            is_index = isinstance(self.element, ir.IndexType)
            value = value.value if is_index else value.cast(self.element)
        store = memref.store if value.type == self.element else vector.store
        store(value, self.memory, [Index(at).value])

    def store_past_caches(self, value: ir.Value, at: Index) -> None:
        """Store a vector of whole cache lines, and bypass the caches if it begins at a line."""
        base = Index(memref.extract_aligned_pointer_as_index(self.memory))
        address = base + at * irtools.itemsize(self.element)
        within_a_line, at_a_line = either((address % CACHE_LINE).differs_from(0))
        with within_a_line:
            self.store(value, at)
        with at_a_line:
            vector.store(value, self.memory, [at.value], nontemporal=True, alignment=CACHE_LINE)

    def index(self, at: IndexLike = 0) -> Index:
        return Index(self.load(at))

    def extremes(self, begin: Index, end: Index) -> tuple[Index, Index]:
        """Return the unsigned minimum and maximum of a range. LLVM vectorizes the loop."""
        starts = [irtools.constant(self.element, start) for start in (-1, 0)]
        op = scf.ForOp(begin.value, end.value, Index(1).value, starts)
        with ir.InsertionPoint(op.body):
            (least, most), element = op.inner_iter_args, self.load(op.induction_variable)
            scf.yield_([arith.minui(least, element), arith.maxui(most, element)])
        return Index(op.results[0]), Index(op.results[1])

    def fill(self, value: ir.Value, begin: IndexLike, end: IndexLike) -> None:
        with loop(begin, end) as at:
            self.store(value, at)


@dataclasses.dataclass(frozen=True)
class Window:
    """Part of a row-major matrix in a flat buffer."""

    buffer: Buffer
    origin: IndexLike
    stride: IndexLike

    def at(self, row: IndexLike, column: IndexLike) -> Index:
        return Index(row) * self.stride + column + self.origin

    def down_from(self, row: IndexLike, column: IndexLike, count: int) -> list[Index]:
        """Return `at` for `count` rows. This takes a third of the ops, which saves compile time."""
        places, stride = [self.at(row, column)], Index(self.stride)
        while len(places) < count:
            places.append(places[-1] + stride)
        return places
