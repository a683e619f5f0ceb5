"""Values that are known while compiling: those made of coordinates and of constants."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import settings
from ..state import planner
from .broadcasts import Broadcast, Iota
from .kinds import Dense
from .maps import Map
from .value import Value


def line(value: Value) -> np.ndarray[Any, Any] | None:
    """Return the elements along the one axis that `value` varies along, or None if unknown.

    A value that varies along no axis gives one element.
    """
    is_line = len(value.varies) <= 1
    return planner().memo.once(("known", value), lambda: _evaluated(value)) if is_line else None


def _evaluated(value: Value) -> np.ndarray[Any, Any] | None:
    if (constant := value.constant()) is not None:
        return np.reshape(constant, 1)
    if isinstance(value, Iota):
        return (np.arange(value.shape[value.axis]) + value.offset).astype(value.dtype)
    if isinstance(value, Broadcast):
        return line(value.operand)
    if isinstance(value, Dense) and value.known is not None:
        return np.asarray(value.known, value.dtype).reshape(-1)
    if not isinstance(value, Map):
        return None
    operands = [found for found in map(line, value.operands) if found is not None]
    if len(operands) < len(value.operands):
        return None
    with settings.eagerly():
        return np.asarray(value.op(*np.broadcast_arrays(*operands)))


def is_iota(value: Value, axis: int) -> bool:
    found = line(value) if value.varies <= {axis} else None
    return found is not None and np.array_equal(found, np.arange(value.shape[axis]))
