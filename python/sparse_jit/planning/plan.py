"""Planning a call: its program, rewritten as XLA operations and kernels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from .. import settings
from ..backend import compiler, solves, targets
from ..backend.custom_call import index_op_p, kernel_p
from ..backend.targets import Target
from ..errors import SparseJitError, TooDenseError
from . import rewrites, tiling  # noqa: F401
from .algebra.text import Described, described
from .costs import thresholds
from .interface.boundary import Interface
from .interface.encode import Settled
from .interpreter import evaluate
from .linalg.primitives import inverse_p, slogdet_p, solve_p
from .linalg.routine import ROUTINES
from .passes import epilogues, failures, memory
from .passes.footprint import Footprint, Peak
from .patterns.demands import Demands
from .recognition import for_planning, has_factors
from .rules.control import mentions_sparse
from .state import planner, remarks
from .state.context import Approach, Planner
from .state.index_facts import IndexFacts
from .state.jaxprs import equations, named_axes, without_dead_code
from .state.remarks import Topic
from .state.signature import Call, Kind, Output
from .state.sites import Site
from .streams import walk
from .values import Dense, Value

T = TypeVar("T")

USUAL, DENSE_SOLVES = Approach(), Approach(recognises_solves=False)
DENSE_PROGRAM = Approach(is_dense=True, recognises_solves=False)


@dataclasses.dataclass(frozen=True)
class CallFacts:
    """What a direct call knows beyond shapes."""

    # There is one item for each pattern that is not a constant.
    index_facts: tuple[IndexFacts | None, ...] = ()
    capacities: tuple[int, ...] | None = None  # None: every size must be static
    changing: frozenset[int] = frozenset()  # inputs whose values change while their patterns stay
    is_inlined: bool = False  # The call is not direct, so the runtime remembers its conversions.

    @property
    def keeps_conversions(self) -> bool:
        return bool(self.index_facts) and all(x is None or x.cached for x in self.index_facts)

    def kept_inputs(self, call: Call) -> list[int]:
        """Return the places of the sparse inputs whose values are converted once for many calls."""
        sparse = [n for n, each in enumerate(call.inputs) if each.pattern is not None]
        return [n for n in sparse if self.keeps_conversions and n not in self.changing]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A planned call. `program` returns the results, and then a count for each of `capacities`."""

    program: ClosedJaxpr
    outputs: tuple[Output, ...]
    capacities: tuple[int, ...]
    sites: tuple[Site, ...]  # where each count arises
    exact_counts: tuple[int | None, ...]  # for each output, the count that it is to be trimmed to
    depends_on_runs: bool  # The plan relies on the runs that the inspector found.
    dense_arrays: list[memory.DenseArray]
    rewrites: list[tuple[str, Site]]  # the rewrites that fired
    orders: list[Described]  # the orders of the normal forms that were compared
    obstacles: list[str]  # why a sum or a product could not leave out the gaps
    lists_entries: bool  # A plan that lists none is the dense program, perhaps regrouped.
    iterates: bool  # A routine iterates on a sparse matrix, for eigenpairs or the like.
    approach: Approach
    peak: Peak
    excess: str  # the refusal, if the whole plan takes too much memory

    @property
    def refusal(self) -> str:
        """Return why the plan may not run, or an empty string if it may."""
        return next((x.refusal for x in self.dense_arrays if x.refusal), self.excess)

    def check_memory(self) -> None:
        if self.refusal:
            raise TooDenseError(self.refusal)

    def has(self, topic: Topic) -> bool:
        return bool(remarks.texts_on(topic, self.program.jaxpr))

    @property
    def factors_sparsely(self) -> bool:
        steps = (x for x in equations(self.program.jaxpr) if x.primitive is index_op_p)
        return any(each.params["name"] in solves.FACTORING for each in steps)

    @property
    def has_dense_solves_only(self) -> bool:
        primitives = solve_p, slogdet_p, inverse_p
        has_solves = any(x.primitive in primitives for x in equations(self.program.jaxpr))
        return has_solves and not self.factors_sparsely and not self.iterates

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """Return the parameters of each kernel call."""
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
    """Return the type without its varying mesh axes."""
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
    approach: Approach = USUAL,
    demands: Demands | None = None,
) -> ClosedJaxpr:
    """Set up a planner for the call, and return the jaxpr of the arrays that `finish` returns."""
    given = facts.index_facts or [None] * len(call.patterns)
    index_facts = list(map(_with_uniformity, given, call.index_buffers(avals)))

    def traced(*operands: Any) -> Any:
        planner = Planner(call.max_dense_bytes, call.nse or 0, facts.capacities)
        planner.approach, planner.is_inlined = approach, facts.is_inlined
        planner.keeps_conversions = facts.keeps_conversions
        with planner.active(), targets.planning_for(call.target):
            values: list[Value] = [Dense(operand, given=True) for operand in operands]
            planner.kept_values = {values[n] for n in facts.kept_inputs(call)}
            interface = Interface(call, values, index_facts)
            planner.memo["demands"] = current = demands or Demands()
            current.patterns = interface.patterns
            return finish(planner, interface)

    return in_clean_context(call, lambda make_jaxpr: make_jaxpr(traced)(*map(plain, avals)))


