"""A look at concrete index buffers, which spares a plan the checks and sorts that they pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from sparse_jit_passes.formats import RUN_LENGTH

from .. import runtime
from . import indices
from .signature import Storage

WORTH_CONVERTING = 2048  # entries; fewer take less time than the call does
LEAST_FILL = 3  # with fewer entries in a run, loading its padding costs more than a gather


@dataclasses.dataclass(frozen=True)
class Runs:
    """How well runs cover a matrix. Roughly, so that like patterns share a plan."""

    diagonal: bool
    fill: int  # entries in a run, on average and at least


@dataclasses.dataclass(frozen=True)
class Survey:
    canonical: bool = False  # in range, sorted and free of duplicates, any padding last
    full: bool = False  # and there is no padding
    lasting: bool = True  # the conversions of these buffers will be kept
    runs: tuple[Runs | None, Runs | None] = (None, None)  # as it is stored, and transposed


def survey(storage: Storage, buffers: Sequence[Any], *, lasting: bool = True) -> Survey:
    is_plain = storage.format in ("coo", "csr", "csc", "bsr") and not storage.n_batch
    if not is_plain or not storage.sparse_shape or not math.prod(storage.sparse_shape):
        return Survey(lasting=lasting)
    extents = storage.sparse_shape[:: -1 if storage.format == "csc" else 1]
    arrays = list(map(indices.on_host, buffers))
    count, nse = runtime.count_if_canonical(arrays, extents), storage.nse(buffers)
    found = Survey(count >= 0, count == nse, lasting)
    is_matrix = len(extents) == 2 and not storage.entry_shape
    if not lasting or not is_matrix or count < max(WORTH_CONVERTING, sum(extents) // 2):
        return found
    counts = runtime.count_runs(arrays, extents, count)
    if counts is None:
        return found
    runs = _better(nse, extents[0], *counts[:2]), _better(nse, extents[1], *counts[2:])
    return dataclasses.replace(found, runs=runs)


def _better(nse: int, height: int, along_rows: int, diagonal: int) -> Runs | None:
    # Adding a row's lanes up, or storing a strip, costs as much as two runs.
    is_diagonal = diagonal + 2 * height // RUN_LENGTH < along_rows + 2 * height
    fill = min(nse // (diagonal if is_diagonal else along_rows), RUN_LENGTH)
    return Runs(is_diagonal, fill) if fill >= LEAST_FILL else None
