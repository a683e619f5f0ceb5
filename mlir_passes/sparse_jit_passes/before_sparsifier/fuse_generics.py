"""Fuse value maps, transposes and masks into the loops beside them.

Before:  %t = generic { tanh(a[k, i]) };  %y = generic { y[i] + t[i, k] * x[k] }
After:   %y = generic { y[i] + tanh(a[k, i]) * x[k] }

Before:  %p = generic { p[i, j] + u[i, k] * v[j, k] };  %y = generic { m[i, j] * p[i, j] }
After:   %y = generic { y[i, j] + m[i, j] * (u[i, k] * v[j, k]) }

A kernel takes in all of its elementwise work at once. Elsewhere dense arithmetic such as `exp(x)`
stays outside, or it would run once for each entry. The second rewrite distributes a product over a
sum, so rounding may change.
"""

from __future__ import annotations

from itertools import chain

from mlir import ir
from mlir.dialects import func, linalg

from ..support import irtools, scalar_rules
from ..support.generic import FIXED, Generic, Loops

_SUMS = ("arith.addf", "arith.addi", "complex.add")
_PRODUCTS = ("arith.mulf", "arith.muli", "complex.mul")
_PURE = ("linalg.generic", "linalg.fill", "tensor.empty", "arith.constant", "complex.constant")

_Read = tuple[ir.Value, Loops]


def run(module: ir.Operation) -> None:
    for kernel in irtools.kernels(module):
        _fuse_body(kernel)
        irtools.erase_unused(kernel.operation, *_PURE)
    for function in irtools.functions(module):
        while _fuse_one(function.operation):
            irtools.erase_unused(function.operation, *_PURE)
        irtools.erase_unused(function.operation, *_PURE)


def _fuse_body(kernel: func.FuncOp) -> None:
    """Fuse all of a kernel's elementwise generics into its last generic.

    This takes one step, since a body may have a hundred operations, and may use a result twice.
    """
    last = irtools.producer(kernel.entry_block.operations[-1].operands[0], "linalg.generic")
    if not (root := last and Generic.read(last)):
        return
    # A read is a tensor with the loops that index it. Each read maps to the generic that computes
    # it and that generic's reads, or to None if the tensor stays an operand.
    steps: dict[_Read, tuple[Generic, list[_Read]] | None] = {}

    def visit(read: _Read) -> _Read:
        if read not in steps:
            op = irtools.producer(read[0], "linalg.generic")
            source = op and Generic.read(op)
            if source and _is_map(source):
                loops = (_through(map_loops, read[1]) for map_loops in source.indexing)
                steps[read] = (
                    source,
                    list(map(visit, zip(source.operands[:-1], loops, strict=False))),
                )
            else:
                steps[read] = None
        return read

    direct = list(map(visit, zip(root.operands[:-1], root.indexing, strict=False)))
    leaves = [read for read, step in steps.items() if step is None]
    indexing = [*(loops for _, loops in leaves), root.indexing[-1]]
    if len(leaves) == len(steps) or not set(range(root.loop_count)) <= set(chain(*indexing)):
        return

    def body(*scalars: ir.Value) -> ir.Value:
        known = dict(zip(leaves, scalars, strict=False))
        for read, step in steps.items():
            if step is not None:
                known[read] = step[0].body(*(known[x] for x in step[1]), scalars[-1])
        return root.body(*(known[x] for x in direct), scalars[-1])

    root.replace_with(Generic([*(x for x, _ in leaves), root.operands[-1]], indexing, body))


def _is_map(source: Generic) -> bool:
    is_in_order = source.indexing[-1] == tuple(range(source.operands[-1].type.rank))
    return is_in_order and not source.reduction_loops and not _reads_destination(source)


def _through(map_loops: Loops, outer: Loops) -> Loops:
    """Translate the loops of a map into the loops of the generic that reads the map's result."""
    return tuple(FIXED if n == FIXED else outer[n] for n in map_loops)


def _fuse_one(function: ir.Operation) -> bool:
    for consumer in Generic.all_in(function):
        for at, value in enumerate(consumer.operands[:-1]):
            op = irtools.producer(value, "linalg.generic")
            source = op and Generic.read(op)
            if not source or source.indexing[-1] != tuple(range(value.type.rank)):
                continue
            fused = _map_into(source, consumer, at) or _mask_into(source, consumer, at)
            if fused:
                consumer.replace_with(fused)
                return True
    return False


