"""A kernel's arguments, and the reads of them that the sparsifier emitted."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, llvm, scf, vector

from ...support import attributes, irtools
from ...support.formats import RUN_LENGTH, Format, Layout
from . import narrow_values, prefetch, repack
from .builders import Buffer, Index, IndexLike, Window, linearize, when
from .frame import Frame

Read = Callable[[Sequence[ir.Value]], ir.Value]
_LEVEL_ARRAYS = {
    "dense": (),
    "compressed": ("positions", "coordinates"),
    "singleton": ("coordinates",),
}
_ALIASES = ("sparse_tensor.reinterpret_map", "bufferization.to_buffer")


@dataclasses.dataclass(frozen=True)
class Argument:
    """An argument of the sparsified kernel, with its attributes as `notes`."""

    value: ir.Value
    notes: dict[str, ir.Attribute]
    spare: int = 0  # lanes by which the last tile is narrower than the others

    @property
    def element(self) -> ir.Type:
        return self.value.type.element_type

    @property
    def shape(self) -> list[int]:
        return self.value.type.shape

    @property
    def stored_type(self) -> ir.RankedTensorType:
        stored = self.notes.get(attributes.BUFFER)
        return self.value.type if stored is None else stored.value

    @property
    def format(self) -> Format:
        return Format.parse(self.notes[attributes.FORMAT].value)

    @property
    def implied_values(self) -> str | None:
        note = self.notes.get(attributes.VALUES)
        return None if note is None else note.value

    @property
    def width(self) -> int:
        return self.element.shape[0] if isinstance(self.element, ir.VectorType) else 1

    @property
    def is_tiled(self) -> bool:
        """Tell whether each task sees one tile of this argument."""
        return self.stored_type.rank > len(self.shape)

    @property
    def lanes_last(self) -> bool:
        return self.notes[attributes.LANE_AXIS].value == self.stored_type.rank - 1

    @property
    def tiles(self) -> int:
        return math.ceil(self.columns / self.width)

    @property
    def columns(self) -> int:
        """Return the extent of the axis that is cut into tiles."""
        return self.stored_type.shape[self.notes[attributes.LANE_AXIS].value]

    def first_lane(self, tile: Index) -> Index:
        """Return where a tile starts. The last tile is moved back to end where the axis does."""
        return (tile * self.width).at_most(self.columns - self.width + self.spare)

    def repack(
        self, tile: Index, scratch: Window, matrix: Window, rows: IndexLike, *, to_tile: bool
    ) -> None:
        """Copy a tile between `scratch` and `matrix`, the tile's window in this argument."""
        if self.lanes_last:
            repack.copy(scratch, matrix, rows, self.width, to_tile=to_tile)
            return
        lanes: IndexLike = self.width
        if self.spare:
            lanes = (Index(self.columns) - self.first_lane(tile)).at_most(self.width)
        repack.transpose(scratch, matrix, rows, lanes, self.width - self.spare, to_tile=to_tile)

    def window(
        self, buffer: Buffer, tile: Index, row: IndexLike = 0, rows: IndexLike | None = None
    ) -> Window:
        """Return the window of one tile in this argument's buffer, from `row` on."""
        lane = self.first_lane(tile)
        if self.lanes_last:
            return Window(buffer, Index(row) * self.columns + lane, self.columns)
        rows = math.prod(self.shape) if rows is None else rows
        return Window(buffer, lane * rows + row, rows)

    def accesses(self, *names: str) -> list[ir.Operation]:
        """Return the ops with one of `names` that use this argument or an alias of it."""
        found, pending = [], [self.value]
        while pending:
            for op in irtools.users(pending.pop()):
                if op.name in _ALIASES:
                    pending.append(op.result)
                elif op.name in names:
                    found.append(op)
        return found

    def loops(self) -> dict[int, scf.ForOp]:
        """Return the loop over the entries of each compressed level that no merge iterates."""
        found = {}
        for positions in self.accesses("sparse_tensor.positions"):
            pending = [positions.result]
            # Follow the loads and their casts to the loop that they bound.
            while pending:
                for op in irtools.users(pending.pop()):
                    if op.name == "scf.for":
                        found[positions.attributes["level"].value] = op.opview
                    elif op.name in ("memref.load", "arith.extui", "arith.index_cast"):
                        pending.append(op.result)
        return found

    def loads(self) -> list[ir.Operation]:
        return self.accesses("memref.load", "tensor.extract")


def replace_loads(loads: list[ir.Operation], read: Read) -> None:
    for op in loads:
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(read(list(op.operands)[1:]))
        op.erase()


