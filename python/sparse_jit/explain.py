"""`.explain()`: a plan in words."""

from __future__ import annotations

import os
from typing import Any

import jax

from .arguments import Arguments
from .backend.kernel import Operand
from .planning import notes
from .planning.plan import Knowledge, make_plan
from .planning.survey import survey
from .tracing import Traced


class Report(str):
    """Text that shows as such in a notebook or a shell."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


_LANES = {"groups": "rows", "bands": "rows", "runs": "rows of runs", "diagonals": "strips of runs"}


def _operand(operand: Operand) -> str:
    if operand.format is not None and operand.format.has_groups:
        lanes = f"{operand.shape[3]} {_LANES[operand.format.name]}"
        return f"groups of {lanes}, {operand.dtype}[...,{operand.shape[4]}]"
    if operand.format is not None and operand.format.name == "strips":
        return (
            f"dense in strips of {operand.shape[2]} rows, {operand.dtype}[...,{operand.shape[1]}]"
        )
    return f"{operand.format or 'dense'} {notes.type_text(operand)}"


def _kernel(number: int, params: dict[str, Any]) -> list[str]:
    kernel = params["kernel"]
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return [
        f"  {number}. {params['where']}",
        f"     formats: {', '.join(map(_operand, kernel.operands))} -> {kernel.result}",
        f"     loop order: {f'{kernel.panels} panels, ' * (kernel.panels > 1)}{kernel.loops}",
        f"     vector width: {kernel.width or 1}{', packed tiles' * kernel.pack}"
        f"{', stored past the caches' * kernel.bypass}; threads: {min(params['threads'], cores)}",
    ]


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *lines] if lines else [f"{title}: none"]


def report(name: str, arguments: Arguments, traced: Traced | None) -> Report:
    """Of the plan for a direct call. An array that is too large is marked, not raised."""
    if traced is None:
        return Report(f"{name}: nothing is sparse, so this is jax.jit")
    call, operands = traced.call, [*traced.closure, *arguments.operands]
    surveys = tuple(
        survey(slot.storage, own)
        if all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in own)
        else None
        for slot, own in zip(call.patterns, call.index_buffers(operands), strict=True)
    )
    plan = make_plan(call, list(map(jax.typeof, operands)), Knowledge(surveys, ()))
    kernels, found = plan.kernels, notes.notes_in(plan.program.jaxpr)

    def of_kind(kind: str) -> list[str]:
        texts = (note.text for note in found if note.kind == kind)
        return [f"  - {text}" for text in dict.fromkeys(texts)]

    sparse = [
        f"  - {arguments.name(leaf)}: {slot.storage.container} {slot.storage.format} "
        f"{arguments.avals[leaf].dtype}{list(slot.storage.shape)}, "
        f"{arguments.avals[leaf].size:,} stored"
        for leaf, slot in zip(traced.sparse_leaves, call.patterns, strict=True)
    ]
    lines = [name, *_section("Sparse arguments", sparse)]
    lines += _section(
        "Kernels", [line for n, params in enumerate(kernels, 1) for line in _kernel(n, params)]
    )
    lines += _section("Conversions", of_kind("conversion"))
    lines += _section("Made dense", [f"  - {x.refusal or x.text}" for x in plan.dense_arrays])
    remarks = of_kind("remark")
    return Report("\n".join(lines + (_section("Note", remarks) if remarks else [])))
