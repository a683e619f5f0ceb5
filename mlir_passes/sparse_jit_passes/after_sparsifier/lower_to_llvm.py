"""Lower to the LLVM dialect, with hints for the code generator.

A bound kernel is loops over buffers already. Any other function still has tensors, and goes
through the rest of upstream's `sparsifier` pipeline.
"""

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from ..support import attributes, irtools, machine

_FROM_LOOPS = (
    "canonicalize",
    "convert-complex-to-standard",
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "convert-math-to-llvm",
    "convert-math-to-libm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_FROM_TENSORS = ("sparsifier{enable-runtime-library=false}",)


def run(module: ir.Operation) -> None:
    bound = attributes.LAUNCH in module.attributes
    if bound:
        _keep_loops_rolled(module)
    # The sparsifier wraps buffers that it has just allocated, so nothing aliases them. The
    # bufferization that follows must be told so.
    for op in irtools.walk(module, "bufferization.to_tensor"):
        op.attributes["restrict"] = op.attributes["writable"] = ir.UnitAttr.get()
    passes = ",".join(_FROM_LOOPS if bound else _FROM_TENSORS)
    PassManager.parse(f"builtin.module({passes})").run(module)
    if bound:
        _declare_buffers_distinct(module)
    if bound and machine.host().is_intel:
        _pin_tile_addresses(module)
    _name_target(module)


def _keep_loops_rolled(module: ir.Operation) -> None:
    """Forbid unrolling over a row's entries. It adds a branch on the length, which mispredicts."""
    rolled = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    for loop in irtools.walk(module, "scf.for"):
        is_counted = all(irtools.producer(x, "arith.constant") for x in list(loop.operands)[:2])
        if not is_counted:
            loop.attributes["loop_annotation"] = rolled


def _declare_buffers_distinct(module: ir.Operation) -> None:
    """Mark all pointers `noalias`, so that loads may move past stores.

    This is safe because XLA never lets a result overlap an operand.
    """
    distinct = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})
    for function in irtools.walk(module, "llvm.func"):
        for body in function.regions[0].blocks:
            is_pointer = [str(argument.type) == "!llvm.ptr" for argument in body.arguments]
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(
                [distinct if each else ir.DictAttr.get({}) for each in is_pointer]
            )
            break


def _pin_tile_addresses(module: ir.Operation) -> None:
    """Compute a tile's address once, since Intel splits an FMA with an index register in two.

    Other cores do not split the FMA, and there the addition would only take a slot.
    """
    for product in irtools.walk(module, "llvm.fmul"):
        type = product.result.type
        is_tile = (
            isinstance(type, ir.VectorType) and irtools.itemsize(type) > machine.host().vector_bytes
        )
        loads = [x for each in product.operands if (x := irtools.producer(each, "llvm.load"))]
        # Of two loads, one belongs outside the loop, and LLVM does not move what is pinned.
        if is_tile and len(loads) == 1:
            (load,), address = loads, loads[0].operands[0]
            if not irtools.producer(address, "llvm.inline_asm"):
                with ir.InsertionPoint(load), load.location:
                    load.operands[0] = llvm.inline_asm(address.type, [address], "", "=r,0")


def _name_target(module: ir.Operation) -> None:
    target = machine.host()
    # Without the width, some CPU models would have 512-bit vectors split in two.
    notes = [("prefer-vector-width", str(8 * target.vector_bytes))]
    notes += [("target-cpu", target.cpu), ("target-features", target.features)]
    for function in irtools.walk(module, "llvm.func"):
        # The ExecutionEngine's wrapper is compiled for the host, as any code inlined there would
        # be.
        function.attributes["no_inline"] = ir.UnitAttr.get()
        function.attributes["passthrough"] = ir.ArrayAttr.get(
            [ir.ArrayAttr.get([ir.StringAttr.get(text) for text in note]) for note in notes]
        )
