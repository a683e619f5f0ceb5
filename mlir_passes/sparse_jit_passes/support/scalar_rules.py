"""The scalar body of each elementwise StableHLO op, by the kind of its operands."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir
from mlir.dialects import arith, complex

from . import attributes, irtools
from .diagnostics import PassError

ScalarRule = Callable[..., ir.Value]  # (op, *scalars)
RULES: dict[str, ScalarRule] = {}

_KINDS = ("float", "signed", "unsigned", "complex")
_ONE_OP = {
    "add": ("arith.addf", "arith.addi", "arith.addi", "complex.add"),
    "subtract": ("arith.subf", "arith.subi", "arith.subi", "complex.sub"),
    "multiply": ("arith.mulf", "arith.muli", "arith.muli", "complex.mul"),
    "divide": ("arith.divf", "arith.divsi", "arith.divui", "complex.div"),
    "maximum": ("arith.maximumf", "arith.maxsi", "arith.maxui", None),
    "minimum": ("arith.minimumf", "arith.minsi", "arith.minui", None),
    "and": (None, "arith.andi", "arith.andi", None),
    "or": (None, "arith.ori", "arith.ori", None),
    "xor": (None, "arith.xori", "arith.xori", None),
    "shift_left": (None, "arith.shli", "arith.shli", None),
    "shift_right_arithmetic": (None, "arith.shrsi", "arith.shrsi", None),
    "shift_right_logical": (None, "arith.shrui", "arith.shrui", None),
    "remainder": ("arith.remf", "arith.remsi", "arith.remui", None),
    "fma": ("math.fma", None, None, None),
    "atan2": ("math.atan2", None, None, None),
    "power": ("math.powf", None, None, "complex.pow"),
    "negate": ("arith.negf", None, None, "complex.neg"),
    "abs": ("math.absf", "math.absi", None, "complex.abs"),
    "real": (None, None, None, "complex.re"),
    "imag": (None, None, None, "complex.im"),
    "sine": ("math.sin", None, None, "complex.sin"),
    "cosine": ("math.cos", None, None, "complex.cos"),
    "tan": ("math.tan", None, None, "complex.tan"),
    "tanh": ("math.tanh", None, None, "complex.tanh"),
    "sqrt": ("math.sqrt", None, None, "complex.sqrt"),
    "rsqrt": ("math.rsqrt", None, None, "complex.rsqrt"),
    "cbrt": ("math.cbrt", None, None, None),
    "exponential": ("math.exp", None, None, "complex.exp"),
    "exponential_minus_one": ("math.expm1", None, None, "complex.expm1"),
    "log": ("math.log", None, None, "complex.log"),
    "log_plus_one": ("math.log1p", None, None, "complex.log1p"),
    "floor": ("math.floor", None, None, None),
    "ceil": ("math.ceil", None, None, None),
    "round_nearest_afz": ("math.round", None, None, None),
    "round_nearest_even": ("math.roundeven", None, None, None),
}


def kind_of(type: ir.Type) -> str:
    if isinstance(type, ir.ComplexType):
        return "complex"
    if isinstance(type, ir.FloatType):
        return "float"
    return "unsigned" if type.is_unsigned or type.width == 1 else "signed"


def signless(type: ir.Type) -> ir.Type:
    """Drop an integer type's signedness. arith keeps that in its ops, StableHLO in its types."""
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, signless(type.element_type), type.encoding)
    return ir.IntegerType.get_signless(type.width) if isinstance(type, ir.IntegerType) else type


def apply(name: str, element: ir.Type, *scalars: ir.Value) -> ir.Value:
    """Emit the op of `_ONE_OP` called `name`, on scalars whose StableHLO type is `element`."""
    kind, type = kind_of(element), signless(element)
    if kind == "unsigned" and element.width == 1 and name == "add":
        name = "or"
    if name == "negate" and kind in ("signed", "unsigned"):
        return arith.subi(irtools.constant(type, 0), *scalars)
    target = _ONE_OP[name][_KINDS.index(kind)]
    if target is None:
        raise PassError.at(ir.Location.current, f"no lowering of stablehlo.{name} on {element}")
    if target in ("complex.abs", "complex.re", "complex.im"):
        type = element.element_type
    return ir.Operation.create(target, [type], list(scalars)).result


