"""Turn `sparse_jit.format` attributes into `sparse_tensor` encodings.

Before:  func.func @f(%a: tensor<8x4xf32> {sparse_jit.format = "csr"})
After:   func.func @f(%a: tensor<8x4xf32, #csr> {sparse_jit.format = "csr"})

A result with the attribute passes its encoding on to the value that is returned.
"""

from mlir import ir
from mlir.dialects import sparse_tensor

from ..support import attributes, irtools
from ..support.diagnostics import PassError
from ..support.formats import Format, Level


def run(module: ir.Operation) -> None:
    for function in irtools.functions(module):
        returned = list(function.regions[0].blocks)[-1].operations[-1].operands
        for values, key in ((function.arguments, "arg_attrs"), (returned, "res_attrs")):
            if key not in function.attributes:
                continue
            for value, given in zip(values, function.attributes[key], strict=True):
                if attributes.FORMAT in given:
                    try:
                        value.set_type(annotated(value.type, given[attributes.FORMAT]))
                    except ValueError as error:
                        raise PassError.at(function.location, str(error)) from error
        irtools.refresh_signature(function)


def annotated(type: ir.Type, spelling: ir.Attribute) -> ir.Type:
    if not isinstance(type, ir.RankedTensorType):
        raise ValueError(f"only a tensor can have a format, not {type}")
    format = Format.parse(ir.StringAttr(spelling).value)
    levels = format.levels(type.rank)
    if format.block and any(n % size for n, size in zip(type.shape, format.block, strict=True)):
        raise ValueError(f"the blocks of {format} do not divide {type}")
    encoding = sparse_tensor.EncodingAttr.get(
        [_level_type(level) for level in levels],
        ir.AffineMap.get(type.rank, 0, [_expression(level) for level in levels]),
        None,
        32,
        format.coordinate_bits,
    )
    return ir.RankedTensorType.get(type.shape, type.element_type, encoding)


def _level_type(level: Level) -> int:
    properties = [] if level.unique else [sparse_tensor.LevelProperty.non_unique]
    if level.kind == "singleton":
        properties.append(sparse_tensor.LevelProperty.soa)
    kind = getattr(sparse_tensor.LevelFormat, level.kind)
    return sparse_tensor.EncodingAttr.build_level_type(kind, properties)


def _expression(level: Level) -> ir.AffineExpr:
    axis = ir.AffineDimExpr.get(level.axis)
    if level.outer:
        return ir.AffineExpr.get_floor_div(axis, level.outer)
    return ir.AffineExpr.get_mod(axis, level.inner) if level.inner else axis