def program_of(call: Call) -> ClosedJaxpr:
    """Return the program that the current approach plans."""
    return for_planning(call.program) if planner().approach.recognises_solves else call.program


def dense_matrices(call: Call, avals: Sequence[Any]) -> frozenset[Any]:
    """Return the kinds of matrices that no routine would serve.

    Such matrices keep JAX's steps, and so JAX's derivatives.
    """
    found = set[Any]()

    def finish(planner: Planner, interface: Interface) -> list[Any]:
        program = for_planning(call.program)
        if any(each.primitive.name in ROUTINES for each in equations(program.jaxpr)):
            evaluate(program, interface.inputs)
        found.update(planner.declined - planner.iterated)
        return []

    if has_factors(call.program, call.max_dense_bytes):
        with contextlib.suppress(SparseJitError):  # The real planning will report the error.
            trace_values(call, avals, CallFacts(), finish)
    return frozenset(found)


def is_all_dense(call: Call) -> bool:
    """Tell whether `jax.jit` could run the call, since any sparse structure arises inside it."""
    has_dense_results = all(output.kind in (Kind.DENSE, Kind.AUTO) for output in call.outputs)
    return not call.patterns and has_dense_results and not mentions_sparse(call.program.jaxpr)


def make_plan(call: Call, avals: Sequence[Any], facts: CallFacts) -> Plan:
    """Plan a call, including what happens if one of the plan's checks fails."""
    return _with_fallback(first_plan(call, avals, facts), call, avals, facts)


def first_plan(call: Call, avals: Sequence[Any], facts: CallFacts) -> Plan:
    """Return the usual plan, or the dense program rather than refuse what `jax.jit` could run."""

    def dense_program() -> Plan | None:
        plan = _plan(call, avals, facts, DENSE_PROGRAM) if is_all_dense(call) else None
        fits = plan and plan.peak.nbytes <= (memory.available(call) or thresholds.DEVICE_BYTES)
        return plan if fits else None

    try:
        plan = _plan(call, avals, facts, USUAL)
        # Dense solves are planned again, so that they keep their factors as the program does.
        if plan.has_dense_solves_only:
            plan = _plan(call, avals, facts, DENSE_SOLVES)
    except SparseJitError:
        if dense := dense_program():
            return dense
        raise
    return (plan.refusal and dense_program()) or plan


def _with_fallback(plan: Plan, call: Call, avals: Sequence[Any], facts: CallFacts) -> Plan:
    if plan.refusal or not plan.has(Topic.CHECK):
        return plan
    other = _stand_in(plan, call, avals)
    if other is None and call.target != Target.EXPORTED:
        return plan
    if other is not None and call.program.effects:
        # A fallback could repeat the effects, or send devices down different branches.
        return other
    if other is None:
        failures.refuse_silent_failures(plan.program, plan.outputs)
    quiet = _plan(call, avals, facts, plan.approach._replace(raises_errors=False))
    both = (
        failures.or_else(quiet.program, other.program) if other else failures.or_nan(quiet.program)
    )
    program = in_clean_context(call, lambda make_jaxpr: make_jaxpr(both)(*map(plain, avals)))
    return dataclasses.replace(plan, program=program)


