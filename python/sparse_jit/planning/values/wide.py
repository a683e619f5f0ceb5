"""Counts of more positions than int32 can number, without `jax_enable_x64`.

`jnp.nonzero` counts up to each entry, and divides that count into coordinates. The dense program
could not run at such a size. Here the count has 64 bits until it is read, so the coordinates hold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..state import Array, planner
from .kinds import Dense, Lazy
from .value import Value


class WideCounts(Lazy):
    def __init__(self, counts: Array, dtype: Any, total: int) -> None:
        super().__init__(counts.shape, dtype, [], build=lambda: counts.astype(dtype))
        self.counts, self.total = counts, total


def computed(function: Callable[..., Array], operands: Sequence[Value], dtype: Any) -> Value:
    """Apply `function`, widening to 64 bits each operand that has the counts' dtype."""
    first = next(x for x in operands if isinstance(x, WideCounts))
    arrays = [x.counts if isinstance(x, WideCounts) else x.dense() for x in operands]
    with jax.enable_x64(True), planner().within():
        wide = (x.astype(np.int64) if x.dtype == first.dtype else x for x in arrays)
        result = function(*wide)
    return WideCounts(result, dtype, first.total) if dtype == first.dtype else Dense(result)
