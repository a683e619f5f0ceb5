"""A value as its layers along a short axis, such as the stack of conditions in `jnp.select`.

An operation along that axis is then elementwise, and so keeps the entries of the other axes.
"""

from __future__ import annotations

from ..costs import thresholds
from ..state import indices, planner
from . import maps, rearrange
from .broadcasts import Broadcast, broadcast
from .kinds import View
from .value import Value


def are_better(value: Value, axis: int) -> bool:
    """Tell whether `value` has few layers along `axis`, and each is too large to be dense."""
    if not value.is_sparse or value.shape[axis] > thresholds.SHORT_AXIS:
        return False
    size = value.size // value.shape[axis]
    is_large = size * value.dtype.itemsize > planner().max_dense_bytes
    return is_large or size > indices.affordable_span(value.sparsity.bound)


def along(value: Value, axis: int) -> list[Value]:
    """Split `value` into layers, each of which keeps `axis` with length one.

    Sparse layers keep their patterns and constant fills.
    """
    key = "layers", value, axis, planner().scope
    return planner().memo.once(key, lambda: _split(value, axis))


def _split(value: Value, axis: int) -> list[Value]:
    if value.shape[axis] == 1:
        return [value]
    if isinstance(value, View):
        return along(value.inner, axis)
    length, shape = value.shape[axis], indices.replaced(value.shape, axis, 1)
    if isinstance(value, rearrange.Concatenation) and value.axis == axis:
        return [layer for part in value.parts for layer in along(part, axis)]
    if isinstance(value, maps.Map):
        each = zip(*(along(operand, axis) for operand in value.operands), strict=True)
        return list(map(value.on, each))
    if isinstance(value, Broadcast):
        source = value.origins[axis]
        parts = [value.operand] * length if source is None else along(value.operand, source)
        return [broadcast(part, value.axes, shape) for part in parts]
    return [rearrange.slice_along(value, axis, n, 1) for n in range(length)]
