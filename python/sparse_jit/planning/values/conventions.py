"""Calling conventions: how a value passes into or out of a loop or a branch, as arrays."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from ..kernels import joins
from ..patterns import CANONICAL, Pattern, Stored
from ..state import Array, Shape, checks, counts, indices, planner
from ..state.context import Count
from ..state.counts import Size
from .broadcasts import broadcast_to
from .kinds import Constant, Dense, Lazy, Sparse
from .value import Value

_CROSSING = "what crosses a loop or a branch"


def may_be_counted() -> bool:
    """Tell whether a value that crosses a loop or a branch may have a counted size.

    With `nse`, it has the capacity that the user asks for instead.
    """
    return checks.can_count() and not planner().nse


class NeedsWholeArray(Exception):
    """A value known only at a pattern's entries was read elsewhere."""


@dataclasses.dataclass(frozen=True)
class Description:
    """What is left of a sparse value once its scope has closed."""

    shape: Shape
    dtype: Any
    fill: Any  # a scalar, or None if the fill is known only at run time
    sources: frozenset[str]
    returns_sparse: bool
    nse: int
    pattern: Pattern | None  # None unless the pattern exists outside the closed scope
    fill_varies: frozenset[int] = frozenset()
    likely: int = 0  # the expected number of entries, if they are counted

    @classmethod
    def of(cls, value: Value, outer_depth: int, *, is_stacked: bool = False) -> Description | None:
        """Describe `value`, or return None if it must cross as a dense array.

        A constant is described as having no entries.
        """
        if not value.size or not value.shape or not isinstance(value.dtype, np.dtype):
            return None
        fill, varies = value.fill.constant(), value.fill.varies
        if fill is None and not (value.is_large and value.fill.is_broadcast):
            return None
        if value.support is None:
            return cls(value.shape, value.dtype, fill, frozenset(), True, 0, None, varies)
        if not value.is_sparse:
            return None
        is_static = is_stacked or not may_be_counted()
        stored = value.escaping(_CROSSING, planner().nse or None) if is_static else value.stored()
        pattern = stored.pattern
        likely = pattern.likely if counts.is_counted(pattern.nse) and not is_static else 0
        lasting = pattern if pattern.scope.depth <= outer_depth else None
        returns_sparse = value.support.returns_sparse and value.comes_from_sparse
        origin = value.sources or frozenset(["structure"]), returns_sparse
        return cls(
            value.shape,
            value.dtype,
            fill,
            *origin,
            counts.room(pattern.nse),
            lasting,
            varies,
            likely,
        )

    def admits(self, other: Description) -> bool:
        """Tell whether this description holds for `other` too, apart from the pattern."""
        has_fill = other.fill_varies <= self.fill_varies and self.fill in (None, other.fill)
        has_origin = other.sources <= self.sources and other.returns_sparse >= self.returns_sparse
        return has_fill and has_origin

    def value(self, pattern: Pattern, values: Array, fill: Array | None = None) -> Value:
        compact_fill = Constant(self.fill, (), self.dtype) if fill is None else Dense(fill)
        whole = broadcast_to(compact_fill, self.shape)
        return Sparse(Stored.here(pattern, values), self.sources, whole, self.returns_sparse)


class Convention(abc.ABC):
    @abc.abstractmethod
    def pack(self, value: Value) -> Any: ...

    @abc.abstractmethod
    def unpack(self, packed: Any) -> Value: ...


class AsDense(Convention):
    def pack(self, value: Value) -> Any:
        return value.dense()

    def unpack(self, packed: Any) -> Value:
        return Dense(packed)


@dataclasses.dataclass(frozen=True)
class AsItWas(Convention):
    """Passes nothing, for a carry that no iteration changes."""

    value: Value

    def pack(self, value: Value) -> Any:
        return ()

    def unpack(self, packed: Any) -> Value:
        return self.value


@dataclasses.dataclass(frozen=True)
class AsValues(Convention):
    """Passes only the values. The pattern and all its conversions stay outside."""

    description: Description
    pattern: Pattern

    def pack(self, value: Value) -> Any:
        description = self.description
        if description.fill is not None:
            return [value.at(self.pattern)]
        shape = [
            size if n in description.fill_varies else 1 for n, size in enumerate(description.shape)
        ]
        return [value.at(self.pattern), jnp.broadcast_to(value.fill.compact(), shape)]

    def unpack(self, packed: Any) -> Value:
        return self.description.value(self.pattern, *packed)


