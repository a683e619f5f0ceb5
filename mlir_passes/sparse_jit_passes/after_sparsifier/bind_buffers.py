"""Give a sparsified kernel the runtime's signature: one task, scratch, and flat buffers.

Before:  func @main(%a: tensor<8x4xf32, #csr>, %x, %out) { scf.for %i = 0 to 8 { ... } }
After:   func @kernel(%begin, %end, %tile, %scratch, %positions, %coordinates, %values, %x, %out)
             { scf.for %i = %begin to %end { ... } }

The loops stay as the sparsifier emitted them. Only the bounds of the row loop change, and what
the loads and stores refer to: see `binding.operands` and the sinks. The module gets a
`sparse_jit.launch` attribute that tells the runtime how to make tasks.

The *driver* is the kernel's first operand, which is sparse and determines the loops. A kernel that
has been through this pass is called *bound*.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from mlir import ir
from mlir.dialects import func, scf

from ..support import attributes, irtools, machine, tuning
from ..support.attributes import Result
from ..support.diagnostics import PassError
from ..support.formats import Layout, Strides
from .binding import bitmap, dense_sinks, group_sinks, operands, prefetch, sparse_sinks, strips
from .binding.builders import Buffer, Index
from .binding.frame import Frame
from .binding.operands import Argument
from .binding.sink import KernelFacts, Sink

_TENSOR_DIALECTS = ("sparse_tensor.", "bufferization.", "tensor.")
# In these layouts, all iterations of the row loop cost the same.
_BALANCED = (Layout.STRIPS, Layout.BITMAP, Layout.PAIRS)
_PAIRS_LEVEL, _GROUPS_LEVEL, _STEPS_LEVEL = 1, 1, 2  # indices into `Format.levels`
_MARK = "sparse_jit.entry"
_GATHERED_TYPES = ("f32", "f64", "i32", "i64")  # the scalars that a gather instruction loads
# Threads that write tiles of the same rows take cache lines from each other.
_BAND, _ROWS_FOR_BANDS = 16, 1024


def run(module: ir.Operation) -> None:
    kernels = list(irtools.kernels(module))
    if len(kernels) > 1:
        raise PassError.at(kernels[1].location, "a module may hold one kernel only")
    for function in kernels:
        if (
            irtools.walk(function, "linalg.generic")
            or attributes.INITIAL not in function.attributes
        ):
            raise PassError.at(function.location, "bind-buffers needs a sparsified kernel")
        with ir.InsertionPoint(function), function.location:
            frame = Frame()
            with ir.InsertionPoint(frame.block):
                launch = _bind(function, frame)
                func.return_([])
        irtools.refresh_signature(frame.function)
        function.erase()
        fields = {name: irtools.integer(value) for name, value in launch.items()}
        module.attributes[attributes.LAUNCH] = ir.DictAttr.get(fields)


def _bind(function: func.FuncOp, frame: Frame) -> dict[str, int]:
    """Move the kernel's loops into `frame`, and return the fields of the launch attribute."""
    notes = irtools.argument_attributes(function)
    spare = _spare_lanes(Argument(function.arguments[-1], notes[-1]), frame)
    *inputs, result = (
        Argument(*each, spare) for each in zip(function.arguments, notes, strict=True)
    )
    driver = inputs[0]
    block_rows = (driver.format.block or (1, 1))[0]
    rows, row_loop, parts = 0, None, _number(function, attributes.PARTS)
    if parts or attributes.BY_ROWS in function.attributes:
        rows = driver.shape[driver.format.levels(len(driver.shape))[0].axis] // block_rows
        row_loop = _row_loop(function, rows)

    batches = 1
    if parts:
        frame.split_off_batch(result.tiles if result.is_tiled else 1)
    if driver.format.layout == Layout.STRIPS:
        strides = _strides(function)
        sink, batches = _bind_strips(function, frame, inputs, result, strides), strides.batches
    elif driver.format.layout == Layout.BITMAP:
        matrix, elements = bitmap.Bitmap(frame, driver), frame.next_buffer(inputs[1].element)
        facts = _facts(function, frame, result, matrix.starts, 1, None)
        sink = bitmap.Passes(facts, matrix, inputs[1], elements)
    else:
        sink = _bind_entries(function, frame, inputs, result, block_rows)
    for op in result.accesses("linalg.fill"):
        op.erase()

    with sink.around_loops() as (begin, end):
        for op in list(function.regions[0].blocks[0].operations)[:-1]:
            if not op.name.startswith(_TENSOR_DIALECTS) or op.name == "tensor.extract":
                ir.InsertionPoint.current.block.append(op)
        if row_loop is not None:
            row_loop.operands[0], row_loop.operands[1] = begin.value, end.value
            with ir.InsertionPoint.at_block_begin(row_loop.body):
                sink.start_row(Index(row_loop.induction_variable))
            with ir.InsertionPoint.at_block_terminator(row_loop.body):
                sink.end_row(Index(row_loop.induction_variable))
        operands.replace_loads(result.loads(), sink.load)
        for op in result.accesses("memref.store"):
            with ir.InsertionPoint(op), op.location:
                sink.store(op.operands[0], list(op.operands)[2:])
            op.erase()
    tiles = batches * result.tiles if result.is_tiled else sink.panels
    reuses_a_tile = frame.has_scratch or sink.panels > 1 or batches > 1 or parts
    return {
        "rows": rows,
        "balanced": int(driver.format.has_groups or driver.format.layout in _BALANCED),
        "tiles": tiles,
        "band": _BAND if tiles > 1 and rows >= _ROWS_FOR_BANDS and not reuses_a_tile else 0,
        "interleaved": int(sink.panels > 1),
        "scratch_bytes": frame.scratch_bytes,
        "zeroed_bytes": frame.zeroed_bytes,
        "parts": parts,
    }


