"""Rewrites of a sum over some axes, in the order in which they are tried."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from ..algebra import bounds, fills, open_lines, polynomials
from ..algebra.regrouping import regrouped
from ..algebra.structure import as_outer_product
from ..products.contraction import as_product, contract, total
from ..products.product import Sum, axes_of
from ..state import indices
from ..state.rewriting import rewrite
from ..values import Factor, Factors, Value, broadcast, maps, terms
from ..values.kinds import deferred
from ..values.rearrange import Renamed


@rewrite(
    "sum-over-factors", Sum, "(U @ V).sum(1) -> U @ V.sum(1), or a cheaper order",
    legal="All have one dtype. The terms are regrouped, so the rounding may change.",
    pays="The estimate of its cost is under half that of the order that was written.",
)  # fmt: skip
def _sum_over_factors(operation: Sum) -> Value | None:
    if operation.is_ordered:
        return None
    value, kept = operation.value, indices.others(operation.value.ndim, operation.axes)
    shape = indices.pick(value.shape, kept)
    is_flat = isinstance(value, Renamed) and value.renaming.is_reshape and not kept
    if is_flat and not value.fits and not value.is_sparse:
        return total(value.inputs[0], range(value.inputs[0].ndim))
    if sides := as_outer_product(value):  # This is a matmul, spelled by broadcasting.
        labels = tuple(axis for axis in kept if axis in value.varies)
        product = contract(Factors(*sides[0], *sides[1], labels), value.dtype)
        return as_product(broadcast(product, axes_of(kept, labels), shape))
    result = regrouped([Factor(value, tuple(range(value.ndim)))], kept, shape, value.dtype)
    return result and as_product(result)


@rewrite(
    "sum-fill-apart", Sum, "S.sum(1) -> (S - fill).sum(1) + fill.sum(1)",
    legal="Always: where a check at run time finds that terms may cancel, the gaps are summed.",
    pays="The fill is a polynomial in thin factors, and S has few entries or is too large.",
)  # fmt: skip
def _sum_fill_apart(operation: Sum) -> Value | None:
    value, axes, dtype = operation.value, operation.axes, operation.value.dtype
    if not value.is_sparse or dtype.kind == "b" or value.fill.varies.isdisjoint(axes):
        return None
    value = maps.convert(value, indices.arithmetic_dtype(dtype))
    if not polynomials.is_worth_taking_apart(value, is_optional=True):
        return None
    weights, weighted = _taken_apart(value)
    if (found := polynomials.of_fill(value)) is None:
        result = open_lines.linear(weights, lambda x: total(weighted(x), axes))
        result = result or open_lines.linear(value, lambda x: total(x, axes))
        if result is None:
            polynomials.note_obstacle(value)
        return result and maps.convert(result, dtype)
    # The sum is taken in two steps, of which the first leaves a dense array.
    first = [n for n in axes if n not in value.fill.varies and value.shape[n] > 1]
    if first and weights is value:
        partial = total(value, first, is_ordered=True)
    else:
        is_whole = value.fill.is_broadcast or weights is not value
        first = list(axes) if is_whole else [max(axes, key=value.shape.__getitem__)]
        kept = indices.others(value.ndim, first)
        linear = fills.Linear(
            weights, tuple(range(value.ndim)), value.shape, None, kept,
            indices.pick(value.shape, kept), lambda x: total(weighted(x), first, is_ordered=True),
            found,
        )  # fmt: skip
        partial = deferred(linear.shape, value.dtype, [value], linear.result)
    rest = axes_of(indices.others(value.ndim, first), [n for n in axes if n not in first])
    return maps.convert(total(partial, rest), dtype)


def _taken_apart(value: Value) -> tuple[Value, Callable[[Value], Value]]:
    """Return a masked softmax and a linear function that makes `value` from it.

    If there is no such softmax, return `value` and the identity. The softmax's other factor may
    have a vector for each entry, which then need not be listed.
    """
    name, operands = (value.op.name, value.operands) if isinstance(value, maps.Map) else ("", [])
    if name == "neg" and (inner := _taken_apart(operands[0]))[0] is not operands[0]:
        return inner[0], lambda x: maps.negative(inner[1](x))
    if name == "mul":
        other, weights = sorted(operands, key=lambda x: x.is_sparse)
        if not other.is_sparse and bounds.is_masked_out(weights.fill):
            with contextlib.suppress(terms.Unsuitable):
                weights = terms.narrowed(weights, indices.others(value.ndim, weights.varies))
            return weights, functools.partial(maps.multiply, other)
    return value, lambda x: x
