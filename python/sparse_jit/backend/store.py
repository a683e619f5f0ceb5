"""Traceable steps on arrays that the runtime holds. XLA sees only a token that orders the steps.

Each array has a *slot*, a number that is chosen while compiling. Any custom call of ours can take a
held array in place of a buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from .. import runtime
from .custom_call import call_index_op, index_op_p

_TOKEN = (), np.dtype(np.uint32)


class Held(NamedTuple):
    slot: int
    row: tuple[int, ...]  # the shape without its first axis
    dtype: np.dtype[Any]


Buffer = jax.Array | Held
Result = tuple[tuple[int, ...], np.dtype[Any]] | Held


class Session:
    """The held arrays of one call. Control flow must pass `token` into and out of its bodies."""

    def __init__(self) -> None:
        (self.token,) = call_index_op("open", [], [_TOKEN])
        self._first, self._slots = self.token, itertools.count()

    def _step(self, name: str, *buffers: jax.Array, **settings: Any) -> None:
        (self.token,) = call_index_op(name, [self.token, *buffers], [_TOKEN], **settings)

    def close(self, results: Sequence[Any]) -> list[Any]:
        """End the session, and return `results`.

        Nothing reads the last token, so a barrier ties it to the results. JAX would otherwise drop
        this step.
        """
        self._step("close")
        traced = {n: x for n, x in enumerate(results) if isinstance(x, jax.core.Tracer)}
        _, traced = jax.lax.optimization_barrier((self.token, traced))
        return [traced.get(n, result) for n, result in enumerate(results)]

    def abandon(self) -> None:
        """End the session after a Python exception. This matters only if the steps run eagerly."""
        if not isinstance(self._first, jax.core.Tracer):
            call_index_op("close", [self._first], [_TOKEN])[0].block_until_ready()

    def new(self, row: Sequence[int], dtype: Any) -> Held:
        """Return a held array, which has no memory until it is allocated, assigned or recalled."""
        return Held(next(self._slots), tuple(row), np.dtype(dtype))

    def allocate(self, arrays: Sequence[Held], length: jax.Array, where: str) -> None:
        """Give each array `length` rows, an int64. Lack of memory is an error naming `where`."""
        row_bytes = tuple(math.prod(x.row) * x.dtype.itemsize for x in arrays)
        self._step("allocate", length, slots=_slots(arrays), row_bytes=row_bytes, where=where)

    def assign(self, targets: Sequence[Held], sources: Sequence[Held]) -> None:
        """Make each target share the memory of its source. All assignments happen at once."""
        if targets:
            self._step("assign", targets=_slots(targets), sources=_slots(sources))

    def release(self, arrays: Sequence[Held]) -> None:
        if arrays:
            self._step("assign", targets=_slots(arrays), sources=(-1,) * len(arrays))

    def recall(
        self, work: int, sources: Sequence[jax.Array], arrays: Sequence[Held]
    ) -> list[jax.Array]:
        """Fill `arrays` with the results of `work`, if they are remembered for equal `sources`.

        Return a flag that tells whether they were, and a serial number that is never given out for
        other sources.
        """
        results = [_TOKEN, ((), bool), ((), np.int64)]
        self.token, *found = call_index_op(
            "recall", [self.token, *sources], results, work=work, slots=_slots(arrays)
        )
        return found

    def remember(
        self, work: int, serial: jax.Array, sources: Sequence[jax.Array], arrays: Sequence[Held]
    ) -> None:
        """Offer `arrays` to the runtime to remember, as the results of `work` on `sources`.

        If a source holds values, these results replace those for the values that were last in the
        same buffer.
        """
        values = next(
            (n for n, x in enumerate(sources) if jnp.issubdtype(x.dtype, jnp.inexact)), -1
        )
        self._step("remember", serial, *sources, work=work, slots=_slots(arrays), values=values)

    def call(
        self,
        primitive: Primitive,
        params: Mapping[str, Any],
        buffers: Sequence[Buffer],
        results: Sequence[Result],
    ) -> list[Any]:
        """Run a kernel or an operation on indices. Held results must have been allocated."""
        key = runtime.handler_key(params.get("name", "kernel"))
        slots = [x.slot if isinstance(x, Held) else -1 for x in (*buffers, *results)]
        with jax.enable_x64(True):
            directory = jnp.asarray([key, *slots], np.int64)
            given = [jnp.zeros(*_stand_in(x)) if isinstance(x, Held) else x for x in buffers]
        types = (*(_stand_in(x) if isinstance(x, Held) else x for x in results), _TOKEN)
        *found, self.token = primitive.bind(
            *given, self.token, directory, **{**params, "results": types, "with_held": True}
        )
        return [x if isinstance(x, Held) else y for x, y in zip(results, found, strict=True)]

    def _index_op(self, name: str, buffers: list[Buffer], result: Result, **settings: int) -> Any:
        params = {"name": name, "settings": tuple(settings.items())}
        return self.call(index_op_p, params, buffers, [result])[0]

    def read(self, array: Held, start: jax.Array, length: int) -> jax.Array:
        """Return `length` rows from `start` on. Rows beyond the end of the array are zero."""
        return self._index_op("read", [array, start], ((length, *array.row), array.dtype))

    def write(self, array: Held, start: jax.Array, rows: jax.Array) -> None:
        """Write `rows` from `start` on. Rows beyond the end of the array are dropped."""
        self._index_op("write", [rows, start], array)

    def take(self, array: Held, places: jax.Array) -> jax.Array:
        """Return the rows at `places`. A place that is out of range reads the last row."""
        return self._index_op("take", [array, places], ((places.size, *array.row), array.dtype))

    def put(self, array: Held, places: jax.Array, rows: jax.Array, *, adds: bool) -> None:
        """Write or add `rows` at `places`. A row whose place is out of range is dropped."""
        self._index_op("put", [rows, places], array, adds=adds)


def _slots(arrays: Sequence[Held]) -> tuple[int, ...]:
    return tuple(array.slot for array in arrays)


def _stand_in(array: Held) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the type of the empty array that XLA sees in place of a held one."""
    return (0, *array.row), array.dtype
