"""Demand analysis: at which pattern a loop's results are read. One round finds it for the next.

A loop is emitted before its readers are seen. Knowing them, it can keep a weight's gradient at that
weight's entries alone.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..state import planner
from .pattern import Pattern


class _Name(NamedTuple):
    """Of a pattern, in terms that outlast a round."""

    number: int  # of the call's
    is_canonical: bool
    axes: tuple[int | None, ...]


class Demands:
    """Uses are keyed by an equation's identity and the number of its result."""

    def __init__(self, known: Mapping[tuple[int, int], _Name] | None = None) -> None:
        self.known, self.patterns = dict(known or {}), list[Pattern]()
        self._uses: dict[tuple[int, int], set[_Name | None]] = collections.defaultdict(set)

    @classmethod
    def current(cls) -> Demands:
        return planner().memo["demands"]

    def note(self, equation: Any, result: int, pattern: Pattern | None) -> None:
        """That it was read at `pattern`, or else whole."""
        self._uses[id(equation), result].add(self._name(pattern) if pattern else None)

    def _name(self, pattern: Pattern) -> _Name | None:
        for number, own in enumerate(self.patterns):
            if pattern.entries is own.entries:
                return _Name(number, False, pattern.axes)
            if pattern.entries is own.known_canonical_entries():
                return _Name(number, True, pattern.axes)
        return None

    def wanted(self, equation: Any) -> dict[int, Pattern]:
        """For each result that will be read at one pattern only."""
        found = {}
        for (identity, result), name in self.known.items():
            if identity == id(equation):
                own = self.patterns[name.number]
                own = own.canonical().pattern if name.is_canonical else own
                found[result] = dataclasses.replace(own, axes=name.axes)
        return found

    def improved(self) -> Demands | None:
        """For another round, if this one has learned anything."""
        single = {key: next(iter(names)) for key, names in self._uses.items() if len(names) == 1}
        new = {key: name for key, name in single.items() if name and key not in self.known}
        return Demands(self.known | new) if new else None
