"""Add up a long row in blocks, and the blocks by Kahan's method. This reorders the sum.

Before:  %s = for %e = %a to %b iter_args(%start) { ... }
After:   %head = for %e = %a to %first iter_args(%start) { as before }
         %s, %_ = for %block = %first to %b step 32 iter_args(%head, %zero) {
           %part = for %e = %block to %block + 32 iter_args(%zero) { as before }
           yield the sum with %part, and what that rounded away }

One running sum errs in proportion to its length: by 3% over three million terms in f32. A row of a
few blocks is left whole to the first loop.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, complex, scf

from ..support import attributes, irtools
from .binding.builders import Index

_LEAST_BLOCKS = 4


def run(module: ir.Operation) -> None:
    for loop in irtools.walk(module, "scf.for"):
        if attributes.BLOCK in loop.attributes:
            block = loop.attributes[attributes.BLOCK].value
            del loop.attributes[attributes.BLOCK]
            with loop.location:
                _compensate(loop.opview, block)


def _compensate(loop: scf.ForOp, block: int) -> None:
    heads = list(loop.results)
    readers = [[(use.owner, use.operand_number) for use in head.uses] for head in heads]
    with ir.InsertionPoint(loop):
        begin, end = map(Index, list(loop.operands)[:2])
        length = end - begin
        is_short = length.below(_LEAST_BLOCKS * block)
        first = arith.select(is_short, end.value, (begin + length % block).value)
        zeros = [irtools.constant(head.type, 0) for head in heads]
        loop.operands[1], step = first, Index(block).value
    with ir.InsertionPoint.after(loop):
        blocks = scf.ForOp(first, end.value, step, heads + zeros)
    with ir.InsertionPoint(blocks.body):
        start, carried = Index(blocks.induction_variable), list(blocks.inner_iter_args)
        entries = scf.ForOp(start.value, (start + block).value, Index(1).value, zeros)
        with ir.InsertionPoint(entries.body):
            scf.yield_(irtools.inline(loop.body, list(entries.body.arguments)))
        steps = map(_kahan_step, entries.results, carried, carried[len(heads) :])
        scf.yield_([each for column in zip(*steps, strict=True) for each in column])
    for total, uses in zip(blocks.results, readers, strict=False):
        for reader, place in uses:
            reader.operands[place] = total


def _kahan_step(part: ir.Value, total: ir.Value, lost: ir.Value) -> tuple[ir.Value, ir.Value]:
    is_complex, zero = isinstance(part.type, ir.ComplexType), irtools.constant(part.type, 0)
    subtract = complex.sub if is_complex else arith.subf
    addend = irtools.add(part, lost)
    new_total = irtools.add(total, addend)
    lost = subtract(addend, subtract(new_total, total))
    # After an infinity nothing was lost, and a correction would turn the sum into NaN.
    probe = subtract(lost, lost)
    is_finite = (
        complex.eq(probe, zero) if is_complex else arith.cmpf(arith.CmpFPredicate.OEQ, probe, zero)
    )
    return new_total, arith.select(is_finite, lost, zero)
