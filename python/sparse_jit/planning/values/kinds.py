"""The basic kinds of value: dense, constant, sparse and lazy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..state import Array, counts, deepest, inspecting, planner, remarks, sharding
from .value import Factors, Support, Value


class Dense(Value):
    """A real buffer."""

    is_buffer = True

    def __init__(self, array: Any, *, given: bool = False, cached: bool = False) -> None:
        super().__init__(getattr(array, "shape", ()), getattr(array, "dtype", None))
        self._array, self.is_given = sharding.replicated(array), given
        # A cached array follows from the program's constants.
        self.from_constants = self.cached = cached
        self.known: Any = None  # the constant itself

    @classmethod
    def of_constant(cls, constant: Any) -> Dense:
        with inspecting(planner().root):
            # Make it a tracer, or else operations on the constant would run eagerly or in NumPy.
            value = cls(remarks.traced(constant), given=True, cached=True)
        value.known = constant
        return value


class Constant(Value):
    def __init__(self, scalar: Any, shape: Sequence[int], dtype: Any) -> None:
        super().__init__(shape, dtype, varies=(), positional=True)
        self._scalar = scalar

    @classmethod
    def wrapping(cls, number: Any, dtype: Any) -> Constant:
        """Make a scalar from a Python number, which overflows as arithmetic in `dtype` would."""
        with np.errstate(over="ignore"):
            wide = np.uint64(int(number) % 2**64) if np.dtype(dtype).kind in "iu" else number
            return cls(np.asarray(wide).astype(dtype), (), dtype)

    def constant(self) -> Any:
        return np.asarray(self._scalar).astype(self.dtype)[()]

    def dense(self) -> Array:
        # A literal goes back as it came, and so keeps its weak type.
        is_literal = not self.shape and getattr(self._scalar, "dtype", None) == self.dtype
        return self._scalar if is_literal else lax.full(self.shape, self.constant(), self.dtype)

    def at(self, pattern: Pattern) -> Array:
        return lax.full((pattern.nse,), self.constant(), self.dtype)


def zeros(shape: Sequence[int], dtype: Any) -> Constant:
    return Constant(0, shape, dtype)


class Sparse(Value):
    """Entries that exist already. With duplicates among them, the fill must be zero."""

    def __init__(
        self,
        stored: Stored,
        sources: Iterable[str] = ("selection",),  # The default means made by the planner.
        fill: Value | None = None,
        returns_sparse: bool = True,
    ) -> None:
        shape, dtype = stored.pattern.shape, stored.values.dtype
        fill = fill or zeros(shape, dtype)
        bound = min(counts.most(stored.pattern.nse), fill.size)
        share = min(stored.pattern.likely, bound) / max(bound, 1)
        support = Support(fill, bound, 0, returns_sparse, frozenset(sources), share)
        super().__init__(shape, dtype, support=support)
        self._summands, self.scope = stored, deepest(stored.scope, fill.scope)

    def _list(self) -> Stored:
        return self.summands()

    def _sample(self, pattern: Pattern) -> Array:
        return self._look_up(pattern)

    @functools.cached_property
    def _outline(self) -> Value | None:
        pattern = self.summands().pattern
        split = pattern.without_vectors()
        if split is None or pattern.extent(split[1]) > thresholds.LONGEST_VECTOR:
            return None
        with planner().within(split[0].scope):
            return Sparse(Stored.ones(split[0], bool), self.sources)

    def outline(self) -> Value | None:
        return self._outline if self.has_zero_fill else None


class Lazy(Value):
    """A value whose forms come from functions. Missing forms derive from the others."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        operands: Sequence[Value],
        *,
        build: Callable[[], Array] | None = None,
        sample: Callable[[Pattern], Array | None] | None = None,
        entries: Callable[[], Stored] | None = None,
        summands: Callable[[], Stored] | None = None,
        factors: Callable[[], Factors | None] | None = None,
        vectors: Callable[[Pattern, Axes], Array | None] | None = None,
        outlines: Callable[[], list[Value] | None] | None = None,
        picks_from: Value | None = None,
        **facts: Any,
    ) -> None:
        """`sample` may return None, to have the dense array or the entries used instead.

        `picks_from` is an operand that `build` needs whole, and `sample` only in part.
        """
        super().__init__(shape, dtype, operands, **facts)
        self._builder, self._sampler, self._factors = build, sample, factors
        self._lister, self._summer, self._picks_from = entries, summands, picks_from
        self._vectors, self._outlines = vectors, outlines

    def outlines(self) -> list[Value] | None:
        return self._outlines() if self._outlines and self.support else None

    def vectors_at(self, pattern: Pattern, vector_axes: Axes) -> Array | None:
        return self._vectors(pattern, vector_axes) if self._vectors else None

    def _build(self) -> Array:
        picks_few = self._picks_from is not None and self._picks_from.is_too_large_for(self)
        picked = self._sampler(Pattern.full(self.shape)) if picks_few and self._sampler else None
        if picked is not None:
            return picked.reshape(self.shape)
        return self._builder() if self._builder else self._scatter()

    def _sample(self, pattern: Pattern) -> Array:
        sampled = self._sampler(pattern) if self._sampler and not self.is_built else None
        if sampled is not None:
            return sampled
        return self._look_up(pattern) if self.is_sparse else self._gather(pattern)

    def _list(self) -> Stored:
        return self._lister() if self._lister else self.summands()

    def _list_summands(self) -> Stored:
        return self._summer() if self._summer else self.stored()

    def factors(self) -> Factors | None:
        return self._factors() if self._factors else None


def like(value: Any, operands: Sequence[Value], **forms: Any) -> Lazy:
    """Return a `Lazy` with the shape and dtype of a value or an abstract value."""
    return Lazy(value.shape, value.dtype, operands, **forms)


def deferred(
    shape: Sequence[int],
    dtype: Any,
    operands: Sequence[Value],
    make: Callable[[], Value],
    **forms: Any,
) -> Lazy:
    """Return a lazy stand-in for `make()`. Since `make` emits, it is called on the first read."""

    @functools.cache
    def made() -> Value:
        with result._working():
            return make()

    result = Lazy(
        shape, dtype, operands, build=lambda: made().dense(),
        sample=lambda pattern: made().at(pattern), **forms,
    )  # fmt: skip
    return result


class View(Lazy):
    """The same elements as `inner`, with another support or other factors."""

    def __init__(
        self, inner: Value, support: Support | None, factors: Factors | None = None
    ) -> None:
        super().__init__(
            inner.shape, inner.dtype, [inner], build=inner.dense, sample=inner.at,
            entries=inner.stored, summands=inner.summands, varies=inner.varies, support=support,
            factors=lambda: factors or inner.factors(),
        )  # fmt: skip
        self.inner = inner