def convert(value: ir.Value, source: ir.Type, target: ir.Type) -> ir.Value:
    before, after, type = kind_of(source), kind_of(target), signless(target)
    if value.type == type:
        return value
    if after == "complex":
        part = target.element_type
        if before != "complex":
            return complex.create_(type, convert(value, source, part), irtools.constant(part, 0))
        parts = (apply(name, source, value) for name in ("real", "imag"))
        return complex.create_(type, *(convert(x, source.element_type, part) for x in parts))
    if before == "complex":
        return convert(apply("real", source, value), source.element_type, target)
    if target.width == 1:
        return _compare("NE", source, value, irtools.constant(value.type, 0))
    if before == after == "float":
        if source.width == target.width:
            return arith.truncf(type, arith.extf(ir.F32Type.get(), value))
        return (arith.extf if target.width > source.width else arith.truncf)(type, value)
    if before == "float":
        return (arith.fptosi if after == "signed" else arith.fptoui)(type, value)
    if after == "float":
        return (arith.sitofp if before == "signed" else arith.uitofp)(type, value)
    if target.width < source.width:
        return arith.trunci(type, value)
    return (arith.extsi if before == "signed" else arith.extui)(type, value)


def _compare(direction: str, element: ir.Type, left: ir.Value, right: ir.Value) -> ir.Value:
    kind = kind_of(element)
    if kind == "complex":
        return (complex.eq if direction == "EQ" else complex.neq)(left, right)
    if kind == "float":
        name = "UNE" if direction == "NE" else f"O{direction}"
        return arith.cmpf(arith.CmpFPredicate[name], left, right)
    sign = "" if direction in ("EQ", "NE") else kind[0]
    return arith.cmpi(arith.CmpIPredicate[sign + direction.lower()], left, right)


def scalar_rule(*names: str) -> Callable[[ScalarRule], ScalarRule]:
    def register(rule: ScalarRule) -> ScalarRule:
        RULES.update({f"stablehlo.{name}": rule for name in names})
        return rule

    return register


def element_of(value: ir.Value) -> ir.Type:
    return value.type.element_type


@scalar_rule(*_ONE_OP)
def _one_op(op: ir.Operation, *scalars: ir.Value) -> ir.Value:
    return apply(op.name.removeprefix("stablehlo."), element_of(op.operands[0]), *scalars)


@scalar_rule("convert")
def _convert(op: ir.Operation, value: ir.Value) -> ir.Value:
    return convert(value, element_of(op.operands[0]), element_of(op.result))


@scalar_rule("bitcast_convert")
def _bitcast(op: ir.Operation, value: ir.Value) -> ir.Value:
    return arith.bitcast(signless(element_of(op.result)), value)


@scalar_rule("compare")
def _comparison(op: ir.Operation, left: ir.Value, right: ir.Value) -> ir.Value:
    direction = op.attributes[attributes.HLO_PREFIX + "comparison_direction"].value
    return _compare(direction, element_of(op.operands[0]), left, right)


@scalar_rule("select")
def _select(op: ir.Operation, *scalars: ir.Value) -> ir.Value:
    return arith.select(*scalars)


@scalar_rule("not")
def _not(op: ir.Operation, value: ir.Value) -> ir.Value:
    return arith.xori(value, irtools.constant(value.type, -1))


@scalar_rule("clamp")
def _clamp(op: ir.Operation, low: ir.Value, value: ir.Value, high: ir.Value) -> ir.Value:
    element = element_of(op.result)
    return apply("minimum", element, apply("maximum", element, value, low), high)


@scalar_rule("sign")
def _sign(op: ir.Operation, value: ir.Value) -> ir.Value:
    element, result = element_of(op.result), value
    if kind_of(element) == "complex":
        raise PassError.at(op.location, f"no lowering of {op.name} on {element}")
    for direction, sign in (("GT", 1), ("LT", -1)):
        test = _compare(direction, element, value, irtools.constant(value.type, 0))
        result = arith.select(test, irtools.constant(value.type, sign), result)
    return result
