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
    """Of a sparse value that repeats one pattern along its vector axes."""

    drivers: list[Value]  # of length one along those
    vector_axes: Axes

    @classmethod
    def of(cls, value: Value) -> Outline | None:
        """None unless it has vector axes, after all its other axes."""
        if value.support is None or value.ndim < 2:
            return None
        drivers = terms.drivers(value, {})
        last = max((axis for driver in drivers for axis in driver.varies), default=value.ndim)
        vector_axes = tuple(range(last + 1, value.ndim))
        is_long = math.prod(pick(value.shape, vector_axes)) >= thresholds.LEAST_VECTOR
        return cls.along(value, vector_axes) if is_long else None

    @classmethod
    def along(cls, value: Value, vector_axes: Axes) -> Outline | None:
        """With those vector axes, wherever they are among its axes."""
        drivers = terms.drivers(value, {}) if value.support else []
        if drivers and all(driver.varies.isdisjoint(vector_axes) for driver in drivers):
            with contextlib.suppress(terms.Unsuitable):
                return cls([terms.narrowed(driver, vector_axes) for driver in drivers], vector_axes)
        return None

    @property
    def pattern(self) -> Pattern:
        return union_of(self.drivers)

    def carried(self, axes: Sequence[int | None], shape: Sequence[int]) -> list[Value]:
        """For a value of that shape, in which its own axes are `axes`."""
        return [broadcast(driver, axes, shape) for driver in self.drivers]


def at(value: Value, pattern: Pattern, vector_axes: Axes) -> Array:
    """`[entries, *vector axes]`. The pattern has the value's rank, and length one along the vector axes."""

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
        own = {axis: n for n, axis in enumerate(value.axes) if axis in vector_axes}
        inner = at(value.operand, pattern.project(value.axes), tuple(own.values()))
        inner = inner.transpose(0, *(1 + list(own).index(axis) for axis in sorted(own)))
        return lax.expand_dims(
            inner, [1 + n for n, axis in enumerate(vector_axes) if axis not in own]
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
    if (own_way := value.vectors_at(pattern, vector_axes)) is not None:
        return own_way
    return value.at(pattern.with_vectors(vector_axes, value.shape)).reshape(
        -1, *pick(value.shape, vector_axes)
    )


def without_padding(array: Array, pattern: Pattern) -> Array:
    """With zeros for the entries that are not valid, so that all may be added up."""
    if pattern.valid is None:
        return array
    return jnp.where(lax.expand_dims(pattern.valid, range(1, array.ndim)), array, 0)


def looked_up(
    value: Value, own: Pattern, array: Array, pattern: Pattern, vector_axes: Axes
) -> Array:
    """As `at`, from the `array` of its vectors at its `own` pattern, which has no duplicates."""
    if pattern.is_within(own):
        return array
    found = joins.locate(pattern, own)
    if value.has_zero_fill and not counts.is_counted(own.nse) and array.dtype != bool:
        # What is not found reads a spare row, so that the result is written only once.
        with pattern.deriving(own.scope):
            found = jnp.where(found < 0, own.nse, found)
        return index_ops.take(jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1)), found)
    is_stored = lax.expand_dims(found >= 0, range(1, array.ndim))
    return jnp.where(is_stored, indices.take(array, found), at(value.fill, pattern, vector_axes))


def _of_entries(value: Value, pattern: Pattern, vector_axes: Axes) -> Array | None:
    """Of a value that has an `outline`. None if the vector axes are not its own."""
    stored = value.summands()
    outer, own = stored.pattern.without_vectors() or (None, ())
    if outer is None or own != tuple(n for n in vector_axes if value.shape[n] > 1):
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
    """It is zero but for the vectors that `compute` gives, at the pattern that `find` gives."""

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
        """With `is_anywhere`, `compute` takes any pattern, so its own may never be found."""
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
    """It lists its entries a vector at a time, and writes those vectors alone over its fill."""

    def _own_vectors(self) -> tuple[Pattern, Axes] | None:
        drivers = terms.drivers(self, {})
        vector_axes = indices.others(self.ndim, *(driver.varies for driver in drivers))
        if not _is_vector_length(math.prod(pick(self.shape, vector_axes))):
            return None
        outline = Outline.along(self, vector_axes)
        return outline and (outline.pattern, vector_axes)

    def _list(self) -> Stored:
        if (own := self._own_vectors()) is None:
            return super()._list()
        return Stored.here(own[0].with_vectors(own[1], self.shape), at(self, *own).ravel())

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
    """Whether its entries come from some that lie together as vectors."""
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
    """Its entries one by one, for a use that knows nothing of vectors."""
    vector_axes = indices.others(value.ndim, *(x.varies for x in outlines))
    pattern = union_of([terms.narrowed(x, vector_axes) for x in outlines])
    return Stored.here(
        pattern.with_vectors(vector_axes, value.shape), at(value, pattern, vector_axes).ravel()
    )
