"""Cut a linearized program in two, and decide which values the forward pass saves.

Dense buffers are saved. Sparse and lazy values have huge dense shapes, and are recomputed from the
saved buffers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal

from ..errors import SparseJitError
from ..execution.staging import Stage
from ..planning.interface.boundary import Interface
from ..planning.interpreter import evaluate
from ..planning.plan import CallFacts, is_all_dense, trace_values
from ..planning.recognition import for_planning
from ..planning.rules.control import Resampled
from ..planning.state.context import Planner
from ..planning.state.jaxprs import bind, has_effects, variables
from ..planning.state.signature import Call
from ..planning.tiling import is_compared_maximum


@dataclasses.dataclass(frozen=True)
class Halves:
    """The forward and the linear part of a linearized program.

    `forward` maps the inputs to the outputs, followed by the residuals. `linear` maps the needed
    inputs, the residuals and the tangents to the output tangents that are not zero.
    """

    forward: ClosedJaxpr
    linear: ClosedJaxpr
    needed_inputs: list[int]  # the places of the inputs that `linear` takes
    moving_outputs: list[int]  # the places of the output tangents that are not zero


def without_jit(program: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Run `program` with each `jit` inlined, so that the values inside can be told apart."""
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands, origin = map(read, equation.invars), equation.source_info
        has_line = bool(source_info_util.summarize(origin))
        with source_info_util.user_context(origin.traceback if has_line else None):
            is_jit = equation.primitive.name == "jit"
            results = (
                without_jit(equation.params["jaxpr"], *operands)
                if is_jit
                else bind(equation, list(operands))
            )
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _program(
    joint: ClosedJaxpr, inputs: list[Any], equations: list[Any], outputs: list[Any]
) -> ClosedJaxpr:
    stage = Stage(
        inputs, equations, outputs, dict(zip(joint.jaxpr.constvars, joint.consts, strict=True))
    )
    program: ClosedJaxpr = jax.make_jaxpr(stage)(*(variable.aval for variable in inputs))
    return program


def _dense_buffers(call: Call, avals: Sequence[Any], forward: ClosedJaxpr) -> list[bool]:
    """Tell, for each extra output of `forward`, whether the call builds a dense array anyway."""
    found: list[bool] = []

    def finish(planner: Planner, interface: Interface) -> list[Any]:
        # Here every variable is a result, so their order would be nothing like the real one.
        values = evaluate(for_planning(forward), interface.inputs, reorders=False)
        for output, value, aval in zip(call.outputs, values, forward.out_avals, strict=False):
            interface.give(output, value, aval)
        for value in values[len(call.outputs) :]:
            exists = value.is_built or (isinstance(value, Resampled) and value.fits)
            found.append(exists and not value.is_sparse and not is_compared_maximum(value))
        return []

    try:
        trace_values(call, avals, CallFacts(), finish)
    except SparseJitError:
        if not is_all_dense(call):
            raise
        return [True] * (len(forward.out_avals) - len(call.outputs))
    return found


def _constant_indices(inputs: Sequence[Any], equations: Sequence[Any]) -> list[Any]:
    """Return the integer arrays that follow from constants alone.

    Saving them as residuals would hide the structure that they make.
    """
    varying, found = set(inputs), []
    for equation in equations:
        if has_effects(equation) or not varying.isdisjoint(variables(equation.invars)):
            varying.update(equation.outvars)
        else:
            arrays = (x for x in equation.outvars if isinstance(x.aval, jax.core.ShapedArray))
            found += [x for x in arrays if jnp.issubdtype(x.aval.dtype, jnp.integer)]
    return found


def cut(call: Call, avals: Sequence[Any], joint: ClosedJaxpr) -> Halves:
    """Cut `joint`, which maps the inputs and their tangents to the outputs and their tangents."""
    jaxpr, count = joint.jaxpr, len(call.inputs)
    inputs, tangents = list(jaxpr.invars[:count]), list(jaxpr.invars[count:])
    outputs, output_tangents = (
        list(jaxpr.outvars[: len(call.outputs)]),
        jaxpr.outvars[len(call.outputs) :],
    )
    moving = set(tangents)
    known: list[Any] = []
    linear: list[Any] = []
    for equation in jaxpr.eqns:
        is_linear = not moving.isdisjoint(variables(equation.invars))
        (linear if is_linear else known).append(equation)
        moving.update(equation.outvars if is_linear else ())

    made = [
        variable
        for equation in known
        for variable in equation.outvars
        if isinstance(variable.aval, jax.core.ShapedArray)
    ]
    is_buffer = dict(
        zip(
            made,
            _dense_buffers(call, avals, _program(joint, inputs, known, outputs + made)),
            strict=True,
        )
    )
    is_buffer |= dict.fromkeys(_constant_indices(inputs, known), False)
    needed = {variable for equation in linear for variable in variables(equation.invars)}
    saved, recomputed = [], []
    for equation in reversed(known):
        wanted = [variable for variable in equation.outvars if variable in needed]
        runs_once = has_effects(equation)
        saved += [variable for variable in wanted if runs_once or is_buffer[variable]]
        if not runs_once and not all(is_buffer[variable] for variable in wanted):
            recomputed.append(equation)
            needed.update(variables(equation.invars))

    needed_inputs = [n for n, variable in enumerate(inputs) if variable in needed]
    moving_outputs = [
        n for n, atom in enumerate(output_tangents) if variables([atom]) and atom in moving
    ]
    linear_inputs = [inputs[n] for n in needed_inputs] + saved + tangents
    return Halves(
        _program(joint, inputs, known, outputs + saved),
        _program(
            joint,
            linear_inputs,
            recomputed[::-1] + linear,
            [output_tangents[n] for n in moving_outputs],
        ),
        needed_inputs,
        moving_outputs,
    )
