"""Rules for indexing and `.at[]`."""

from __future__ import annotations

import functools
import math

from jax import lax

from ..algebra import reads
from ..algebra.structure import is_virtual
from ..costs import thresholds
from ..indexing import combining, counting, windows
from ..indexing.addressing import Addressing, Coordinate
from ..indexing.gather import gather
from ..indexing.scatter import scatter
from ..kernels.monoid import MAX, MIN, MONOIDS, PRODUCT
from ..products.tables import touches_few_rows
from ..state import Shape, indices, planner
from ..values import Dense, Value, broadcast, broadcasts, layers, maps, rearrange, terms, zeros
from .table import Family, Step, rule

_COMBINING = {"scatter-mul": PRODUCT, "scatter-max": MAX, "scatter-min": MIN}


def _components(vectors: Value) -> list[Value]:
    """Split index vectors along their last axis.

    Seeing through `concatenate` shows which axes each component varies along.
    """
    last = vectors.ndim - 1
    if isinstance(vectors, rearrange.Concatenation) and vectors.axis == last:
        return [component for part in vectors.parts for component in _components(part)]
    if isinstance(vectors, broadcasts.Iota) and vectors.axis != last:
        return [terms.narrowed(vectors, [last])] * vectors.shape[-1]
    if vectors.is_sparse:
        return layers.along(vectors, last)
    return [rearrange.slice_along(vectors, last, n, 1) for n in range(vectors.shape[-1])]


def _addressing(step: Step, target: Shape, vectors: Value, shape: Shape) -> Addressing:
    """Describe a gather or a scatter. `vectors` and `shape` may have an extra leading axis."""
    # Gather and scatter list the same five things, in the same order.
    window_axes, collapsed, indexed, target_batch, index_batch = step.params["dimension_numbers"]
    window_axes = [n + vectors.ndim - step.equation.invars[1].aval.ndim for n in window_axes]
    batch_axes = indices.others(len(shape), window_axes)
    windowed = indices.others(len(target), collapsed, target_batch)
    offsets = dict(zip(windowed, window_axes, strict=True))
    offsets |= {
        axis: batch_axes[index_axis]
        for axis, index_axis in zip(target_batch, index_batch, strict=True)
    }
    starts = {
        axis: broadcast(component, [*batch_axes, None], shape)
        for axis, component in zip(indexed, _components(vectors), strict=True)
    }
    coordinates = []
    for axis, extent in enumerate(target):
        size = shape[offsets[axis]] if axis in offsets else 1
        coordinates.append(Coordinate(starts.get(axis), offsets.get(axis), extent - size))
    mode, modes = step.params["mode"], lax.GatherScatterMode
    drops = mode == modes.FILL_OR_DROP if step.name == "gather" else mode != modes.CLIP
    if not drops:  # The only start that fits is zero.
        coordinates = [x if x.most else Coordinate(None, x.offset_axis) for x in coordinates]
    return Addressing(shape, target, coordinates, drops)


@rule(Family.INDEXING, "gather")
def _gather(step: Step, operand: Value, vectors: Value) -> Value | None:
    is_dense = operand.is_buffer and not operand.comes_from_sparse and not vectors.is_sparse
    if is_dense and step.aval.size <= operand.size:
        return None
    addressing = _addressing(step, operand.shape, vectors, step.aval.shape)
    axes = addressing.diagonal_axes if is_virtual(operand) else None
    if axes and (diagonal := reads.diagonal(operand, axes, step.aval.shape)):
        return diagonal
    return gather(operand, addressing, step.params["fill_value"], step.builder([operand, vectors]))


def _is_worth_a_rule(operand: Value, updates: Value) -> bool:
    is_lazy = operand.is_large and not operand.is_buffer and operand.ndim > 1
    return is_lazy or any(x.comes_from_sparse or x.is_sparse for x in (operand, updates))


@rule(Family.INDEXING, "scatter", "scatter-add", "scatter-sub", takes_empty=True)
def _scatter(step: Step, operand: Value, vectors: Value, updates: Value) -> Value | None:
    if not updates.size:
        return operand
    has_structure = vectors.is_sparse or vectors.prefers_sampling
    if step.name == "scatter-add" and has_structure and operand.size and operand.fits:
        addressing = _addressing(step, operand.shape, vectors, updates.shape)
        if not operand.is_sparse and (total := counting.added(operand, updates, addressing)):
            return total
    is_table = operand.is_zero and touches_few_rows(updates.size, operand.size, 1)
    if not operand.size or not (is_table or _is_worth_a_rule(operand, updates)):
        return None
    if step.name == "scatter" and step.params.get("update_jaxpr") is not None:
        return None  # This is `.at[].apply`.
    if vectors.ndim == 1 and operand.comes_from_sparse and not updates.comes_from_sparse:
        return _one_of_many(step, operand, vectors, updates)
    result = _updated(step, operand, vectors, updates)
    return step.dense_unless_sampled([operand, vectors, updates], result)


