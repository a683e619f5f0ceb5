"""Print the value graph that the interpreter makes of a program, before any result is asked for."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from ..planning.interface.boundary import Interface
from ..planning.interpreter import evaluate
from ..planning.plan import CallFacts, program_of, trace_values
from ..planning.state.context import Approach, Planner
from ..planning.state.remarks import type_text
from ..planning.state.signature import Call
from ..planning.values import Broadcast, Constant, Dense, Sparse, Value, View
from ..planning.values.broadcasts import Iota
from ..planning.values.maps import Map
from ..planning.values.rearrange import Concatenation, Renamed
from ..planning.values.slices import Slice


def graph_text(call: Call, avals: Sequence[Any], facts: CallFacts, approach: Approach) -> str:
    """Return the value graph as text. A loop or a branch is one node, whose body the plan shows."""
    lines: list[str] = []

    def finish(planner: Planner, interface: Interface) -> list[Any]:
        results = evaluate(program_of(call), interface.inputs)
        printer = _Printer(interface.inputs, results, planner)
        lines.extend([*map(printer.line, printer.numbers), f"return {printer.names(results)}\n"])
        return []

    trace_values(call, avals, facts, finish, approach)
    return "\n".join(lines)


class _Printer:
    def __init__(self, arguments: list[Value], results: list[Value], planner: Planner) -> None:
        reached, waiting = set(arguments), list(results)
        while waiting:
            if (value := waiting.pop()) not in reached and not isinstance(value, Constant):
                reached.add(value)
                waiting += [*value.inputs, value.fill]
        later = sorted(reached.difference(arguments), key=lambda value: value.serial)
        self.numbers = {value: n for n, value in enumerate([*arguments, *later])}
        self._arguments, self._fired = set(arguments), planner.fired
        self._patterns: dict[Any, str] = collections.defaultdict(lambda: f"p{len(self._patterns)}")
        self._pattern_of: dict[Value, str] = {}

    def names(self, values: Sequence[Value]) -> str:
        names = (f"%{self.numbers[x]}" if x in self.numbers else str(x.constant()) for x in values)
        return ", ".join(names)

    def line(self, value: Value) -> str:
        operation = f"{self._operation(value)} {self.names(value.inputs)}".strip()
        text = f"{self.names([value])} = {operation} : {type_text(value)} "
        if value.support is None:
            text += "dense" if isinstance(value, Dense) else "lazy"
        else:
            self._pattern_of[value] = self._pattern(value)
            text += (
                f"sparse {{pattern = {self._pattern_of[value]}, fill = {self.names([value.fill])}, "
            )
            text += f"bound = {value.support.bound}}}"
        rewrites = [name for name, _, result in self._fired if result is value]
        return text + f"  // by {', '.join(rewrites)}" * bool(rewrites)

    def _operation(self, value: Value) -> str:
        if value in self._arguments:
            return "argument"
        if isinstance(value, (Broadcast, Concatenation, Iota, Renamed, Slice, View)):
            return type(value).__name__.lower()
        if isinstance(value, Dense) and value.known is not None:
            return "constant"
        return value.op.name if isinstance(value, Map) else value.site.operation

    def _pattern(self, value: Value) -> str:
        """Name the pattern of `value`. Values with the same name have the same coordinates."""
        if isinstance(value, Sparse):
            return self._patterns[value.summands().pattern]
        sources = value.drivers if isinstance(value, Map) and not value.keep else []
        sources = [value.inner] if isinstance(value, View) else sources
        names = list(dict.fromkeys(self._pattern_of.get(x, "").partition(" ")[0] for x in sources))
        if len(names) < 2:
            return "".join(names) or self._patterns[value]
        joined = (" & " if isinstance(value, Map) and value.intersects else " | ").join(names)
        return f"{self._patterns[joined]} ({joined})"
