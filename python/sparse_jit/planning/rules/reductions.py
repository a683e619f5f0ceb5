"""Reductions over any axes."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax import lax

from ...errors import ArgumentError
from .. import tiling
from ..algebra import open_lines
from ..costs import thresholds
from ..kernels.monoid import MAX, MONOIDS, SUM
from ..patterns import Axes
from ..products import contraction
from ..reductions import monoids, sorting
from ..state import Array, indices
from ..values import Constant, Value, layers, maps, rearrange
from ..values.broadcasts import broadcast_to
from .table import Family, Step, rule


@rule(Family.REDUCTIONS, *MONOIDS)
def _reduce(step: Step, operand: Value) -> Value | None:
    monoid, axes = MONOIDS[step.name], tuple(step.params["axes"])
    if not axes:
        return operand
    # Such a reduction arises as the transpose of `keepdims`.
    if step.aval.size == operand.size and not operand.support:
        return rearrange.reshape(operand, step.aval.shape)
    if in_tiles := tiling.reduced(monoid, operand, axes):
        return in_tiles
    operand = sorting.before_sorting(operand, axes) if operand.prefers_sampling else operand
    if len(axes) == 1 and not operand.has_zero_fill and layers.are_better(operand, axes[0]):
        combine = functools.partial(maps.binary, monoid.combine)
        total = functools.reduce(combine, layers.along(operand, axes[0]))
        return contraction.as_product(rearrange.reshape(total, step.aval.shape))
    if monoid is SUM and (operand.is_sparse or not operand.fits):
        return contraction.total(operand, axes, unless_rewritten=lambda: _in_blocks(step, operand))
    has_no_order = operand.dtype.kind == "c" and step.name in ("reduce_max", "reduce_min")
    if not has_no_order and monoids.can_reduce(operand, axes):
        return _in_blocks(step, operand) or monoids.reduce(monoid, operand, axes)
    if monoid is MAX and not has_no_order and (result := _largest_score(operand, axes)):
        return result
    is_lazy_matrix = not operand.is_buffer and operand.is_large and len(step.aval.shape) > 1
    is_table = operand.size >= thresholds.LEAST_TABLE and operand.fits and not operand.support
    is_of_rows = is_table and 0 not in axes  # Only a few of the rows may be read.
    return monoids.lazily(monoid, operand, axes) if is_lazy_matrix or is_of_rows else None


def _in_blocks(step: Step, operand: Value) -> Value | None:
    found = step.in_blocks(operand, step.params["axes"], thresholds.LEAST_REDUCED_IN_BLOCKS)
    return found[0] if found else None


def _largest_score(scores: Value, axes: Axes) -> Value | None:
    """Take the maximum of scores to which a mask was added."""
    last, shape = max(axes), indices.pick(scores.shape, indices.others(scores.ndim, [max(axes)]))

    def sparsely(value: Value) -> tuple[Value, list[Value]]:
        return (largest := monoids.reduce(MAX, value, (last,))), [largest]

    types = [jax.ShapeDtypeStruct(shape, scores.dtype)]
    found = open_lines.by_extremes(scores, last, types, sparsely, lambda lines: [lines.max(1)])
    rest = tuple(axis for axis in axes if axis != last)
    if found is None:
        return None
    return monoids.lazily(MAX, found[0], rest) if rest else found[0]


@rule(Family.REDUCTIONS, "argmax", "argmin")
def _arg_extreme(step: Step, operand: Value) -> Value | list[Value] | None:
    axes = step.params["axes"]
    if operand.shape[axes[0]] - 1 > np.iinfo(step.aval.dtype).max:
        raise ArgumentError(
            f"{step.site.call} looks at {operand.shape[axes[0]]:,} positions, which "
            f"{step.aval.dtype} cannot number. Set jax_enable_x64, or take it along one axis."
        )
    if operand.dtype.kind != "c" and layers.are_better(operand, axes[0]):
        return _among_layers(step, layers.along(operand, axes[0]))
    if operand.dtype.kind != "c" and monoids.can_reduce(operand, axes):
        found = _in_blocks(step, operand)
        return found or monoids.arg_extreme(
            operand, axes[0], step.name == "argmax", step.aval.dtype
        )

    def sparsely(value: Value) -> tuple[Value, list[Value]]:
        place = monoids.arg_extreme(value, axes[0], True, step.aval.dtype)
        return monoids.reduce(MAX, value, tuple(axes)), [place]

    def densely(lines: Array) -> list[Array]:
        return [lax.argmax(lines, 1, step.aval.dtype)]

    if step.name == "argmin":
        return None
    return open_lines.by_extremes(operand, axes[0], step.avals, sparsely, densely)


def _among_layers(step: Step, candidates: list[Value]) -> Value:
    best, place = candidates[0], Constant(0, (), step.aval.dtype)
    found: Value = broadcast_to(place, best.shape)
    for n, candidate in enumerate(candidates[1:], 1):
        # The first of equals wins, and so does a NaN, which fails every comparison.
        stays = maps.binary(lax.ge if step.name == "argmax" else lax.le, best, candidate)
        stays = maps.add(stays, maps.binary(lax.ne, best, best))
        found = maps.where(stays, found, Constant(n, (), found.dtype))
        best = maps.where(stays, best, candidate)
    return contraction.as_product(rearrange.reshape(found, step.aval.shape))


@rule(Family.REDUCTIONS, "reduce")
def _reduce_with(step: Step, operand: Value, *others: Value) -> Value | None:
    """Handle `lax.reduce` if its function is one operation that has a built-in reduction."""
    body, axes = step.params["jaxpr"].jaxpr, tuple(step.params["dimensions"])
    names = [each.primitive.name for each in body.eqns if each.invars == body.invars]
    name = {"add": "sum", "mul": "prod"}.get(names[0], names[0]) if names else ""
    monoid = MONOIDS.get(f"reduce_{name}") if len(body.eqns) == len(others) == 1 else None
    if monoid is None or operand.dtype.kind == "c" or not monoids.can_reduce(operand, axes):
        return None
    return maps.binary(monoid.combine, monoids.reduce(monoid, operand, axes), others[0])
