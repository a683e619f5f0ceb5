"""Recognising a stage that leaves XLA nothing to compute: one kernel, and views of buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from ..backend.custom_call import MOST_BUFFERS, kernel_p
from ..planning.dataflow import keeps_every_byte, keeps_order
from ..planning.notes import note_p
from ..planning.staging import Stage


@dataclasses.dataclass(frozen=True)
class LoneKernel:
    """Its buffers are numbered: first the stage's inputs, and then the stage's results."""

    parameters: dict[str, Any]
    avals: list[Any]
    input_count: int
    buffers: list[int]  # of the kernel
    copies: list[tuple[int, int]]  # inputs that are results too

    @property
    def can_copy(self) -> bool:
        return bool(self.copies) and len(self.buffers) + 2 * len(self.copies) <= MOST_BUFFERS

    def with_copies(self, inputs: Sequence[Any]) -> list[Any]:
        """The stage's results. The kernel's tasks make the copies: XLA's would wait for a core."""
        sources, targets = zip(*self.copies, strict=True)
        operands = [inputs[n] for n in (*self.buffers, *sources) if n < self.input_count]
        made = [n for n in (*self.buffers, *targets) if n >= self.input_count]
        results = tuple((self.avals[n].shape, self.avals[n].dtype) for n in made)
        parameters = self.parameters | {"results": results, "copies": len(self.copies)}
        arrays = kernel_p.bind(*operands, **parameters)
        return [arrays[made.index(n)] for n in sorted(made)]


def lone_kernel(stage: Stage) -> LoneKernel | None:
    sources = _sources(stage)
    kernels = [equation for equation in stage.equations if equation.primitive is kernel_p]
    if sources is None or len(kernels) != 1:
        return None
    (kernel,) = kernels
    operands, results = (
        [None if isinstance(x, Literal) else sources.get(x) for x in atoms]
        for atoms in (kernel.invars, stage.outputs)
    )
    everything = [*stage.inputs, *results]
    if None in operands + results or any(results.count(x) != 1 for x in kernel.outvars):
        return None
    if not all(x.aval.size and not x.aval.weak_type for x in stage.outputs):
        return None
    copies = [
        (stage.inputs.index(x), n)
        for n, x in enumerate(results, len(stage.inputs))
        if x in stage.inputs
    ]
    buffers = [everything.index(x) for x in (*operands, *kernel.outvars)]
    avals = [x.aval for x in (*stage.inputs, *stage.outputs)]
    return LoneKernel(kernel.params, avals, len(stage.inputs), buffers, copies)


def _sources(stage: Stage) -> dict[Any, Any] | None:
    """The input or kernel result whose bytes a variable has. None if something is computed."""
    sources = {x: x for x in stage.inputs}
    transposed: dict[Any, tuple[Any, list[int]]] = {}
    for equation in stage.equations:
        if equation.primitive is kernel_p:
            sources |= {x: x for x in equation.outvars}
            continue
        if len(equation.outvars) != 1 or not equation.invars or equation.effects:
            return None
        operand, result = equation.invars[0], equation.outvars[0]
        if isinstance(operand, Literal):
            return None
        if equation.primitive.name == "transpose":
            before = transposed.get(operand, (operand, list(range(operand.aval.ndim))))
            operand, order = before[0], [before[1][n] for n in equation.params["permutation"]]
            transposed[result] = operand, order
            if not keeps_order(operand.aval.shape, order):
                continue
        elif equation.primitive is not note_p and not keeps_every_byte(equation):
            return None
        if operand in sources:
            sources.setdefault(result, sources[operand])
    return sources