def _updated(step: Step, operand: Value, vectors: Value, updates: Value) -> Value:
    addressing = _addressing(step, operand.shape, vectors, updates.shape)
    updates = maps.negative(updates) if step.name == "scatter-sub" else updates
    return scatter(operand, updates, addressing, adds=step.name != "scatter")


def _one_of_many(step: Step, operand: Value, vector: Value, update: Value) -> Value:
    """Merge consecutive updates at one index each, as from a Python loop, into one scatter."""
    memo, params = planner().memo, step.params
    how = step.name, params["dimension_numbers"], params["mode"], planner().scope
    kind = *how, vector.dtype, update.shape, update.is_zero
    lists = [rearrange.reshape(x, (1, *x.shape)) for x in (vector, update)]
    if earlier := memo.get((kind, operand)):
        operand, *before = earlier
        lists = [
            zeros((x.shape[0] + 1, *y.shape[1:]), y.dtype)
            if x.is_zero and y.is_zero
            else Dense(lax.concatenate([x.dense(), y.dense()], 0))
            for x, y in zip(before, lists, strict=True)
        ]
    result = _updated(step, operand, *(lists if earlier else (vector, update)))
    memo[kind, result] = operand, *lists
    return result


@rule(Family.INDEXING, *_COMBINING)
def _combine(step: Step, operand: Value, vectors: Value, updates: Value) -> Value | None:
    monoid = _COMBINING[step.name]
    has_order = operand.dtype.kind != "c" or not monoid.is_idempotent
    if not _is_worth_a_rule(operand, updates) or operand.dtype == bool or not has_order:
        return None
    addressing = _addressing(step, operand.shape, vectors, updates.shape)
    if (landed := combining.scattered(monoid, updates, addressing)) is None:
        return None
    result = maps.binary(monoid.combine, operand, landed)
    return step.dense_unless_sampled([operand, vectors, updates], result)


def _windows(step: Step, shape: Shape) -> windows.Windows:
    params, ones = step.params, [1] * len(shape)
    return windows.Windows(
        shape, params["window_dimensions"], params["window_strides"],
        [low for low, _ in params["padding"]], params.get("base_dilation", ones),
        params.get("window_dilation", ones),
    )  # fmt: skip


def _is_worth_pooling(operand: Value) -> bool:
    is_real = operand.dtype.kind != "c" and operand.dtype != bool
    return is_real and (operand.is_sparse or not (operand.fits or operand.is_buffer))


@rule(Family.REDUCTIONS, "reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(step: Step, operand: Value) -> Value | None:
    if not _is_worth_pooling(operand):
        return None
    monoid, geometry = MONOIDS[step.name.replace("_window", "")], _windows(step, operand.shape)
    return windows.pooled(monoid, operand, geometry, step.aval.shape, step.builder([operand]))


@rule(Family.REDUCTIONS, "select_and_scatter_add")
def _unpool(step: Step, source: Value, operand: Value) -> Value | None:
    geometry = _windows(step, operand.shape)
    if not _is_worth_pooling(operand) or math.prod(geometry.sizes) > thresholds.MOST_TAPS:
        return None
    sample = functools.partial(
        windows.routed, source, operand, geometry, step.params["select_prim"]
    )
    return step.lazy([source, operand], sample=sample)


@rule(Family.INDEXING, "dynamic_update_slice")
def _update_slice(step: Step, operand: Value, update: Value, *starts: Value) -> Value | None:
    if not _is_worth_a_rule(operand, update):
        return None
    coordinates = []
    for axis, start in enumerate(starts):
        most = operand.shape[axis] - update.shape[axis]
        moving = broadcasts.broadcast_to(start, update.shape) if most else None
        coordinates.append(Coordinate(moving, axis, most))
    addressing = Addressing(update.shape, operand.shape, coordinates, drops=False)
    result = scatter(operand, update, addressing, adds=False)
    return step.dense_unless_sampled([operand, update, *starts], result)
