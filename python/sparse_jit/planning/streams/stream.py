"""An array of counted length, and the loops that go through such arrays a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend.store import Held, Session
from ..costs import thresholds
from ..state import Array, Shape, counts, indices
from ..state.counts import Size

T = TypeVar("T")


def can_be_held(aval: Any) -> bool:
    """Tell whether the runtime can hold an array of this type.

    XLA packs numbers of fewer than 8 bits, and the runtime does not.
    """
    if not isinstance(getattr(aval, "dtype", None), np.dtype):
        return False
    return bool(jax.dtypes.itemsize_bits(aval.dtype) == 8 * aval.dtype.itemsize)


def has_rows(shape: Shape) -> bool:
    """Tell whether no axis but the first is counted. Any other array is taken as a flat vector."""
    return bool(shape) and not any(map(counts.is_counted, shape[1:]))


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """An array that is computed in each loop that reads it, unless a `Frame` holds it."""

    aval: Any
    compute: Callable[[Chunk], Array] | None = None  # None for a stream held from the start
    sources: Sequence[Stream] = ()  # the streams that `compute` reads

    @property
    def length(self) -> Size:
        return self.aval.shape[0] if has_rows(self.aval.shape) else self.aval.size

    @property
    def row(self) -> Shape:
        return self.aval.shape[1:] if has_rows(self.aval.shape) else ()


def streams_in(values: Iterable[Any]) -> list[Stream]:
    return [value for value in values if isinstance(value, Stream)]


class Frame:
    """What is held and counted at the top level, or in one body of control flow."""

    def __init__(self, session: Session, outer: Frame | None = None) -> None:
        self.session = session
        self.held: dict[Stream, Held] = dict(outer.held) if outer else {}
        self.counts: dict[str, Array] = dict(outer.counts) if outer else {}
        self.likely: dict[str, int] = outer.likely if outer else {}
        self.origins: dict[str, str] = outer.origins if outer else {}  # each count's source line
        self.to_hold: set[Any] = set()  # static variables that custom calls are to make in place
        self._copied: dict[Stream, Array] = dict(outer._copied) if outer else {}
        self._owned: list[Stream] = []  # the streams that this frame must release

    def inner(self, token: Array) -> Frame:
        """Return the frame for a body of control flow that was given `token`."""
        self.session.token = token
        return Frame(self.session, self)

    def value_of(self, size: Size, dtype: Any = np.int32) -> Array:
        return jnp.asarray(counts.evaluated(size, self.counts)).astype(dtype)

    def adopt(self, stream: Stream, held: Held | None = None) -> Held:
        """Give `stream` a slot that this frame must release. A new slot has no memory yet."""
        self.held[stream] = held or self.session.new(stream.row, stream.aval.dtype)
        self._owned.append(stream)
        return self.held[stream]

    def allocate(self, streams: Sequence[Stream]) -> list[Held]:
        arrays = list(map(self.adopt, streams))
        for length, group in _by_length(streams).items():
            where = self.origins[names[-1]] if (names := counts.names_in(length)) else "an array"
            slots = [self.held[stream] for stream in group]
            self.session.allocate(slots, self.value_of(length, np.int64), where)
        return arrays

    def hold(self, streams: Sequence[Stream]) -> list[Held]:
        """Compute and hold the streams that are not yet held, in one loop for each length."""
        for group in _by_length([x for x in streams if x not in self.held]).values():
            for stream, copy in zip(group, self.copies(group), strict=True):
                self._owned[self._owned.index(copy)], self.held[stream] = (
                    stream,
                    self.held.pop(copy),
                )
        return [self.held[stream] for stream in streams]

    def copies(self, streams: Sequence[Stream]) -> list[Stream]:
        """Copy `streams`, which have one length, into new memory."""
        copies = [Stream(stream.aval) for stream in streams]
        arrays = self.allocate(copies)

        def write(chunk: Chunk, _: None) -> None:
            for array, rows in zip(arrays, list(map(chunk.of, streams)), strict=True):
                self.session.write(array, chunk.start, rows)

        self.fold(streams, write, None)
        return copies

    def renamed(self, stream: Stream, aval: Any) -> Stream:
        """Return the bytes of `stream` as a stream of another shape."""
        result, held = Stream(aval), self.hold([stream])
        self.session.assign([self.adopt(result)], held)
        return result

    def stored(self, array: Array) -> Stream:
        """Copy one of XLA's arrays into a held stream. A scalar becomes a vector."""
        vector = jnp.atleast_1d(array)
        stream = Stream(jax.typeof(vector))
        self.session.write(self.allocate([stream])[0], jnp.int32(0), vector)
        return stream

    def whole(self, stream: Stream) -> Array:
        """Copy a held stream of static length into one of XLA's arrays, undoing `stored`."""
        if stream not in self._copied:
            self._copied[stream] = self.session.read(self.held[stream], jnp.int32(0), stream.length)
        return self._copied[stream]

    def fold(self, streams: Sequence[Stream], step: Callable[[Chunk, T], T], first: T) -> T:
        """Fold `step` over the chunks of `streams`, which have one length."""
        length, session = self.value_of(streams[0].length), self.session
        size = self._chunk_size(streams)

        def visit_chunk(number: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
            session.token, total = carry
            total = step(Chunk(self, number * np.int32(size), size, length), total)
            return session.token, total

        chunk_count = (length - np.int32(1)) // np.int32(size) + np.int32(1)
        session.token, last = lax.fori_loop(
            np.int32(0), chunk_count, visit_chunk, (session.token, first)
        )
        result: T = last
        return result

    def _chunk_size(self, streams: Sequence[Stream]) -> int:
        widest = max(math.prod(stream.row) for stream in self._reached(streams))
        likely = int(counts.evaluated(streams[0].length, self.likely)) * widest
        elements = min(max(1 << likely.bit_length(), thresholds.LEAST_CHUNK), thresholds.CHUNK)
        return max(elements // max(widest, 1), thresholds.LEAST_CHUNK_ROWS)

    def _reached(self, streams: Iterable[Stream]) -> set[Stream]:
        """Return `streams`, and every stream that computing them would read."""
        reached, pending = set[Stream](), list(streams)
        while pending:
            if (stream := pending.pop()) not in reached:
                reached.add(stream)
                pending += () if stream in self.held else stream.sources
        return reached

    def keep_only(self, live: Iterable[Stream]) -> None:
        """Release this frame's arrays, except for those that the `live` streams need."""
        needed = self._reached(live)
        self.session.release([self.held.pop(x) for x in self._owned if x not in needed])
        self._owned = [stream for stream in self._owned if stream in needed]


def _by_length(streams: Sequence[Stream]) -> dict[Size, list[Stream]]:
    groups: dict[Size, list[Stream]] = {}
    for stream in dict.fromkeys(streams):
        groups.setdefault(stream.length, []).append(stream)
    return groups


class Chunk:
    """The rows that one iteration of a loop works on. The last chunk may reach beyond the end."""

    def __init__(self, frame: Frame, start: Array, size: int, length: Array) -> None:
        self.frame, self.start, self.size, self._length = frame, start, size, length
        self._known: dict[Stream, Array] = {}

    def places(self) -> Array:
        return self.start + indices.count_up(self.size)

    def of(self, value: Any) -> Any:
        """Return this chunk's rows of a stream. Any other array stays as it is."""
        if not isinstance(value, Stream):
            return value
        pending = [value]
        while pending:  # A long chain would be too deep for recursion.
            stream = pending[-1]
            if stream in self._known:
                pending.pop()
            elif held := self.frame.held.get(stream):
                self._known[stream] = self.frame.session.read(held, self.start, self.size)
            elif missing := [x for x in stream.sources if not self._has(x)]:
                pending += missing
            else:
                assert stream.compute is not None
                self._known[stream] = stream.compute(self)
        return self._known[value]

    def _has(self, stream: Stream) -> bool:
        return stream in self._known or stream in self.frame.held

    def inside(self, value: Stream, otherwise: Any) -> Array:
        """Return this chunk's rows of `value`, with `otherwise` in the rows beyond the end."""
        rows = self.of(value)
        is_inside = lax.broadcasted_iota(np.int32, rows.shape, 0) < self._length - self.start
        return indices.masked(rows, is_inside, otherwise)
