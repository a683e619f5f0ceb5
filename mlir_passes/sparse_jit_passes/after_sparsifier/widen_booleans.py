"""Outside kernels, keep booleans in bytes. This build of MLIR aborts on storing an `i1`.

Before:  %b = tensor.extract %mask[%i] : tensor<8xi1>
After:   %byte = tensor.extract %mask[%i] : tensor<8xi8>;  %b = arith.trunci %byte
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from ..support import attributes, irtools

_READS = ("tensor.extract", "memref.load")
_WRITES = ["tensor.insert", "tensor.from_elements", "memref.store"]
_WRITES += ["linalg.fill", "linalg.generic", "linalg.yield"]
_GIVES_ELEMENTS = ("linalg.generic", "linalg.fill", "sparse_tensor.foreach")


def run(module: ir.Operation) -> None:
    if attributes.LAUNCH in module.attributes:
        return
    bit, byte = map(ir.IntegerType.get_signless, (1, 8))
    for op in irtools.walk(module):
        arguments = [x for region in op.regions for block in region.blocks for x in block.arguments]
        with op.location:
            for value in (*op.results, *arguments):
                if getattr(value.type, "element_type", None) == bit:
                    value.set_type(_holding(byte, value.type))
            if op.name == "arith.constant" and op.attributes["value"].type != op.result.type:
                op.attributes["value"] = _as_bytes(op.attributes["value"], op.result.type)
            if op.name in _READS and op.result.type == bit:
                _narrow(op.result, ir.InsertionPoint.after(op))
            for element in arguments if op.name in _GIVES_ELEMENTS else ():
                if element.type == bit:
                    _narrow(element, ir.InsertionPoint.at_block_begin(element.owner))
            for at, operand in enumerate(op.operands if op.name in _WRITES else ()):
                if operand.type == bit:
                    op.operands[at] = arith.extui(byte, operand, ip=ir.InsertionPoint(op))
    for function in irtools.functions(module):
        irtools.refresh_signature(function)


def _holding(element: ir.Type, type: ir.Type) -> ir.Type:
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, element, type.encoding)
    is_buffer = isinstance(type, ir.MemRefType)
    return ir.MemRefType.get(type.shape, element, type.layout) if is_buffer else type


def _as_bytes(bits: ir.Attribute, type: ir.Type) -> ir.Attribute:
    numbers = [ir.IntegerAttr.get(type.element_type, int(bits[n])) for n in range(len(bits))]
    return ir.DenseElementsAttr.get(numbers, type=type)


def _narrow(value: ir.Value, place: ir.InsertionPoint) -> None:
    bit = value.type
    value.set_type(ir.IntegerType.get_signless(8))
    narrowed = arith.TruncIOp(bit, value, ip=place)
    value.replace_all_uses_except(narrowed.result, narrowed.operation)
