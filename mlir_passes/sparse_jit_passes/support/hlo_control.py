"""Rules that turn StableHLO's loop and branches into `scf`, once their regions are lowered.

Carries and results are dense. So a sparse tensor that a loop only reads is taken out of the loop's
carries.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, bufferization, scf, tensor

from . import irtools
from .scalar_rules import signless


def unthread_invariants(function: ir.Operation) -> None:
    """Let each loop read its invariants directly. JAX passes them through the carries."""
    for loop in irtools.walk(function, "stablehlo.while"):
        test, body = (region.blocks[0] for region in loop.regions)
        for n, operand in enumerate(loop.operands):
            if body.operations[-1].operands[n] == body.arguments[n]:
                for passed in (test.arguments[n], body.arguments[n], loop.results[n]):
                    passed.replace_all_uses_with(operand)


def _dense_type(value: ir.Value) -> ir.Type:
    return ir.RankedTensorType.get(value.type.shape, signless(value.type.element_type))


def _move_here(source: ir.Block) -> list[ir.Value]:
    """Move a block's ops to the insertion point, and return the values that the block yields.

    The terminator stays behind, and is erased with the op that holds the block.
    """
    *ops, terminator = source.operations
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    return list(terminator.operands)


def _while(op: ir.Operation, *initial: ir.Value) -> list[ir.Value]:
    test, body = (region.blocks[0] for region in op.regions)
    passed = zip(test.arguments, body.arguments, op.results, strict=True)
    moving = [n for n, values in enumerate(passed) if any(map(irtools.users, values))]
    types = [_dense_type(initial[n]) for n in moving]
    loop = scf.WhileOp(types, [irtools.copied(initial[n]) for n in moving])
    for old, region in zip((test, body), loop.regions, strict=True):
        new = region.blocks.append(*types)
        for n, argument in zip(moving, new.arguments, strict=True):
            old.arguments[n].replace_all_uses_with(argument)
        with ir.InsertionPoint(new):
            given = _move_here(old)
            if old is test:
                scf.condition(tensor.extract(given[0], []), list(new.arguments))
            else:
                # A carry must stay in its buffer, which other carries may yet need to read.
                pairs = zip([irtools.copied(given[n]) for n in moving], new.arguments, strict=True)
                put = bufferization.materialize_in_destination
                scf.yield_([put(carry.type, value, carry) for value, carry in pairs])
    results = dict(zip(moving, loop.results, strict=True))
    return [results.get(n, value) for n, value in enumerate(initial)]


def _choose(op: ir.Operation, tests: Sequence[ir.Value], first: int = 0) -> list[ir.Value]:
    """Emit branches that run the first region from `first` on whose test holds, or the last."""
    if first == len(tests):
        given = _move_here(op.regions[first].blocks[0])
        return list(map(irtools.as_dense, given))
    choice = scf.IfOp(tests[first], list(map(_dense_type, op.results)), has_else=True)
    with ir.InsertionPoint(choice.then_block):
        scf.yield_(_choose(op, tests[:first], first))
    with ir.InsertionPoint(choice.else_block):
        scf.yield_(_choose(op, tests, first + 1))
    return list(choice.results)


def _if(op: ir.Operation, test: ir.Value) -> list[ir.Value]:
    return _choose(op, [tensor.extract(test, [])])


def _case(op: ir.Operation, index: ir.Value) -> list[ir.Value]:
    number = tensor.extract(index, [])
    cases = (irtools.constant(number.type, n) for n in range(len(op.regions) - 1))
    return _choose(op, [arith.cmpi(arith.CmpIPredicate.eq, number, case) for case in cases])


RULES = {"stablehlo.while": _while, "stablehlo.if": _if, "stablehlo.case": _case}