def _steps(generic: Generic) -> list[ir.OpView]:
    assert generic.op is not None
    return list(generic.op.regions[0].blocks[0].operations)[:-1]


def _reads_destination(generic: Generic) -> bool:
    assert generic.op is not None
    return bool(irtools.users(generic.op.regions[0].blocks[0].arguments[-1]))


def _map_into(source: Generic, consumer: Generic, at: int) -> Generic | None:
    """Fuse the elementwise `source` into operand `at` of `consumer`, if that is legal and pays."""
    if source.reduction_loops or _reads_destination(source):
        return None
    if irtools.is_sparse(source.operands[-1]) and not source.sparse_inputs:
        return None
    only_moves = all(step.name.endswith(".constant") for step in _steps(source))
    if not only_moves and not source.sparse_inputs:
        return None
    loops, count = consumer.indexing[at], len(source.operands) - 1
    inner = [_through(map_loops, loops) for map_loops in source.indexing[:-1]]
    indexing = [*consumer.indexing[:at], *inner, *consumer.indexing[at + 1 :]]
    if not set(range(consumer.loop_count)) <= {loop for each in indexing for loop in each}:
        return None  # No operand would tell some loop's extent.

    def body(*scalars: ir.Value) -> ir.Value:
        value = source.body(*scalars[at : at + count], scalars[-1])
        return consumer.body(*scalars[:at], value, *scalars[at + count :])

    operands = [*consumer.operands[:at], *source.operands[:-1], *consumer.operands[at + 1 :]]
    return Generic(operands, indexing, body)


def _sums_from_zero(source: Generic) -> bool:
    fill = irtools.producer(source.operands[-1], "linalg.fill")
    start = fill and irtools.producer(fill.operands[0], "arith.constant")
    if fill and not start:
        start = irtools.producer(fill.operands[0], "complex.constant")
    if not start or not _steps(source) or _steps(source)[-1].name not in _SUMS:
        return False
    assert source.op is not None
    total = source.op.regions[0].blocks[0].arguments[-1]
    zero = irtools.scalar_attribute(total.type, 0)
    is_added = irtools.users(total) == [_steps(source)[-1].operation]
    return (
        is_added and _steps(source)[-1].operands[0] == total and start.attributes["value"] == zero
    )


def _mask_into(source: Generic, consumer: Generic, at: int) -> Generic | None:
    """Move the sparse mask by which `consumer` multiplies into the sum `source`, if possible."""
    assert consumer.op is not None
    steps, result = _steps(consumer), consumer.operands[-1]
    if len(consumer.operands) != 3 or consumer.sparse_inputs != [1 - at]:
        return None
    if consumer.reduction_loops or sorted(consumer.indexing[at]) != sorted(consumer.indexing[-1]):
        return None
    factors = set(list(consumer.op.regions[0].blocks[0].arguments)[:2])
    is_product = (
        len(steps) == 1 and steps[0].name in _PRODUCTS and set(steps[0].operands) == factors
    )
    if (
        not is_product
        or not _sums_from_zero(source)
        or len(irtools.users(consumer.operands[at])) > 1
    ):
        return None
    element = result.type.element_type
    if not irtools.is_sparse(result):
        with ir.InsertionPoint(consumer.op), consumer.op.location:
            result = linalg.fill(irtools.constant(element, 0), outs=[result])

    def body(mask: ir.Value, *scalars: ir.Value) -> ir.Value:
        total = source.body(*scalars)
        with ir.InsertionPoint(total.owner):
            term = scalar_rules.apply("multiply", element, mask, total.owner.operands[1])
        total.owner.operands[1] = term
        return total

    mask, whole = (
        tuple(n if n == FIXED else consumer.indexing[at].index(n) for n in loops)
        for loops in (consumer.indexing[1 - at], consumer.indexing[-1])
    )
    operands = [consumer.operands[1 - at], *source.operands[:-1], result]
    return Generic(operands, [mask, *source.indexing[:-1], whole], body)
