"""Arrays for a kernel to fill. XLA allocates them, several at a time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import settings
from ..backend import housekeeping

_IN_STOCK = 16

Take = Callable[[], list[Any]]


class _Stock:
    """Each change is one operation on a list, so threads need no lock."""

    def __init__(self, allocate: Callable[[], list[list[Any]]]) -> None:
        self._allocate = allocate
        self._blanks: list[list[Any]] = []

    def take(self) -> list[Any]:
        while True:
            try:
                taken = self._blanks.pop()
                break
            except IndexError:
                self._refill()
        # Once the last one is freed too, malloc would give the memory of all back to the system.
        if not self._blanks:
            self._refill()
        return taken

    def _refill(self) -> None:
        self._blanks = self._allocate()[::-1]  # so that the highest address is the last to go


_stocks: weakref.WeakValueDictionary[Any, _Stock] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _allocator(results: tuple[Any, ...], sharding: Any) -> Any:
    def blank_results() -> list[list[Any]]:
        arrays, each = housekeeping.blank(results * _IN_STOCK), len(results)
        return [arrays[n : n + each] for n in range(0, len(arrays), each)]

    # Under `ensure_compile_time_eval`, a call without operands would be run rather than traced.
    return settings.without_the_callers(
        lambda: jax.jit(blank_results, out_shardings=sharding).lower().compile()
    )


def source(avals: Sequence[Any], sharding: Any) -> Take:
    """Compiled already. What it gives, nobody has seen. The stock goes when its last user does."""
    allocate = _allocator(tuple((aval.shape, aval.dtype) for aval in avals), sharding)
    return _stocks.setdefault(allocate, _Stock(allocate)).take