def _stand_in(plan: Plan, call: Call, avals: Sequence[Any]) -> Plan | None:
    """Return the dense program's plan, to run when a check fails, if it fits `max_dense_bytes`."""
    if not is_all_dense(call):
        return None
    other = _plan(call, avals, CallFacts(), DENSE_PROGRAM)
    largest, dense_largest = (Footprint(each.program.jaxpr).largest() for each in (plan, other))
    return (
        other if dense_largest <= max(call.max_dense_bytes, largest) and not other.refusal else None
    )


def _plan(call: Call, avals: Sequence[Any], facts: CallFacts, approach: Approach) -> Plan:
    """Plan the call, with static capacities if some step cannot work on a counted size."""
    try:
        plan = _planned(call, avals, facts, approach)
        if (equation := walk.unsupported(plan.program.jaxpr.eqns)) is None:
            return plan
        obstacle = Site.of(equation).call
    except (jax.errors.InconclusiveDimensionOperation, TypeError):
        # JAX raises these where a symbolic size must be a number. Any other cause will raise again.
        obstacle = "an operation"
    plan = _planned(call, avals, facts, approach._replace(counts_entries=False))
    note = f"{obstacle} needs a static number of entries, so intermediates have a fixed capacity."
    return dataclasses.replace(plan, obstacles=[*plan.obstacles, note])


def _planned(call: Call, avals: Sequence[Any], facts: CallFacts, approach: Approach) -> Plan:
    rounds: list[tuple[Planner, list[Settled], list[Described]]] = []

    are_wasted: list[bool] = []  # for each round, whether its tiles are computed twice

    def finish(planner: Planner, interface: Interface) -> list[Any]:
        given = interface.results(evaluate(program_of(call), interface.inputs))
        rounds.append((planner, given, list(map(described, planner.decisions))))
        are_wasted.append(tiling.are_computed_twice())
        buffers = [buffer for each in given for buffer in each.buffers]
        return [*buffers, *(each.needed for each in planner.resizables)]

    demands: Demands | None = Demands()
    # There is one round, and one more for each level of loops that gives a sparse gradient.
    while demands:
        traced = trace_values(call, avals, facts, finish, approach, demands)
        demands = demands.improved()
    last = rounds[-1][0]
    if dense := last.declined - last.iterated - approach.dense_matrices:
        return _planned(
            call, avals, facts, approach._replace(dense_matrices=approach.dense_matrices | dense)
        )
    if are_wasted[-1]:
        plan = _planned(call, avals, facts, approach._replace(tiles_scores=False))
        note = "Masked scores are needed whole or at entries, so they do not run in tiles."
        return dataclasses.replace(plan, obstacles=[*plan.obstacles, note])
    program, (planner, given, orders) = without_dead_code(traced), rounds[-1]
    fused = epilogues.fused(program)
    program = program if fused is program else without_dead_code(fused)
    if planner.lists_entries and not call.target.is_portable:
        compiler.prepare()
    footprint = Footprint(program.jaxpr)
    peak = footprint.peak()
    excess = memory.too_large_for_the_machine(peak, call)
    return Plan(
        program,
        tuple(each.output for each in given),
        tuple(each.capacity for each in planner.resizables),
        tuple(each.site for each in planner.resizables),
        tuple(each.resizable for each in given),
        planner.depends_on_runs,
        memory.dense_arrays(program, call, planner.sparse_shapes),
        [(name, site) for name, site, _ in planner.fired],
        orders,
        list(dict.fromkeys(planner.obstacles)),
        planner.lists_entries,
        bool(planner.iterated),
        approach,
        peak,
        excess or memory.too_many_entries(footprint, program, call),
    )
