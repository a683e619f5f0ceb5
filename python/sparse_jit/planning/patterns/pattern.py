"""Where the entries of a sparse value are, and the layouts that kernels want them in."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import index_ops
from ..costs.grouping import Runs
from ..state import Array, Scope, Shape, counts, deepest, indices, inspecting, planner, remarks
from ..state.indices import pick
from ..state.memo import Memo
from ..state.signature import Storage

T = TypeVar("T")
Axes = tuple[int, ...]
CANONICAL = {"unique": True, "ordered": True, "packed": True}  # facts for `Entries`


def _entries(nse: int) -> str:
    return "counted entries" if counts.is_counted(nse) else f"{nse:,} entries"


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Entries in compressed rows. Its buffers are always safe for a kernel to follow."""

    shape: tuple[int, int]
    positions: Array
    coordinates: Array
    order: Array | None = None  # the entry at each place, unless that is the place itself
    is_cleared: bool = False  # any padding has column 0

    @property
    def nse(self) -> int:
        return self.coordinates.size

    @property
    def csr(self) -> tuple[Array, Array]:
        return self.positions, self.coordinates

    def rows(self) -> Array:
        """Of each place."""
        return index_ops.expand(self.positions, self.nse)

    def entries(self) -> Array:
        """The one at each place."""
        return indices.count_up(self.nse) if self.order is None else self.order

    def lengths(self) -> Array:
        return jnp.diff(self.positions)

    def valid(self) -> Array:
        """Which places belong to a row. The others are padding."""
        return indices.count_up(self.nse) < self.positions[-1]

    def arranged(self, values: Array) -> Array:
        return values if self.order is None else index_ops.take(values, self.order)

    def transposed(self, values: Array | None = None) -> tuple[Matrix, Array]:
        """With its order; or with `values` arranged in the same pass, and then it has none."""
        shape = self.shape[::-1]
        positions, rows, moved = index_ops.transpose(self.csr, shape[0], self.order, values)
        text = f"{_entries(self.nse)} to CSR {shape[0]} x {shape[1]} (counting sort)"
        order = moved if values is None else None
        return Matrix(shape, remarks.conversion(positions, text), rows, order, True), moved

    def restored(self, values: Array, scope: Scope) -> Array:
        """The inverse of `arranged`."""
        if self.order is None:
            return values
        with inspecting(scope):
            places = indices.place(indices.count_up(self.nse), self.order, self.nse)
        return indices.take(values, places)


