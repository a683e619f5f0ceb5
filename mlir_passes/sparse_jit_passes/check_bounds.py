"""Check every load and store of a flat buffer. For tests: SPARSE_JIT_CHECKED=1 turns it on.

Before:  memref.load %buffer[%i]
After:   memref.load %buffer[fits(%i) ? %i : 0], after a call of @sparse_jit_out_of_bounds if not

The runtime defines that function, and fails the call once the kernel has returned.
"""

from mlir import ir
from mlir.dialects import arith, func, memref, scf

from . import irtools
from .binding.builders import Index

REPORT = "sparse_jit_out_of_bounds"


def run(module: ir.Operation) -> None:
    accesses = irtools.walk(module, "memref.load", "memref.store", "vector.load", "vector.store")
    flat = [op for op in accesses if len(op.operands) == 2 + op.name.endswith("store")]
    if not flat:
        return
    with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]), module.location:
        func.FuncOp(REPORT, ([], []), visibility="private")
    for op in flat:
        *stored, buffer, at = op.operands
        moved = (stored or op.results)[0].type
        count = moved.shape[0] if op.name.startswith("vector") else 1
        with ir.InsertionPoint(op), op.location:
            size = memref.dim(buffer, Index(0).value)
            before = arith.cmpi(arith.CmpIPredicate.slt, at, Index(0).value)
            beyond = arith.cmpi(arith.CmpIPredicate.sgt, (Index(at) + count).value, size)
            outside = arith.ori(before, beyond)
            with ir.InsertionPoint(scf.IfOp(outside).then_block):
                func.call([], REPORT, [])
                scf.yield_([])
            op.operands[len(op.operands) - 1] = arith.select(outside, Index(0).value, at)
