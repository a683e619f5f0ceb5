"""A table keyed by the identity of arrays. An item is removed when any of its arrays is freed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """The table needs no lock against threads or the collector: a change is one dict operation."""

    def __init__(self) -> None:
        # runtime/shortcut.cc reads this dict too.
        self.entries: dict[tuple[int, ...], tuple[T, list[weakref.ref[Any]]]] = {}

    def get(self, arrays: Sequence[Any]) -> T | None:
        entry = self.entries.get(tuple(map(id, arrays)))
        return None if entry is None else entry[0]

    def put(self, arrays: Sequence[Any], item: T, most: int | None = None) -> None:
        """Store `item` under `arrays`. With `most`, keep only that many of the newest items."""
        key, table = tuple(map(id, arrays)), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := table()) is not None:
                alive.entries.pop(key, None)

        self.entries[key] = item, [weakref.ref(array, forget) for array in arrays]
        for old in list(self.entries)[:-most] if most else ():
            self.entries.pop(old, None)
