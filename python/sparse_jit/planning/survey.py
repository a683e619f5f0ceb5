"""A look at concrete index buffers, which spares a plan the checks and sorts that they pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from .. import runtime
from . import indices
from .signature import Storage


@dataclasses.dataclass(frozen=True)
class Survey:
    canonical: bool = False  # in range, sorted and free of duplicates, any padding last
    full: bool = False  # and there is no padding
    lasting: bool = True  # the conversions of these buffers will be kept


def survey(storage: Storage, buffers: Sequence[Any]) -> Survey:
    is_plain = storage.format in ("coo", "csr", "csc", "bsr") and not storage.n_batch
    if not is_plain or not storage.sparse_shape or not math.prod(storage.sparse_shape):
        return Survey()
    extents = storage.sparse_shape[:: -1 if storage.format == "csc" else 1]
    count = runtime.count_if_canonical(list(map(indices.on_host, buffers)), extents)
    return Survey(count >= 0, count == storage.nse(buffers))
