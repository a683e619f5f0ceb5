"""Arrays for a kernel to fill. XLA allocates them, several at a time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..backend import housekeeping

_IN_STOCK = 16

Take = Callable[[], list[Any]]


class _Stock:
    """Each change is one operation on a list, so threads need no lock."""

    def __init__(self, allocate: Callable[[], list[list[Any]]]) -> None:
        self._allocate = allocate
        self._blanks: list[list[Any]] = []

    def take(self) -> list[Any]:
        try:
            taken = self._blanks.pop()
        except IndexError:
            taken, *self._blanks = self._allocate()
        # Once the last one is freed too, malloc would give the memory of all back to the system.
        if not self._blanks:
            self._blanks = self._allocate()[::-1]
        return taken


_stocks: weakref.WeakValueDictionary[Any, _Stock] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _allocator(results: tuple[Any, ...], sharding: Any) -> Any:
    def blank_results() -> list[list[Any]]:
        arrays, each = housekeeping.blank(results * _IN_STOCK), len(results)
        return [arrays[n : n + each] for n in range(0, len(arrays), each)]

    allocate = jax.jit(blank_results, out_shardings=sharding)
    allocate()
    return allocate


def source(avals: Sequence[Any], sharding: Any) -> Take:
    """Compiled already. What it gives, nobody has seen. The stock goes when its last user does."""
    allocate = _allocator(tuple((aval.shape, aval.dtype) for aval in avals), sharding)
    return _stocks.setdefault(allocate, _Stock(allocate)).take
