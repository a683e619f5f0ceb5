"""Planning a call: its program, rewritten as XLA operations and kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from .. import settings
from ..backend import compiler, targets
from ..backend.custom_call import kernel_p
from ..errors import TooDenseError
from . import rewrites  # noqa: F401
from .interface.boundary import Interface
from .interface.encode import Settled
from .interpreter import evaluate
from .passes import epilogues, memory
from .patterns.demands import Demands
from .state.context import Planner
from .state.index_facts import IndexFacts
from .state.jaxprs import equations, named_axes
from .state.signature import Call, Output
from .state.sites import Site
from .values import Dense, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class CallFacts:
    """What a direct call knows beyond shapes."""

    index_facts: tuple[IndexFacts | None, ...] = ()  # of each pattern that is not a constant
    capacities: tuple[int, ...] | None = None  # None: every size must be static
    changing: frozenset[int] = frozenset()  # inputs whose values do, although their patterns stay

    @property
    def keeps_conversions(self) -> bool:
        return bool(self.index_facts) and all(x is None or x.cached for x in self.index_facts)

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
    depends_on_runs: bool  # those that the inspector found
    dense_arrays: list[memory.DenseArray]
    rewrites: list[tuple[str, Site]]  # that fired
    lists_entries: bool  # or else it is the dense program

    def check_memory(self) -> None:
        for array in self.dense_arrays:
            if array.refusal:
                raise TooDenseError(array.refusal)

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """The parameters of each call of one."""
        return [x.params for x in equations(self.program.jaxpr) if x.primitive is kernel_p]


def in_clean_context(call: Call, work: Callable[[Callable[..., Any]], T]) -> T:
    """Run `work(make_jaxpr)` with nothing of the caller's but its mesh, axes and word size."""
    mesh = jax.sharding.get_abstract_mesh()
    names = named_axes(call.program) | set(mesh.manual_axes)
    axes = [(x, mesh.shape[x] if x in mesh.manual_axes else jax.lax.axis_size(x)) for x in names]

    def run() -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return work(lambda function: jax.make_jaxpr(function, axis_env=axes))

    return settings.isolated(run, x64=settings.is_x64())


def plain(aval: Any) -> Any:
    """Without varying axes."""
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding)


def _with_uniformity(found: IndexFacts | None, avals: Sequence[Any]) -> IndexFacts:
    is_uniform = not any(aval.mat.varying for aval in avals)
    return dataclasses.replace(found or IndexFacts(cached=False), uniform=is_uniform)


def trace_values(
    call: Call,
    avals: Sequence[Any],
    facts: CallFacts,
    finish: Callable[[Planner, Interface], Any],
    demands: Demands | None = None,
) -> ClosedJaxpr:
    """The jaxpr of the arrays that `finish` returns."""
    given = facts.index_facts or [None] * len(call.patterns)
    index_facts = list(map(_with_uniformity, given, call.index_buffers(avals)))

    def traced(*operands: Any) -> Any:
        planner = Planner(call.max_dense_bytes, call.nse or 0, facts.capacities)
        with planner.active(), targets.planning_for(call.target):
            values: list[Value] = [Dense(operand, given=True) for operand in operands]
            planner.kept_values = {values[n] for n in facts.kept_inputs(call)}
            interface = Interface(call, values, index_facts)
            planner.sparse_extents = {tuple(sorted(x.shape)) for x in interface.inputs if x.support}
            planner.memo["demands"] = current = demands or Demands()
            current.patterns = interface.patterns
            return finish(planner, interface)

    return in_clean_context(call, lambda make_jaxpr: make_jaxpr(traced)(*map(plain, avals)))


def make_plan(call: Call, avals: Sequence[Any], facts: CallFacts) -> Plan:
    rounds: list[tuple[Planner, list[Settled]]] = []

    def finish(planner: Planner, interface: Interface) -> list[Any]:
        given = interface.results(evaluate(call.program, interface.inputs))
        rounds.append((planner, given))
        buffers = [buffer for each in given for buffer in each.buffers]
        return [*buffers, *(each.needed for each in planner.resizables)]

    demands: Demands | None = Demands()
    while demands:  # once, but for each level of loops that gives a sparse array's gradient
        traced = trace_values(call, avals, facts, finish, demands)
        demands = demands.improved()
    program, (planner, given) = without_dead_code(traced), rounds[-1]
    fused = epilogues.fused(program)
    program = program if fused is program else without_dead_code(fused)
    if planner.lists_entries and not call.target.is_portable:
        compiler.prepare()
    return Plan(
        program,
        tuple(each.output for each in given),
        tuple(each.capacity for each in planner.resizables),
        tuple(each.site for each in planner.resizables),
        tuple(each.resizable for each in given),
        planner.depends_on_runs,
        memory.dense_arrays(program, call, planner.sparse_shapes),
        [(name, site) for name, site, _ in planner.fired],
        planner.lists_entries,
    )


def without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    wanted = [True] * len(program.out_avals)
    live, _ = partial_eval.dce_jaxpr(program.jaxpr, wanted, instantiate=True)
    return ClosedJaxpr(live, program.consts)
