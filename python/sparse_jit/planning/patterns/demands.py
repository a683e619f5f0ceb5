"""Demand analysis, which finds the pattern at which each result of a loop is read.

A loop is emitted before its readers are seen, so one round of planning finds them for the next. A
loop that knows its readers can keep a weight's gradient at that weight's entries alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..state import planner
from .pattern import Pattern


class _Name(NamedTuple):
    """A reference to a pattern that stays valid from one round of planning to the next."""

    number: int  # an index into the call's patterns
    is_canonical: bool
    axes: tuple[int | None, ...]


class Demands:
    """The reads of loop results, keyed by an equation's identity and the number of its result."""

    def __init__(self, known: Mapping[tuple[int, int], _Name] | None = None) -> None:
        self.known, self.patterns = dict(known or {}), list[Pattern]()
        self._uses: dict[tuple[int, int], set[_Name | None]] = collections.defaultdict(set)

    @classmethod
    def current(cls) -> Demands:
        return planner().memo["demands"]

    def note(self, equation: Any, result: int, pattern: Pattern | None) -> None:
        """Record that a result was read at `pattern`, or whole if that is None."""
        self._uses[id(equation), result].add(self._name(pattern) if pattern else None)

    def _name(self, pattern: Pattern) -> _Name | None:
        for number, call_pattern in enumerate(self.patterns):
            if pattern.entries is call_pattern.entries:
                return _Name(number, False, pattern.axes)
            if pattern.entries is call_pattern.known_canonical_entries():
                return _Name(number, True, pattern.axes)
        return None

    def wanted(self, equation: Any) -> dict[int, Pattern]:
        """Return, by result number, the pattern of each result that is read at only one."""
        found = {}
        for (identity, result), name in self.known.items():
            if identity == id(equation):
                pattern = self.patterns[name.number]
                pattern = pattern.canonical().pattern if name.is_canonical else pattern
                found[result] = dataclasses.replace(pattern, axes=name.axes)
        return found

    def improved(self) -> Demands | None:
        """Return the demands for another round, or None if this round has learned nothing."""
        single = {key: next(iter(names)) for key, names in self._uses.items() if len(names) == 1}
        new = {key: name for key, name in single.items() if name and key not in self.known}
        return Demands(self.known | new) if new else None
