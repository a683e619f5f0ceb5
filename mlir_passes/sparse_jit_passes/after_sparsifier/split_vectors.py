"""Split the vectors of a bound kernel into lengths that LLVM keeps in vector registers.

Before:  %sum = scf.for ... iter_args(%s = %zero) -> vector<40xf32>
After:   %sum:2 = scf.for ... iter_args(%s0 = %zero0, %s1 = %zero1) -> vector<32xf32>, vector<8xf32>

From one block to the next, LLVM carries a long vector whose length is no power of two as scalars.
"""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir
from mlir.dialects import scf

from ..support import attributes, irtools, machine
from ..support.diagnostics import PassError
from .binding.builders import Buffer, Index


def run(module: ir.Operation) -> None:
    if attributes.LAUNCH in module.attributes:
        loads = irtools.walk(module, "vector.load")
        sizes = (irtools.itemsize(op.result.type.element_type) for op in loads)
        _Splitter(max(sizes, default=1)).rewrite(module)


def _pieces(type: ir.Type, itemsize: int) -> list[ir.VectorType]:
    """Return the types that a vector, or a memref's vector element, is split into.

    The list is empty if the type can stay as it is. A mask is cut like the numbers that it goes
    with, which have `itemsize`.
    """
    whole = type.element_type if isinstance(type, ir.MemRefType) else type
    if not isinstance(whole, ir.VectorType):
        return []
    if whole.element_type.width > 1:
        itemsize = irtools.itemsize(whole.element_type)
    lanes, rest, lengths = machine.host().lanes(itemsize), whole.shape[0], []
    while rest:
        lengths.append(rest if rest < lanes else 1 << (rest.bit_length() - 1))
        rest -= lengths[-1]
    return [ir.VectorType.get([n], whole.element_type) for n in lengths] if lengths[1:] else []


class _Splitter:
    def __init__(self, itemsize: int) -> None:
        self.parts: dict[ir.Value, list[ir.Value]] = {}
        self.itemsize = itemsize

    def rewrite(self, module: ir.Operation) -> None:
        replaced = []
        for op in irtools.walk(module):
            each = (_pieces(x.type, self.itemsize) for x in (*op.results, *op.operands))
            if types := next(filter(None, each), []):
                with ir.InsertionPoint(op), op.location:
                    self._split(op, types)
                replaced.append(op)
        for op in reversed(replaced):
            op.erase()

    def _flat(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [part for value in values for part in self.parts.get(value, [value])]

    def _stand_for(self, old: Iterable[ir.Value], new: Iterable[ir.Value]) -> None:
        remaining = iter(new)
        for value in old:
            if types := _pieces(value.type, self.itemsize):
                self.parts[value] = [next(remaining) for _ in types]
            else:
                value.replace_all_uses_with(next(remaining))

    def _split(self, op: ir.Operation, types: list[ir.VectorType]) -> None:
        if op.name == "scf.for":
            loop = scf.ForOp(*list(op.operands)[:3], self._flat(list(op.operands)[3:]))
            self._stand_for(op.opview.body.arguments, loop.body.arguments)
            for inner in list(op.opview.body.operations):
                loop.body.append(inner)
            self._stand_for(op.results, loop.results)
        elif op.name == "scf.yield":
            scf.yield_(self._flat(op.operands))
        elif op.name == "vector.reduction":
            total, *others = (self._piece(op, n, None, 0) for n in range(len(types)))
            for other in others:
                total = irtools.add(total, other)
            op.result.replace_all_uses_with(total)
        elif len(op.regions) or op.name == "vector.shuffle":
            raise PassError.at(op.location, f"cannot split the vectors of {op.name}")
        else:
            starts = [sum(type.shape[0] for type in types[:n]) for n in range(len(types))]
            made = [self._piece(op, n, type, starts[n]) for n, type in enumerate(types)]
            self._stand_for(op.results, made)

    def _piece(self, op: ir.Operation, n: int, type: ir.VectorType | None, start: int) -> ir.Value:
        """Emit `op` for piece `n` of its vectors, which begins at lane `start`."""
        if op.name == "arith.constant":
            return irtools.constant(type, op.attributes["value"].get_splat_value())
        if op.name == "memref.alloca":
            return Buffer.local(type, op.result.type.shape[0]).memory
        operands = [self.parts[x][n] if x in self.parts else x for x in op.operands]
        if op.name in ("vector.load", "vector.store"):
            operands[-1] = (Index(operands[-1]) + start).value
        copy = op.clone()
        for at, operand in enumerate(operands):
            copy.operands[at] = operand
        if type is not None and len(copy.results):
            copy.result.set_type(ir.VectorType.get(type.shape, copy.result.type.element_type))
        return next(iter(copy.results), None)
