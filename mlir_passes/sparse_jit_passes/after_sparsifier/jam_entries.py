"""Let a sampled kernel work on several entries of a row at once.

Before:  for %e = %a to %b { %s = for %k ... { ... }; %t = vector.reduction %s; store %t }
After:   for %e = %a to %whole step 4 { %s:4 = for %k ... { ... }; %t = add_lanes(%s); 4 stores }
         for %e = %whole to %b { as before }

One entry's multiply-adds wait for each other, but those of four different entries do not. The four
also share the loads of the row's operand, and the shuffles that add up their lanes.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import scf, vector

from ..support import attributes, irtools, tuning
from .binding.builders import Index, peel_steps

# A copy maps each value of the loop's body to the value that replaces it for one entry.
Copy = dict[ir.Value, ir.Value]


def run(module: ir.Operation) -> None:
    for loop in irtools.walk(module, "scf.for"):
        if attributes.SAMPLES in loop.attributes:
            del loop.attributes[attributes.SAMPLES]
            with ir.InsertionPoint(loop), loop.location:
                _jam(loop.opview, tuning.SAMPLED_AT_ONCE)


def _jam(loop: scf.ForOp, count: int) -> None:
    jammed = peel_steps(loop, count)
    with ir.InsertionPoint(jammed.body):
        first = Index(jammed.induction_variable)
        _emit(loop.body, [{loop.induction_variable: (first + n).value} for n in range(count)])


def _emit(block: ir.Block, copies: list[Copy]) -> None:
    """Emit the block entry by entry, except for the ops that all the entries do together."""
    pending: list[ir.Operation] = []
    for op in (child.operation for child in block.operations):
        together = _TOGETHER.get(op.name)
        if together is None:
            pending.append(op)
            continue
        for copy in copies:
            for each in pending:
                irtools.clone(each, copy)
        pending = []
        together(op, copies)


def _of_each(values: Sequence[ir.Value], copies: list[Copy]) -> list[ir.Value]:
    return [copy.get(value, value) for copy in copies for value in values]


def _share_out(old: Sequence[ir.Value], new: Sequence[ir.Value], copies: list[Copy]) -> None:
    remaining = iter(new)
    for copy in copies:
        copy.update({value: next(remaining) for value in old})


def _loop(op: ir.Operation, copies: list[Copy]) -> None:
    """Emit one dense loop for all entries. Its bounds are the same for every entry."""
    inner, operands = op.opview, list(op.operands)
    joint = scf.ForOp(*_of_each(operands[:3], copies[:1]), _of_each(operands[3:], copies))
    _share_out([inner.induction_variable], [joint.induction_variable] * len(copies), copies)
    _share_out(inner.inner_iter_args, joint.inner_iter_args, copies)
    with ir.InsertionPoint(joint.body):
        _emit(inner.body, copies)
    _share_out(op.results, joint.results, copies)


def _yield(op: ir.Operation, copies: list[Copy]) -> None:
    scf.yield_(_of_each(op.operands, copies))


def _reduction(op: ir.Operation, copies: list[Copy]) -> None:
    sums, width = _of_each(op.operands, copies), op.operands[0].type.shape[0]
    if width < len(copies) or width.bit_count() > 1:
        for copy in copies:
            irtools.clone(op, copy)
        return
    totals = _lane_sums(sums, width)
    for n, copy in enumerate(copies):
        copy[op.result] = vector.extract(totals, [], [n])


def _lane_sums(sums: list[ir.Value], width: int) -> ir.Value:
    """Return a vector whose lane n is the total of `sums[n]`.

    The shuffles stay within blocks of `len(sums)` lanes. They interleave halves, since adding
    neighbours would become x86's slower horizontal add.
    """
    count = len(sums)
    while len(sums) > 1:
        done = count // len(sums)  # Each vector holds parts of this many sums.
        low = [
            base + start + side + n
            for base in range(0, width, count)
            for start in range(0, count // 2, done)
            for side in (0, width)
            for n in range(done)
        ]
        halves = low, [n + count // 2 for n in low]
        sums = [
            irtools.add(*(vector.shuffle(a, b, half) for half in halves))
            for a, b in zip(sums[::2], sums[1::2], strict=True)
        ]
    (total,) = sums
    while (width := width // 2) >= count:
        halves = list(range(width)), list(range(width, 2 * width))
        total = irtools.add(*(vector.shuffle(total, total, half) for half in halves))
    return total


_TOGETHER = {"scf.for": _loop, "scf.yield": _yield, "vector.reduction": _reduction}
