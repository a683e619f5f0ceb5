"""Cut a plan into stages by what each part depends on, so that conversions need not run again.

Only conversions move to an earlier stage. The user's arithmetic never does.
"""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .. import runtime, settings
from ..backend.custom_call import index_op_p
from ..planning.state import counts, remarks, sharding
from ..planning.state.context import INSPECT
from ..planning.state.counts import count_p
from ..planning.state.jaxprs import variables
from ..planning.streams import walk
from ..planning.streams.remembering import remembered_p, with_remembered
from ..planning.streams.stream import Frame


class Phase(enum.IntEnum):
    """How often a value must be computed: once, or for each pattern, array of values or call."""

    NOTHING = -1  # The value depends on no array, and is computed wherever it is needed.
    COMPILE = 0
    PATTERN = 1
    VALUES = 2
    CALL = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    inputs: list[Any]  # variables
    equations: list[Any]
    outputs: list[Any]  # variables and literals
    constants: dict[Any, Any]

    def __call__(self, *arguments: Any) -> list[Any]:
        known = self.constants | dict(zip(self.inputs, arguments, strict=True))

        def run(frame: Frame | None) -> list[Any]:
            return walk.evaluate(frame, self.equations, known, self.outputs)

        return walk.in_session(run) if any(map(walk.needs_session, self.equations)) else run(None)

    def remembering(self, owner: object, *, with_values: bool) -> Stage:
        """Return a stage whose expensive conversions the runtime remembers while `owner` lives."""
        equations = with_remembered(self.equations, self.outputs, self.constants, with_values)
        for step in (x for x in equations if x.primitive is remembered_p):
            work = step.params["conversion"].work
            weakref.finalize(owner, runtime.forget_work, work).atexit = False
        return dataclasses.replace(self, equations=equations)


class Stages:
    """The stages of one plan, by phase.

    A stage takes operands and the outputs of earlier stages, in the order of its `inputs`.
    """

    def __init__(
        self, program: ClosedJaxpr, operand_phases: Sequence[Phase], result_count: int
    ) -> None:
        """Cut `program` into stages.

        Its outputs beyond `result_count` are counts. Each comes from the earliest possible stage.
        """
        jaxpr = program.jaxpr
        self.operands, self.counts = list(jaxpr.invars), list(jaxpr.outvars[result_count:])
        self.constants = dict(zip(jaxpr.constvars, program.consts, strict=True))
        self.phases = dict.fromkeys(jaxpr.constvars, Phase.COMPILE)
        self.phases |= dict(zip(jaxpr.invars, operand_phases, strict=True))
        self.equations, self.inspects = [], Phase.PATTERN in operand_phases
        for equation in jaxpr.eqns:
            if (
                remarks.is_constant(equation)
                and variables(equation.invars)
                and equation.invars[0] in self.constants
            ):
                self.constants[equation.outvars[0]] = self.constants[equation.invars[0]]
                self.phases[equation.outvars[0]] = Phase.COMPILE
            else:
                self.equations.append((equation, self._place(equation)))

        early = [count for count in self.counts if self.is_early(count)]
        late = [count for count in self.counts if not self.is_early(count)]
        wanted = [*jaxpr.outvars[:result_count], *late]
        self.stages = {Phase.CALL: self._cut(Phase.CALL, wanted)}
        needed = dict.fromkeys([*self.stages[Phase.CALL].inputs, *variables(self.counts)])
        given = {*self.operands, *self.constants}
        for phase in (Phase.VALUES, Phase.PATTERN, Phase.COMPILE):
            outputs = [x for x in needed if self.phases[x] == phase and x not in given]
            if phase == Phase.PATTERN:
                outputs = list(dict.fromkeys(outputs + early))
            self.stages[phase] = self._cut(phase, outputs)
            needed |= dict.fromkeys(self.stages[phase].inputs)
        self._fold_constants()

    def is_early(self, count: Any) -> bool:
        """Tell whether the pattern stage can compute `count`."""
        return self.inspects and bool(variables([count])) and self.phases[count] <= Phase.PATTERN

    def _place(self, equation: Any) -> Phase:
        """Return the phase of an equation, and record it for the equation's results."""
        phase = max((self.phases[x] for x in variables(equation.invars)), default=Phase.NOTHING)
        is_conversion = INSPECT in str(equation.source_info.name_stack)
        if phase == Phase.NOTHING and self.inspects and equation.primitive is index_op_p:
            phase = Phase.PATTERN  # This happens for an array without entries, for example.
        if counts.names_of(equation) and (phase != Phase.NOTHING or equation.primitive is count_p):
            phase = Phase.CALL
        if equation.effects or (phase != Phase.NOTHING and not is_conversion):
            phase = Phase.CALL
        self.phases |= dict.fromkeys(equation.outvars, phase)
        return phase

    def _cut(self, phase: Phase, outputs: list[Any]) -> Stage:
        """Return the stage that computes `outputs` in `phase`."""
        live, equations = dict.fromkeys(variables(outputs)), []
        for equation, equation_phase in reversed(self.equations):
            is_needed = any(x in live for x in equation.outvars) or equation.effects
            if equation_phase in (phase, Phase.NOTHING) and is_needed:
                equations.append(equation)
                live |= dict.fromkeys(variables(equation.invars))
        made = {variable for equation in equations for variable in equation.outvars}
        # Operands keep their order, by which JAX pairs each donated one with a result.
        inputs = [x for x in dict.fromkeys([*self.operands, *live]) if x in live and x not in made]
        return Stage(inputs, equations[::-1], outputs, self.constants)

    def _fold_constants(self) -> None:
        """Convert the patterns that the program closes over, and keep the results as constants."""
        first = self.stages.pop(Phase.COMPILE)
        if first.outputs:
            with settings.eagerly():
                results = jax.jit(first)(*(self.constants[x] for x in first.inputs))
            self.constants |= zip(first.outputs, map(sharding.as_constant, results), strict=True)
        for stage in self.stages.values():
            stage.inputs[:] = [x for x in stage.inputs if x not in self.constants]
