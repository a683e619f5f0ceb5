"""Let a sparsified kernel reduce its term, in place of the product of its operands.

Before:  %total = arith.maximumf %so_far, (%a * %x) * %y
After:   %total = arith.maximumf %so_far, select(%a != 0, %x - %y, -inf)

The product, from left to right, has the loops that any term needs: over the entries of the first
operand alone. Shown the term itself, the sparsifier would refuse a select or visit every position.
"""

from __future__ import annotations

from mlir import ir

from ..support import attributes, irtools
from ..support.diagnostics import PassError


def run(module: ir.Operation) -> None:
    if (term := irtools.marked(module, attributes.TERM)) is None:
        return
    for kernel in irtools.kernels(module):
        chain, factors = irtools.walk(kernel, "arith.mulf"), len(term.arguments)
        if len(chain) != factors - 1 or irtools.walk(kernel, "linalg.generic"):
            message = f"apply-term needs the loops over a product of {factors} operands"
            raise PassError.at(kernel.location, message)
        arguments, product = [chain[0].operands[0], *(op.operands[1] for op in chain)], chain[-1]
        for load in (x.owner for x in arguments if x.owner.parent == kernel.operation):
            load.move_before(chain[0])  # outside the loops, it would miss `narrow-last-tile`
        with ir.InsertionPoint(product), product.location:
            value = irtools.inline_on_lanes(term, arguments, product.result.type)
        product.result.replace_all_uses_with(value)
        for op in reversed(chain):
            op.erase()
    term.erase()
