"""A table keyed by the identity of arrays, whose entries go when any of their arrays does."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """Each change is one operation on a dict, so threads and the collector need no lock."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[T, list[weakref.ref[Any]]]] = {}

    def get(self, arrays: Sequence[Any]) -> T | None:
        return self.by_ids(tuple(map(id, arrays)))

    def by_ids(self, ids: tuple[int, ...]) -> T | None:
        entry = self._entries.get(ids)
        return None if entry is None else entry[0]

    def put(self, arrays: Sequence[Any], item: T, most: int | None = None) -> None:
        """With `most`, only that many of the newest entries stay."""
        key, table = tuple(map(id, arrays)), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := table()) is not None:
                alive._entries.pop(key, None)

        self._entries[key] = item, [weakref.ref(array, forget) for array in arrays]
        for old in list(self._entries)[:-most] if most else ():
            self._entries.pop(old, None)
