"""Give a bound kernel's last tile loops of its own, on only as many lanes as are left.

Before:  scf.for ... { ... vector<64xf32> ... }
After:   scf.if %tile_is_last { scf.for ... { ... vector<16xf32> ... } } else { the same as before }

Otherwise 197 columns would cost as much as 256. Transposes are long, so they are not copied:
`bind-buffers` has given them bounds that depend on the tile.
"""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from ..support import attributes, irtools
from .binding.builders import Index, either
from .binding.frame import TILE_ARGUMENT


def run(module: ir.Operation) -> None:
    for function in irtools.functions(module):
        if attributes.LAST_TILE in function.attributes:
            tile, width, last_width = function.attributes[attributes.LAST_TILE]
            del function.attributes[attributes.LAST_TILE]
            narrower = _Narrower(width, last_width)
            for loop in list(narrower.outermost_loops(function.operation)):
                with ir.InsertionPoint(loop), loop.location:
                    in_batch = Index(function.arguments[TILE_ARGUMENT]) % (tile + 1)
                    whole, last = either(in_batch.below(tile))
                    with last:
                        narrower.copy(loop)
                loop.move_before(whole.ref_operation)


class _Narrower:
    """Copies loops, with vectors of `last_width` lanes in place of those of `width`."""

    def __init__(self, width: int, last_width: int) -> None:
        self.width, self.last_width = width, last_width

    def outermost_loops(self, root: ir.Operation) -> Iterator[ir.Operation]:
        """Yield the outermost loops that work on whole tiles and hold no transpose."""
        for op in (x.operation for region in root.regions for block in region for x in block):
            if op.name != "scf.for" or irtools.walk(op, "vector.shuffle"):
                yield from self.outermost_loops(op)
            elif any(self._is_wide(value) for x in irtools.walk(op) for value in x.operands):
                yield op

    def copy(self, original: ir.Operation) -> ir.Operation:
        """Insert a narrowed copy of an op, after copies of the constants and slots that it uses."""
        copy = original.clone()
        ops = [copy, *irtools.walk(copy)]
        for op in ops:
            blocks = [block for region in op.regions for block in region]
            for value in (*op.results, *(x for block in blocks for x in block.arguments)):
                if self._is_wide(value):
                    value.set_type(self._narrowed(value.type))
                    if op.name == "arith.constant":
                        splat = op.attributes["value"].get_splat_value()
                        op.attributes["value"] = ir.DenseElementsAttr.get_splat(value.type, splat)
        outer: dict[ir.Value, ir.Value] = {}
        for op in ops:
            for at, value in enumerate(op.operands):
                if self._is_wide(value):
                    if value not in outer:
                        with ir.InsertionPoint(copy):
                            outer[value] = self.copy(value.owner.operation).result
                    op.operands[at] = outer[value]
        return copy

    def _is_wide(self, value: ir.Value) -> bool:
        type = value.type.element_type if isinstance(value.type, ir.MemRefType) else value.type
        return isinstance(type, ir.VectorType) and type.shape == [self.width]

    def _narrowed(self, type: ir.Type) -> ir.Type:
        if isinstance(type, ir.MemRefType):
            return ir.MemRefType.get(type.shape, self._narrowed(type.element_type))
        return ir.VectorType.get([self.last_width], type.element_type)
