"""Arrays for a kernel to fill. XLA allocates them, several at a time."""

from __future__ import annotations

import concurrent.futures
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

    def compiled() -> Any:
        with jax.enable_x64(True), jax.disable_jit(False):
            return jax.jit(blank_results, out_shardings=sharding).lower().compile()

    # A new thread has none of the caller's modes, such as `ensure_compile_time_eval`.
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(compiled).result()


def source(avals: Sequence[Any], sharding: Any) -> Take:
    """Compiled already. What it gives, nobody has seen. The stock goes when its last user does."""
    allocate = _allocator(tuple((aval.shape, aval.dtype) for aval in avals), sharding)
    return _stocks.setdefault(allocate, _Stock(allocate)).take
