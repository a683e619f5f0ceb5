"""Put a kernel's loops in the order of its sparse storage, and find the loop that tasks divide.

Before:  generic {(i, n, k)} ins(%csr[i, k], %x[k, n])
After:   generic {(i, k, n), sorted = true} ins(%csr[i, k], %x[k, n])

Dense loops go innermost, sums first, so that the innermost ones index a tile of accumulators.
Operands whose storage orders conflict are an error: the planner converts one of them beforehand.
"""

from __future__ import annotations

from mlir import ir

from ..support import attributes, irtools
from ..support.diagnostics import PassError
from ..support.formats import Format
from ..support.generic import Generic
from .detach_result import the_generic


def run(module: ir.Operation) -> None:
    for function in irtools.kernels(module):
        generic = the_generic(function.operation)
        formats = {
            argument: Format.parse(given[attributes.FORMAT].value)
            for argument, given in zip(
                function.arguments, irtools.argument_attributes(function), strict=True
            )
            if attributes.FORMAT in given
        }
        if any(generic.operands[at] not in formats for at in generic.sparse_inputs):
            raise PassError.at(function.location, f"sparse operands need a {attributes.FORMAT}")
        storage = [_storage_order(generic, at, formats) for at in generic.sparse_inputs]
        order = _merge(storage, function.location)
        dense = [loop for loop in range(generic.loop_count) if loop not in order]
        order += sorted(dense, key=lambda loop: loop not in generic.reduction_loops)

        driver, loops = formats[generic.operands[0]], generic.indexing[0]
        outermost = driver.levels(len(loops))[0]
        if outermost.kind == "dense" and loops[outermost.axis] in generic.indexing[-1]:
            function.attributes[attributes.BY_ROWS] = ir.UnitAttr.get()
        op = generic.replace_with(
            Generic(generic.operands, generic.renumbered(order), generic.body)
        )
        if driver.block is None:  # Upstream splits the loops of blocks, and then orders them.
            op.attributes["sorted"] = ir.BoolAttr.get(True)


def _storage_order(generic: Generic, at: int, formats: dict[ir.Value, Format]) -> list[int]:
    loops = generic.indexing[at]
    levels = formats[generic.operands[at]].levels(len(loops))
    return list(dict.fromkeys(loops[level.axis] for level in levels))


def _merge(orders: list[list[int]], location: ir.Location) -> list[int]:
    """Return one loop order that agrees with each of `orders`."""
    merged: list[int] = []
    while orders := [order for order in orders if order]:
        ready = [o[0] for o in orders if not any(o[0] in other[1:] for other in orders)]
        if not ready:
            raise PassError.at(location, "no loop order suits every operand; convert one of them")
        merged.append(ready[0])
        orders = [[loop for loop in order if loop != ready[0]] for order in orders]
    return merged
