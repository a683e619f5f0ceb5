"""A vector for each entry: a sample at a pattern that keeps some dense axes, its *vector axes*.

`mlp(h[:, None] - h[None])` under an adjacency is then what a list of edges would make of it: rows
gathered into an array of entries by features, and ordinary operations on that.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import index_ops
from ..costs import thresholds
from ..kernels import joins
from ..kernels.monoid import SUM
from ..kernels.rows import reduce_vectors
from ..patterns import Axes, Pattern, Stored
from ..patterns.pattern import Canonical
from ..patterns.stored import scatter
from ..state import Array, counts, indices, planner
from ..state.indices import pick
from . import terms
from .broadcasts import Broadcast, broadcast
from .kinds import Lazy, View, like, zeros
from .maps import Map
from .value import Support, Value, union_of


class Outline(NamedTuple):
    """The one pattern that a sparse value repeats along its vector axes."""

    drivers: list[Value]  # values that cover the entries, with length one along the vector axes
    vector_axes: Axes

    @classmethod
    def of(cls, value: Value) -> Outline | None:
        """Return the outline of `value`, or None unless it has vector axes after all its others."""
        if value.support is None or value.ndim < 2:
            return None
        drivers = terms.drivers(value, {})
        last = max((axis for driver in drivers for axis in driver.varies), default=value.ndim)
        vector_axes = tuple(range(last + 1, value.ndim))
        is_long = math.prod(pick(value.shape, vector_axes)) >= thresholds.LEAST_VECTOR
        return cls.along(value, vector_axes) if is_long else None

    @classmethod
    def along(cls, value: Value, vector_axes: Axes) -> Outline | None:
        """Return the outline with the given vector axes, which need not be last, or None."""
        drivers = terms.drivers(value, {}) if value.support else []
        if drivers and all(driver.varies.isdisjoint(vector_axes) for driver in drivers):
            with contextlib.suppress(terms.Unsuitable):
                return cls([terms.narrowed(driver, vector_axes) for driver in drivers], vector_axes)
        return None

    @property
    def pattern(self) -> Pattern:
        return union_of(self.drivers)

    def carried(self, axes: Sequence[int | None], shape: Sequence[int]) -> list[Value]:
        """Broadcast the drivers to `shape`, in which the outline's axes become `axes`."""
        return [broadcast(driver, axes, shape) for driver in self.drivers]


def at(value: Value, pattern: Pattern, vector_axes: Axes) -> Array:
    """Return the vectors of `value` at `pattern`, shaped `[entries, *vector axes]`.

    The pattern has the value's rank, and length one along the vector axes.
    """

    def compute() -> Array:
        with planner().within(site=value.site):
            found = _computed(value, pattern, vector_axes)
        return jnp.broadcast_to(found, (pattern.nse, *pick(value.shape, vector_axes)))

    return planner().memo.once(("vectors", value, pattern, vector_axes, planner().scope), compute)


def _computed(value: Value, pattern: Pattern, vector_axes: Axes) -> Array:
    across = sorted(value.varies.difference(vector_axes))
    if value.varies.isdisjoint(vector_axes):
        with contextlib.suppress(terms.Unsuitable):
            return (
                terms.narrowed(value, vector_axes).at(pattern).reshape(-1, *[1] * len(vector_axes))
            )
    if isinstance(value, Broadcast):
        operand_axes = {axis: n for n, axis in enumerate(value.axes) if axis in vector_axes}
        inner = at(value.operand, pattern.project(value.axes), tuple(operand_axes.values()))
        inner = inner.transpose(
            0, *(1 + list(operand_axes).index(axis) for axis in sorted(operand_axes))
        )
        return lax.expand_dims(
            inner, [1 + n for n, axis in enumerate(vector_axes) if axis not in operand_axes]
        )
    if value.outline():
        found = value.vectors_at(pattern, vector_axes)
        if (
            found := _of_entries(value, pattern, vector_axes) if found is None else found
        ) is not None:
            return found
    has_few_rows = pattern.extent(across) <= pattern.likely and not value.is_sparse
    if has_few_rows or (value.is_built and not value.comes_from_sparse):
        array = value.compact().transpose(*indices.others(value.ndim, vector_axes), *vector_axes)
        rows = array.reshape(-1, *array.shape[value.ndim - len(vector_axes) :])
        return value.rows_of(rows, pattern.key(across)) if across else rows
    if isinstance(value, Map):
        return value.op(*(at(operand, pattern, vector_axes) for operand in value.operands))
    if isinstance(value, View):
        return at(value.inner, pattern, vector_axes)
    if (specialised := value.vectors_at(pattern, vector_axes)) is not None:
        return specialised
    return value.at(pattern.with_vectors(vector_axes, value.shape)).reshape(
        -1, *pick(value.shape, vector_axes)
    )


def without_padding(array: Array, pattern: Pattern) -> Array:
    """Zero the vectors of the padding, so that all vectors may be added up."""
    if pattern.valid is None:
        return array
    return jnp.where(lax.expand_dims(pattern.valid, range(1, array.ndim)), array, 0)


def looked_up(
    value: Value, stored_pattern: Pattern, array: Array, pattern: Pattern, vector_axes: Axes
) -> Array:
    """Return what `at` would, given the `array` of the value's vectors at `stored_pattern`.

    `stored_pattern` must have no duplicates.
    """
    if pattern.is_within(stored_pattern):
        return array
    found = joins.locate(pattern, stored_pattern)
    if value.has_zero_fill and not counts.is_counted(stored_pattern.nse) and array.dtype != bool:
        # An entry that is not found reads a spare row, so that the result is written only once.
        with pattern.deriving(stored_pattern.scope):
            found = jnp.where(found < 0, stored_pattern.nse, found)
        return index_ops.take(jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1)), found)
    is_stored = lax.expand_dims(found >= 0, range(1, array.ndim))
    return jnp.where(is_stored, indices.take(array, found), at(value.fill, pattern, vector_axes))


