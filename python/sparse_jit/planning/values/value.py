"""A node of the value graph, and the three forms that can be asked of it.

Any value can be built as a dense array (`dense`), or sampled at the entries of a pattern (`at`).
One that has a `Support` can also list its entries (`stored`). Nothing is emitted until a form is
asked for. Each form is emitted once, and later questions are answered from the forms at hand.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from ...backend import index_ops, targets
from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from ..kernels import joins
from ..patterns import Axes, Pattern, Stored
from ..patterns.stored import scatter
from ..state import Array, Scope, Shape, deepest, indices, planner, remarks
from ..state.context import Escape

_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Support:
    """What is known of a value that equals `fill` everywhere but at some entries."""

    fill: Value
    bound: int  # an upper bound on the number of entries
    expected: float = 0  # the likely number of entries, if listing them takes a product
    returns_sparse: bool = True  # As a result the value is sparse, if its fill is zero.
    sources: frozenset[str] = frozenset()  # the formats of the sparse arrays behind the value
    share: float = 1  # the likely fraction of `bound`, if the value is part of a larger array
    is_fixed: bool = False  # The pattern follows from positions alone.
    # The number of successive merges behind the value. Each may double `bound`, yet add no entry.
    merges: int = 0

    @property
    def likely(self) -> float:
        return self.expected or self.bound * self.share

    def but(self, **changes: Any) -> Support:
        return dataclasses.replace(self, **changes)

    @classmethod
    def joint(cls, fill: Value, values: Iterable[Value], bound: int | None = None) -> Support:
        """Return the support of a value that has the entries of all `values`."""
        parts = [value.support for value in values if value.support]
        bound = min(sum(part.bound for part in parts) if bound is None else bound, fill.size)
        merges = max((part.merges for part in parts), default=0)
        # Patterns that are merged again and again mostly have the same entries.
        total: Callable[[Iterable[float]], float] = sum
        total = max if merges >= thresholds.MOST_UNCOUNTED_MERGES else total
        return cls(
            fill,
            bound,
            total(part.expected for part in parts),
            all(part.returns_sparse for part in parts),
            frozenset().union(*(part.sources for part in parts)),
            min(total(part.bound * part.share for part in parts) / max(bound, 1), 1),
            all(part.is_fixed for part in parts),
            merges + (len(parts) > 1),
        )


class Factor(NamedTuple):
    """A value with a label for each axis, as in `einsum`."""

    value: Value
    labels: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Factors:
    """A value as a product. Labels name axes as in `einsum`."""

    left: Value
    left_labels: tuple[int, ...]
    right: Value
    right_labels: tuple[int, ...]
    labels: tuple[int, ...]

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def swapped(self) -> Self:
        return self.but(
            left=self.right, left_labels=self.right_labels,
            right=self.left, right_labels=self.left_labels,
        )  # fmt: skip

    @property
    def fresh_label(self) -> int:
        """Return a label that is unused, as are all higher ones."""
        return 1 + max(self.left_labels + self.right_labels, default=0)

    def extents(self, labels: Sequence[int]) -> Shape:
        labelled = self.left_labels + self.right_labels
        sizes = dict(zip(labelled, self.left.shape + self.right.shape, strict=True))
        return indices.pick(sizes, labels)

    @property
    def shape(self) -> Shape:
        return self.extents(self.labels)


class Value:
    """A node of the value graph. `varies` holds the axes along which it is not a broadcast."""

    is_given = False  # The caller has built the array already.
    is_buffer = False  # The value is nothing but its array.
    is_updated = False  # A result differs from the array in a few entries, and may overwrite it.
    # For an operator that needs no array, this is the cost of a product with one column.
    work_per_column: float = 0

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        operands: Sequence[Value] = (),
        *,
        varies: Iterable[int] | None = None,
        support: Support | None = None,
        positional: bool = False,
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype, self.support, self.site = dtype, support, planner().site
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.inputs, self.serial = list(operands), next(_serials)  # for printing
        along = range(self.ndim) if varies is None else varies
        self.varies = frozenset(axis for axis in along if self.shape[axis] != 1)
        self.is_broadcast = len(self.varies) < sum(size > 1 for size in self.shape)
        self.positional = positional  # The elements follow from the coordinates alone.
        # The elements follow from coordinates and constants, so they are the same on each call.
        self.from_constants: bool = positional or (
            bool(operands) and all(x.from_constants for x in operands)
        )
        # The value is dense, but a few elements cost far less than the array, even if that fits.
        self.prefers_sampling: bool = any(
            x.prefers_sampling and x.size <= self.size for x in operands
        )
        self.depth: int = max((operand.depth + 1 for operand in operands), default=0)
        self.scope: Scope = planner().scope
        # Sparse work and vectors leave a loop if they can. Other dense work stays where it stood.
        if positional:
            self.scope = planner().root
        elif operands and (support or (self.scope.is_loop and len(self.varies) < 2)):
            self.scope = deepest(*(operand.scope for operand in operands))
        reads = [operand._outermost_scope for operand in operands]
        self._of_operands: Scope | None = deepest(*reads) if reads and not positional else None
        self._array: Array | None = None
        self._stored: Stored | None = None
        self._summands: Stored | None = None
        self._samples: dict[Pattern, Array] = {}

    # Subclasses provide these methods.

    def _build(self) -> Array:
        return self._scatter()

    def _sample(self, pattern: Pattern) -> Array:
        return self._gather(pattern)

    def _list(self) -> Stored:
        raise NotImplementedError

    def _list_summands(self) -> Stored:
        return self.stored()

    def constant(self) -> Any:
        """Return the NumPy scalar that every element equals, if that is known while compiling."""
        return None

    def factors(self) -> Factors | None:
        return None

    def outlines(self) -> list[Value] | None:
        """Return broadcasts that together cover all entries, if each entry is in a vector."""
        return None

    def outline(self) -> Value | None:
        """Return the outline as a sparse mask, if the value lists a vector for each entry.

        The mask has length one along the vector axes.
        """
        return None

    def vectors_at(self, pattern: Pattern, vector_axes: Axes) -> Array | None:
        """Return what `vectors.at` would, or None if this value has no special way to do so."""
        return None

    def times_at(self, other: Value, pattern: Pattern) -> Array | None:
        """Sample the product with `other`, if that costs no more than sampling this value."""
        return None

    # Rules ask these questions.

    @property
    def nbytes(self) -> int:
        return int(self.size * self.dtype.itemsize)

    @property
    def is_large(self) -> bool:
        return self.nbytes > min(thresholds.SMALL_BYTES, planner().max_dense_bytes)

    @property
    def fits(self) -> bool:
        return self.nbytes <= planner().max_dense_bytes

    @property
    def sparsity(self) -> Support:
        """Return the support, or for a value without one, a support that covers every element."""
        return self.support or Support(self, self.size, returns_sparse=False)

    @property
    def fill(self) -> Value:
        return self.support.fill if self.support else self

    @property
    def sources(self) -> frozenset[str]:
        return self.support.sources if self.support else frozenset()

    @property
    def is_cheap_to_list(self) -> bool:
        """Tell whether listing is surely cheap: the entries come from a sparse array directly.

        That is, no product lies between that array and this value.
        """
        return self.comes_from_sparse and not self.sparsity.expected

    @property
    def is_zero(self) -> bool:
        constant = self.constant()
        return constant is not None and bool(constant == 0)

    @property
    def has_zero_fill(self) -> bool:
        return self.support is not None and self.support.fill.is_zero

    @property
    def comes_from_sparse(self) -> bool:
        return bool(self.sources)

    @property
    def is_sparse_by_contract(self) -> bool:
        """Tell whether the value would come back sparse as a result."""
        return self.sparsity.returns_sparse and self.comes_from_sparse and self.has_zero_fill

    @property
    def is_sparse(self) -> bool:
        """Tell whether an operation does better to use the entries than a dense array."""
        if (support := self.support) is None or self.is_cheap_to_list:
            return support is not None
        if not support.sources:  # This is dense code that happens to have structure, such as `eye`.
            least = thresholds.FIXED_SPARSITY if support.is_fixed else thresholds.MADE_SPARSITY
            pays = max(least * support.likely, thresholds.LEAST_STRUCTURED) <= self.size
            return pays or (not self.fits and min(support.bound, support.likely) < self.size)
        are_few = self.is_large and thresholds.SPARSE_ENOUGH * support.expected < self.size
        return support.returns_sparse or not self.fits or are_few

    # Emitting code asks these questions, to use a form that exists. Rules and rewrites must not ask
    # them, or the graph would depend on the order of the program's lines.

    @property
    def is_built(self) -> bool:
        return self._array is not None

    @property
    def is_listed(self) -> bool:
        return self._stored is not None

    @property
    def is_sampled(self) -> bool:
        return bool(self._samples)

    def is_too_large_for(self, part: Value) -> bool:
        """Tell whether building this value only to get `part` of it should be avoided."""
        is_cheap = self.is_built or self.positional or (self.fits and not self.prefers_sampling)
        is_avoidable = self.is_large and not is_cheap
        is_few = thresholds.SPARSE_ENOUGH * part.size <= self.size and part.size <= MOST_ENTRIES
        return is_avoidable and is_few

    def _working(self, *scopes: Scope) -> contextlib.AbstractContextManager[None]:
        # Work that has left a loop or a branch takes along what it reads, such as its fill.
        outer_scope = min(self.scope, planner().scope, key=lambda scope: scope.depth)
        return planner().within(deepest(outer_scope, self._outermost_scope, *scopes), self.site)

    @property
    def _outermost_scope(self) -> Scope:
        return self._of_operands or self.scope

    def dense(self) -> Array:
        if self._array is None:
            with self._working(), planner().setting(escape=None):
                self._array = self._scatter() if self.is_cheap_to_list else self._build()
            self.depth = 0
        return self._array

    def at(self, pattern: Pattern) -> Array:
        if pattern not in self._samples:
            with self._working(pattern.scope):
                self._samples[pattern] = self._choose_sampler(pattern)(pattern)
        return self._samples[pattern]

    def _choose_sampler(self, pattern: Pattern) -> Callable[[Pattern], Array]:
        if self.is_listed:
            return self._look_up
        # Fewer elements than entries: each would be computed several times over.
        is_cheaper_whole = self.size < pattern.likely and self.fits and not self.support
        return self._gather if is_cheaper_whole else self._sample

    def stored(self) -> Stored:
        """Return the entries, free of duplicates. The value must have a support."""
        if self._stored is None:
            with self._working():
                self._stored = self._list().distinct()
            planner().lists_entries, self.depth = True, 0
        return self._stored

    def escaping(self, what: str, nse: int | None) -> Stored:
        """Return the entries, for a use outside this scope that gives them `nse` places."""
        with planner().setting(escape=Escape(what, self.site, nse)):
            return self.stored()

    def summands(self) -> Stored:
        """Return the entries, perhaps with duplicates, which is enough for a linear operation."""
        if self._summands is None:
            with self._working():
                self._summands = self._list_summands()
            planner().lists_entries = True
        return self._summands

    def every_element(self) -> Stored:
        return Stored.here(Pattern.full(self.shape), self.dense().reshape(-1))

    def summands_for(self, dtype: Any) -> Stored:
        """Return the entries for a sum in `dtype`.

        Duplicates of a narrow integer are merged first, since they must wrap before any widening.
        """
        is_linear = self.dtype == dtype or jnp.issubdtype(self.dtype, jnp.inexact)
        return self.summands() if is_linear else self.stored()

    def compact(self) -> Array:
        """Return the dense array, with length one along the axes that it does not vary along."""
        shape = [size if axis in self.varies else 1 for axis, size in enumerate(self.shape)]
        return self.dense() if tuple(shape) == self.shape else self.corner(shape)

    def corner(self, sizes: Sequence[int], **facts: Any) -> Array:
        """Return the first `sizes` elements along each axis, computed as a sample."""
        return self.at(Pattern.corner(sizes, self.shape, **facts)).reshape(sizes)

    def by_sampling(self) -> Array:
        return self.at(Pattern.full(self.shape)).reshape(self.shape)

    # These methods get one form from another.

    def _gather(self, pattern: Pattern) -> Array:
        array = self.dense()
        is_partner = self.ndim > 1 and pattern.unique and self.size > pattern.likely
        if is_partner and not self.fits and not self.comes_from_sparse and not self.is_given:
            what = f"a sparse array's full-size partner, from {self.site.call},"
            array = remarks.made_dense(array, what, remarks.Cause.OTHER)
        if self.size <= MOST_ENTRIES:
            return self.rows_of(array.reshape(-1), pattern.key(range(self.ndim)))
        return array.at[tuple(pattern.coords)].get(mode="promise_in_bounds")

    def rows_of(self, array: Array, index: Array) -> Array:
        """Gather rows of `array`, which holds this value's elements.

        A large table that is updated is gathered by the runtime. XLA would gather anew for each
        reader. One reader might then come after an update in place, and XLA would copy the whole
        table.
        """
        is_table = self.is_updated and self.size >= thresholds.LEAST_TABLE
        is_once = is_table and index.dtype == np.int32 and targets.current().runs_whole_kernels
        return (index_ops.take if is_once else indices.take)(array, index)

    def _look_up(self, pattern: Pattern) -> Array:
        stored = self.stored()
        if pattern.is_within(stored.pattern):
            return stored.values
        found = joins.locate(pattern, stored.pattern)
        return indices.take_or(stored.values, found, self.fill.at(pattern))

    def _scatter(self) -> Array:
        def onto_zeros(values: Array) -> Array:
            return scatter(stored.pattern, values, jnp.zeros(self.shape, self.dtype))

        if self.has_zero_fill:
            stored = self.summands()
            array = stored.converted(("dense", stored.pattern.axes), onto_zeros)
        else:
            stored = self.stored()
            array = scatter(stored.pattern, stored.values, self.fill.dense(), adds=False)
        cause = remarks.Cause.of(self)
        return remarks.made_dense(array, "a sparse array", cause, planner().result_limit)


def union_of(values: Iterable[Value]) -> Pattern:
    """Return the union of the patterns of the `values` that have a support."""
    sparse = [value for value in values if value.support]
    is_loose = any(value.sparsity.merges >= thresholds.MOST_UNCOUNTED_MERGES for value in sparse)
    return joins.union([value.stored().pattern for value in sparse], is_loose=is_loose)