def bind_sparse(frame: Frame, argument: Argument, *, gathers: bool = False) -> list[Buffer]:
    """Bind a sparse operand's buffers, level by level and then any values.

    Factors are left for the sink to apply. With `gathers`, the coordinates of a group stay plain
    loads, of which LLVM makes one vector.
    """
    buffers: dict[tuple[str, int], Buffer] = {}
    bits = {"positions": 32, "coordinates": argument.format.coordinate_bits}
    for at, level in enumerate(argument.format.levels(len(argument.shape))):
        for array in _LEVEL_ARRAYS[level.kind]:
            if array != level.implied:
                buffers[array, at] = frame.next_buffer(ir.IntegerType.get_signless(bits[array]))
    for op in argument.accesses("sparse_tensor.positions", "sparse_tensor.coordinates"):
        key = op.name.removeprefix("sparse_tensor."), op.attributes["level"].value
        if key in buffers:
            if key == ("coordinates", 4) and argument.format.has_groups and not gathers:
                _read_by_words(op.result, buffers[key], group_size=argument.shape[3])
            op.result.replace_all_uses_with(buffers[key].memory)
        else:
            _read_as_counting(op.result)
    has_values = argument.implied_values in (None, "factors")
    stored = narrow_values.stored_type(argument.format.narrow_values, argument.element)
    values = [frame.next_buffer(stored)] if has_values else []
    replace_loads(value_loads(argument), _value_reader(argument, *values))
    return [*buffers.values(), *values]


def bind_pairs(frame: Frame, argument: Argument, entries: scf.ForOp) -> list[Buffer]:
    """Bind an operand in `pairs`. A negative index wraps once; an entry out of range is skipped."""
    positions, pairs = (frame.next_buffer(ir.IntegerType.get_signless(32)) for _ in range(2))
    values, body = frame.next_buffer(argument.element), list(entries.body.operations)[:-1]
    with ir.InsertionPoint.at_block_begin(entries.body):
        given = [pairs.load(Index(entries.induction_variable) * 2 + axis) for axis in range(2)]
        extents = [irtools.constant(pairs.element, extent) for extent in argument.shape[2:]]

        def are_within(coords: Sequence[ir.Value]) -> ir.Value:
            below = functools.partial(arith.cmpi, arith.CmpIPredicate.ult)
            return arith.andi(*map(below, coords, extents))

        passed = are_within(given)
        choice = scf.IfOp(
            llvm.intr_expect(passed, irtools.constant(passed.type, 1)),
            [*[pairs.element] * 2, passed.type],
            has_else=True,
        )
        with ir.InsertionPoint(choice.then_block):
            scf.yield_([*given, passed])
        with ir.InsertionPoint(choice.else_block):
            wrapped = [
                arith.minui(x, arith.addi(x, n)) for x, n in zip(given, extents, strict=True)
            ]
            scf.yield_([*wrapped, are_within(wrapped)])
        with when(choice.results[2]):
            for op in body:
                ir.InsertionPoint.current.block.append(op)
    for op in argument.accesses("sparse_tensor.positions", "sparse_tensor.coordinates"):
        level = op.attributes["level"].value
        if op.name.endswith("positions") == (level > 1):
            _read_as_counting(op.result)
        elif level == 1:
            op.result.replace_all_uses_with(positions.memory)
        else:
            for load in irtools.users(op.result):
                load.result.replace_all_uses_with(choice.results[level - 2])
                load.erase()
    replace_loads(value_loads(argument), _value_reader(argument, values))
    return [positions, pairs, values]


