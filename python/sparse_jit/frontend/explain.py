"""The report of `.explain()`, which describes a plan in words."""

from __future__ import annotations

import os
import textwrap
from typing import Any

import jax

from sparse_jit_passes.support.formats import Layout

from ..backend.kernel import Operand
from ..planning.algebra.text import Described
from ..planning.costs import thresholds
from ..planning.plan import CallFacts, make_plan
from ..planning.state import remarks
from ..planning.state.index_facts import inspect_indices
from ..planning.state.remarks import Topic
from ..planning.state.rewriting import REWRITES
from .arguments import Arguments
from .tracing import Traced


class Report(str):
    """A string that a notebook or a shell shows as plain text, without quotes or escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


_PORTABLE = "Kernels: none. This is the portable lowering, to XLA's gathers, scatters and sorts."
_MEMBERS = {
    Layout.GROUPS: "rows",
    Layout.BANDS: "rows",
    Layout.RUNS: "rows of runs",
    Layout.DIAGONALS: "strips of runs",
}


def _operand(operand: Operand) -> str:
    if operand.format is not None and operand.format.has_groups:
        members = f"{operand.shape[3]} {_MEMBERS[operand.format.layout]}"
        return f"groups of {members}, {operand.dtype}[...,{operand.shape[4]}]"
    if operand.format is not None and operand.format.layout == Layout.STRIPS:
        return (
            f"dense in strips of {operand.shape[2]} rows, {operand.dtype}[...,{operand.shape[1]}]"
        )
    return f"{operand.format or 'dense'} {remarks.type_text(operand)}"


def _kernel(number: int, params: dict[str, Any]) -> list[str]:
    kernel = params["kernel"]
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    options = kernel.options
    if len(kernel.operands) == 1:  # A reduction of rows is compiled once for every width.
        (only,) = kernel.operands
        formats = f"{only.format} {only.dtype}[{only.shape[0]},...]"
    else:
        formats = ", ".join(map(_operand, kernel.operands))
    return [
        f"  {number}. {params['where']}",
        f"     formats: {formats} -> {kernel.result}",
        f"     why: {params['reason']}",
        f"     loop order: {f'{options.panels} panels, ' * bool(options.panels)}{kernel.loops}",
        f"     vector width: {options.width or 1}{', packed tiles' * options.pack}"
        f"{', stored past the caches' * options.bypass}; threads: {min(params['threads'], cores)}",
    ]


def _order(chosen: Described) -> str:
    text = textwrap.shorten(f"{chosen.form} as {chosen.order}", thresholds.LONGEST_EXPLAINED)
    return f"  - {chosen.site}: {text}; {chosen.verdict}"


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *lines] if lines else [f"{title}: none"]


def report(name: str, arguments: Arguments, traced: Traced | None) -> Report:
    """Describe the plan of a direct call. An array that is too large is marked, and not refused."""
    if traced is None:
        return Report(f"{name}: nothing is sparse, so this is jax.jit")
    operands = [*traced.closure, *arguments.operands]
    call = traced.call.for_arrays(operands)
    index_facts = tuple(
        inspect_indices(slot.storage, buffers)
        if all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in buffers)
        else None
        for slot, buffers in zip(call.patterns, call.index_buffers(operands), strict=True)
    )
    plan = make_plan(call, list(map(jax.typeof, operands)), CallFacts(index_facts, ()))

    def about(topic: Topic) -> list[str]:
        return [f"  - {text}" for text in remarks.texts_on(topic, plan.program.jaxpr)]

    sparse = [
        f"  - {arguments.name(leaf)}: {slot.storage.container} {slot.storage.format} "
        f"{arguments.avals[leaf].dtype}{list(slot.storage.shape)}, "
        f"{arguments.avals[leaf].size:,} stored"
        for leaf, slot in zip(traced.sparse_leaves, call.patterns, strict=True)
    ]
    sketches = {each.name: each.sketch for each in REWRITES}
    fired = {f"  - {name} ({sketches[name]}), for {site}": None for name, site in plan.rewrites}
    lines = [name, *_section("Sparse arguments", sparse), *_section("Rewrites", list(fired))]
    orders = [_order(each) for each in plan.orders if each.is_taken]
    lines += _section("Orders", orders) if orders else []
    listed = [line for n, params in enumerate(plan.kernels, 1) for line in _kernel(n, params)]
    lines += [_PORTABLE] if call.target.is_portable else _section("Kernels", listed)
    lines += _section("Conversions", about(Topic.CONVERSION))
    lines += _section("Made dense", [f"  - {x.refusal or x.text}" for x in plan.dense_arrays])
    notes = about(Topic.NOTE) + [f"  - {text}" for text in (*plan.obstacles, plan.excess) if text]
    return Report("\n".join(lines + (_section("Note", notes) if notes else [])))
