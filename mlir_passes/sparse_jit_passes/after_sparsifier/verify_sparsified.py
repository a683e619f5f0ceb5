"""Report a sparse `linalg.generic` that the sparsifier silently left behind.

This pass also removes the "Emitted from" note from the loops that the sparsifier did emit, since
that note would read like such a leftover.
"""

from mlir import ir

from ..support import irtools
from ..support.diagnostics import PassError


def run(module: ir.Operation) -> None:
    for op in irtools.walk(module, "linalg.generic"):
        if any(irtools.is_sparse(operand) for operand in op.operands):
            raise PassError.at(op.location, "the sparsifier could not handle this operation")
    for op in irtools.walk(module, "scf.for", "scf.while", "scf.parallel"):
        if "Emitted from" in op.attributes:
            del op.attributes["Emitted from"]
