"""Outside kernels, give the sparsifier what a body makes of unstored zeros.

Before:  %t = math.exp %a
After:   %t = sparse_tensor.unary %a present = { math.exp } absent = { 1.0 }

The sparsifier models sums and products. So all the arithmetic on one sparse element becomes one
`unary`, and folding it at zero tells what a gap gives. If that is zero, only entries are visited.
A generic with any other use of a sparse element, such as a `select` between it and a dense one,
runs on dense copies: upstream would refuse it, or leave the zeros out in silence.
"""

from __future__ import annotations

import itertools

from mlir import ir
from mlir.dialects import func, sparse_tensor
from mlir.passmanager import PassManager

from ..support import attributes, irtools
from ..support.generic import Generic
from .annotate_encodings import annotated

_SUMS = {"arith.addf", "arith.addi", "complex.add", "arith.subf", "arith.subi", "complex.sub"}
_MODELLED = _SUMS | {"arith.mulf", "arith.muli", "complex.mul", "arith.negf", "complex.neg"}


def run(module: ir.Operation) -> None:
    for function in irtools.functions(module):
        if (
            attributes.RESULT in function.attributes
            or attributes.STORED_ONLY in function.attributes
        ):
            continue
        for op in irtools.walk(function, "linalg.generic"):
            # A generic with nested regions was already written for the sparsifier.
            is_plain = not any(len(inner.regions) for inner in irtools.walk(op))
            if is_plain and len(op.results) == 1 and any(map(irtools.is_sparse, op.operands)):
                with op.location:
                    _model(op)


def _model(op: ir.Operation) -> None:
    block = op.regions[0].blocks[0]
    inputs = list(zip(op.operands, block.arguments, strict=True))[:-1]
    elements = [element for tensor, element in inputs if irtools.is_sparse(tensor)]
    maps = [_unary_map(block, element) for element in elements]
    gaps = [_at_zero(element, steps) for element, steps in zip(elements, maps, strict=True)]
    wrapped = [op for steps in maps for op in steps]
    reduces = "reduction" in str(op.attributes["iterator_types"])
    is_modelled = _is_modelled(block, elements, wrapped) and (not reduces or _adds_up(block))
    keeps_zeros = bool(elements) and all(gap is not None and _is_zero(gap) for gap in gaps)
    adds_dense = _adds_dense(block, elements)
    crashes = (adds_dense or not keeps_zeros) and _lacks_a_bound(op, counts_result=not adds_dense)
    if any(gap is None for gap in gaps) or not is_modelled or crashes:
        _make_dense(op)
        return
    _align_storage(op)
    for element, steps, gap in zip(elements, maps, gaps, strict=True):
        if steps:
            _wrap(element, steps, gap)
    if not keeps_zeros or reduces:
        _make_result_dense(op)


def _align_storage(op: ir.Operation) -> None:
    """Convert a matrix whose storage order conflicts with an earlier one's, as in `a + a.T`."""
    generic, before = Generic.read(op), set[tuple[int, int]]()
    for at in generic.sparse_inputs if generic else ():
        assert generic is not None
        type, loops = generic.operands[at].type, generic.indexing[at]
        levels = sparse_tensor.EncodingAttr(type.encoding).dim_to_lvl
        if levels is not None and not levels.is_permutation:
            continue
        axes = (
            [ir.AffineDimExpr(x).position for x in levels.results] if levels else range(type.rank)
        )
        order = [loops[axis] for axis in axes]
        if type.rank == 2 and (order[1], order[0]) in before:
            format = ir.StringAttr.get("csr" if axes[0] else "csc")
            with ir.InsertionPoint(op):
                op.operands[at] = sparse_tensor.convert(annotated(type, format), op.operands[at])
        else:
            before.update(itertools.combinations(order, 2))


def _is_constant(value: ir.Value) -> bool:
    return getattr(value.owner, "name", "").endswith(".constant")


def _unary_map(block: ir.Block, element: ir.Value) -> list[ir.Operation]:
    """Return the ops that depend on `element` alone.

    The list is empty unless the ops need a `unary`, and only the last result is used elsewhere.
    """
    derived, steps = {element}, []
    for op in list(block.operations)[:-1]:
        varying = {x for x in op.operands if not _is_constant(x)}
        if varying and varying <= derived:
            derived.update(op.results)
            steps.append(op.operation)
    escaping = {x for x in derived if any(user not in steps for user in irtools.users(x))}
    is_needed = any(op.name not in _MODELLED - _SUMS for op in steps)
    return steps if is_needed and escaping == {steps[-1].result} else []


