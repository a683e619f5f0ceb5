"""Small questions about IR that several passes ask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import arith, bufferization, complex, func, sparse_tensor, vector

from . import attributes


def walk(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """Return the ops below `root` that have one of `names`, or all ops, outermost first."""
    found, advance = [], ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return advance

    root = root.operation
    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:] if found and found[0] == root else found


def functions(module: ir.Operation) -> Iterator[func.FuncOp]:
    return (op.opview for op in walk(module, "func.func") if len(op.regions[0].blocks))


def kernels(module: ir.Operation) -> Iterator[func.FuncOp]:
    return (function for function in functions(module) if attributes.RESULT in function.attributes)


def marked(module: ir.Operation, attribute: str) -> func.FuncOp | None:
    """Return the first function that has `attribute`, if there is one."""
    return next((x for x in functions(module) if attribute in x.attributes), None)


def encoding(type: ir.Type) -> sparse_tensor.EncodingAttr | None:
    if isinstance(type, ir.RankedTensorType) and type.encoding is not None:
        return sparse_tensor.EncodingAttr(type.encoding)
    return None


def is_sparse(value: ir.Value) -> bool:
    return encoding(value.type) is not None


def as_dense(value: ir.Value) -> ir.Value:
    if not is_sparse(value):
        return value
    type = ir.RankedTensorType.get(value.type.shape, value.type.element_type)
    return sparse_tensor.convert(type, value)


def copied(value: ir.Value) -> ir.Value:
    """Return a dense copy in a new buffer, which may be written in place."""
    dense = as_dense(value)
    return bufferization.alloc_tensor(dense.type, [], copy=dense)


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """Return the op that defines `value`, if that op has one of `names`."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.name not in names else owner.operation


def argument_attributes(function: func.FuncOp) -> list[dict[str, ir.Attribute]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.arguments]
    return [{item.name: item.attr for item in each} for each in function.attributes["arg_attrs"]]


def set_argument_attributes(function: func.FuncOp, each: list[dict[str, ir.Attribute]]) -> None:
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(item) for item in each])


def refresh_signature(function: func.FuncOp) -> None:
    """Update the function's type to match its arguments and its returned values."""
    returned = list(function.regions[0].blocks)[-1].operations[-1].operands
    types = [value.type for value in function.arguments], [value.type for value in returned]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def erase_unused(root: ir.Operation, *names: str) -> None:
    for op in reversed(walk(root, *names)):
        if len(op.results) and not any(users(result) for result in op.results):
            op.erase()


def clone(op: ir.Operation, mapped: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Copy an op without regions to the insertion point. `mapped` maps old values to new ones."""
    copy = op.clone()
    for at, operand in enumerate(op.operands):
        copy.operands[at] = mapped.get(operand, operand)
    mapped.update(zip(op.results, copy.results, strict=True))
    return copy


def widen(op: ir.Operation) -> None:
    """Turn a scalar op that has been given a vector operand into an op on all lanes."""
    shapes = [x.type.shape for x in op.operands if isinstance(x.type, ir.VectorType)]
    if not shapes:
        return
    for at, operand in enumerate(op.operands):
        if not isinstance(operand.type, ir.VectorType):
            with ir.InsertionPoint(op), op.location:
                lanes = ir.VectorType.get(shapes[0], operand.type)
                op.operands[at] = vector.broadcast(lanes, operand)
    op.result.set_type(ir.VectorType.get(shapes[0], op.result.type))


def inline(block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Copy a block of ops without regions to the insertion point, and return what it yields."""
    mapped = dict(zip(block.arguments, arguments, strict=True))
    *ops, terminator = block.operations
    for op in ops:
        clone(op, mapped)
    return [mapped.get(value, value) for value in terminator.operands]


def inline_on_lanes(
    function: func.FuncOp, arguments: Sequence[ir.Value], type: ir.Type
) -> ir.Value:
    """Inline a function of scalars on `arguments` that may be vectors. The result has `type`."""
    mapped = dict(zip(function.arguments, arguments, strict=True))
    *ops, terminator = function.entry_block.operations
    for op in ops:
        widen(clone(op, mapped))
    answer = mapped[terminator.operands[0]]
    return answer if answer.type == type else vector.broadcast(type, answer)


def numbers(op: ir.Operation, name: str) -> list[int]:
    """Return an integer attribute of a StableHLO op as a list."""
    found = op.attributes[attributes.HLO_PREFIX + name]
    return [found.value] if isinstance(found, ir.IntegerAttr) else list(found)


def integer(value: int) -> ir.IntegerAttr:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def scalar_attribute(type: ir.Type, value: float) -> ir.Attribute:
    if isinstance(type, ir.ComplexType):
        return ir.ArrayAttr.get([ir.FloatAttr.get(type.element_type, part) for part in (value, 0)])
    if isinstance(type, ir.FloatType):
        return ir.FloatAttr.get(type, value)
    return ir.IntegerAttr.get(type, int(value))


def constant(type: ir.Type, value: ir.Attribute | float) -> ir.Value:
    """Emit a constant scalar, or a splat vector."""
    scalar = type.element_type if isinstance(type, ir.VectorType) else type
    if not isinstance(value, ir.Attribute):
        value = scalar_attribute(scalar, value)
    if isinstance(type, ir.ComplexType):
        return complex.constant(type, value)
    if isinstance(type, ir.VectorType):
        value = ir.DenseElementsAttr.get_splat(type, value)
    return arith.constant(type, value)


def add(left: ir.Value, right: ir.Value) -> ir.Value:
    """Add two scalars or two vectors of any element type."""
    scalar = left.type.element_type if isinstance(left.type, ir.VectorType) else left.type
    if isinstance(scalar, ir.ComplexType):
        return complex.add(left, right)
    return (arith.addf if isinstance(scalar, ir.FloatType) else arith.addi)(left, right)


def add_lanes(lanes: ir.Value) -> ir.Value:
    element = lanes.type.element_type
    if not isinstance(element, ir.FloatType):
        return vector.reduction(element, vector.CombiningKind.ADD, lanes)
    any_order = arith.FastMathFlags.reassoc
    return vector.reduction(element, vector.CombiningKind.ADD, lanes, fastmath=any_order)


def itemsize(type: ir.Type) -> int:
    if isinstance(type, ir.ComplexType):
        return 2 * itemsize(type.element_type)
    if isinstance(type, ir.VectorType):
        return type.shape[0] * itemsize(type.element_type)
    return max(type.width // 8, 1)