def _bind_entries(
    function: func.FuncOp, frame: Frame, inputs: list[Argument], result: Argument, block_rows: int
) -> Sink:
    driver, loops = inputs[0], inputs[0].loops()
    marks = [_mark(load) for load in operands.value_loads(driver)]
    for name in (attributes.SUMS, attributes.BLOCK):
        for mark in marks if name in function.attributes else ():
            mark.parent.attributes[name] = function.attributes[name]
    gathers = machine.host().gathers and str(result.element) in _GATHERED_TYPES
    if driver.format.layout == Layout.PAIRS:
        buffers = operands.bind_pairs(frame, driver, loops[_PAIRS_LEVEL])
    else:
        buffers = operands.bind_sparse(frame, driver, gathers=gathers)
    positions, factors = buffers[0], buffers[-1] if driver.implied_values == "factors" else None
    pack, ahead = attributes.PACK in function.attributes, _number(function, attributes.PREFETCH)
    if (stream := _number(function, attributes.STREAM)) and driver.format.has_groups:
        prefetch.fetch_stream(loops[_STEPS_LEVEL], buffers[-2:], driver.shape[3], stream)
    for argument in inputs[1:]:
        if irtools.is_sparse(argument.value):
            operands.bind_sparse(frame, argument)
        elif argument.implied_values == "entries":
            operands.bind_at_entries(frame, argument, marks[0].operands[0])
        elif driver.format.has_runs:
            operands.bind_neighbours(frame, argument, driver.format)
        elif driver.format.layout == Layout.BANDS:
            operands.bind_band(frame, argument, loops[_GROUPS_LEVEL])
        else:
            operands.bind_dense(frame, argument, pack=pack, ahead=ahead)
    facts = _facts(function, frame, result, positions, block_rows, factors)
    sink = _sink(function, facts, inputs, marks, loops)
    if attributes.GUARDED in function.attributes and isinstance(sink, group_sinks.ByGroups):
        sink.guard(buffers[1], buffers[2], driver.shape[4])
    for op in marks:
        op.erase()
    return sink


def _strides(function: func.FuncOp) -> Strides:
    given = attributes.STRIDES in function.attributes
    numbers = list(function.attributes[attributes.STRIDES]) if given else []
    if len(numbers) != len(Strides._fields):
        message = f"strips need {attributes.STRIDES}, with {', '.join(Strides._fields)}"
        raise PassError.at(function.location, message)
    return Strides(*numbers)


def _bind_strips(
    function: func.FuncOp, frame: Frame, inputs: list[Argument], result: Argument, strides: Strides
) -> Sink:
    product = strips.Product(frame, strides, *inputs)
    left = product.bind_left([op.opview for op in irtools.walk(function, "scf.for")])
    product.bind_right(pack=attributes.PACK in function.attributes)
    return strips.Strip(_facts(function, frame, result, left, product.rows, None), product)


