"""Apply a bound kernel's epilogue to whatever it stores as final.

Before:  vector.store %sums, %result[%at]
After:   %bias = vector.load %operand[%at mod 64]
         vector.store (%sums + %bias), %result[%at]

The epilogue's operands become the kernel's last buffers before its result. No vector crosses from
one row of the result into the next, and along a row an operand is constant or contiguous.
"""

from __future__ import annotations

import dataclasses

from mlir import ir
from mlir.dialects import func

from ..support import attributes, irtools
from ..support.diagnostics import PassError
from .binding.builders import Buffer, Index


@dataclasses.dataclass(frozen=True)
class _Operand:
    """An epilogue's operand. `repeats` and `period` are the two numbers of `attributes.REACH`."""

    buffer: Buffer
    repeats: int
    period: int

    def meeting(self, type: ir.Type, at: Index) -> ir.Value:
        """Load the operand's elements that meet the result's elements from `at` on."""
        place = at // self.repeats % self.period if self.period else at // self.repeats
        return self.buffer.load(place, type if self.repeats == 1 != self.period else None)


def run(module: ir.Operation) -> None:
    epilogue = irtools.marked(module, attributes.EPILOGUE)
    if epilogue is None or attributes.LAUNCH not in module.attributes:
        return
    views = [op for op in irtools.walk(module, "memref.view") if attributes.FINAL in op.attributes]
    if not views:
        raise PassError.at(epilogue.location, "this kernel cannot have an epilogue")
    (view,) = views
    operands = _bind_operands(epilogue, view)
    for store in irtools.users(view.result):
        if store.name in ("memref.store", "vector.store"):
            with ir.InsertionPoint(store), store.location:
                value, _, at = store.operands
                scalars = [value, *(x.meeting(value.type, Index(at)) for x in operands)]
                store.operands[0] = irtools.inline_on_lanes(epilogue, scalars, value.type)
    epilogue.erase()


def _bind_operands(epilogue: func.FuncOp, view: ir.Operation) -> list[_Operand]:
    result = view.operands[0]
    del view.attributes[attributes.FINAL]
    reaches = [notes[attributes.REACH] for notes in irtools.argument_attributes(epilogue)[1:]]
    block = result.owner
    *buffers, last = result, *(block.add_argument(result.type, view.location) for _ in reaches)
    if buffers:
        result.replace_all_uses_with(last)
        irtools.refresh_signature(block.owner)
    with ir.InsertionPoint.at_block_begin(block), view.location:
        element = view.result.type.element_type
        return [
            _Operand(Buffer.view(raw, element), *reach)
            for raw, reach in zip(buffers, reaches, strict=True)
        ]
