"""A look at concrete index buffers, which spares a plan the checks and sorts that they pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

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
    *positions, stored = map(indices.on_host, buffers)
    extents = storage.sparse_shape[:: -1 if storage.format == "csc" else 1]
    count = _in_rows(positions[0], stored, extents[1]) if positions else _in_list(stored, extents)
    return Survey(count is not None, count == len(stored))


def _is_within(coordinates: Any, extent: int) -> bool:
    return not coordinates.size or (coordinates.min() >= 0 and int(coordinates.max()) < extent)


def _in_rows(positions: Any, columns: Any, width: int) -> int | None:
    """The number of entries, if they are canonical."""
    count = int(positions[-1])
    if positions[0] != 0 or count > len(columns) or (positions[1:] < positions[:-1]).any():
        return None
    columns, is_in_order = columns[:count], np.ones(count + 1, bool)
    np.greater(columns[1:], columns[:-1], out=is_in_order[1:count])
    is_in_order[positions] = True  # a row begins afresh
    return count if is_in_order.all() and _is_within(columns, width) else None


def _in_list(index: Any, extents: Sequence[int]) -> int | None:
    """The same, of one row of coordinates for each entry."""
    axes = np.ascontiguousarray(index.T)
    count = int(np.count_nonzero(axes[0] < extents[0]))
    is_in_order: Any = False
    for own, extent in zip(axes[::-1, :count], extents[::-1], strict=True):
        if not _is_within(own, extent):
            return None
        is_in_order = (own[1:] > own[:-1]) | ((own[1:] == own[:-1]) & is_in_order)
    return count if is_in_order.all() else None