def _of_entries(value: Value, pattern: Pattern, vector_axes: Axes) -> Array | None:
    """Look vectors up in a value that has an `outline`. Return None if its vector axes differ."""
    stored = value.summands()
    outer, stored_axes = stored.pattern.without_vectors() or (None, ())
    if outer is None or stored_axes != tuple(n for n in vector_axes if value.shape[n] > 1):
        return None
    shape = outer.nse, *pick(value.shape, vector_axes)

    def found(values: Array) -> Array:
        if outer.unique:
            return looked_up(value, outer, values.reshape(shape), pattern, vector_axes)
        form = outer.canonical()
        distinct = stored.converted(
            ("vectors", outer.axes, vector_axes), lambda x: _added_up(form, x.reshape(shape))
        )
        return looked_up(value, form.pattern, distinct, pattern, vector_axes)

    # An argument's vectors in the order of another argument's entries are a conversion to keep.
    is_conversion = stored.is_argument and pattern.scope is stored.scope
    return (
        stored.converted((pattern, vector_axes), found) if is_conversion else found(stored.values)
    )


def _added_up(form: Canonical, array: Array) -> Array:
    if array.dtype not in (np.float32, np.float64):
        return form.forward(array)
    flat = array.reshape(array.shape[0], -1)
    return reduce_vectors(SUM, form.duplicates(), flat).reshape(array.shape)


class Rows(Lazy):
    """A value that is zero but for the vectors from `compute`, at the pattern from `find`."""

    def __init__(
        self,
        operands: Sequence[Value],
        vector_axes: Axes,
        support: Support,
        find: Callable[[], Pattern],
        compute: Callable[[Pattern], Array],
        is_anywhere: bool = False,
        **forms: Any,
    ) -> None:
        """With `is_anywhere`, `compute` takes any pattern, so `find` may never be called."""
        shape, dtype = support.fill.shape, support.fill.dtype
        self._length = math.prod(pick(shape, vector_axes))

        def entries() -> Stored:
            pattern = self._marks.stored().pattern
            whole = pattern.with_vectors(vector_axes, shape) if self._length > 1 else pattern
            return Stored.here(whole, compute(pattern).reshape(-1))

        def vectors_at(pattern: Pattern, wanted: Axes) -> Array | None:
            long = [[n for n in each if shape[n] > 1] for each in (vector_axes, wanted)]
            suits = is_anywhere and long[0] == long[1] and not self.is_listed
            return compute(pattern).reshape(pattern.nse, *pick(shape, wanted)) if suits else None

        super().__init__(
            shape, dtype, operands, entries=entries, vectors=vectors_at, support=support, **forms
        )
        none = zeros(
            [1 if n in vector_axes else size for n, size in enumerate(shape)], np.dtype(bool)
        )
        bound, expected = support.bound // self._length, support.expected / self._length
        self._marks = like(
            none, operands, entries=lambda: Stored.ones(find(), bool),
            support=support.but(fill=none, bound=bound, expected=expected),
        )  # fmt: skip

    def outline(self) -> Value | None:
        return self._marks if self._length > 1 else None


def _is_vector_length(length: int) -> bool:
    return thresholds.LEAST_VECTOR <= length <= thresholds.LONGEST_VECTOR


class MapOfVectors(Map):
    """A `Map` that lists its entries a vector at a time, and writes only those over its fill."""

    def _outline_and_axes(self) -> tuple[Pattern, Axes] | None:
        drivers = terms.drivers(self, {})
        vector_axes = indices.others(self.ndim, *(driver.varies for driver in drivers))
        if not _is_vector_length(math.prod(pick(self.shape, vector_axes))):
            return None
        outline = Outline.along(self, vector_axes)
        return outline and (outline.pattern, vector_axes)

    def _list(self) -> Stored:
        if (split := self._outline_and_axes()) is None:
            return super()._list()
        return Stored.here(split[0].with_vectors(split[1], self.shape), at(self, *split).ravel())

    def _list_summands(self) -> Stored:
        return self.stored()

    def _build(self) -> Array:
        if self.sparsity.returns_sparse and self.comes_from_sparse and not self.fill.is_buffer:
            return super()._build()
        are_few = thresholds.SAMPLE_ENOUGH * self.sparsity.likely <= self.size
        if not self.fits and not self.fill.is_buffer:
            return super()._build()
        if not are_few:
            return self.op(*(operand.dense() for operand in self.operands))
        stored = self.stored()
        return scatter(stored.pattern, stored.values, self.fill.dense(), adds=False)


def has_vectors(value: Value) -> bool:
    """Tell whether the entries of `value` come from entries that lie together as vectors."""
    if value.support is None:
        return False
    if isinstance(value, Broadcast) and _is_vector_length(value.repeats):
        return min(value.added) > max(value.varies, default=value.ndim) or has_vectors(
            value.operand
        )
    if isinstance(value, (Broadcast, View)):
        return has_vectors(value.inputs[0])
    return isinstance(value, MapOfVectors) or bool(value.outline() or value.outlines())


def listed(value: Value, outlines: Sequence[Value]) -> Stored:
    """List the entries of `value` one by one, for a use that knows nothing of vectors."""
    vector_axes = indices.others(value.ndim, *(x.varies for x in outlines))
    pattern = union_of([terms.narrowed(x, vector_axes) for x in outlines])
    return Stored.here(
        pattern.with_vectors(vector_axes, value.shape), at(value, pattern, vector_axes).ravel()
    )
