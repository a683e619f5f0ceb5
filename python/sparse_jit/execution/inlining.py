"""Plan a call inside an outer `jit`, where nothing is known of the arguments until run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ..backend import index_ops
from ..backend.custom_call import index_op_p
from ..backend.targets import Target
from ..planning.costs import thresholds
from ..planning.plan import CallFacts, Plan, make_plan
from ..planning.state.index_facts import IndexFacts
from ..planning.state.signature import Call, Storage
from .staging import Phase, Stages


def as_function(call: Call, avals: Sequence[Any]) -> Callable[..., list[Any]]:
    """Return the plan as a function, with its constant patterns already converted.

    If the plan would sort its arguments' indices, a second plan is made for canonical indices,
    which are the usual case. A check at run time then chooses between the two plans.
    """
    plan = make_plan(call, avals, CallFacts(is_inlined=True))
    general, checked = _staged(call, plan), _worth_checking(call, avals, plan)
    if not checked:
        return general
    facts = IndexFacts(canonical=True, cached=False)
    assumed = tuple(facts if n in checked else None for n in range(len(call.patterns)))
    quick = _staged(call, make_plan(call, avals, CallFacts(assumed, is_inlined=True)))

    def sparse_call(*operands: Any) -> list[Any]:
        buffers = call.index_buffers(operands)
        each = [index_ops.is_canonical(buffers[n], call.patterns[n].storage.shape) for n in checked]
        return list(lax.cond(functools.reduce(lax.bitwise_and, each), quick, general, *operands))

    return sparse_call


def _worth_checking(call: Call, avals: Sequence[Any], plan: Plan) -> list[int]:
    """Return the patterns of the large BCOO and BCSR matrices that the plan may be sorting."""
    if call.program.effects or call.target == Target.DIVIDED:
        return []  # Devices might take different branches, and then wait for each other.
    sorts = (x for x in plan.program.jaxpr.eqns if x.primitive is index_op_p)
    sorted_lists: list[Any] = [x.invars[0].aval for x in sorts if x.params["name"] == "rank"]
    sizes = {aval.size for aval in sorted_lists}

    def suits(storage: Storage, buffers: Sequence[Any]) -> bool:
        is_matrix = len(storage.shape) == 2 and storage.sparse_shape == storage.shape
        if not (buffers and is_matrix and all(x.dtype == np.int32 for x in buffers)):
            return False
        nse = storage.nse(buffers)
        return (
            storage.container != "SparseArray" and nse in sizes and nse >= thresholds.LEAST_CHECKED
        )

    pairs = enumerate(zip(call.patterns, call.index_buffers(avals), strict=True))
    return [n for n, (slot, buffers) in pairs if suits(slot.storage, buffers)]


def _staged(call: Call, plan: Plan) -> Callable[..., list[Any]]:
    plan.check_memory()
    program = plan.program
    stages = Stages(program, [Phase.CALL] * len(program.in_avals), len(program.out_avals))
    stage = stages.stages[Phase.CALL]
    if call.target == Target.KERNELS:
        stage = stage.remembering(call, with_values=True)

    def sparse_call(*operands: Any) -> list[Any]:
        given = dict(zip(stages.operands, operands, strict=True))
        return stage(*(given[variable] for variable in stage.inputs))

    return sparse_call