@dataclasses.dataclass(frozen=True, eq=False)
class RawIndices:
    """The int32 index buffers of a matrix of which nothing is known."""

    buffers: tuple[Array, ...]  # (row, column) pairs, or positions and coordinates
    decode: Callable[[Scope], Pattern]  # the same entries again


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """A list of coordinates, of a static length of at least one.

    Those that are not `valid` are padding: their coordinates are in range, their values arbitrary.
    """

    coords: tuple[Array, ...]
    extents: Shape
    nse: int
    valid: Array | None
    scope: Scope
    unique: bool = False
    ordered: bool = False  # the valid ones increase lexicographically
    packed: bool = False  # the valid ones come first
    length: Array | None = None  # how many are valid, where it is known without counting
    cached: bool = False  # its conversions are made once, so they may be elaborate
    uniform: bool = False  # it is the same on every device
    base: Entries | None = None  # of which it is a selection, place for place
    blocks: tuple[Entries, tuple[int, int]] | None = None  # the dense blocks that it lists
    outer: tuple[Pattern, Axes] | None = None  # it has a vector along these axes for each entry
    fibers: tuple[Array, Array] | None = None  # of a DCSR: each entry's fiber, each fiber's row
    runs: tuple[Runs | None, Runs | None] = (None, None)  # of a matrix, and of its transpose
    likely: int = 0  # how many are valid, where that is expected to be far fewer than `nse`
    slots: int = 0  # the most at one position of the first axis, if that is known
    given: RawIndices | None = None
    prepared: tuple[Storage, Sequence[Array]] | None = None  # the buffers that it is listed from
    table: Array | None = None  # int32, with `coords` as its columns; only if it is `cached`
    memo: Memo = dataclasses.field(default_factory=Memo, init=False)

    def once(self, key: Hashable, derive: Callable[[], T], *others: Entries) -> T:
        def make() -> T:
            with inspecting(deepest(self.scope, *(x.scope for x in others)), *self.extents):
                return derive()

        return self.memo.once(key, make)


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Entries, seen through a choice of their axes. None stands for an added axis of length one."""

    entries: Entries
    axes: tuple[int | None, ...]

    @classmethod
    def of(cls, entries: Entries) -> Pattern:
        axes = tuple(n if size > 1 else None for n, size in enumerate(entries.extents))
        return cls(entries, axes)

    @classmethod
    def listing(
        cls, coords: Sequence[Array], shape: Sequence[int], valid: Array | None, **facts: Any
    ) -> Pattern:
        """In the current scope. Coordinates that are not valid may be out of range."""
        safe = [
            indices.masked(coord, valid).astype(indices.index_dtype(extent))
            for coord, extent in zip(coords, shape, strict=True)
        ]
        nse = facts.pop("nse", safe[0].size if safe else 1 if valid is None else valid.size)
        facts.setdefault("packed", valid is None)
        return cls.of(Entries(tuple(safe), tuple(shape), nse, valid, planner().scope, **facts))

    @classmethod
    def of_grid(
        cls, grid: Shape, coords: Sequence[Array], shape: Shape, valid: Array | None, **facts: Any
    ) -> Pattern:
        """As `listing`, from arrays that broadcast to `grid`."""
        flat = [jnp.broadcast_to(coord, grid).reshape(-1) for coord in coords]
        valid = None if valid is None else jnp.broadcast_to(valid, grid).reshape(-1)
        return cls.listing(flat, shape, valid, nse=math.prod(grid), **facts)

    @classmethod
    def full(cls, shape: Sequence[int]) -> Pattern:
        size = math.prod(shape)
        indices.check_count(size, planner().consumer.call)
        with inspecting(planner().root):
            coords = indices.delinearize(indices.count_up(size), shape)
            return cls.listing(coords, shape, None, unique=True, ordered=True, cached=True)

    @classmethod
    def corner(cls, sizes: Sequence[int], shape: Shape, **facts: Any) -> Pattern:
        """The first `sizes` positions along each axis of `shape`."""
        grid = cls.full(sizes)
        with grid.deriving(shape=shape):
            return grid.renamed(grid.coords, shape, **facts)

    @classmethod
    def empty(cls, shape: Sequence[int]) -> Pattern:
        with inspecting(planner().root, *shape):
            coords = [jnp.zeros(1, np.int32)] * len(shape)
            return cls.listing(coords, shape, jnp.zeros(1, bool), cached=True, **CANONICAL)

    @classmethod
    def of_matrix(
        cls, matrix: Matrix, *, is_canonical: bool = True, is_full: bool = False, **facts: Any
    ) -> Pattern:
        """Canonical rows are sorted and free of duplicates. A full matrix has no padding."""
        valid, length = (None, None) if is_full else (matrix.valid(), matrix.positions[-1])
        facts |= {"unique": is_canonical, "ordered": is_canonical, "packed": True, "length": length}
        pattern = cls.listing((matrix.rows(), matrix.coordinates), matrix.shape, valid, **facts)
        pattern.adopt(matrix)
        return pattern

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.entries.extents[axis] for axis in self.axes)

    @property
    def nse(self) -> int:
        return self.entries.nse

    @property
    def likely(self) -> int:
        """`nse` as a number, for choices by cost."""
        return counts.likely(self.nse)

    @property
    def valid(self) -> Array | None:
        return self.entries.valid

    @property
    def scope(self) -> Scope:
        return self.entries.scope

    @property
    def cached(self) -> bool:
        return self.entries.cached

    @property
    def coords(self) -> list[Array]:
        zeros = functools.partial(self.entries.once, "zeros", lambda: jnp.zeros(self.nse, np.int32))
        return [zeros() if axis is None else self.entries.coords[axis] for axis in self.axes]

    def _own(self, axes: Sequence[int] | None = None) -> Axes:
        chosen = self.axes if axes is None else pick(self.axes, axes)
        return tuple(axis for axis in chosen if axis is not None)

    @property
    def unique(self) -> bool:
        return self.nse == 1 or (self.entries.unique and set(self._own()) == set(self._all()))

    def _all(self) -> Axes:
        return Pattern.of(self.entries)._own()

    def in_order(self, axes: Sequence[int] | None = None) -> bool:
        """Whether the entries are sorted by these axes, with the padding last."""
        own = self._own(axes)
        return self.entries.ordered and self.entries.packed and own == self._all()[: len(own)]

    def is_transposed(self, rows: Axes, columns: Axes) -> bool | None:
        """None unless these are the first two axes of its entries."""
        own = pick(self.axes, rows), pick(self.axes, columns)
        return own[0] == (1,) if own in (((0,), (1,)), ((1,), (0,))) else None

    def is_prepared_as(self, *groups: Axes) -> bool:
        """Whether it is prepared, and has one level for each of these groups of axes."""
        levels = [(n,) for n in range(len(self.entries.extents))]
        return self.entries.prepared is not None and list(map(self._own, groups)) == levels

    def project(self, axes: Sequence[int | None]) -> Pattern:
        return Pattern(self.entries, tuple(None if n is None else self.axes[n] for n in axes))

    def deriving(self, *scopes: Scope, shape: Shape = ()) -> Any:
        return inspecting(deepest(self.scope, *scopes), *self.shape, *shape)

    def renamed(
        self, coords: Sequence[Array], shape: Shape, keep: Array | None = None, **facts: Any
    ) -> Pattern:
        """The same entries at other coordinates, without those that `keep` leaves out.

        Those that meet add up. If none can, pass `unique=self.unique`, which spares a sort.
        """
        facts = {"cached": self.cached} | facts | {"packed": self.entries.packed and keep is None}
        return Pattern.listing(coords, shape, indices.both(self.valid, keep), nse=self.nse, **facts)

    def selected(self, keep: Array, *, cached: bool = True) -> Pattern:
        old = self.entries
        new = Entries(
            old.coords, old.extents, old.nse, indices.both(old.valid, keep), planner().scope,
            unique=old.unique, ordered=old.ordered, cached=old.cached and cached, base=old,
            slots=old.slots,
        )  # fmt: skip
        return Pattern(new, self.axes)

    def with_vectors(self, vector_axes: Axes, shape: Shape) -> Pattern:
        """With an entry for each element along the `vector_axes`, where it has length one."""
        vector_axes = tuple(axis for axis in vector_axes if shape[axis] > 1)
        grid = self.nse, math.prod(pick(shape, vector_axes))
        indices.check_count(math.prod(grid), planner().site.call)

        def derive() -> Pattern:
            along = dict(
                zip(vector_axes, Pattern.full(pick(shape, vector_axes)).coords, strict=True)
            )
            coords = [along.get(n, coord[:, None]) for n, coord in enumerate(self.coords)]
            is_last = all(size == 1 for size in self.shape[min(vector_axes, default=len(shape)) :])
            facts: dict[str, Any] = {"unique": self.unique, "cached": self.cached}
            facts |= dict.fromkeys(
                ["ordered", "packed"], is_last and self.unique and self.in_order()
            )
            facts["outer"] = self, vector_axes
            return Pattern.of_grid(grid, coords, shape, self.mask()[:, None], **facts)

        return self.entries.once(("with vectors", self.axes, vector_axes, shape), derive)

    def without_vectors(self) -> tuple[Pattern, Axes] | None:
        """The pattern and the vector axes that `with_vectors` would make it from, if there are such."""
        outer, own = self.entries.outer or (None, ())
        vector_axes = tuple(n for n, axis in enumerate(self.axes) if axis in own)
        is_whole = bool(own) and pick(self.axes, vector_axes) == own
        return (outer.project(self.axes), vector_axes) if outer and is_whole else None

    def is_within(self, other: Pattern) -> bool:
        """Whether it is `other`, or a selection of it."""
        entries: Entries | None = self.entries
        while entries is not None and entries is not other.entries:
            entries = entries.base
        return entries is not None and self.axes == other.axes

    @property
    def slots(self) -> int:
        return self.entries.slots if self.axes[:1] == (0,) else 0

    def mask(self) -> Array:
        return jnp.ones(self.nse, bool) if self.valid is None else self.valid

    def count(self) -> Array:
        if self.entries.length is not None:
            return self.entries.length
        if self.valid is None:
            return self.entries.once("count", lambda: lax.full((), self.nse, np.int32))
        return self.entries.once("count", lambda: self.mask().sum(dtype=np.int32))

    def key(self, axes: Sequence[int]) -> Array:
        """The coordinates along `axes` as one number."""
        own = self._own(axes)
        extents = pick(self.entries.extents, own)

        def derive() -> Array:
            table, fits = self.entries.table, math.prod(extents) <= index_ops.MOST_ENTRIES
            if table is not None and fits and len(own) > 1:
                return index_ops.linearize(table, own, extents)
            with self.deriving(shape=(math.prod(extents),)):
                return indices.linearize(pick(self.entries.coords, own), extents, self.nse)

        return self.entries.once(("key", own), derive)

    def extent(self, axes: Sequence[int]) -> int:
        return math.prod(pick(self.shape, axes))

    def adopt(self, matrix: Matrix) -> None:
        """Record that `matrix` is this pattern with its last axis as the columns."""
        *rows, last = range(len(self.axes))
        self.entries.memo["matrix", self._own(rows), self._own([last])] = matrix

    def adopt_vectors(self) -> None:
        """Record that it is what `with_vectors` makes."""
        if split := self.without_vectors():
            split[0].entries.memo["with vectors", split[0].axes, split[1], self.shape] = self

    def has_matrix(self, rows: Sequence[int], columns: Sequence[int]) -> bool:
        return ("matrix", self._own(rows), self._own(columns)) in self.entries.memo

    def lies_by_columns(self, rows: Sequence[int], columns: Sequence[int]) -> bool:
        """Whether only its transpose is at hand in compressed rows."""
        is_at_hand = self.has_matrix(rows, columns) or self.in_order(rows)
        fits = self.extent(rows) <= index_ops.MOST_ENTRIES
        return not is_at_hand and fits and self.has_matrix(columns, rows)

    def matrix(self, rows: Sequence[int], columns: Sequence[int]) -> Matrix:
        """With the given axes merged into rows and into columns. Both must fit in int32."""

        def derive() -> Matrix:
            shape = self.extent(rows), self.extent(columns)
            if self.lies_by_columns(rows, columns):
                return self.matrix(columns, rows).transposed()[0]
            return self.compressed(self.key(rows), self.key(columns), shape, self.in_order(rows))

        return self.entries.once(("matrix", self._own(rows), self._own(columns)), derive)

    def lines(self, kept: Axes) -> Matrix:
        """One row for each position along `kept`."""
        rest = indices.others(len(self.axes), kept)
        return self.matrix(kept, rest if self.extent(rest) < 2**31 else ())

    def compressed(
        self, rows: Array, columns: Array, shape: tuple[int, int], in_order: bool = False
    ) -> Matrix:
        indices.check_count(
            max(map(counts.likely, shape)), f"a dense axis of {planner().site.call}"
        )
        rows = indices.masked(rows, self.valid, -1)
        positions, coordinates, order = index_ops.compress(rows, columns, shape[0])
        how = "row positions found" if in_order else "counting sort"
        text = f"{_entries(self.nse)} to CSR {shape[0]} x {shape[1]} ({how})"
        positions = remarks.conversion(positions, text)
        return Matrix(shape, positions, coordinates, None if in_order else order, is_cleared=True)

    def affords_dense(self, extent: int) -> bool:
        return extent <= indices.affordable_span(counts.generous(self.nse))

    def canonical(self) -> Canonical:
        """Sorted, free of duplicates, and with the padding last."""
        if self.unique and self.in_order():
            return Canonical(self, self, None, None)
        own = Pattern(self.entries, self._own())
        inner = self.entries.once(("canonical", own.axes), own._sort)
        numbers = iter(inner.pattern.axes)
        axes = tuple(None if axis is None else next(numbers) for axis in self.axes)
        return dataclasses.replace(inner, pattern=Pattern(inner.pattern.entries, axes))

    def known_canonical_entries(self) -> Entries | None:
        """Those of `canonical`, if they were sorted already."""
        form: Canonical | None = self.entries.memo.get(("canonical", self._own()))
        return form.pattern.entries if form else None

    def _sort(self) -> Canonical:
        old, (outer, vector_axes) = self.entries, self.without_vectors() or (None, ())
        if outer and vector_axes[0] == len(self.axes) - len(vector_axes):
            return outer.canonical().with_vectors(self, vector_axes)
        facts: dict[str, Any] = {"cached": old.cached, "uniform": old.uniform, "slots": self.slots}
        is_matrix = len(self.axes) == 2 and self.affords_dense(max(self.shape))
        if is_matrix and self.unique and old.ordered:
            by_rows = self.matrix([0], [1])  # a stable sort leaves each row sorted
            assert by_rows.order is not None
            group = indices.place(indices.count_up(self.nse), by_rows.order, self.nse, self.nse)
            in_place = dataclasses.replace(by_rows, order=None)
            pattern = Pattern.of_matrix(in_place, is_full=self.valid is None, **facts)
            return Canonical(self, pattern, by_rows.order, group)
        group, first, count = index_ops.rank(self.coords, self.shape, self.mask())
        count = remarks.conversion(count, f"{_entries(self.nse)} sorted, and duplicates merged")
        coords = [indices.take(coord, first) for coord in self.coords]
        valid = lax.lt(indices.count_up(self.nse), count)
        pattern = Pattern.listing(coords, self.shape, valid, length=count, **CANONICAL, **facts)
        return Canonical(self, pattern, first, group)


@dataclasses.dataclass(frozen=True, eq=False)
class Canonical:
    """A pattern's canonical form, and the ways between the two. None means that they are one."""

    source: Pattern
    pattern: Pattern
    first: Array | None  # for each new entry, the first old one at its coordinates
    group: Array | None  # for each old entry, the new one

    def forward(self, values: Array) -> Array:
        """Adds duplicates up."""
        if self.first is None:
            return values
        if self.source.unique:
            return indices.take(values, self.first)
        dtype = indices.arithmetic_dtype(values.dtype)
        sums = jnp.zeros(values.shape, dtype).at[self.group]
        added = sums.add(values.astype(dtype), mode="drop", wrap_negative_indices=False)
        return added.astype(values.dtype)

    def backward(self, values: Array) -> Array:
        return values if self.group is None else indices.take(values, self.group)

    def with_vectors(self, source: Pattern, vector_axes: Axes) -> Canonical:
        """Of a `source` that has a vector for each entry of its own."""
        length = source.extent(vector_axes)

        def each(places: Array) -> Array:
            return (places[:, None] * length + indices.count_up(length)).reshape(-1)

        first = indices.count_up(self.source.nse) if self.first is None else self.first
        pattern = self.pattern.with_vectors(vector_axes, source.shape)
        return Canonical(source, pattern, each(first), each(self.new_places()))

    def new_places(self) -> Array:
        """For each old entry."""
        return indices.count_up(self.source.nse) if self.group is None else self.group

    def duplicates(self) -> Matrix:
        """With a row for each new entry, which holds the old ones at its coordinates."""

        def derive() -> Matrix:
            rows = self.new_places()
            return self.source.compressed(rows, rows, (rows.size, rows.size))

        return self.source.entries.once(("duplicates", self.source.axes), derive)
