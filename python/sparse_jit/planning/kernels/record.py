"""The one kind of kernel: a reduction of a scalar expression over labelled operands.

`reduce` describes one as a `Kernel`, which goes to the sparsifier or to the portable lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparse_jit_passes.support.attributes import Result

from ...backend import targets
from ...backend.custom_call import call_kernel
from ...backend.kernel import Kernel
from ..costs import thresholds
from ..state import Array, planner
from . import portable
from .arguments import Argument
from .monoid import SUM, Monoid

# The dtypes of the buffers of each result that is not just values. None means the operands' dtype.
_DTYPES: dict[Result, list[Any]] = {
    Result.COUNT: [np.int32],
    Result.FILL: [np.int32],
    Result.PLACES: [np.int32, np.int32, np.int32],
    Result.ENTRIES: [np.int32, None],
}


def reduce(
    labels: str,
    arguments: Sequence[Argument],
    shape: Sequence[int],
    work: float,
    *,
    monoid: Monoid = SUM,
    given: Sequence[Array] = (),
    reason: str = "it is reduced or merged row by row",
    **fields: Any,
) -> Any:
    """Emit a kernel, and return its result's buffer, or a list if there are several.

    `labels` are as for `einsum`, with letters from `LOOPS`. Each buffer of the result has the given
    `shape`. `work` is an estimate in cycles. `given` is what is known of a sparse result's pattern.
    Other `fields` are passed to `Kernel`.
    """
    operands = tuple(argument.operand for argument in arguments)
    kernel = Kernel(labels, operands, monoid.name, **fields)
    if targets.current().is_portable:
        return portable.lowered(kernel, arguments, given)
    buffers = [*(buffer for argument in arguments for buffer in argument.buffers), *given]
    dtypes = _DTYPES.get(kernel.result, [None])
    results = [(tuple(shape), dtype or operands[0].dtype) for dtype in dtypes]
    threads, where = max(int(work // thresholds.WORK_PER_THREAD), 1), str(planner().site)
    arrays = call_kernel(kernel, buffers, results, threads=threads, where=where, reason=reason)
    return arrays if arrays[1:] else arrays[0]
