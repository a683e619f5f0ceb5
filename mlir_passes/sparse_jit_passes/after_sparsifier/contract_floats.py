"""Allow fused multiply-adds. The sparsifier rebuilds arithmetic without its flags.

Before:  arith.addf %sum, %product
After:   arith.addf %sum, %product fastmath<contract>

An FMA rounds once where the two ops round twice. Infinities and NaNs keep their meaning.
"""

from mlir import ir

from ..support import irtools


def run(module: ir.Operation) -> None:
    contract = ir.Attribute.parse("#arith.fastmath<contract>")
    for op in irtools.walk(module, "arith.addf", "arith.subf", "arith.mulf"):
        op.attributes["fastmath"] = contract