def _copy(steps: list[ir.Operation], element: ir.Value, stand_in: ir.Value) -> ir.Value:
    mapped = {element: stand_in}
    for op in steps:
        for constant in filter(_is_constant, op.operands):
            irtools.clone(constant.owner, mapped)
        irtools.clone(op, mapped)
    return mapped[steps[-1].result]


def _at_zero(element: ir.Value, steps: list[ir.Operation]) -> ir.Attribute | None:
    """Return the constant that `steps` give if `element` is zero, or None if they do not fold."""
    if not steps:
        return irtools.scalar_attribute(element.type, 0)
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        function = func.FuncOp("at_zero", ([], [steps[-1].result.type]))
    with ir.InsertionPoint(function.add_entry_block()):
        func.return_([_copy(steps, element, irtools.constant(element.type, 0))])
    PassManager.parse("builtin.module(canonicalize)").run(scratch.operation)
    folded = scratch.body.operations[0].regions[0].blocks[0].operations[-1].operands[0]
    return folded.owner.attributes["value"] if _is_constant(folded) else None


def _is_zero(gap: ir.Attribute) -> bool:
    return not any(part.value for part in (gap if isinstance(gap, ir.ArrayAttr) else [gap]))


def _is_modelled(block: ir.Block, elements: list[ir.Value], wrapped: list[ir.Operation]) -> bool:
    sparse = set(elements)
    for op in list(block.operations)[:-1]:
        accumulates = block.arguments[-1] in list(op.operands)
        is_allowed = op.name in (_SUMS if accumulates else _MODELLED) or op.operation in wrapped
        if sparse & set(op.operands):
            sparse.update(op.results)
            if not is_allowed:
                return False
        elif not (is_allowed or _is_constant(op.result)):
            return False
    return True


def _adds_dense(block: ir.Block, elements: list[ir.Value]) -> bool:
    sparse, total = set(elements), block.arguments[-1]
    for op in list(block.operations)[:-1]:
        if sparse & set(op.operands):
            if op.name in _SUMS and not set(op.operands) <= {total, *sparse}:
                return True
            sparse.update(op.results)
    return False


def _lacks_a_bound(op: ir.Operation, *, counts_result: bool) -> bool:
    """Tell whether no dense operand has some loop. Upstream then crashes if it visits gaps."""
    if (generic := Generic.read(op)) is None:
        return True
    indexing = generic.indexing if counts_result else generic.indexing[:-1]
    dense = (x for n, x in enumerate(indexing) if n not in generic.sparse_inputs)
    return bool(set(range(generic.loop_count)).difference(*dense))


def _adds_up(block: ir.Block) -> bool:
    """Tell whether the body ends in `total + term` or `total - term`, the total's only use."""
    total, last = block.arguments[-1], irtools.producer(block.operations[-1].operands[0], *_SUMS)
    is_first = last is not None and (last.operands[0] == total or ".add" in last.name)
    return is_first and irtools.users(total) == [last]


def _wrap(element: ir.Value, steps: list[ir.Operation], gap: ir.Attribute) -> None:
    result = steps[-1].result
    with ir.InsertionPoint(steps[-1]):
        unary = sparse_tensor.UnaryOp(result.type, element)
    with ir.InsertionPoint(present := unary.regions[0].blocks.append(element.type)):
        sparse_tensor.YieldOp([_copy(steps, element, present.arguments[0])])
    if not _is_zero(gap):
        with ir.InsertionPoint(unary.regions[1].blocks.append()):
            sparse_tensor.YieldOp([irtools.constant(result.type, gap)])
    result.replace_all_uses_with(unary.result)
    for op in reversed(steps):
        op.erase()


def _make_dense(op: ir.Operation) -> None:
    with ir.InsertionPoint(op):
        for at, operand in enumerate(list(op.operands)[:-1]):
            op.operands[at] = irtools.as_dense(operand)
    _make_result_dense(op)


def _make_result_dense(op: ir.Operation) -> None:
    """Compute a sparse result as a dense one, and convert it afterwards.

    The sparsifier can insert entries only in the order of storage.
    """
    type, last = op.result.type, len(op.operands) - 1
    if irtools.is_sparse(op.result):
        with ir.InsertionPoint(op):
            op.operands[last] = irtools.as_dense(op.operands[last])
        op.result.set_type(op.operands[last].type)
        with ir.InsertionPoint.after(op):
            converted = sparse_tensor.ConvertOp(type, op.result)
        op.result.replace_all_uses_except(converted.result, converted.operation)
