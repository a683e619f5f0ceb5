"""Turn a kernel's epilogue into arithmetic on scalars. An epilogue has no loops of its own.

Before:  func @epilogue(%sum: tensor<f32>, %bias: tensor<f32>) { stablehlo.add %sum, %bias }
After:   func @epilogue(%sum: f32, %bias: f32) { arith.addf %sum, %bias }
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from ..support import attributes, irtools, scalar_rules
from ..support.diagnostics import PassError


def run(module: ir.Operation) -> None:
    if (function := irtools.marked(module, attributes.EPILOGUE)) is not None:
        _scalarize(function)


def _scalarize(function: func.FuncOp) -> None:
    *ops, terminator = (op.operation for op in function.entry_block.operations)
    for value in (*function.arguments, *(x for op in ops for x in op.results)):
        if not isinstance(value.type, ir.RankedTensorType) or value.type.rank:
            raise PassError.at(function.location, "an epilogue takes tensors of rank 0")
    # The rules read the tensors' types, so those arguments stay until the end.
    block, tensors = function.entry_block, list(function.arguments)
    scalars = {x: block.add_argument(x.type.element_type, function.location) for x in tensors}
    for op in ops:
        with ir.InsertionPoint(op), op.location:
            scalars[op.result] = _scalar(op, [scalars[x] for x in op.operands])
    terminator.operands[0] = scalars[terminator.operands[0]]
    for op in reversed(ops):
        op.erase()
    for _ in tensors:
        block.erase_argument(0)
    irtools.refresh_signature(function)


def _scalar(op: ir.Operation, operands: list[ir.Value]) -> ir.Value:
    if op.name == "stablehlo.constant":
        value = op.attributes[attributes.HLO_PREFIX + "value"].get_splat_value()
        return irtools.constant(op.result.type.element_type, value)
    if op.name not in scalar_rules.RULES:
        raise PassError.at(op.location, f"an epilogue cannot hold {op.name}")
    return scalar_rules.RULES[op.name](op, *operands)
