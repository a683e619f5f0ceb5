"""Lower StableHLO to `linalg.generic`, keeping the encodings.

Before:  %y = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0]
After:   %y = linalg.generic {(i, k), (k) -> (i)} ins(%a, %x) outs(%zeros) { y + a * x }

Arithmetic becomes one generic for each op, windows become ops of `tensor`, and control flow
becomes ops of `scf`. Unsigned types become signless. An op without a rule is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, linalg, sparse_tensor, tensor

from ..support import attributes, hlo_control, hlo_windows, irtools, scalar_rules
from ..support.diagnostics import PassError
from ..support.generic import FIXED, Body, Generic, Loops
from ..support.scalar_rules import element_of, signless

# A rule takes (op, *operands), where the operands already have their signless types.
Rule = Callable[..., ir.Value | list[ir.Value]]
_CONTROL = hlo_control.RULES
RULES: dict[str, Rule] = {**hlo_windows.RULES, **_CONTROL}


def run(module: ir.Operation) -> None:
    for function in irtools.functions(module):
        if not any(map(_is_foreign, irtools.walk(function))):
            continue
        hlo_control.unthread_invariants(function)
        for block in function.regions[0].blocks:
            _lower(block, {})
        for argument in function.arguments:
            argument.set_type(signless(argument.type))
        irtools.refresh_signature(function)


def _is_foreign(op: ir.Operation) -> bool:
    return op.name.startswith(("stablehlo.", "chlo.", "mhlo.", "sdy."))


def _lower(block: ir.Block, outer: dict[ir.Value, ir.Value]) -> None:
    # The old ops stay until the end, so that the rules can read signedness from their types.
    lowered, old = dict(outer), []
    for op in [each.operation for each in block.operations]:
        if op.name in _CONTROL or not _is_foreign(op):
            for inner in (x for region in op.regions for x in region.blocks):
                _lower(inner, lowered)
        if _is_foreign(op) and op.name != "stablehlo.return":
            _check(op)
            with ir.InsertionPoint(op), op.location:
                new = RULES[op.name](op, *(lowered.get(x, x) for x in op.operands))
                news = new if isinstance(new, list) else [new]
                lowered.update(zip(op.results, map(_encoded_as, news, op.results), strict=True))
            old.append(op)
    for op in reversed(old):
        for result in op.results:
            result.replace_all_uses_with(lowered[result])
        op.erase()


def _check(op: ir.Operation) -> None:
    if op.name not in RULES:
        raise PassError.at(op.location, f"no lowering of {op.name} to linalg")
    if not all(getattr(x.type, "has_static_shape", False) for x in (*op.operands, *op.results)):
        raise PassError.at(op.location, f"{op.name} needs tensors of static shapes")


def _encoded_as(new: ir.Value, old: ir.Value) -> ir.Value:
    is_missing = irtools.is_sparse(old) and new.type != signless(old.type)
    return sparse_tensor.convert(signless(old.type), new) if is_missing else new


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(lower: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, lower))
        return lower

    return register


def _generic(
    op: ir.Operation,
    inputs: Sequence[ir.Value],
    indexing: Sequence[Loops],
    body: Body,
    initial: ir.Value | None = None,
) -> ir.Value:
    type = signless(op.result.type)
    destination = tensor.EmptyOp(type.shape, type.element_type, encoding=type.encoding).result
    if initial is not None and type.encoding is None:
        destination = linalg.fill(initial, outs=[destination])

    def retyped(*scalars: ir.Value) -> ir.Value:
        for scalar in scalars:
            scalar.set_type(signless(scalar.type))
        return body(*scalars)

    return Generic([*inputs, destination], [*indexing, tuple(range(type.rank))], retyped).build()


@rule(*scalar_rules.RULES)
def _elementwise(op: ir.Operation, *inputs: ir.Value) -> ir.Value:
    indexing = [tuple(range(value.type.rank)) for value in inputs]
    return _generic(op, inputs, indexing, lambda *xs: scalar_rules.RULES[op.name](op, *xs[:-1]))


@rule("stablehlo.constant")
def _constant(op: ir.Operation) -> ir.Value:
    value, type = op.attributes[attributes.HLO_PREFIX + "value"], signless(op.result.type)
    if isinstance(element := type.element_type, ir.ComplexType):
        parts = ir.ArrayAttr.get([ir.FloatAttr.get(element.element_type, value[n]) for n in (0, 1)])
        return _generic(op, [], [], lambda _: irtools.constant(element, parts))
    if not value.is_splat:
        if type != op.result.type:
            value = ir.DenseElementsAttr.get(memoryview(value), type=type)
        return arith.constant(type, value)
    scalar = value.get_splat_value().value
    return _generic(op, [], [], lambda _: irtools.constant(element, scalar))


@rule("stablehlo.broadcast_in_dim")
def _broadcast(op: ir.Operation, value: ir.Value) -> ir.Value:
    pairs = zip(value.type.shape, irtools.numbers(op, "broadcast_dimensions"), strict=True)
    loops = tuple(axis if size == op.result.type.shape[axis] else FIXED for size, axis in pairs)
    return _generic(op, [value], [loops], lambda x, _: x)


@rule("stablehlo.transpose")
def _transpose(op: ir.Operation, value: ir.Value) -> ir.Value:
    permutation = irtools.numbers(op, "permutation")
    loops = tuple(permutation.index(axis) for axis in range(value.type.rank))
    return _generic(op, [value], [loops], lambda x, _: x)


@rule("stablehlo.reshape")
def _reshape(op: ir.Operation, value: ir.Value) -> ir.Value:
    type = signless(op.result.type)
    sizes = [irtools.constant(ir.IndexType.get(), size) for size in type.shape]
    shape = tensor.from_elements(ir.RankedTensorType.get([type.rank], ir.IndexType.get()), sizes)
    return tensor.reshape(type, value if type.encoding else irtools.as_dense(value), shape)


@rule("stablehlo.iota")
def _iota(op: ir.Operation) -> ir.Value:
    def body(_: ir.Value) -> ir.Value:
        long = ir.IntegerType.get_signless(64)
        position = arith.index_cast(
            long, linalg.IndexOp(*irtools.numbers(op, "iota_dimension")).result
        )
        return scalar_rules.convert(position, long, element_of(op.result))

    return _generic(op, [], [], body)


@rule("stablehlo.reverse")
def _reverse(op: ir.Operation, value: ir.Value) -> ir.Value:
    def body(_: ir.Value) -> ir.Value:
        place = [linalg.IndexOp(axis).result for axis in range(dense.type.rank)]
        for axis in irtools.numbers(op, "dimensions"):
            last = irtools.constant(ir.IndexType.get(), dense.type.shape[axis] - 1)
            place[axis] = arith.subi(last, place[axis])
        return tensor.extract(dense, place)

    dense = irtools.as_dense(value)
    return _generic(op, [], [], body)


@rule("stablehlo.dot_general")
def _dot_general(op: ir.Operation, *inputs: ir.Value) -> ir.Value:
    element, rank = element_of(op.result), op.result.type.rank
    free = iter(range(len(irtools.numbers(op, "lhs_batching_dimensions")), rank))
    indexing = []
    for side, value in zip(("lhs", "rhs"), inputs, strict=True):
        loops = {
            axis: n for n, axis in enumerate(irtools.numbers(op, f"{side}_batching_dimensions"))
        }
        summed = irtools.numbers(op, f"{side}_contracting_dimensions")
        loops |= {axis: rank + n for n, axis in enumerate(summed)}
        indexing.append(
            tuple(loops[n] if n in loops else next(free) for n in range(value.type.rank))
        )

    def body(left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        pairs = zip((left, right), op.operands, strict=True)
        factors = [scalar_rules.convert(x, element_of(old), element) for x, old in pairs]
        product = scalar_rules.apply("multiply", element, *factors)
        return scalar_rules.apply("add", element, total, product)

    return _generic(op, inputs, indexing, body, irtools.constant(signless(element), 0))


@rule("stablehlo.reduce")
def _reduce(op: ir.Operation, *operands: ir.Value) -> ir.Value:
    *steps, _ = op.regions[0].blocks[0].operations
    if len(operands) != 2 or len(steps) != 1 or steps[0].name not in scalar_rules.RULES:
        raise PassError.at(op.location, "stablehlo.reduce needs one input and a body of one op")
    value, initial = operands
    axes = irtools.numbers(op, "dimensions")
    order = [axis for axis in range(value.type.rank) if axis not in axes] + axes
    loops = tuple(order.index(axis) for axis in range(value.type.rank))
    combine = scalar_rules.RULES[steps[0].name]
    return _generic(
        op, [value], [loops], lambda x, total: combine(steps[0], total, x), _scalar_of(initial)
    )


def _scalar_of(value: ir.Value) -> ir.Value:
    splat = irtools.producer(value, "linalg.generic")
    if splat is not None and len(splat.operands) == 1:
        return splat.regions[0].blocks[0].operations[0].clone().result
    return tensor.extract(value, [])
