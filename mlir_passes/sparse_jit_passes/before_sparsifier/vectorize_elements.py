"""Turn one dense loop of a kernel into vector element types.

Before:  generic {(i, k, n)} ins(tensor<8x4xf32, #csr>, tensor<4x256xf32>) outs(tensor<8x256xf32>)
After:   generic {(i, k)} ins(tensor<8x4xf32, #csr>, tensor<4xvector<64xf32>>)
                          outs(tensor<8xvector<64xf32>>)

The sparsifier then keeps a tile of the result in registers along each sparse row, and each tile
becomes a task. Where the only dense loop is a sum, that is cut into vectors instead, whose lanes
are added up at the end; this reorders the sum. The runs of a sparse operand become vectors too.
Complex kernels and scatters stay scalar.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from ..support import attributes, irtools, machine, tuning
from ..support.attributes import Result
from ..support.formats import Format
from ..support.generic import Generic
from .annotate_encodings import annotated
from .detach_result import the_generic


def run(module: ir.Operation) -> None:
    for function in irtools.kernels(module):
        generic = the_generic(function.operation)
        loop = _loop_to_vectorize(function, generic)
        if loop is not None:
            width = _width(function, generic, loop)
            if width > 1:
                _vectorize(function, generic, loop, width)


def _loop_to_vectorize(function: func.FuncOp, generic: Generic) -> int | None:
    elements = [value.type.element_type for value in generic.operands]
    if any(isinstance(element, (ir.ComplexType, ir.VectorType)) for element in elements):
        return None
    has_tasks = attributes.BY_ROWS in function.attributes or attributes.PARTS in function.attributes
    if not has_tasks or len(generic.sparse_inputs) > 1:
        return None
    if _has_vector_entries(function):
        return generic.indexing[0][-1]
    dense = [loop for loop in range(generic.loop_count) if loop not in generic.indexing[0]]
    kind = function.attributes[attributes.RESULT].value
    if not dense or (kind == Result.DENSE and len(dense) > 1):
        return None
    loop = dense[-1]
    if loop in generic.reduction_loops:
        innermost = all(loops[-1] == loop for loops in generic.indexing if loop in loops)
        return loop if kind == Result.SAMPLED and innermost else None
    at_an_end = all(loop in (loops[0], loops[-1]) for loops in generic.indexing if loop in loops)
    return loop if at_an_end else None


def _has_vector_entries(function: func.FuncOp) -> bool:
    spelled = irtools.argument_attributes(function)[0][attributes.FORMAT].value
    return Format.parse(spelled).has_vector_entries


def _width(function: func.FuncOp, generic: Generic, loop: int) -> int:
    extent, size = generic.extent(loop), irtools.itemsize(generic.operands[-1].type.element_type)
    if loop in generic.reduction_loops:
        return tuning.reduction_width(machine.host(), extent, size)
    if function.attributes[attributes.RESULT].value == Result.SAMPLED or _has_vector_entries(
        function
    ):
        return extent
    if attributes.WIDTH in function.attributes:
        return min(function.attributes[attributes.WIDTH].value, extent)
    return min(extent, tuning.MOST_VECTORS * machine.host().lanes(size))


def _vectorize(function: func.FuncOp, generic: Generic, loop: int, width: int) -> None:
    assert generic.op is not None
    summed, given = loop in generic.reduction_loops, irtools.argument_attributes(function)
    for value, loops in zip(generic.operands, generic.indexing, strict=True):
        shape, notes = list(value.type.shape), given[list(function.arguments).index(value)]
        if loop in loops:
            axis = loops.index(loop)
            shape[axis : axis + 1] = [shape[axis] // width] if summed else []
            notes[attributes.LANE_AXIS] = irtools.integer(axis)
        elif value != generic.operands[-1]:
            continue
        is_sparse = irtools.is_sparse(value)
        notes[attributes.BUFFER] = ir.TypeAttr.get(value.type)
        lanes = ir.VectorType.get([width], value.type.element_type)
        type = ir.RankedTensorType.get(shape, lanes)
        value.set_type(annotated(type, notes[attributes.FORMAT]) if is_sparse else type)
    if summed:
        function.attributes[attributes.LANES_REDUCE] = ir.UnitAttr.get()
    kept = [n for n in range(generic.loop_count) if summed or n != loop]
    op = generic.replace_with(Generic(generic.operands, generic.renumbered(kept), generic.body))
    for step in list(op.regions[0].blocks[0].operations)[:-1]:
        irtools.widen(step)
    irtools.set_argument_attributes(function, given)
    irtools.refresh_signature(function)
