"""Calling conventions: how a value passes into or out of a loop or a branch, as static arrays."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..kernels import joins
from ..patterns import CANONICAL, Pattern, Stored
from ..state import Array, Shape, indices, planner
from ..state.context import Escape
from . import rearrange
from .kinds import Constant, Dense, Lazy, Sparse
from .value import Value


class NeedsWholeArray(Exception):
    """A value known only at a pattern's entries was read elsewhere."""


@dataclasses.dataclass(frozen=True)
class Description:
    """What is left of a sparse value once its scope has closed."""

    shape: Shape
    dtype: Any
    fill: Any
    sources: frozenset[str]
    returns_sparse: bool
    nse: int
    pattern: Pattern | None  # if it exists outside that scope

    @classmethod
    def of(cls, value: Value, outer_depth: int) -> Description | None:
        """None for a value that must cross as a dense array. A constant has no entries."""
        fill = value.fill.constant() if value.size and value.shape else None
        if fill is None:
            return None
        if value.support is None or not value.comes_from_sparse:
            constant = cls(value.shape, value.dtype, fill, frozenset(), True, 0, None)
            return None if value.support else constant
        if not value.is_sparse:
            return None
        with planner().escaping(
            Escape("what crosses a loop or a branch", value.site, planner().nse or None)
        ):
            pattern = value.stored().pattern
        lasts = pattern.scope.depth <= outer_depth
        support = value.support
        origin = support.sources, support.returns_sparse
        return cls(value.shape, value.dtype, fill, *origin, pattern.nse, pattern if lasts else None)

    def value(self, pattern: Pattern, values: Array) -> Value:
        fill = Constant(self.fill, self.shape, self.dtype)
        return Sparse(Stored.here(pattern, values), self.sources, fill, self.returns_sparse)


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
class AsValues(Convention):
    """The pattern stays outside, and with it all its conversions."""

    description: Description
    pattern: Pattern

    def pack(self, value: Value) -> Any:
        return value.at(self.pattern)

    def unpack(self, packed: Any) -> Value:
        return self.description.value(self.pattern, packed)


@dataclasses.dataclass(frozen=True)
class AsEntries(Convention):
    description: Description
    capacity: int
    is_final: bool = False  # more entries than that are a run-time error

    def pack(self, value: Value) -> Any:
        if value.support is None:
            stored = Stored.here(Pattern.empty(value.shape), jnp.zeros(1, value.dtype))
        else:
            with planner().escaping(
                Escape("what crosses a loop or a branch", value.site, self.capacity)
            ):
                stored = value.stored().canonical()
        count = stored.pattern.count()
        if stored.pattern.nse > self.capacity:
            count = planner().require(count, self.capacity)
        short = rearrange.shortened(stored, self.capacity)
        return short.pattern.coords, indices.count_up(self.capacity) < count, short.values

    def unpack(self, packed: Any) -> Value:
        coords, valid, values = packed
        return self.description.value(
            Pattern.listing(coords, self.description.shape, valid, **CANONICAL), values
        )

    def unpack_many(self, packed: Any, shape: Shape) -> Value:
        """Several of them, end to end, whose coordinates are in `shape` and do not collide."""
        coords, valid, values = jax.tree.map(jnp.ravel, packed)
        whole = dataclasses.replace(self.description, shape=shape)
        return whole.value(Pattern.listing(coords, shape, valid, unique=True), values)


@dataclasses.dataclass(frozen=True)
class AsSample(Convention):
    """For a carry that only accumulates, such as a gradient, and is wanted only at `pattern`."""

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
    """One that suits each of the described values."""
    known = [each for each in descriptions if each is not None]
    sparse = [each for each in known if each.sources]
    if len(known) < len(descriptions) or not sparse or any(x.fill != known[0].fill for x in known):
        return AsDense()
    joint = dataclasses.replace(
        sparse[0],
        sources=frozenset().union(*(each.sources for each in sparse)),
        returns_sparse=all(each.returns_sparse for each in sparse),
    )
    patterns = [each.pattern for each in sparse if each.pattern is not None]
    if len(patterns) == len(sparse):
        return AsValues(joint, joins.union(patterns))
    return AsEntries(joint, min(max(each.nse for each in sparse), math.prod(joint.shape)))


def pack(kinds: Sequence[Convention], values: Sequence[Value]) -> list[Any]:
    return [kind.pack(value) for kind, value in zip(kinds, values, strict=True)]


def unpack(kinds: Sequence[Convention], packed: Sequence[Any]) -> list[Value]:
    return [kind.unpack(each) for kind, each in zip(kinds, packed, strict=True)]


def probe(
    body: Callable[[Any], Sequence[Value]], packed: Any, *, is_loop: bool
) -> list[Description | None]:
    """Trace `body` only to see what kinds of value come out."""
    depth = planner().scope.depth
    found: list[Description | None] = []

    def traced(inner: Any) -> None:
        with planner().nested(is_loop=is_loop):
            found.extend(Description.of(value, depth) for value in body(inner))

    jax.make_jaxpr(traced)(packed)
    return found
