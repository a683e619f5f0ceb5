"""Rules for sorting, `top_k` and cumulative sums. Gaps count as any other elements do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from jax import lax

from ..algebra import open_lines
from ..costs import thresholds
from ..kernels.monoid import MONOIDS
from ..products import contraction
from ..reductions import sorting
from ..reductions.lines import ReadInPlaces
from ..reductions.prefixes import Cumulative
from ..state import Array, indices
from ..values import Value, layers, maps, rearrange, wide
from ..values.broadcasts import Iota
from .table import Family, Step, rule

_CUMULATIVE = {f"cum{x}": MONOIDS[f"reduce_{x}"] for x in ("sum", "prod", "max", "min")}


def _has_lines(values: Sequence[Value], axis: int) -> bool:
    """Tell whether each line along the axis has one fill, and the lines are not too many."""
    bound = sum(value.support.bound for value in values if value.support)
    lines = values[0].size // values[0].shape[axis]
    has_one_fill = all(axis not in x.fill.varies and x.dtype.kind != "c" for x in values)
    is_sparse = any(value.is_sparse for value in values)
    return is_sparse and has_one_fill and lines <= indices.affordable_span(bound)


@rule(Family.ORDER, "sort")
def _sort(step: Step, *operands: Value) -> list[Value] | None:
    axis, count = step.params["dimension"], step.params["num_keys"]
    whole = step.lazily_dense(operands)
    if not _has_lines(operands[:count], axis):
        return None
    length = operands[0].shape[axis]
    return sorting.sort(
        operands, axis, count, sorting.sort_order, lambda n: whole[n].dense(), length
    )


@rule(Family.ORDER, "top_k", "approx_top_k")
def _top_k(step: Step, operand: Value) -> list[Value] | None:
    axis = step.params.get("reduction_dimension", step.params.get("axis", -1)) % operand.ndim
    found = step.in_blocks(operand, [axis], thresholds.LEAST_RANKED_IN_BLOCKS)
    found = found or _largest(step, operand, axis)
    return found or (_top_scores(step, operand, axis) if step.name == "top_k" else None)


def _largest(step: Step, operand: Value, axis: int) -> list[Value] | None:
    params = step.params
    if not _has_lines([operand], axis):
        return None

    def key(x: Array) -> Array:
        return ~sorting.total_order(x) if params.get("is_max_k", True) else sorting.total_order(x)

    def first(value: Value) -> Value:
        build = functools.partial(value.corner, step.aval.shape, unique=True, ordered=True)
        places = rearrange.slice_along(value, axis, 0, step.aval.shape[axis])
        return ReadInPlaces(places, [value], build=build, sample=places.at)

    operands = [operand, Iota(operand.shape, step.avals[1].dtype, axis)]
    return list(map(first, sorting.sort(operands, axis, 1, key, None, step.aval.shape[axis])))


def _top_scores(step: Step, scores: Value, axis: int) -> list[Value] | None:
    """Take the top k of scores to which a mask was added."""
    count = step.aval.shape[axis]

    def sparsely(value: Value) -> tuple[Value, list[Value]]:
        results = _largest(step, value, axis) or step.run_dense([value])
        return rearrange.slice_along(results[0], axis, count - 1, 1), results

    return open_lines.by_extremes(scores, axis, step.avals, sparsely, lambda x: lax.top_k(x, count))


@rule(Family.ORDER, *_CUMULATIVE)
def _cumulative(step: Step, operand: Value) -> Value | None:
    monoid, axis = _CUMULATIVE[step.name], step.params["axis"]
    if isinstance(operand, wide.WideCounts):
        bound = functools.partial(step.equation.primitive.bind, **step.params)
        return wide.computed(bound, [operand], operand.dtype)
    order = slice(None, None, -1 if step.params["reverse"] else 1)
    if layers.are_better(operand, axis):
        combine = functools.partial(maps.binary, monoid.combine)
        totals = list(itertools.accumulate(layers.along(operand, axis)[order], combine))
        return contraction.as_product(rearrange.concatenate(totals[order], axis))
    if not _has_lines([operand], axis):
        return None
    build = step.builder([operand])
    if not step.params["reverse"]:
        return Cumulative(monoid, operand, axis, build)
    backwards = rearrange.reverse(operand, [axis])
    prefixes = Cumulative(monoid, backwards, axis, lambda: lax.rev(build(), [axis]))
    return rearrange.reverse(prefixes, [axis])
