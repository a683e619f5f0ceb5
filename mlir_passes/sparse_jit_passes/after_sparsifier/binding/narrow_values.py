"""Values that a buffer holds in fewer bits than the kernel computes with."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from ...support import irtools


def stored_type(narrow: str | None, element: ir.Type) -> ir.Type:
    """Return the buffer's element type.

    A bfloat16 stays an integer, since LLVM would call a function to widen one.
    """
    if narrow is None:
        return element
    if narrow == "float16":
        return ir.F16Type.get()
    return ir.IntegerType.get_signless(16 if narrow == "bfloat16" else 8)


def widened(loaded: ir.Value, narrow: str | None) -> ir.Value:
    """Widen a scalar or a vector of `stored_type` to float32, if the stored type is narrow."""

    def shaped(scalar: ir.Type) -> ir.Type:
        is_vector = isinstance(loaded.type, ir.VectorType)
        return ir.VectorType.get(loaded.type.shape, scalar) if is_vector else scalar

    if narrow is None:
        return loaded
    floats, bits = shaped(ir.F32Type.get()), shaped(ir.IntegerType.get_signless(32))
    if narrow == "bfloat16":
        upper = arith.shli(arith.extui(bits, loaded), irtools.constant(bits, 16))
        return arith.bitcast(floats, upper)
    convert = {"float16": arith.extf, "int8": arith.sitofp, "uint8": arith.uitofp}[narrow]
    return convert(floats, loaded)
