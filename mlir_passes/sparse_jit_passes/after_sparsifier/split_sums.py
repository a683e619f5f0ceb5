"""Split the sum of a row into several, which take its entries in turn. This reorders the sum.

Before:  %s = for %e = %a to %b iter_args(%zero) { ... }
After:   %p:4 = for %e = %a to %whole step 4 iter_args(%zero, %zero, %zero, %zero) { ... }
         %s = for %e = %whole to %b iter_args(%p#0 + %p#1 + %p#2 + %p#3) { as before }

With one narrow sum, each multiply-add waits for the one before.
"""

from __future__ import annotations

import functools

from mlir import ir
from mlir.dialects import scf

from ..support import attributes, irtools
from .binding.builders import Index, peel_steps


def run(module: ir.Operation) -> None:
    for loop in irtools.walk(module, "scf.for"):
        if attributes.SUMS in loop.attributes:
            count = loop.attributes[attributes.SUMS].value
            del loop.attributes[attributes.SUMS]
            with ir.InsertionPoint(loop), loop.location:
                _split(loop.opview, count)


def _split(loop: scf.ForOp, count: int) -> None:
    starts = list(loop.operands)[3:]
    zeros = [irtools.constant(start.type, 0) for start in starts]
    wide, each = peel_steps(loop, count, starts + zeros * (count - 1)), len(starts)
    with ir.InsertionPoint(wide.body):
        sums = list(wide.inner_iter_args)
        for n in range(count):
            entry, carries = Index(wide.induction_variable) + n, slice(n * each, (n + 1) * each)
            sums[carries] = irtools.inline(loop.body, [entry.value, *sums[carries]])
        scf.yield_(sums)
    for n in range(each):
        loop.operands[3 + n] = functools.reduce(irtools.add, list(wide.results)[n::each])
