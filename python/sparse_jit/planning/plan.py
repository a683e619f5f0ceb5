"""Planning a call: its program, rewritten as XLA operations and kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from .. import settings
from ..backend import compiler
from ..backend.custom_call import kernel_p
from ..errors import TooDenseError
from . import epilogues, memory, notes
from .boundary import Boundaries
from .context import Planner, Site
from .foresight import Foresight
from .interpreter import evaluate
from .rules.table import RULES, named_axes
from .signature import Call, Output
from .survey import Survey
from .values import Dense, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Knowledge:
    """What a direct call knows beyond shapes."""

    surveys: tuple[Survey | None, ...] = ()  # of each pattern that is not a constant
    capacities: tuple[int, ...] | None = None  # None: every size must be static
    changing: frozenset[int] = frozenset()  # inputs whose values do, although their patterns stay

    @property
    def keeps_conversions(self) -> bool:
        return bool(self.surveys) and all(x is None or x.lasting for x in self.surveys)

    def kept_inputs(self, call: Call) -> list[int]:
        """The sparse ones whose values are converted once for many calls."""
        sparse = [n for n, each in enumerate(call.inputs) if each.pattern is not None]
        return [n for n in sparse if self.keeps_conversions and n not in self.changing]


@dataclasses.dataclass(frozen=True)
class Plan:
    """`program` gives the call's results, and then one count for each of `capacities`."""

    program: ClosedJaxpr
    outputs: tuple[Output, ...]
    capacities: tuple[int, ...]
    sites: tuple[Site, ...]  # where each count arises
    exact_counts: tuple[int | None, ...]  # for each output, the count that it is to be trimmed to
    reads_runs: bool  # whether it depends on those of the surveys
    dense_arrays: list[memory.DenseArray]

    def check_memory(self) -> None:
        for array in self.dense_arrays:
            if array.refusal:
                raise TooDenseError(array.refusal)

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """The parameters of each call of one."""
        equations = notes.equations(self.program.jaxpr)
        return [equation.params for equation in equations if equation.primitive is kernel_p]


def in_clean_context(call: Call, work: Callable[[Callable[..., Any]], T]) -> T:
    """Run `work(make_jaxpr)` with nothing of the caller's but its mesh, axes and word size."""
    mesh = jax.sharding.get_abstract_mesh()
    names = named_axes(call.program) | set(mesh.manual_axes)
    axes = [
        (name, mesh.shape[name] if name in mesh.manual_axes else jax.lax.axis_size(name))
        for name in names
    ]

    def run() -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return work(lambda function: jax.make_jaxpr(function, axis_env=axes))

    return settings.isolated(run, x64=settings.is_x64())


def plain(aval: Any) -> Any:
    """Without varying axes."""
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding)


def _is_uniform(avals: Sequence[Any]) -> bool:
    return not any(aval.mat.varying for aval in avals)


def trace_values(
    call: Call,
    avals: Sequence[Any],
    knowledge: Knowledge,
    finish: Callable[[Planner, Boundaries], Any],
    foresight: Foresight | None = None,
) -> ClosedJaxpr:
    """The jaxpr of the arrays that `finish` returns."""
    uniform = [_is_uniform(buffers) for buffers in call.index_buffers(avals)]

    def traced(*operands: Any) -> Any:
        planner = Planner(call.max_dense_bytes, call.nse or 0, knowledge.capacities)
        with planner.active():
            values: list[Value] = [Dense(operand, given=True) for operand in operands]
            planner.kept_values = {values[n] for n in knowledge.kept_inputs(call)}
            ends = Boundaries.of(call, values, knowledge.surveys, uniform)
            planner.sparse_extents = {tuple(sorted(x.shape)) for x in ends.inputs if x.support}
            planner.foresight = foresight or Foresight()
            planner.foresight.patterns = ends.patterns
            return finish(planner, ends)

    program: ClosedJaxpr = in_clean_context(
        call, lambda make_jaxpr: make_jaxpr(traced)(*map(plain, avals))
    )
    return program


def make_plan(call: Call, avals: Sequence[Any], knowledge: Knowledge) -> Plan:
    compiler.prepare()
    found: dict[str, Any] = {}
    sparse_shapes: set[tuple[int, ...]] = set()

    def finish(planner: Planner, ends: Boundaries) -> list[Any]:
        values = evaluate(call.program, ends.inputs)
        outputs, buffers, exact = [], [], []
        for output, value, aval in zip(call.outputs, values, call.program.out_avals, strict=True):
            with planner.planning(Site("the result", caller=value.site)):
                wanted = ends.decide(output, value)
                settled, own, room = ends.give(wanted, value, aval)
            exact.append(room)
            outputs.append(settled)
            buffers += ends.sharded(settled, own, aval)
        found.update(outputs=tuple(outputs), exact_counts=tuple(exact))
        found["capacities"] = tuple(room.capacity for room in planner.rooms)
        sparse_shapes.update(planner.sparse_shapes)
        found["reads_runs"] = planner.has_read_runs
        found["sites"] = tuple(room.site for room in planner.rooms)
        return [*buffers, *(room.count for room in planner.rooms)]

    foresight: Foresight | None = Foresight()
    while foresight:  # once, but for each level of loops that gives a sparse array's gradient
        traced = trace_values(call, avals, knowledge, finish, foresight)
        foresight = foresight.improved()
    program = without_dead_code(traced)
    fused = epilogues.fused(program)
    program = program if fused is program else without_dead_code(fused)
    families = {name: rule.family for name, rule in RULES.items()}
    arrays = memory.dense_arrays(program, call, sparse_shapes, families)
    return Plan(program, dense_arrays=arrays, **found)


def without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    live, _ = partial_eval.dce_jaxpr(
        program.jaxpr, [True] * len(program.out_avals), instantiate=True
    )
    return ClosedJaxpr(live, program.consts)
