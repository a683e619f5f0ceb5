"""A table of what has been derived already."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        return self[key] if key in self else self.setdefault(key, make())
