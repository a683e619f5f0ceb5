"""Let the loop that merges sparse rows choose its value without a branch.

Before:  scf.while { if %both { store %a + %b } else { if %left { store %a } else { ... } } }
After:   scf.while { if %any { store select(%both, %a + %b, select(%left, %a, %b)) } }

The CPU cannot predict which rows have the next coordinate, but it can predict that some row does.
Inside the merge loop no row has run out, so every case may load its values.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from ..support import irtools
from .binding.builders import Index, when

_MAY_TRAP = ("divsi", "divui", "remsi", "remui")  # suffixes of op names


class _Case(NamedTuple):
    condition: ir.Value
    work: list[ir.Operation]  # the ops that compute the condition and the stored value
    store: ir.Operation


def run(module: ir.Operation) -> None:
    for loop in irtools.walk(module, "scf.while"):
        for op in _ops(loop.regions[1]):
            cases = _cases(op, [])
            if cases and all(_is_like(cases[0], case) for case in cases):
                with ir.InsertionPoint(op), op.location:
                    _flatten(cases)
                op.erase()
                _advance_by_adding(loop.regions[1].blocks[0])


def _ops(region: ir.Region) -> list[ir.Operation]:
    """Return the ops of a region, without the terminator."""
    return [op.operation for block in region.blocks for op in block.operations][:-1]


def _cases(branch: ir.Operation, before: list[ir.Operation]) -> list[_Case] | None:
    """Return the cases of a chain of `scf.if`, or None if the chain cannot be flattened.

    Each case must end in one store, and its other ops must be safe to run unconditionally.
    """
    if branch.name != "scf.if" or len(branch.results):
        return None
    then, otherwise = map(_ops, branch.regions)
    if not then or then[-1].name != "memref.store":
        return None
    case = _Case(branch.operands[0], before + then[:-1], then[-1])
    rest = _cases(otherwise[-1], otherwise[:-1]) if otherwise else []
    return [case, *rest] if rest is not None and all(map(_is_harmless, case.work)) else None


def _is_harmless(op: ir.Operation) -> bool:
    is_arithmetic = op.name.startswith("arith.") and not op.name.endswith(_MAY_TRAP)
    return is_arithmetic or op.name == "memref.load"


def _is_like(one: _Case, other: _Case) -> bool:
    return list(one.store.operands)[1:] == list(other.store.operands)[1:]


def _flatten(cases: list[_Case]) -> None:
    mapped: dict[ir.Value, ir.Value] = {}
    for op in (op for case in cases for op in case.work):
        irtools.clone(op, mapped)
    *earlier, (is_any, value) = (
        [mapped.get(x, x) for x in (case.condition, case.store.operands[0])] for case in cases
    )
    for condition, case_value in reversed(earlier):
        is_any, value = arith.ori(condition, is_any), arith.select(condition, case_value, value)
    with when(is_any):
        irtools.clone(cases[0].store, mapped).operands[0] = value


def _advance_by_adding(body: ir.Block) -> None:
    """Replace each `select(%c, %at + 1, %at)` that advances a position by arithmetic.

    LLVM would turn the `select` into a branch if a case needs that sum too.
    """
    following = body.operations[-1]
    for n, value in enumerate(following.operands):
        if choice := irtools.producer(value, "arith.select"):
            condition, moved, at = choice.operands
            with ir.InsertionPoint(following), choice.location:
                following.operands[n] = (Index(at) + Index(condition) * (Index(moved) - at)).value
