"""One plan, compiled stage by stage."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from ..backend import compiler
from ..backend.custom_call import index_op_p, kernel_p
from ..backend.kernel import Kernel
from ..backend.targets import Target
from ..planning.costs import thresholds
from ..planning.plan import CallFacts, make_plan
from ..planning.state.jaxprs import equations
from ..planning.state.signature import Call
from . import vector_width
from .staging import Phase, Stage, Stages


@dataclasses.dataclass(frozen=True)
class JitOptions:
    name: str = "sparse_call"
    donated: frozenset[int] = frozenset()  # the places of the donated operands
    compiler_options: Mapping[str, Any] | None = None

    def with_wide_vectors(self) -> JitOptions:
        chosen = vector_width.compiler_options() | dict(self.compiler_options or {})
        return dataclasses.replace(self, compiler_options=chosen)


class CompiledStage:
    """A stage under `jax.jit`.

    It picks its inputs from the *pool*: the operands, followed by the earlier stages' outputs.
    """

    def __init__(self, stage: Stage, pool: Sequence[Any], options: JitOptions) -> None:
        numbers = {variable: at for at, variable in enumerate(pool)}
        self.places = [numbers[variable] for variable in stage.inputs]
        self.is_empty = not stage.outputs and not stage.equations

        def function(*arguments: Any) -> list[Any]:
            return stage(*arguments)

        function.__name__ = options.name
        donated = [n for n, place in enumerate(self.places) if place in options.donated]
        self.awaited: Mapping[Kernel, str] = {}  # kernels that the worker may still be compiling
        self.jitted = jax.jit(
            function, donate_argnums=donated, compiler_options=dict(options.compiler_options or {})
        )

    def pick(self, pool: Sequence[Any]) -> list[Any]:
        return [pool[place] for place in self.places]

    def compile(self, pool: Sequence[Any]) -> Any:
        awaited = self.awaited
        with compiler.waiting_at_the_end(awaited) if awaited else contextlib.nullcontext():
            compiled = self.jitted.lower(*self.pick(pool)).compile()
        self.awaited = {}
        return compiled

    def __call__(self, pool: Sequence[Any]) -> list[Any]:
        if self.awaited and not self.is_empty:
            self.compile(pool)
        return [] if self.is_empty else self.jitted(*self.pick(pool))


class Runner:
    """A plan with its compiled stages: `patterns`, `values` and `main`."""

    def __init__(
        self, call: Call, avals: Sequence[Any], facts: CallFacts, options: JitOptions
    ) -> None:
        self.avals, self.facts = avals, facts
        self.plan = plan = make_plan(call, avals, facts)
        plan.check_memory()
        ahead = {}
        if facts.keeps_conversions and len(plan.kernels) >= thresholds.KERNELS_TO_OVERLAP:
            ahead = {each["kernel"]: each["where"] for each in plan.kernels}
            compiler.compile_ahead(ahead)
        phases = [Phase.CALL] * len(avals)
        self.kept_inputs = facts.kept_inputs(call)
        if facts.keeps_conversions:
            phases[len(call.inputs) :] = [Phase.PATTERN] * (len(avals) - len(call.inputs))
        for n in self.kept_inputs:
            phases[n] = Phase.VALUES
        self.result_count = sum(output.buffer_count for output in plan.outputs)
        stages = Stages(plan.program, phases, self.result_count)
        # What is left to convert depends on indices in dense arguments, or on counts.
        if call.target == Target.KERNELS and (facts.keeps_conversions or not call.patterns):
            stages.stages[Phase.CALL] = stages.stages[Phase.CALL].remembering(
                self, with_values=False
            )
        self.is_early = [stages.is_early(count) for count in stages.counts]
        self.has_late_counts = not all(self.is_early)

        if any(each.primitive is not kernel_p for each in stages.stages[Phase.CALL].equations):
            options = options.with_wide_vectors()
        pool, compiled = list(stages.operands), {}
        for phase in (Phase.PATTERN, Phase.VALUES, Phase.CALL):
            # A run that finds too small a capacity is repeated, so its operands must survive.
            may_donate = phase == Phase.CALL and not self.has_late_counts
            stage_options = (
                options if may_donate else dataclasses.replace(options, donated=frozenset())
            )
            compiled[phase] = CompiledStage(stages.stages[phase], pool, stage_options)
            pool += [x for x in stages.stages[phase].outputs if phase != Phase.CALL]
        self.patterns, self.values, self.main = compiled.values()
        self.main.awaited = ahead
        self.pool_avals = [variable.aval for variable in pool]
        self._early_places = [
            None if isinstance(x, Literal) or not early else pool.index(x)
            for x, early in zip(stages.counts, self.is_early, strict=True)
        ]

    @functools.cached_property
    def factors(self) -> bool:
        """Tell whether the plan leaves the factors of a matrix in the runtime."""
        return self.plan.factors_sparsely

    @functools.cached_property
    def is_worth_inspecting(self) -> bool:
        """Tell whether the plan sorts indices, or copies many to check them.

        Inspecting the indices first costs less than either.
        """
        names = collections.Counter(
            name
            for each in equations(self.plan.program.jaxpr)
            if each.primitive is index_op_p
            if (name := each.params["name"]) == "rank"
            or any(x.aval.size > thresholds.LEAST_INSPECTED for x in each.invars)
        )
        # A copy that follows a check is hardly ever made.
        return names["rank"] > 0 or names["tidy"] > names["check_rows"]

    def compile(self, operands: Sequence[Any]) -> Any:
        """Compile ahead of the first call, and return JAX's `Compiled` for the last stage."""
        pool = [*operands, *self.pool_avals[len(operands) :]]
        stages = [
            stage for stage in (self.values, self.main) if stage is self.main or not stage.is_empty
        ]
        return [stage.compile(pool) for stage in stages][-1]

    def as_text(self) -> str:
        """Return the jaxpr of each stage, under a heading that says how often the stage runs."""
        stages = {"pattern": self.patterns, "array of values": self.values, "call": self.main}
        return "".join(
            f"// once for each {when}\n{stage.jitted.trace(*stage.pick(self.pool_avals)).jaxpr}\n"
            for when, stage in stages.items()
            if stage is self.main or not stage.is_empty
        )

    def counts(self, pool: Sequence[Any], results: Sequence[Any] | None = None) -> list[int | None]:
        """Return the plan's counts. Without `results`, the counts of the last stage are None."""
        late = iter(() if results is None else map(int, results[self.result_count :]))
        return [
            next(late, None) if place is None else int(pool[place]) for place in self._early_places
        ]
