"""Text crosses between jaxlib's MLIR and upstream's here, and nowhere else.

Only jaxlib knows the StableHLO dialect, so upstream gets its ops in generic form, with the
attributes that the lowering needs repeated as plain ones.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from sparse_jit_passes.support.attributes import HLO_PREFIX
from sparse_jit_passes.support.diagnostics import PassError

_COPIED = [
    "broadcast_dimensions",
    "permutation",
    "dimensions",
    "dimension",
    "value",
    "iota_dimension",
]
_COPIED += ["start_indices", "strides", "edge_padding_low", "edge_padding_high", "interior_padding"]


@contextlib.contextmanager
def parsed(text: str) -> Iterator[ir.Module]:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        try:
            yield ir.Module.parse(text)
        except ir.MLIRError as error:
            raise PassError.from_mlir(error) from None


def inlined(module: ir.Module) -> ir.Module:
    """Inline the private functions that JAX makes of its `jit`s. jaxlib's inliner skips them."""
    private = {
        op.attributes["sym_name"].value: op
        for op in _ops(module)
        if op.name == "func.func" and len(op.regions[0].blocks) == 1
        if "private" in str(op.opview.sym_visibility)
    }

    def calls() -> list[tuple[ir.Operation, str]]:
        found = [
            (op, op.attributes["callee"].value) for op in _ops(module) if op.name == "func.call"
        ]
        return [(op, name) for op, name in found if name in private]

    called = {name for _, name in calls()}
    # Each round doubles the inlined depth. The rounds are limited, since recursion would never end.
    for _ in range(len(private).bit_length()):
        for call, name in calls():
            _inline(call, private[name])
    for name in called - {name for _, name in calls()}:
        private[name].erase()
    return module


def without_chlo(module: ir.Module) -> ir.Module:
    """Rewrite CHLO ops as StableHLO. JAX uses them for the likes of `square` and `erfc`."""
    if any(op.name.startswith("chlo.") for op in _ops(module)):
        stablehlo.register_stablehlo_passes()
        pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
    return module


def _inline(call: ir.Operation, function: ir.Operation) -> None:
    copy = function.clone(ir.InsertionPoint(call))
    body = copy.regions[0].blocks[0]
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, terminator = body.operations
    for op in ops:
        op.move_before(call)
    for result, given in zip(call.results, terminator.operands, strict=True):
        result.replace_all_uses_with(given)
    copy.erase()
    call.erase()


def _stablehlo_ops(module: ir.Module) -> list[ir.Operation]:
    return [op for op in _ops(module) if op.name.startswith("stablehlo.")]


def _ops(module: ir.Module) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _complex_parts(constant: ir.Operation) -> ir.Attribute:
    """Return a complex constant as two floats, since the bindings cannot read it otherwise."""
    splat = re.search(r"dense<\(([^()]*)\)> : tensor<.*complex<(\w+)>", str(constant))
    if splat is None:
        raise PassError.at(constant.location, "a complex constant must have one value throughout")
    return ir.Attribute.parse(f"dense<[{splat[1]}]> : tensor<2x{splat[2]}>")


def _plain_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    if op.name == "stablehlo.constant" and "complex<" in str(op.result.type):
        return {"value": _complex_parts(op)}
    plain = {name: op.attributes[name] for name in _COPIED if name in op.attributes}
    if op.name == "stablehlo.dot_general":
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        for side in ("lhs", "rhs"):
            for name in (f"{side}_batching_dimensions", f"{side}_contracting_dimensions"):
                plain[name] = ir.DenseI64ArrayAttr.get(getattr(numbers, name))
    if op.name == "stablehlo.compare":
        direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"])
        plain["comparison_direction"] = ir.StringAttr.get(direction.value)
    return plain


def for_upstream(module: ir.Module, *, locations: bool = False) -> str:
    for op in _stablehlo_ops(module):
        for name, attribute in _plain_attributes(op).items():
            op.attributes[HLO_PREFIX + name] = attribute
    text: str = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=locations)
    return text


def for_people(text: str) -> str:
    """Return text that upstream printed, with any StableHLO back in its usual syntax."""
    if '"stablehlo.' not in text:
        return text
    with contextlib.suppress(PassError), parsed(text) as module:  # Other dialects may not parse.
        for op in _stablehlo_ops(module):
            for name in _plain_attributes(op):
                if HLO_PREFIX + name in op.attributes:
                    del op.attributes[HLO_PREFIX + name]
        return str(module)
    return text