@dataclasses.dataclass(frozen=True)
class AsEntries(Convention):
    """Passes coordinates and values, in a static number of places."""

    description: Description
    capacity: int
    is_final: bool = False  # More entries than `capacity` are a run-time error.

    def pack(self, value: Value) -> Any:
        if value.support is None:
            stored = Stored.nothing(value.shape, value.dtype)
        else:
            stored = value.escaping(_CROSSING, self.capacity).canonical()
        count = stored.pattern.count()
        if counts.most(stored.pattern.nse) > self.capacity:
            count = checks.within_capacity(count, self.capacity)
        short = stored.shortened(self.capacity)
        return short.pattern.coords, indices.count_up(self.capacity) < count, short.values

    def unpack(self, packed: Any) -> Value:
        coords, valid, values = packed
        pattern = Pattern.listing(coords, self.description.shape, valid, **CANONICAL)
        return self.description.value(pattern, values)

    def unpack_many(self, packed: Any, shape: Shape) -> Value:
        """Join several packed values into one. Their coordinates are in `shape`, and distinct."""
        coords, valid, values = jax.tree.map(jnp.ravel, packed)
        whole = dataclasses.replace(self.description, shape=shape)
        return whole.value(Pattern.listing(coords, shape, valid, unique=True), values)


@dataclasses.dataclass(frozen=True)
class AsCounted(Convention):
    """Passes as many entries as there are, along with their number."""

    description: Description
    size: Size

    @classmethod
    def like(cls, description: Description, likely: int) -> AsCounted:
        most = min(math.prod(description.shape), MOST_ENTRIES)
        room = min(most, max(thresholds.STATIC_CAPACITY, description.nse))
        return cls(description, counts.declared(Count(min(likely, most), room, most)))

    def pack(self, value: Value) -> Any:
        nothing = value.support is None
        stored = (
            Stored.nothing(value.shape, value.dtype) if nothing else value.stored()
        ).canonical()
        local_size, count = counts.counted(stored.pattern.count(), planner().counts[str(self.size)])
        vectors = *stored.pattern.coords, stored.values
        resized = (indices.resized(vector, local_size) for vector in vectors)
        return count, [counts.recount_p.bind(vector, size=self.size) for vector in resized]

    def unpack(self, packed: Any) -> Value:
        count, (*coords, values) = counts.define(self.size, packed[0]), packed[1]
        valid, shape = indices.count_up(self.size) < count, self.description.shape
        pattern = Pattern.listing(coords, shape, valid, length=count, **CANONICAL)
        return self.description.value(pattern, values)


@dataclasses.dataclass(frozen=True)
class AsSample(Convention):
    """Passes a sample at `pattern`, for a carry that only accumulates and is read only there.

    A gradient is such a carry.
    """

    pattern: Pattern

    def pack(self, value: Value) -> Any:
        return value.at(self.pattern)

    def unpack(self, packed: Any) -> Value:
        def refuse() -> Array:
            raise NeedsWholeArray

        def sample(pattern: Pattern) -> Array:
            return packed if pattern.is_within(self.pattern) else refuse()

        return Lazy(self.pattern.shape, packed.dtype, [], build=refuse, sample=sample)


def convention_for(descriptions: Sequence[Description | None]) -> Convention:
    """Return a convention that suits each of the described values."""
    known = [each for each in descriptions if each is not None]
    sparse = [each for each in known if each.sources]
    if len(known) < len(descriptions) or not sparse:
        return AsDense()
    joint = dataclasses.replace(
        sparse[0],
        sources=frozenset().union(*(each.sources for each in sparse)),
        returns_sparse=all(each.returns_sparse for each in sparse),
        fill=sparse[0].fill if all(each.fill == sparse[0].fill for each in known) else None,
        fill_varies=frozenset().union(*(each.fill_varies for each in known)),
    )
    patterns = [each.pattern for each in sparse if each.pattern is not None]
    is_fill_small = len(joint.fill_varies) < sum(size > 1 for size in joint.shape)
    if joint.fill is None and not (is_fill_small and len(patterns) == len(sparse)):
        return AsDense()
    if len(patterns) == len(sparse):
        return AsValues(joint, joins.union(patterns))
    if likely := max(each.likely for each in sparse):
        return AsCounted.like(joint, likely)
    return AsEntries(joint, min(max(each.nse for each in sparse), math.prod(joint.shape)))


def pack(kinds: Sequence[Convention], values: Sequence[Value]) -> list[Any]:
    return [kind.pack(value) for kind, value in zip(kinds, values, strict=True)]


def unpack(kinds: Sequence[Convention], packed: Sequence[Any]) -> list[Value]:
    return [kind.unpack(each) for kind, each in zip(kinds, packed, strict=True)]


def probe(
    body: Callable[..., Sequence[Value]], nested: Any, *packed: Any
) -> list[Description | None]:
    """Trace `body`, as a `branch` or a `loop_body`, only to see what kinds of value come out."""
    depth, found = planner().scope.depth, list[Description | None]()
    describe = nested(lambda *x: found.extend(Description.of(value, depth) for value in body(*x)))
    jax.make_jaxpr(describe)(*packed)
    return found
