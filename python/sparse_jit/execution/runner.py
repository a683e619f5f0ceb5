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
from ..backend.custom_call import housekeeping_p, kernel_p
from ..backend.kernel import Kernel
from ..planning import notes
from ..planning.plan import Knowledge, make_plan
from ..planning.signature import Call
from ..planning.staging import Phase, Stage, Stages
from . import vector_width

_MANY_ENTRIES, _MANY_KERNELS = 1 << 17, 8


@dataclasses.dataclass(frozen=True)
class JitOptions:
    name: str = "sparse_call"
    donated: frozenset[int] = frozenset()  # operands
    compiler_options: Mapping[str, Any] | None = None

    def with_wide_vectors(self) -> JitOptions:
        chosen = vector_width.compiler_options() | dict(self.compiler_options or {})
        return dataclasses.replace(self, compiler_options=chosen)


class CompiledStage:
    """Takes the pool: the operands, followed by the outputs of the stages before it."""

    def __init__(self, stage: Stage, pool: Sequence[Any], options: JitOptions) -> None:
        numbers = {variable: at for at, variable in enumerate(pool)}
        self.places = [numbers[variable] for variable in stage.inputs]
        self.is_empty = not stage.outputs and not stage.equations

        def function(*arguments: Any) -> list[Any]:
            return stage(*arguments)

        function.__name__ = options.name
        donated = [n for n, place in enumerate(self.places) if place in options.donated]
        self.awaited: Mapping[Kernel, str] = {}  # its kernels, if the worker may still be at them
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
    def __init__(
        self, call: Call, avals: Sequence[Any], knowledge: Knowledge, options: JitOptions
    ) -> None:
        self.avals, self.knowledge = avals, knowledge
        self.plan = plan = make_plan(call, avals, knowledge)
        plan.check_memory()
        ahead = {}
        if knowledge.keeps_conversions and len(plan.kernels) >= _MANY_KERNELS:
            ahead = {each["kernel"]: each["where"] for each in plan.kernels}
            compiler.compile_ahead(ahead)
        phases = [Phase.CALL] * len(avals)
        self.kept_inputs = knowledge.kept_inputs(call)
        if knowledge.keeps_conversions:
            phases[len(call.inputs) :] = [Phase.PATTERN] * (len(avals) - len(call.inputs))
        for n in self.kept_inputs:
            phases[n] = Phase.VALUES
        self.result_count = sum(output.buffer_count for output in plan.outputs)
        stages = Stages(plan.program, phases, self.result_count)
        self.is_early = [stages.is_early(count) for count in stages.counts]
        self.has_late_counts = not all(self.is_early)

        if any(each.primitive is not kernel_p for each in stages.stages[Phase.CALL].equations):
            options = options.with_wide_vectors()
        pool, compiled = list(stages.operands), {}
        for phase in (Phase.PATTERN, Phase.VALUES, Phase.CALL):
            # A run that finds too small a capacity is repeated, so its operands must survive.
            may_donate = phase == Phase.CALL and not self.has_late_counts
            own = options if may_donate else dataclasses.replace(options, donated=frozenset())
            compiled[phase] = CompiledStage(stages.stages[phase], pool, own)
            pool += [x for x in stages.stages[phase].outputs if phase != Phase.CALL]
        self.patterns, self.values, self.main = compiled.values()
        self.main.awaited = ahead
        self.pool_avals = [variable.aval for variable in pool]
        self._early_places = [
            None if isinstance(x, Literal) or not early else pool.index(x)
            for x, early in zip(stages.counts, self.is_early, strict=True)
        ]

    @functools.cached_property
    def is_worth_a_survey(self) -> bool:
        """Whether it sorts indices, or copies many to check them. A look at them costs less."""
        names = collections.Counter(
            name
            for each in notes.equations(self.plan.program.jaxpr)
            if each.primitive is housekeeping_p
            if (name := each.params["name"]) == "rank"
            or any(x.aval.size > _MANY_ENTRIES for x in each.invars)
        )
        # A copy that follows a check is hardly ever made.
        return names["rank"] > 0 or names["tidy"] > names["check_rows"]

    def compile(self, operands: Sequence[Any]) -> Any:
        """Ahead of the first call. Returns JAX's `Compiled` for the last stage."""
        pool = [*operands, *self.pool_avals[len(operands) :]]
        stages = [
            stage for stage in (self.values, self.main) if stage is self.main or not stage.is_empty
        ]
        return [stage.compile(pool) for stage in stages][-1]

    def counts(self, pool: Sequence[Any], results: Sequence[Any] | None = None) -> list[int | None]:
        """Without `results`, those that only the last stage finds are None."""
        late = iter(() if results is None else map(int, results[self.result_count :]))
        return [
            next(late, None) if place is None else int(pool[place]) for place in self._early_places
        ]
