"""A pattern with its values."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from ...backend import index_ops
from ..state import Array, Scope, checks, deepest, indices, inspecting, planner
from .pattern import CANONICAL, Axes, Matrix, Pattern

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Entries with their values. Where the pattern has duplicates, they add up."""

    pattern: Pattern
    values: Array
    scope: Scope
    is_argument: bool = False  # The values are an argument's, so their conversions may be kept.
    cached: bool = False  # Those conversions will be kept.
    narrow: Array | None = None  # the values before an exact cast to more bits, if any
    cleared: Pattern | None = None  # If this equals `pattern`, the padding's values are zero.

    @classmethod
    def here(cls, pattern: Pattern, values: Array) -> Stored:
        """Pair `pattern` with `values` in the current scope."""
        return cls(pattern, values, planner().scope)

    @classmethod
    def ones(cls, pattern: Pattern, dtype: Any) -> Stored:
        return cls.here(pattern, jnp.ones(pattern.nse, dtype))

    @classmethod
    def nothing(cls, shape: Sequence[int], dtype: Any) -> Stored:
        return cls.here(Pattern.empty(shape), jnp.zeros(1, dtype))

    @property
    def is_kept(self) -> bool:
        """Tell whether a conversion of the values lasts from call to call."""
        return self.cached and self.pattern.cached

    @property
    def is_reused(self) -> bool:
        """Tell whether one conversion of the values would serve many products."""
        return self.is_kept or self.scope.is_outside_loop

    def moved(self, pattern: Pattern) -> Stored:
        return dataclasses.replace(self, pattern=pattern, scope=deepest(self.scope, pattern.scope))

    def project(self, axes: Sequence[int | None]) -> Stored:
        return self.moved(self.pattern.project(axes))

    def unless(self, count: Array, message: str) -> Stored:
        """Return the same entries, behind a run-time check that `count` is zero."""
        passed = checks.at_most(count.astype(np.int32), 0, message) == 0
        return Stored.here(self.pattern, indices.masked(self.values, passed))

    def on(self, pattern: Pattern) -> Stored:
        """Put the values on `pattern`, which must list the same entries.

        It is either `self.pattern`, or another listing in the current scope.
        """
        return self if pattern == self.pattern else Stored.here(pattern, self.values)

    def converted(self, key: Any, convert: Callable[[Array], T]) -> T:
        """Return `convert(values)`, emitted once and as far outside any loops as possible."""

        def make() -> tuple[T, Array]:
            with inspecting(self.scope) if self.is_argument else planner().within(self.scope):
                # The memo holds the values, so that their id is not reused.
                return convert(self.values), self.values

        return self.pattern.entries.memo.once(("values", id(self.values), key), make)[0]

    def in_rows(self, rows: Axes, columns: Axes, dtype: Any) -> tuple[Matrix, Array]:
        """Return a matrix, and the values in its order. The matrix may lack its `order`."""
        pattern = self.pattern
        is_fleeting = not pattern.cached and self.scope is pattern.scope
        if is_fleeting and dtype.itemsize == 4 and pattern.lies_by_columns(rows, columns):
            source = pattern.matrix(columns, rows)  # An order would never be used again.
            key = source, "transposed", dtype
            return self.converted(key, lambda x: source.transposed(x.astype(dtype)))
        matrix = pattern.matrix(rows, columns)
        return matrix, self.arranged(matrix, dtype)

    def arranged(self, matrix: Matrix, dtype: Any) -> Array:
        return self.converted((matrix, dtype), lambda x: matrix.arranged(x.astype(dtype)))

    def canonical(self) -> Stored:
        form = self.pattern.canonical()
        values = self.converted(("canonical", self.pattern.axes), form.forward)
        return dataclasses.replace(self, pattern=form.pattern, values=values, narrow=None)

    def shortened(self, capacity: int, check: Array | int = 0) -> Stored:
        """Return the canonical entries in `capacity` places.

        Entries that do not fit are dropped, so pass the zero from a check of their count as
        `check`.
        """
        stored = self.canonical()
        pattern, resized = stored.pattern, functools.partial(indices.resized, length=capacity)
        if pattern.nse == capacity:
            return stored
        with pattern.deriving():
            coords = [resized(coord) for coord in pattern.coords]
            valid, cached = resized(pattern.mask()) & (check == 0), pattern.cached
            short = Pattern.listing(coords, pattern.shape, valid, cached=cached, **CANONICAL)
        return Stored.here(short, resized(stored.values))

    def cast(self, dtype: Any) -> Stored:
        """Cast the values to `dtype` as a conversion, which may be kept."""
        distinct = self.distinct()
        values = distinct.converted(("cast", dtype), lambda values: values.astype(dtype))
        is_exact = distinct.values.dtype.itemsize < values.dtype.itemsize
        return dataclasses.replace(
            distinct, values=values, narrow=distinct.values if is_exact else None
        )

    def distinct(self) -> Stored:
        return self if self.pattern.unique else self.canonical()


def scatter(pattern: Pattern, values: Array, into: Array, *, adds: bool = True) -> Array:
    """Write `values` at `pattern` in `into`. Vectors along the last axes are written whole."""
    shape, dtype, rank = into.shape, into.dtype, into.ndim
    outer, vector_axes = pattern.without_vectors() or (pattern, ())
    if vector_axes and math.prod(shape[vector_axes[0] :]) == pattern.extent(vector_axes):
        pattern, rank = outer, vector_axes[0]
    with pattern.deriving():
        if (size := math.prod(shape[:rank])) <= index_ops.MOST_ENTRIES:
            where = [indices.masked(pattern.key(range(rank)), pattern.valid, size)]
        else:
            first, *rest = pattern.coords[:rank]
            where = [indices.masked(first, pattern.valid, shape[0]), *rest]
    work = indices.arithmetic_dtype(dtype) if adds and not pattern.unique else dtype
    places = jnp.asarray(into, work).reshape(shape if len(where) > 1 else (size, *shape[rank:]))
    update = (
        places.at[tuple(where)].add if adds and not pattern.unique else places.at[tuple(where)].set
    )
    values = values.astype(work).reshape(pattern.nse, *shape[rank:])
    return update(values, mode="drop", wrap_negative_indices=False).reshape(shape).astype(dtype)
