"""Lower to the LLVM dialect.

A bound kernel is loops over buffers already. Any other function still has tensors, and goes
through the rest of upstream's `sparsifier` pipeline.
"""

from mlir import ir
from mlir.passmanager import PassManager

from . import attributes, irtools, tuning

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
    passes = ",".join(_FROM_LOOPS if bound else _FROM_TENSORS)
    PassManager.parse(f"builtin.module({passes})").run(module)
    target = tuning.target()
    for function in irtools.walk(module, "llvm.func"):
        # Some CPU models would otherwise have 512-bit vectors split in two.
        notes = [("prefer-vector-width", str(8 * target.vector_bytes))]
        notes += [("target-cpu", target.cpu), ("target-features", target.features)]
        function.attributes["passthrough"] = ir.ArrayAttr.get(
            [ir.ArrayAttr.get([ir.StringAttr.get(text) for text in note]) for note in notes]
        )
