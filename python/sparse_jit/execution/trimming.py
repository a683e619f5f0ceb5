"""Cut the padding off the results of a direct call. This runs on the host and compiles nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..planning.plan import Plan
from ..planning.state.signature import Call, Storage, split
from .padding import devices_of


def trimmed_results(
    call: Call,
    plan: Plan,
    operands: Sequence[Any],
    results: Sequence[Any],
    counts: Sequence[int | None],
) -> list[Any]:
    """Return the results' buffers, each with as many entries as the caller should see.

    A new pattern has the length that the plan counted. A result on the pattern of an argument has
    that argument's length, so `operands` are those from before any padding.
    """
    index_buffers = call.index_buffers(operands)
    trimmed: list[Any] = []
    by_output = split(results, [output.buffer_count for output in plan.outputs])
    for output, buffers, counter in zip(plan.outputs, by_output, plan.exact_counts, strict=True):
        if counter is not None and output.storage is not None:
            buffers = _trimmed(output.storage, buffers, counts[counter] or 0)
        elif output.pattern is not None and index_buffers[output.pattern]:
            storage = call.patterns[output.pattern].storage
            buffers = _trimmed(storage, buffers, storage.nse(index_buffers[output.pattern]))
        trimmed += buffers
    return trimmed


def _trimmed(storage: Storage, buffers: Sequence[Any], nse: int) -> list[Any]:
    """Cut `buffers`, which are the data followed by any index buffers, to `nse` entries."""
    batch = (slice(None),) * storage.n_batch
    lengths = [nse, *storage.index_lengths(nse)]
    views = {
        n: np.asarray(buffer)[(*batch, slice(length))]
        for n, (buffer, length) in enumerate(zip(buffers, lengths, strict=False))
        if buffer.shape[storage.n_batch] != length
    }
    if views:
        with jax.enable_x64(True):  # Without x64, a 64-bit dtype would change.
            views = jax.device_put(views, {n: devices_of(buffers[n]) for n in views})
    return [views.get(n, buffer) for n, buffer in enumerate(buffers)]
