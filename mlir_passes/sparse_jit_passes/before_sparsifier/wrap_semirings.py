"""Wrap the scalar ops that the sparsifier does not model in its semiring ops.

Before:  %t = math.tan %a
After:   %t = sparse_tensor.unary %a present = { math.tan } absent = {}

That is right only for ops that map zero to zero. In a function marked `sparse_jit.stored_only`,
the whole body becomes one `unary` of the sparse operand, which reads the dense ones from within.
A reduction other than a sum then becomes a `sparse_tensor.reduce`, which skips what is not stored.
Elsewhere such a reduction is an error, since upstream would leave the zeros out silently.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func, sparse_tensor

from ..support import attributes, irtools
from ..support.diagnostics import PassError
from ..support.generic import Generic

_KEEP_ZERO = {"vector.broadcast", "math.tan", "math.cbrt", "math.round", "math.roundeven"}
_KEEP_ZERO |= {"complex.tan", "complex.conj"}
_ZERO_IS_IDENTITY = {"arith.addf", "arith.addi", "complex.add", "arith.subf", "arith.subi"}
_ZERO_IS_IDENTITY |= {"arith.ori", "arith.xori"}


def run(module: ir.Operation) -> None:
    for function in list(irtools.functions(module)):
        for generic in Generic.all_in(function.operation):
            if generic.sparse_inputs:
                _wrap_body(function, generic)


def _wrap_body(function: func.FuncOp, generic: Generic) -> None:
    assert generic.op is not None
    block = generic.op.regions[0].blocks[0]
    sparse = {block.arguments[at] for at in generic.sparse_inputs}
    if attributes.STORED_ONLY in function.attributes and len(sparse) == 1:
        _only_where_present(function, block, *sparse)
    for op in list(block.operations)[:-1]:
        if not sparse & set(op.operands):
            continue
        result = op.result
        accumulates = bool(generic.reduction_loops) and block.arguments[-1] in list(op.operands)
        with ir.InsertionPoint(op), op.location:
            if op.name in _KEEP_ZERO:
                result = _move_into(sparse_tensor.UnaryOp(op.result.type, op.operands[0]), op)
            elif accumulates and op.name not in _ZERO_IS_IDENTITY:
                if attributes.STORED_ONLY not in function.attributes:
                    message = f"a reduction by {op.name} would skip the unstored zeros"
                    raise PassError.at(op.location, f"{message}; add {attributes.STORED_ONLY}")
                start = _start(function, generic)
                result = _move_into(sparse_tensor.ReduceOp(*op.operands, start), op)
        sparse.add(result)


def _only_where_present(kernel: func.FuncOp, block: ir.Block, element: ir.Value) -> None:
    """Wrap the body in a `unary` of `element`, except for a last step that adds to the total.

    The steps become a function, which is inlined again afterwards. Upstream finds the dense
    operands of a region by following every path through it, and may load one before its index.
    """
    *inputs, total = block.arguments
    steps = [op for op in list(block.operations)[:-1] if total not in list(op.operands)]
    following = block.operations[len(steps)]
    terms = [x for x in following.operands if x != total]
    if not steps or len(terms) != 1:
        return
    inputs.sort(key=lambda x: x == element)
    with ir.InsertionPoint(kernel), following.location:
        type = [x.type for x in inputs], [terms[0].type]
        body = func.FuncOp(f"{kernel.name.value}_body", type, visibility="private")
        with ir.InsertionPoint(body.add_entry_block()):
            mapped = dict(zip(inputs, body.arguments, strict=True))
            for op in steps:
                irtools.clone(op, mapped)
            func.return_([mapped[terms[0]]])
    with ir.InsertionPoint(following), following.location:
        unary = sparse_tensor.UnaryOp(terms[0].type, element)
        with ir.InsertionPoint(present := unary.regions[0].blocks.append(element.type)):
            sparse_tensor.YieldOp(func.CallOp(body, [*inputs[:-1], *present.arguments]).results)
    following.operands[list(following.operands).index(terms[0])] = unary.result
    for op in reversed(steps):
        op.erase()


def _start(function: func.FuncOp, generic: Generic) -> ir.Value:
    fill = irtools.producer(generic.operands[-1], "linalg.fill")
    if fill is not None:
        return fill.operands[0]
    with ir.InsertionPoint(generic.op):
        element = generic.operands[-1].type.element_type
        return irtools.constant(element, function.attributes[attributes.INITIAL])


def _move_into(wrapper: ir.OpView, op: ir.OpView) -> ir.Value:
    block = wrapper.regions[0].blocks.append(*(operand.type for operand in op.operands))
    op.result.replace_all_uses_with(wrapper.result)
    block.append(op)
    for at, argument in enumerate(block.arguments):
        op.operands[at] = argument
    with ir.InsertionPoint(block):
        sparse_tensor.YieldOp([op.result])
    return wrapper.result
