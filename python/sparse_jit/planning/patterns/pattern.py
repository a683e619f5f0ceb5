"""Where the entries of a sparse value are, and the layouts that kernels want them in.

A *place* is an index into a list of entries. `Entries` holds the coordinates, and a `Pattern` is a
view of their axes. The *entry axes* are those of the `Entries`, before any such view.
"""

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
    """Entries in compressed rows. The buffers are always safe for a kernel to follow."""

    shape: tuple[int, int]
    positions: Array
    coordinates: Array
    # The number of the entry at each place. None means that the entries are in order already.
    order: Array | None = None
    is_cleared: bool = False  # Any padding has column 0.

    @property
    def nse(self) -> int:
        return self.coordinates.size

    @property
    def csr(self) -> tuple[Array, Array]:
        return self.positions, self.coordinates

    def rows(self) -> Array:
        """Return the row of each place."""
        return index_ops.expand(self.positions, self.nse)

    def entries(self) -> Array:
        """Return the number of the entry at each place."""
        return indices.count_up(self.nse) if self.order is None else self.order

    def lengths(self) -> Array:
        return jnp.diff(self.positions)

    def valid(self) -> Array:
        """Return a mask of the places that belong to a row. The others are padding."""
        return indices.count_up(self.nse) < self.positions[-1]

    def arranged(self, values: Array) -> Array:
        """Move the entries' `values` to their places in this matrix."""
        return values if self.order is None else index_ops.take(values, self.order)

    def transposed(self, values: Array | None = None) -> tuple[Matrix, Array]:
        """Return the transpose and its order.

        If `values` are given, they are arranged in the same pass and returned in place of the
        order. The transpose then has no `order`.
        """
        shape = self.shape[::-1]
        positions, rows, moved = index_ops.transpose(self.csr, shape[0], self.order, values)
        text = f"{_entries(self.nse)} to CSR {shape[0]} x {shape[1]} (counting sort)"
        order = moved if values is None else None
        return Matrix(shape, remarks.conversion(positions, text), rows, order, True), moved

    def restored(self, values: Array, scope: Scope) -> Array:
        """Undo `arranged`: put `values` back in the order of the entries."""
        if self.order is None:
            return values
        with inspecting(scope):
            places = indices.place(indices.count_up(self.nse), self.order, self.nse)
        return indices.take(values, places)