def _read_by_words(array: ir.Value, buffer: Buffer, group_size: int) -> None:
    """Load the coordinates of neighbouring members at once, since loads are scarcer than shifts.

    The first member is in the lowest bits, as on every CPU that jaxlib is built for.
    """
    bits = buffer.element.width
    count = math.gcd(group_size, 64 // bits)
    word_type = ir.IntegerType.get_signless(count * bits)
    words = buffer.reinterpreted(word_type)

    def read(indices: Sequence[ir.Value]) -> ir.Value:
        entry = Index(indices[0])
        shift = (entry % count * bits).cast(word_type)
        return arith.trunci(buffer.element, arith.shrui(words.load(entry // count), shift))

    if count > 1:
        replace_loads(irtools.users(array), read)


def _read_as_counting(array: ir.Value) -> None:
    """Replace each load of element n by n.

    The casts after each load are removed too, so that LLVM sees loops of one iteration.
    """
    for load in irtools.users(array):
        chain = [load]
        while not isinstance(chain[-1].result.type, ir.IndexType) and irtools.users(
            chain[-1].result
        ):
            (cast,) = irtools.users(chain[-1].result)
            chain.append(cast)
        chain[-1].result.replace_all_uses_with(load.operands[1])
        for op in reversed(chain):
            op.erase()


def value_loads(argument: Argument) -> list[ir.Operation]:
    arrays = argument.accesses("sparse_tensor.values")
    return [load for op in arrays for load in irtools.users(op.result)]


def _value_reader(argument: Argument, values: Buffer | None = None) -> Read:
    if values is not None and argument.implied_values is None:
        narrow = argument.format.narrow_values
        return lambda indices: narrow_values.widened(values.load(indices[0]), narrow)
    if argument.implied_values != "numbers":
        return lambda _: irtools.constant(argument.element, 1)
    return lambda indices: (Index(indices[0]) + 1).cast(argument.element)


def bind_dense(frame: Frame, argument: Argument, *, pack: bool, ahead: int) -> None:
    buffer = frame.next_buffer(argument.stored_type.element_type)
    window = Window(buffer, 0, argument.width)
    if argument.is_tiled:
        window = argument.window(buffer, frame.tile)
    if argument.implied_values == "overlapping":
        window = dataclasses.replace(window, stride=1)
    read_through(frame, argument, window, pack=pack, ahead=ahead)


def read_through(
    frame: Frame, argument: Argument, window: Window, *, pack: bool, ahead: int = 0
) -> None:
    """Redirect the argument's loads to `window`, or to a packed or transposed copy of it."""
    if argument.is_tiled and (pack or not argument.lanes_last):
        window = _packed(frame, argument, window)

    # A row has this many parts if its sum is cut into vectors.
    parts = math.prod(argument.shape[1:])
    rows = dataclasses.replace(window, stride=Index(window.stride) * parts)

    def read(indices: Sequence[ir.Value]) -> ir.Value:
        if ahead and indices:
            prefetch.fetch_ahead(rows, indices[0], ahead, parts * argument.width)
        row = linearize(indices, argument.shape)
        return window.buffer.load(window.at(row, 0), argument.element)

    replace_loads(argument.loads(), read)


def bind_at_entries(frame: Frame, argument: Argument, entry: ir.Value) -> None:
    """Bind a matrix that is read only where the first operand has its `entry`."""
    buffer = frame.next_buffer(argument.element)
    replace_loads(argument.loads(), lambda _: buffer.load(entry))


def bind_band(frame: Frame, argument: Argument, groups: ir.OpView) -> None:
    """Bind a vector that each of `groups` reads from its origin on. The origins come first."""
    origins = frame.next_buffer(ir.IntegerType.get_signless(32))
    whole = frame.next_buffer(argument.element)
    with ir.InsertionPoint.at_block_begin(groups.body):
        band = whole.tail(origins.index(groups.induction_variable))
    replace_loads(argument.loads(), lambda indices: band.load(indices[0]))


def bind_neighbours(frame: Frame, argument: Argument, runs: Format) -> None:
    """Bind a vector as a matrix whose row `n` holds the elements that a run at column `n` meets.

    The elements at the run's gaps are not read: they may be infinite, or lie beyond the ends.
    """
    buffer = frame.next_buffer(argument.stored_type.element_type)
    lead = RUN_LENGTH - 1 if runs.layout == Layout.DIAGONALS else 0
    bits = ir.VectorType.get(
        [RUN_LENGTH], ir.IntegerType.get_signless(8 * irtools.itemsize(buffer.element))
    )
    for load in argument.loads():
        (product,) = irtools.users(load.result)
        (values,) = (x for x in product.operands if x != load.result)
        with ir.InsertionPoint(product), load.location:
            gap = irtools.constant(bits, -(1 << (bits.element_type.width - 1)))
            stored = arith.cmpi(arith.CmpIPredicate.sgt, arith.bitcast(bits, values), gap)
            at, zeros = Index(load.operands[1]) - lead, irtools.constant(argument.element, 0)
            read = vector.maskedload(argument.element, buffer.memory, [at.value], stored, zeros)
        load.result.replace_all_uses_with(read)
        load.erase()


def _packed(frame: Frame, argument: Argument, source: Window) -> Window:
    """Return a contiguous, aligned copy of the tile, which the thread's next task may reuse."""
    rows, width = math.prod(argument.shape), argument.width
    held = frame.scratch(ir.IntegerType.get_signless(64), 1, zeroed=True)
    tile = Window(frame.scratch(source.buffer.element, rows * width), 0, width)
    with when(held.index().differs_from(frame.tile_of_all + 1)):
        held.store(frame.tile_of_all + 1)
        argument.repack(frame.tile, tile, source, rows, to_tile=True)
    return tile
