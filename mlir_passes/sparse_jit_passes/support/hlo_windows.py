"""Rules for the StableHLO ops that cut a window out of a tensor, or put tensors into one.

The results are dense. A slice of a sparse tensor visits its entries, and builds only the slice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from mlir import ir
from mlir.dialects import arith, bufferization, linalg, memref, scf, sparse_tensor, tensor

from . import irtools, scalar_rules
from .diagnostics import PassError

Start: TypeAlias = int | ir.Value


def _index(number: Start) -> ir.Value:
    return irtools.constant(ir.IndexType.get(), number) if isinstance(number, int) else number


def _filled(op: ir.Operation, scalar: ir.Value | None = None) -> ir.Value:
    type = scalar_rules.signless(op.result.type)
    scalar = irtools.constant(type.element_type, 0) if scalar is None else scalar
    return linalg.fill(scalar, outs=[tensor.empty(type.shape, type.element_type)])


def _spread(place: Sequence[ir.Value], starts: Sequence[Start], steps: Sequence[int]) -> list[Any]:
    each = zip(place, starts, steps, strict=True)
    return [arith.addi(_index(start), arith.muli(n, _index(step))) for n, start, step in each]


def _loops(
    shape: Sequence[int], into: ir.Value, store: Callable[..., ir.Value], *place: ir.Value
) -> ir.Value:
    """Emit a loop nest that calls `store` at each place in `shape`.

    The slice ops of `tensor` would need upstream's runtime library, for strided copies.
    """
    if not shape:
        return store(into, place)
    loop = scf.ForOp(_index(0), _index(shape[0]), _index(1), [into])
    with ir.InsertionPoint(loop.body):
        inner = _loops(shape[1:], loop.inner_iter_args[0], store, *place, loop.induction_variable)
        scf.yield_([inner])
    return loop.result


def _cut(op: ir.Operation, value: ir.Value, starts: Sequence[Start], steps: list[int]) -> ir.Value:
    type = ir.RankedTensorType.get(op.result.type.shape, value.type.element_type)
    if not irtools.is_sparse(value):

        def store(into: ir.Value, place: Sequence[ir.Value]) -> ir.Value:
            return tensor.insert(tensor.extract(value, _spread(place, starts, steps)), into, place)

        return _loops(type.shape, _filled(op), store)
    # The slice goes into a buffer, since upstream cannot bufferize a `foreach` that gives a tensor.
    result = memref.alloc(ir.MemRefType.get(type.shape, type.element_type), [], [])
    linalg.fill(irtools.constant(type.element_type, 0), outs=[result])
    loop = sparse_tensor.ForeachOp([], value, [])
    body = loop.regions[0].blocks.append(*[ir.IndexType.get()] * type.rank, type.element_type)
    *coords, element = body.arguments
    with ir.InsertionPoint(body):
        place, is_inside = [], irtools.constant(ir.IntegerType.get_signless(1), 1)
        for coord, start, step, size in zip(coords, starts, steps, type.shape, strict=True):
            # A coordinate before the start wraps around, and so fails the unsigned test.
            offset = arith.subi(coord, _index(start))
            place.append(arith.divui(offset, _index(step)))
            is_hit = arith.cmpi(arith.CmpIPredicate.eq, arith.muli(place[-1], _index(step)), offset)
            is_near = arith.cmpi(arith.CmpIPredicate.ult, place[-1], _index(size))
            is_inside = arith.andi(is_inside, arith.andi(is_hit, is_near))
        with ir.InsertionPoint(scf.IfOp(is_inside).then_block):
            memref.store(element, result, place)
            scf.yield_([])
        sparse_tensor.YieldOp([])
    return bufferization.to_tensor(type, result, restrict=True, writable=True)


def _put(
    part: ir.Value, whole: ir.Value, starts: Sequence[Start], steps: Sequence[int] = ()
) -> ir.Value:
    def store(into: ir.Value, place: Sequence[ir.Value]) -> ir.Value:
        target = _spread(place, starts, steps or [1] * len(starts))
        return tensor.insert(tensor.extract(dense, place), into, target)

    dense = irtools.as_dense(part)
    return _loops(part.type.shape, whole, store)


def _clamped(op: ir.Operation, starts: Sequence[ir.Value], sizes: Sequence[int]) -> list[ir.Value]:
    found, element = [], op.operands[len(op.operands) - 1].type.element_type
    cast = arith.index_castui if element.is_unsigned else arith.index_cast
    for start, size, extent in zip(starts, sizes, op.operands[0].type.shape, strict=True):
        position = cast(ir.IndexType.get(), tensor.extract(start, []))
        found.append(arith.minsi(arith.maxsi(position, _index(0)), _index(extent - size)))
    return found


def _slice(op: ir.Operation, value: ir.Value) -> ir.Value:
    return _cut(op, value, irtools.numbers(op, "start_indices"), irtools.numbers(op, "strides"))


def _dynamic_slice(op: ir.Operation, value: ir.Value, *starts: ir.Value) -> ir.Value:
    return _cut(op, value, _clamped(op, starts, op.result.type.shape), [1] * len(starts))


def _update(op: ir.Operation, whole: ir.Value, part: ir.Value, *starts: ir.Value) -> ir.Value:
    return _put(part, irtools.copied(whole), _clamped(op, starts, part.type.shape))


def _concatenate(op: ir.Operation, *parts: ir.Value) -> ir.Value:
    (axis,), whole, starts = irtools.numbers(op, "dimension"), _filled(op), [0] * parts[0].type.rank
    for part in parts:
        whole = _put(part, whole, starts)
        starts[axis] += part.type.shape[axis]
    return whole


def _pad(op: ir.Operation, value: ir.Value, padding: ir.Value) -> ir.Value:
    low, high = (irtools.numbers(op, f"edge_padding_{end}") for end in ("low", "high"))
    if min(low + high, default=0) < 0:
        raise PassError.at(op.location, f"no lowering of {op.name} with negative padding")
    steps = [gap + 1 for gap in irtools.numbers(op, "interior_padding")]
    return _put(value, _filled(op, tensor.extract(padding, [])), low, steps)


RULES: dict[str, Callable[..., Any]] = {
    "stablehlo.slice": _slice,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.dynamic_update_slice": _update,
    "stablehlo.concatenate": _concatenate,
    "stablehlo.pad": _pad,
}
