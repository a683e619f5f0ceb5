"""Rewrites of a sum over some axes, in the order in which they are tried."""

from __future__ import annotations

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..kernels import families
from ..kernels.monoid import SUM
from ..patterns import Pattern
from ..products.contraction import Sum, contract, total
from ..products.product import axes_of
from ..reductions import gaps, monoids
from ..reductions.gaps import Factor
from ..state import Array, branch, indices
from ..state.rewriting import rewrite
from ..values import Constant, Factors, Lazy, Sparse, Value, maps, terms
from . import fills
from .factoring import factors_of, has_few_entries, virtual_factors


@rewrite(
    "sum-over-factors", Sum, "(U @ V).sum(1) -> U @ V.sum(1)",
    legal="All have one dtype. The terms are regrouped, so the rounding may change.",
    pays="The product is far larger than its factors, and does not exist yet.",
)  # fmt: skip
def _sum_over_factors(operation: Sum) -> Value | None:
    value = operation.value
    if (factors := virtual_factors(value)) is None:
        return None
    kept = indices.pick(factors.labels, indices.others(value.ndim, operation.axes))
    return contract(factors.but(labels=kept), value.dtype)


@rewrite(
    "sum-masked-softmax", Sum, "(S * D).sum(1) -> a sum at the entries of S, plus the fill's",
    legal="Always: where a check at run time finds the fill not zero, the gaps are summed exactly.",
    pays="S is the softmax of masked scores, as in attention's gradient, and has few entries.",
)  # fmt: skip
def _sum_masked_softmax(operation: Sum) -> Value | None:
    value, axes = operation.value, operation.axes
    if not isinstance(value, maps.Map) or value.op.name not in ("mul", "neg") or value.is_built:
        return None
    if value.op.name == "neg":  # as in the softmax's own rule for its gradient
        inner = _sum_masked_softmax(Sum(value.operands[0], axes))
        return inner and value.on([inner])
    is_wide = value.dtype in (np.float32, np.float64)
    if not has_few_entries(value) or not is_wide or value.fill.varies.isdisjoint(axes):
        return None
    other, weights = sorted(value.operands, key=lambda x: x.is_sparse)
    if other.is_sparse or not weights.is_sparse or not fills.is_masked_out(weights.fill):
        return None
    if not weights.fill.varies < weights.varies:
        return None
    with contextlib.suppress(terms.Unsuitable):
        weights = terms.narrowed(weights, indices.others(value.ndim, weights.varies))
    if not value.fill.is_broadcast and factors_of(value.fill) is None:
        return None
    own, kept = tuple(range(value.ndim)), indices.others(value.ndim, axes)

    def over_gaps() -> Array:
        every = fills.factors_of_fill(value.fill, own, value.ndim)
        along_sum = Factor(Constant(1, indices.pick(value.shape, axes), value.dtype), tuple(axes))
        shape = indices.pick(value.shape, kept)
        return gaps.sum_over_gaps(weights.stored().pattern, own, [*every, along_sum], kept, shape)

    return fills.linear_in(weights, lambda x: total(maps.multiply(x, other), axes), over_gaps)


@rewrite(
    "sum-of-squares", Sum, "((X - U @ V.T) ** 2).sum() -> at the entries, and by Gram matrices",
    legal="The entries' share is subtracted in float64. Where that is the program's own dtype and "
    "the terms may cancel, the gaps are summed.",
    pays="The matrix is large, and has few entries.",
)  # fmt: skip
def _sum_of_squares(operation: Sum) -> Value | None:
    value, axes = operation.value, operation.axes
    if not isinstance(value, maps.Map) or value.ndim != 2 or value.dtype.kind != "f":
        return None
    name, base = value.op.name, value.operands[0]
    is_square = name == "square" or (name == "mul" and base is value.operands[1])
    if not is_square and (name != "integer_pow" or dict(value.op.params)["y"] != 2):
        return None
    if value.support is None or (value.fits and not has_few_entries(value)):
        return None
    if base.fill.is_broadcast or virtual_factors(base.fill) is None:
        return None
    row = 1 - axes[-1]
    factors = sorted(fills.factors_of_fill(base.fill, (0, 1), 2), key=lambda x: row not in x.labels)
    if [{0, 1}.intersection(x.labels) for x in factors] != [{row}, {1 - row}]:
        return None

    def build() -> Array:
        stored = value.stored()
        entries = monoids.sum_over(Sparse(stored, value.sources), [1 - row]).dense()
        return entries + _squares_in_gaps(stored.pattern, row, factors).astype(value.dtype)

    lines = Lazy([value.shape[row]], value.dtype, [value], build=build)
    return total(lines, [0] if len(axes) == 2 else [])


def _squares_in_gaps(pattern: Pattern, row: int, factors: list[Factor]) -> Array:
    """Of a product of two matrices, in each line of the pattern."""
    shared = sorted(set(factors[0].labels) - {0, 1})
    u, v = (
        x.value.dense().transpose(axes_of(x.labels, [own, *shared])).reshape(pattern.shape[own], -1)
        for x, own in zip(factors, (row, 1 - row), strict=True)
    )
    matrix, is_widened = pattern.matrix([row], [1 - row]), u.dtype != np.float64
    with jax.enable_x64(True):
        u, v = u.astype(np.float64), v.astype(np.float64)
        whole = (u @ (v.T @ v) * u).sum(1)
        squares = families.masked_product(matrix, u, v, None) ** 2
        rest = jnp.maximum(whole - families.reduce_rows(SUM, matrix, squares), 0)
        if is_widened:
            return rest.astype(np.float32)

    @branch
    def exactly() -> Array:
        again = [Factor(x, tuple(n if n < 2 else -n for n in labels)) for x, labels in factors]
        return gaps.sum_over_gaps(pattern, (0, 1), factors + again, (row,), [len(u)])

    return lax.cond((thresholds.MOST_HIDDEN * rest >= whole).all(), lambda: rest, exactly)


@rewrite(
    "sum-fill-apart", Sum, "S.sum(1) -> (S - fill).sum(1) + fill.sum(1)",
    legal="Always: where a check at run time finds that terms may cancel, the gaps are summed.",
    pays="S is too large to build, and its fill is a broadcast or a product.",
)  # fmt: skip
def _sum_fill_apart(operation: Sum) -> Value | None:
    value, axes = operation.value, operation.axes
    is_needed = not value.fits and value.dtype != bool and value.fill.varies & set(axes)
    if not (value.is_sparse and is_needed and fills.has_a_cheap_fill(value)):
        return None
    value = maps.convert(value, indices.arithmetic_dtype(value.dtype))
    # In steps, of which the first leaves a dense array.
    first = [n for n in axes if n not in value.fill.varies and value.shape[n] > 1]
    if first:
        partial = monoids.sum_over(value, first)
    else:
        is_product = not value.fill.is_broadcast
        first = [max(axes, key=value.shape.__getitem__)] if is_product else list(axes)
        one, own = Constant(1, (), value.dtype), tuple(range(value.ndim))
        factors = Factors(value, own, one, (), indices.others(value.ndim, first))
        partial = fills.apart(factors, lambda part: total(part, first))
    kept = indices.others(value.ndim, first)
    rest = [kept.index(n) for n in axes if n in kept]
    return maps.convert(total(partial, rest), operation.value.dtype)
