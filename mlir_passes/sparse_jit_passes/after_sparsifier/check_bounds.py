"""Check every load and store of a bound kernel. For tests: SPARSE_JIT_CHECKED=1 turns it on.

Before:  memref.load %buffer[%i]
After:   memref.load %buffer[fits(%i) ? %i : 0], having set the flag in the scratch if it does not

The runtime then fails the call, once the kernel has returned.
"""

from mlir import ir
from mlir.dialects import arith, vector

from ..support import attributes, irtools
from .binding.builders import Buffer, Index, when
from .binding.frame import SCRATCH_ARGUMENT

_ACCESSES = ("memref.load", "memref.store", "vector.load", "vector.store")


def run(module: ir.Operation) -> None:
    if attributes.LAUNCH not in module.attributes:
        return
    for function in irtools.functions(module):
        flags = Buffer(function.arguments[SCRATCH_ARGUMENT])
        for op in irtools.walk(function.operation, *_GUARDS):
            with ir.InsertionPoint(op), op.location:
                _GUARDS[op.name](op, flags)


def _guard(op: ir.Operation, flags: Buffer) -> None:
    *stored, buffer, at = op.operands
    count = (stored or op.results)[0].type.shape[0] if op.name.startswith("vector") else 1
    size = Buffer(buffer).length()
    outside = arith.ori(Index(at).below(0), size.below(Index(at) + count))
    with when(outside):
        flags.store(Index(1))
    op.operands[len(op.operands) - 1] = arith.select(outside, Index(0).value, at)


def _guard_lanes(op: ir.Operation, flags: Buffer) -> None:
    buffer, at, mask, _ = op.operands
    before, within = (
        vector.create_mask(mask.type, [(edge - at).value])
        for edge in (Index(0), Buffer(buffer).length())
    )
    op.operands[2] = allowed = arith.andi(mask, arith.xori(before, within))
    refused = arith.xori(mask, allowed)
    with when(vector.reduction(mask.type.element_type, vector.CombiningKind.OR, refused)):
        flags.store(Index(1))


_GUARDS = {**dict.fromkeys(_ACCESSES, _guard), "vector.maskedload": _guard_lanes}
