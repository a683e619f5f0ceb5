"""Reading and building the `linalg.generic`s whose indexing maps only pick and permute loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import linalg

from . import irtools

Loops = tuple[int, ...]  # the loop that indexes each axis of an operand
FIXED = -1  # This stands in place of a loop, for an axis that is read at index 0.
Body = Callable[..., ir.Value]


@dataclasses.dataclass
class Generic:
    """A `linalg.generic`. The destination is last in `operands`, `indexing` and `body`."""

    operands: list[ir.Value]
    indexing: list[Loops]
    body: Body
    op: ir.Operation | None = None

    @classmethod
    def read(cls, op: ir.Operation) -> Generic | None:
        """Return the generic that `op` is, or None if this class cannot describe `op`."""
        indexing = [_loops(item.value) for item in op.attributes["indexing_maps"]]
        plain = len(op.results) == 1 and not irtools.walk(op, "linalg.index")
        if not plain or any(len(inner.regions) for inner in irtools.walk(op)):
            return None
        known = [loops for loops in indexing if loops is not None]
        if len(known) < len(indexing):
            return None
        block = op.regions[0].blocks[0]
        return cls(list(op.operands), known, lambda *values: irtools.inline(block, values)[0], op)

    @classmethod
    def all_in(cls, root: ir.Operation) -> list[Generic]:
        return [found for op in irtools.walk(root, "linalg.generic") if (found := cls.read(op))]

    @property
    def loop_count(self) -> int:
        return max((loop for loops in self.indexing for loop in loops), default=FIXED) + 1

    @property
    def reduction_loops(self) -> list[int]:
        return [loop for loop in range(self.loop_count) if loop not in self.indexing[-1]]

    @property
    def sparse_inputs(self) -> list[int]:
        return [at for at, value in enumerate(self.operands[:-1]) if irtools.is_sparse(value)]

    def extent(self, loop: int) -> int:
        pairs = zip(self.operands, self.indexing, strict=True)
        return next(value.type.shape[loops.index(loop)] for value, loops in pairs if loop in loops)

    def renumbered(self, order: Sequence[int]) -> list[Loops]:
        """Return the indexing with loop `order[n]` as loop n. Drop the axes of omitted loops."""
        number = {FIXED: FIXED} | {loop: at for at, loop in enumerate(order)}
        return [tuple(number[loop] for loop in loops if loop in number) for loops in self.indexing]

    def build(self) -> ir.Value:
        *inputs, destination = self.operands
        count, reductions = self.loop_count, self.reduction_loops
        maps = [ir.AffineMap.get(count, 0, [_index(n) for n in loops]) for loops in self.indexing]
        kinds = [
            linalg.IteratorType.reduction if loop in reductions else linalg.IteratorType.parallel
            for loop in range(count)
        ]
        op = linalg.GenericOp([destination.type], inputs, [destination], maps, kinds)
        block = op.regions[0].blocks.append(*(value.type.element_type for value in self.operands))
        with ir.InsertionPoint(block):
            linalg.yield_([self.body(*block.arguments)])
        return op.result

    def replace_with(self, other: Generic) -> ir.Operation:
        assert self.op is not None
        with ir.InsertionPoint(self.op), self.op.location:
            result = other.build()
        if "sorted" in self.op.attributes:
            result.owner.attributes["sorted"] = self.op.attributes["sorted"]
        self.op.result.replace_all_uses_with(result)
        self.op.erase()
        return result.owner.operation


def _index(loop: int) -> ir.AffineExpr:
    return ir.AffineConstantExpr.get(0) if loop == FIXED else ir.AffineDimExpr.get(loop)


def _loops(map: ir.AffineMap) -> Loops | None:
    known = {str(_index(loop)): loop for loop in range(FIXED, map.n_dims)}
    found = [str(result) for result in map.results]
    return tuple(known[text] for text in found) if set(found) <= known.keys() else None
