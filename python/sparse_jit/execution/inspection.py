"""Keep the conversions of recurring patterns, and notice which of their values keep changing."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax

from ..planning.costs import thresholds
from .identity import ByIdentity
from .runner import Runner


@dataclasses.dataclass
class Inspection:
    """The plan and the kept conversions for one set of patterns.

    Threads that race here may pick another plan than they would alone, but never a wrong one.
    """

    runner: Runner
    arrays: list[Any]  # the outputs of the pattern stage
    counts: list[int | None]
    _for_values: ByIdentity[list[Any]] = dataclasses.field(default_factory=ByIdentity)
    _last_values: dict[int, weakref.ref[Any]] = dataclasses.field(default_factory=dict)
    _changes: int = 0  # the number of consecutive calls with new values
    _successor: Inspection | None = None  # the inspection to use while values keep changing

    def suited_to(
        self, operands: list[Any], replan: Callable[[frozenset[int]], Inspection]
    ) -> Inspection:
        """Return this inspection, or the one from `replan` if some operands keep changing."""
        if self.runner.values.is_empty:
            return self
        if not (changed := self._changed(operands)):
            self._changes = 0
            return self
        self._changes += 1
        data = {n: operands[n] for n in self.runner.kept_inputs}
        self._last_values = {n: weakref.ref(x) for n, x in data.items() if isinstance(x, jax.Array)}
        if self._changes < thresholds.CHANGES_TO_REPLAN:
            return self
        if self._successor is None:
            self._successor = replan(self.runner.facts.changing | changed)
        self._for_values = ByIdentity()
        return self._successor.suited_to(operands, replan)

    def converted_values(self, pool: list[Any]) -> list[Any]:
        data = self._data(pool)
        found = self._for_values.get(data)
        if found is not None and not any(array.is_deleted() for array in data):
            return found
        self._for_values = ByIdentity()  # Free the old arrays first, to reuse their memory.
        arrays = self.runner.values(pool)
        if all(isinstance(array, jax.Array) for array in data):
            self._for_values.put(data, arrays)
        return arrays

    def ready_for(self, operands: list[Any]) -> tuple[Inspection, list[int], list[Any]] | None:
        """Find an inspection that has nothing left to convert for `operands`, or return None.

        Return it with the places of the values that it depends on, and with their conversions.
        """
        if (values := self._for_values.get(self._data(operands))) is not None:
            return self, self.runner.kept_inputs, values
        if self.runner.values.is_empty:
            return self, [], []
        keeps_changing = self._changes >= thresholds.CHANGES_TO_REPLAN and self._changed(operands)
        return self._successor.ready_for(operands) if self._successor and keeps_changing else None

    def _data(self, operands: list[Any]) -> list[Any]:
        return [operands[n] for n in self.runner.kept_inputs]

    def _changed(self, operands: list[Any]) -> frozenset[int]:
        last = {n: reference() for n, reference in self._last_values.items()}
        return frozenset(n for n in self.runner.kept_inputs if last.get(n) is not operands[n])
