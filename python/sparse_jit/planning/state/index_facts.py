"""The inspector: a look at concrete index buffers, which spares a plan its checks and sorts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from sparse_jit_passes.support.formats import Layout

from ... import runtime
from ..costs import thresholds
from ..costs.grouping import Runs
from . import indices
from .signature import Storage


@dataclasses.dataclass(frozen=True)
class IndexFacts:
    canonical: bool = False  # in range, sorted and free of duplicates, any padding last
    full: bool = False  # canonical, and without padding
    cached: bool = True  # The conversions of these buffers will be kept.
    runs: tuple[Runs | None, Runs | None] = (None, None)  # the matrix's runs, and its transpose's
    uniform: bool = False  # The buffers are the same on every device.


def inspect_indices(storage: Storage, buffers: Sequence[Any], *, cached: bool = True) -> IndexFacts:
    is_plain = storage.format in (Layout.COO, Layout.CSR, Layout.CSC, Layout.BSR)
    is_empty = not storage.extents or 0 in storage.extents
    if not is_plain or storage.n_batch or is_empty or not runtime.is_built():
        return IndexFacts(cached=cached)
    extents, arrays = storage.extents, list(map(indices.on_host, buffers))
    count, nse = runtime.count_if_canonical(arrays, extents), storage.nse(buffers)
    found = IndexFacts(count >= 0, count == nse, cached)
    is_matrix = len(extents) == 2 and not storage.entry_shape
    if not cached or not is_matrix or count < max(thresholds.LEAST_CONVERTED, sum(extents) // 2):
        return found
    if (counts := runtime.count_runs(arrays, extents, count)) is None:
        return found
    runs = Runs.better(nse, extents[0], *counts[:2]), Runs.better(nse, extents[1], *counts[2:])
    return dataclasses.replace(found, runs=runs)