def _facts(
    function: func.FuncOp,
    frame: Frame,
    result: Argument,
    positions: Buffer,
    block_rows: int,
    factors: Buffer | None,
) -> KernelFacts:
    initial = function.attributes[attributes.INITIAL]
    sums, epilogue = bool(result.loads()), irtools.marked(function.parent, attributes.EPILOGUE)
    return KernelFacts(
        frame, result, initial, positions, block_rows, sums, factors, epilogue is not None
    )


def _spare_lanes(result: Argument, frame: Frame) -> int:
    """Return how many lanes the last tile lacks, and tell `narrow-last-tile` to remove them."""
    if not result.is_tiled:
        return 0
    width, itemsize = result.width, irtools.itemsize(result.stored_type.element_type)
    last = tuning.last_tile_width(machine.host(), result.columns, width, itemsize)
    if last < width:
        sizes = ir.DenseI64ArrayAttr.get([result.columns // width, width, last])
        frame.function.attributes[attributes.LAST_TILE] = sizes
    return width - last


def _number(function: func.FuncOp, name: str) -> int:
    return function.attributes[name].value if name in function.attributes else 0


def _mark(load: ir.Operation) -> ir.Operation:
    """Insert a temporary op before a load of the sparse values. The op holds the entry's number."""
    return ir.Operation.create(_MARK, operands=[load.operands[1]], ip=ir.InsertionPoint(load))


def _row_loop(function: func.FuncOp, rows: int) -> scf.ForOp:
    if rows > 1:
        return irtools.walk(function, "scf.for")[0].opview
    # A loop of one iteration was folded away, and the sinks need it back.
    *body, terminator = function.regions[0].blocks[0].operations
    with ir.InsertionPoint(terminator):
        loop = scf.ForOp(*(Index(bound).value for bound in (0, 1, 1)))
    for op in body:
        if not op.name.startswith(_TENSOR_DIALECTS) or op.name == "tensor.extract":
            loop.body.append(op)
    with ir.InsertionPoint(loop.body):
        scf.yield_([])
    return loop


def _sink(
    function: func.FuncOp,
    facts: KernelFacts,
    inputs: list[Argument],
    marks: list[ir.Operation],
    loops: dict[int, scf.ForOp],
) -> Sink:
    kind, result = function.attributes[attributes.RESULT].value, facts.result
    by_rows = attributes.BY_ROWS in function.attributes
    wide = attributes.WIDE in function.attributes
    if kind == Result.DENSE:
        if wide and by_rows and len(result.shape) == 2:
            return dense_sinks.InWideRows(facts)
        if attributes.PARTS in function.attributes:
            return dense_sinks.Scattered(facts)
        if not by_rows or len(result.shape) > 1:
            return dense_sinks.InMemory(facts, by_rows=by_rows)
        if result.is_tiled and not result.lanes_last:
            return dense_sinks.Transposed(facts)
        is_reordered = attributes.REORDERED in function.attributes
        in_registers = dense_sinks.Reordered if is_reordered else dense_sinks.InRegisters
        return in_registers(facts, bypass=attributes.BYPASS in function.attributes)
    if kind == Result.GROUPED:
        if not inputs[0].format.has_groups or inputs[0].shape[0] < 2:
            raise PassError.at(function.location, "a 'grouped' result needs two windows of groups")
        return group_sinks.BY_FORMAT[inputs[0].format.layout](facts, loops[_GROUPS_LEVEL])
    if not by_rows or inputs[0].format.layout != Layout.CSR or len(inputs[0].shape) != 2:
        raise PassError.at(function.location, f"a '{kind}' result needs a CSR matrix first")
    if kind == Result.SAMPLED:
        may_skip = any(irtools.is_sparse(argument.value) for argument in inputs[1:])
        sink = sparse_sinks.Sampled(facts, marks, may_skip=may_skip)
        for mark in marks if attributes.LANES_REDUCE in function.attributes else ():
            mark.parent.attributes[attributes.SAMPLES] = ir.UnitAttr.get()
            sink.cut_into_panels(mark.parent.opview, _number(function, attributes.PANELS))
        return sink
    assemblers: dict[str, Callable[[KernelFacts], Sink]] = {
        Result.COUNT: sparse_sinks.Count,
        Result.FILL: sparse_sinks.Fill,
        Result.PLACES: sparse_sinks.Places,
        Result.ENTRIES: sparse_sinks.Entries,
        Result.VALUES: functools.partial(sparse_sinks.ThroughWorkspace, wide=wide),
    }
    return assemblers[kind](facts)