@dataclasses.dataclass(frozen=True, eq=False)
class RawIndices:
    """The int32 index buffers of a matrix, as the caller gave them and unchecked."""

    buffers: tuple[Array, ...]  # (row, column) pairs, or positions and coordinates
    decode: Callable[[Scope], Pattern]  # decodes the buffers again in another scope


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """A list of coordinates, of a static length of at least one.

    Places that are not `valid` are padding, with coordinates in range and arbitrary values.
    """

    coords: tuple[Array, ...]
    extents: Shape
    nse: int
    valid: Array | None
    scope: Scope
    unique: bool = False
    ordered: bool = False  # The valid entries increase lexicographically.
    packed: bool = False  # The valid entries come first.
    length: Array | None = None  # the number of valid entries, if known without counting
    cached: bool = False  # Conversions are made only once, so they may be elaborate.
    uniform: bool = False  # The entries are the same on every device.
    base: Entries | None = None  # the entries that these are selected from, in the same places
    # If these are the elements of dense blocks: the blocks' entries, and the shape of a block.
    blocks: tuple[Entries, tuple[int, int]] | None = None
    # If these are the elements of vectors: the outline, and the vector axes.
    outer: tuple[Pattern, Axes] | None = None
    fibers: tuple[Array, Array] | None = None  # DCSR only: each entry's fiber, each fiber's row
    runs: tuple[Runs | None, Runs | None] = (None, None)  # the matrix's runs, and its transpose's
    likely: int = 0  # the expected number of valid entries, if that is far less than `nse`
    slots: int = 0  # the most entries at one position of the first axis, or 0 if unknown
    given: RawIndices | None = None
    prepared: tuple[Storage, Sequence[Array]] | None = None  # a prepared array's index buffers
    table: Array | None = None  # an int32 table with `coords` as its columns, only if `cached`
    memo: Memo = dataclasses.field(default_factory=Memo, init=False)

    def once(self, key: Hashable, derive: Callable[[], T], *others: Entries) -> T:
        """Memoize `derive()`, and emit it in the deepest scope of these entries and `others`."""

        def make() -> T:
            with inspecting(deepest(self.scope, *(x.scope for x in others)), *self.extents):
                return derive()

        return self.memo.once(key, make)


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A view of some axes of `Entries`. None in `axes` stands for an added axis of length one."""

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
        """Make a pattern in the current scope. Coordinates of padding may be out of range."""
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
        """Make a pattern as `listing` does, from arrays that broadcast to `grid`."""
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
        """Return the pattern of the first `sizes` positions along each axis of `shape`."""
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
        """Return the pattern of `matrix`.

        `is_canonical` says that its rows are sorted and free of duplicates. `is_full` says that it
        has no padding.
        """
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
        """Return `nse` as a plain number, for choices by cost. A counted one is estimated."""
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

    def _entry_axes(self, axes: Sequence[int] | None = None) -> Axes:
        """Map `axes`, or all axes, to entry axes. Added axes are left out."""
        chosen = self.axes if axes is None else pick(self.axes, axes)
        return tuple(axis for axis in chosen if axis is not None)

    @property
    def unique(self) -> bool:
        return self.nse == 1 or (
            self.entries.unique and set(self._entry_axes()) == set(self._all_entry_axes())
        )

    def _all_entry_axes(self) -> Axes:
        return Pattern.of(self.entries)._entry_axes()

    def in_order(self, axes: Sequence[int] | None = None) -> bool:
        """Tell whether the entries are sorted by these axes, with the padding last."""
        entry_axes = self._entry_axes(axes)
        return (
            self.entries.ordered
            and self.entries.packed
            and entry_axes == self._all_entry_axes()[: len(entry_axes)]
        )

    def is_transposed(self, rows: Axes, columns: Axes) -> bool | None:
        """Tell whether `rows` and `columns` are the first two entry axes, swapped.

        Return None if they are not those two axes in either order.
        """
        entry_axes = pick(self.axes, rows), pick(self.axes, columns)
        return entry_axes[0] == (1,) if entry_axes in (((0,), (1,)), ((1,), (0,))) else None

    def is_prepared_as(self, *groups: Axes) -> bool:
        """Tell whether the pattern is prepared, with one level for each of these groups of axes."""
        levels = [(n,) for n in range(len(self.entries.extents))]
        return self.entries.prepared is not None and list(map(self._entry_axes, groups)) == levels

    def project(self, axes: Sequence[int | None]) -> Pattern:
        return Pattern(self.entries, tuple(None if n is None else self.axes[n] for n in axes))

    def deriving(self, *scopes: Scope, shape: Shape = ()) -> Any:
        """Return a context for work on these indices, in the deepest of the scopes involved."""
        return inspecting(deepest(self.scope, *scopes), *self.shape, *shape)

    def renamed(
        self, coords: Sequence[Array], shape: Shape, keep: Array | None = None, **facts: Any
    ) -> Pattern:
        """Return the same entries at other coordinates, except where `keep` is false.

        Entries that collide add up. If none can, pass `unique=self.unique`, which spares a sort.
        """
        facts = {"cached": self.cached} | facts | {"packed": self.entries.packed and keep is None}
        return Pattern.listing(coords, shape, indices.both(self.valid, keep), nse=self.nse, **facts)

    def selected(self, keep: Array, *, cached: bool = True) -> Pattern:
        """Return a pattern with the same places, of which those outside `keep` are padding."""
        old = self.entries
        new = Entries(
            old.coords, old.extents, old.nse, indices.both(old.valid, keep), planner().scope,
            unique=old.unique, ordered=old.ordered, cached=old.cached and cached, base=old,
            slots=old.slots,
        )  # fmt: skip
        return Pattern(new, self.axes)

    def with_vectors(self, vector_axes: Axes, shape: Shape) -> Pattern:
        """Expand each entry into a vector along `vector_axes`, where the pattern has length one."""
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
        """Undo `with_vectors`: return the outline and the vector axes, if there are any."""
        outer, entry_vector_axes = self.entries.outer or (None, ())
        vector_axes = tuple(n for n, axis in enumerate(self.axes) if axis in entry_vector_axes)
        is_whole = bool(entry_vector_axes) and pick(self.axes, vector_axes) == entry_vector_axes
        return (outer.project(self.axes), vector_axes) if outer and is_whole else None

    def is_within(self, other: Pattern) -> bool:
        """Tell whether this pattern is `other`, or a selection of `other`."""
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
        """Return each entry's coordinates along `axes`, linearized into one number."""
        entry_axes = self._entry_axes(axes)
        extents = pick(self.entries.extents, entry_axes)

        def derive() -> Array:
            table, fits = self.entries.table, math.prod(extents) <= index_ops.MOST_ENTRIES
            if table is not None and fits and len(entry_axes) > 1:
                return index_ops.linearize(table, entry_axes, extents)
            with self.deriving(shape=(math.prod(extents),)):
                return indices.linearize(pick(self.entries.coords, entry_axes), extents, self.nse)

        return self.entries.once(("key", entry_axes), derive)

    def extent(self, axes: Sequence[int]) -> int:
        return math.prod(pick(self.shape, axes))

    def adopt(self, matrix: Matrix) -> None:
        """Record that `matrix` is this pattern with its last axis as the columns."""
        *rows, last = range(len(self.axes))
        self.entries.memo["matrix", self._entry_axes(rows), self._entry_axes([last])] = matrix

    def adopt_vectors(self) -> None:
        """Record this pattern as the result of `with_vectors` on its outline."""
        if split := self.without_vectors():
            split[0].entries.memo["with vectors", split[0].axes, split[1], self.shape] = self

    def has_matrix(self, rows: Sequence[int], columns: Sequence[int]) -> bool:
        return ("matrix", self._entry_axes(rows), self._entry_axes(columns)) in self.entries.memo

    def lies_by_columns(self, rows: Sequence[int], columns: Sequence[int]) -> bool:
        """Tell whether the transpose is available in compressed rows, and the matrix is not."""
        is_at_hand = self.has_matrix(rows, columns) or self.in_order(rows)
        fits = self.extent(rows) <= index_ops.MOST_ENTRIES
        return not is_at_hand and fits and self.has_matrix(columns, rows)

    def matrix(self, rows: Sequence[int], columns: Sequence[int]) -> Matrix:
        """Merge the given axes into the rows and columns of a matrix. Both must fit in int32."""

        def derive() -> Matrix:
            shape = self.extent(rows), self.extent(columns)
            if self.lies_by_columns(rows, columns):
                return self.matrix(columns, rows).transposed()[0]
            return self.compressed(self.key(rows), self.key(columns), shape, self.in_order(rows))

        return self.entries.once(
            ("matrix", self._entry_axes(rows), self._entry_axes(columns)), derive
        )

    def lines(self, kept: Axes) -> Matrix:
        """Return a matrix with one row for each position along the `kept` axes."""
        rest = indices.others(len(self.axes), kept)
        return self.matrix(kept, rest if self.extent(rest) < 2**31 else ())

    def compressed(
        self, rows: Array, columns: Array, shape: tuple[int, int], in_order: bool = False
    ) -> Matrix:
        """Sort the valid entries into compressed rows, given the row and the column of each."""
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
        """Tell whether a dense array of length `extent` is cheap compared with the entries."""
        return extent <= indices.affordable_span(counts.generous(self.nse))

    def canonical(self) -> Canonical:
        """Return the form that is sorted, free of duplicates, and has its padding last."""
        if self.unique and self.in_order():
            return Canonical(self, self, None, None)
        squeezed = Pattern(self.entries, self._entry_axes())
        inner = self.entries.once(("canonical", squeezed.axes), squeezed._sort)
        numbers = iter(inner.pattern.axes)
        axes = tuple(None if axis is None else next(numbers) for axis in self.axes)
        return dataclasses.replace(inner, pattern=Pattern(inner.pattern.entries, axes))

    def known_canonical_entries(self) -> Entries | None:
        """Return the entries of `canonical()` if that sort has been emitted, or else None."""
        form: Canonical | None = self.entries.memo.get(("canonical", self._entry_axes()))
        return form.pattern.entries if form else None

    def _sort(self) -> Canonical:
        old, (outer, vector_axes) = self.entries, self.without_vectors() or (None, ())
        if outer and vector_axes[0] == len(self.axes) - len(vector_axes):
            return outer.canonical().with_vectors(self, vector_axes)
        facts: dict[str, Any] = {"cached": old.cached, "uniform": old.uniform, "slots": self.slots}
        is_matrix = len(self.axes) == 2 and self.affords_dense(max(self.shape))
        if is_matrix and self.unique and old.ordered:
            by_rows = self.matrix([0], [1])  # A stable sort leaves each row sorted.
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
    """A pattern's canonical form, and the maps between its old entries and the new ones.

    `first` and `group` are None if the pattern was canonical already.
    """

    source: Pattern
    pattern: Pattern
    first: Array | None  # for each new entry, the first old one at its coordinates
    group: Array | None  # for each old entry, the new one

    def forward(self, values: Array) -> Array:
        """Move `values` from the old entries to the new ones, and add duplicates up."""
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
        """Return the canonical form of `source`, which has a vector for each old entry."""
        length = source.extent(vector_axes)

        def each(places: Array) -> Array:
            return (places[:, None] * length + indices.count_up(length)).reshape(-1)

        first = indices.count_up(self.source.nse) if self.first is None else self.first
        pattern = self.pattern.with_vectors(vector_axes, source.shape)
        return Canonical(source, pattern, each(first), each(self.new_places()))

    def new_places(self) -> Array:
        """Return the new place of each old entry."""
        return indices.count_up(self.source.nse) if self.group is None else self.group

    def duplicates(self) -> Matrix:
        """Return a matrix whose row n holds the old entries that merge into new entry n."""

        def derive() -> Matrix:
            rows = self.new_places()
            return self.source.compressed(rows, rows, (rows.size, rows.size))

        return self.source.entries.once(("duplicates", self.source.axes), derive)
