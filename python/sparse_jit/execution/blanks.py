"""Arrays for a kernel to fill. XLA allocates them, several at a time."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import settings
from ..backend import housekeeping

_MOST = 32

Results = tuple[Any, ...]


class Stock:
    """Each change is one operation on a list, so threads need no lock."""

    def __init__(self, allocate: Callable[[], list[Results]]) -> None:
        self._allocate = allocate
        self.blanks: list[Results] = []  # runtime/shortcut.cc pops them

    def refill(self) -> None:
        """Before the last one is freed, or malloc would give the memory of all to the system."""
        self.blanks[:] = self._allocate()[::-1]  # so that the highest address is the last to go


_stocks: weakref.WeakValueDictionary[Any, Stock] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _allocator(results: tuple[Any, ...], sharding: Any, room: int) -> Any:
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in results)
    count = min(room // size, _MOST)

    def blank_results() -> list[Results]:
        arrays, each = housekeeping.blank(results * count), len(results)
        return [tuple(arrays[n : n + each]) for n in range(0, len(arrays), each)]

    # Under `ensure_compile_time_eval`, a call without operands would be run rather than traced.
    return settings.without_the_callers(
        lambda: jax.jit(blank_results, out_shardings=sharding).lower().compile()
    )


def stock(avals: Sequence[Any], sharding: Any, room: int) -> Stock:
    """Of up to `room` bytes, which must hold one, and compiled already.

    What it gives, nobody has seen. It goes when its last user does.
    """
    allocate = _allocator(tuple((aval.shape, aval.dtype) for aval in avals), sharding, room)
    return _stocks.setdefault(allocate, Stock(allocate))
