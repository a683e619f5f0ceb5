"""Rewriting any product of two values into the basic ones, in the cheapest order."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from . import fills, gaps, indices, maps, reductions, scaling, sparse_products, terms
from .context import planner
from .factoring import factors_of, without_repeats
from .gaps import Factor
from .indices import Array
from .masked import DenseProduct
from .pattern import Pattern
from .product import Labels, Product, axes_of
from .spread import Spread, spread
from .values import Constant, Deferred, Dense, Factors, Sparse, Value, View, zeros

_MUCH = 8  # how much smaller an intermediate must be for a change of order to pay


def contract(factors: Factors, dtype: Any, build: Callable[[], Array] | None = None) -> Value:
    """`build` is the user's own operation, for the case that it has nothing sparse about it."""
    left, left_labels = _summed_to(
        factors.left, factors.left_labels, factors.labels + factors.right_labels
    )
    right, right_labels = _summed_to(
        factors.right, factors.right_labels, factors.labels + left_labels
    )
    product = Product(left, left_labels, right, right_labels, factors.labels, dtype)
    for rewrite, side in itertools.product(_REWRITES, (product, product.swapped())):
        if (rewritten := rewrite(side)) is not None:
            return rewritten
    if not left.is_sparse and not right.is_sparse:
        return DenseProduct(product, build)
    if left.is_sparse and right.is_sparse and product.left_free + product.right_free:
        return sparse_products.sparse_times_sparse(product)
    if not product.summed or (left.is_sparse and right.is_sparse):
        return as_product(product.elementwise())
    return sparse_products.sparse_times_dense(product if left.is_sparse else product.swapped())


def as_product(value: Value) -> Value:
    """By the contract a product is dense, whatever it was rewritten to."""
    if value.support is None or not value.support.natural:
        return value
    return View(value, dataclasses.replace(value.support, natural=False))


def _summed_to(value: Value, labels: Labels, needed: Sequence[int]) -> tuple[Value, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return total(value, axes), tuple(label for label in labels if label in needed)


def total(value: Value, axes: Sequence[int]) -> Value:
    """A sum. That of a product too large to build is taken over its factors."""
    if axes and (factors := _virtual_factors(value)):
        kept = indices.pick(factors.labels, indices.others(value.ndim, axes))
        return contract(dataclasses.replace(factors, labels=kept), value.dtype)
    if (weighted := _weighted_total(value, axes)) is not None:
        return weighted
    # Only where it must be: subtracting the fill from the entries costs some precision.
    is_needed = not value.fits and value.dtype != bool and value.fill.varies & set(axes)
    if value.is_sparse and is_needed and _has_a_cheap_fill(value):
        wide = maps.convert(value, indices.arithmetic_dtype(value.dtype))
        return maps.convert(_total_with_fill(wide, axes), value.dtype)
    return reductions.sum_over(value, axes)


def _total_with_fill(value: Value, axes: Sequence[int]) -> Value:
    """In steps, of which the first leaves a dense array."""
    first = [n for n in axes if n not in value.fill.varies and value.shape[n] > 1]
    if first:
        partial = reductions.sum_over(value, first)
    else:
        is_product = not fills.is_broadcast(value.fill)
        first = [max(axes, key=value.shape.__getitem__)] if is_product else list(axes)
        one, own = Constant(1, (), value.dtype), tuple(range(value.ndim))
        factors = Factors(value, own, one, (), indices.others(value.ndim, first))
        partial = _fill_apart(factors, lambda part: total(part, first))
    kept = indices.others(value.ndim, first)
    return total(partial, [kept.index(n) for n in axes if n in kept])


def _fill_apart(factors: Factors, function: Callable[[Value], Value]) -> Value:
    """`function` multiplies what stands for the left factor by the right one, as `factors` do."""
    value, own, right = (
        factors.left,
        factors.left_labels,
        Factor(factors.right, factors.right_labels),
    )
    summed = [axis for axis, label in enumerate(own) if label not in factors.labels]
    fill = _factors_of_fill(value.fill, own, max(own + right.labels) + 1)
    sizes = dict(zip(own + right.labels, value.shape + right.value.shape, strict=True))
    shape = [sizes[label] for label in factors.labels]

    def over_gaps() -> Array:
        return gaps.sum_over_gaps(
            value.stored().pattern, own, [*fill, right], factors.labels, shape
        )

    def placed(part: Value, labels: Sequence[int]) -> Array:
        kept = [label for label in labels if label in factors.labels]
        return spread(part, axes_of(factors.labels, kept), shape).compact()

    def is_harmless(hidden: Value) -> Array:
        """Whether all of the fill's terms outweigh the hidden ones, in each element."""
        along = [axis for axis, label in enumerate(right.labels) if label not in factors.labels]
        entries, largest = _magnitudes(right.value, along)
        at_most = placed(reductions.sum_over(hidden, summed), own) * placed(largest, right.labels)
        whole = Factor(entries, right.labels)
        waiting = sorted(
            fill, key=lambda x: not set(x.labels).isdisjoint(indices.pick(own, summed))
        )
        while waiting:
            part, labels = waiting.pop()
            later = factors.labels + (waiting[0].labels if waiting else ())
            kept = tuple(n for n in dict.fromkeys(labels + whole.labels) if n in later)
            whole = Factor(
                contract(Factors(maps.absolute(part), labels, *whole, kept), hidden.dtype), kept
            )
        return (at_most <= (1 - 1 / fills.MOST_HIDDEN) * placed(*whole)).all()

    can_judge = not right.value.is_sparse or fills.is_broadcast(right.value.fill)
    return fills.linear_in(value, function, over_gaps, is_harmless if can_judge else None)


def _factors_of_fill(fill: Value, own: Labels, fresh: int) -> list[Factor]:
    """One or two. Labels from `fresh` on are free for the axes between them."""
    inner = None if fills.is_broadcast(fill) else factors_of(fill)
    if inner is None:
        return [Factor(without_repeats(fill), indices.pick(own, sorted(fill.varies)))]
    names = dict(zip(inner.labels, own, strict=True))
    return [
        Factor(maps.convert(part, fill.dtype), tuple(names.get(n, fresh + n) for n in labels))
        for part, labels in ((inner.left, inner.left_labels), (inner.right, inner.right_labels))
    ]


def _magnitudes(value: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """No more than its absolute values, and no less than their maximum over `axes`."""
    size, largest = maps.absolute(value), reductions.MONOIDS["reduce_max"]
    if not value.is_sparse:
        return size, reductions.lazily(largest, size, tuple(axes))
    assert size.support is not None
    entries = Sparse(size.stored(), size.support.sources)
    of_entries = reductions.reduce(largest, entries, tuple(axes)).dense()
    return entries, Dense(jnp.maximum(of_entries, largest.reduce(size.fill.compact(), axes)))


def _weighted_total(value: Value, axes: Sequence[int]) -> Value | None:
    """Of `S * D`, where `S` is a masked softmax. Its fill is summed apart, as in `S @ x`."""
    if not isinstance(value, maps.Map) or value.op.name not in ("mul", "neg") or value.is_built:
        return None
    if value.op.name == "neg":  # as in the softmax's own rule for its gradient
        inner = _weighted_total(value.operands[0], axes)
        return inner and maps.apply(value.op, [inner], value.dtype)
    is_wide = value.dtype in (np.float32, np.float64)
    if not _is_thin(value) or not is_wide or value.fill.varies.isdisjoint(axes):
        return None
    other, weights = sorted(value.operands, key=lambda x: x.is_sparse)
    if other.is_sparse or not weights.is_sparse or not fills.is_masked_out(weights.fill):
        return None
    if not weights.fill.varies < weights.varies:
        return None
    with contextlib.suppress(terms.Unsuitable):
        weights = terms.narrowed(weights, indices.others(value.ndim, list(weights.varies)))
    if not fills.is_broadcast(value.fill) and factors_of(value.fill) is None:
        return None
    own, kept = tuple(range(value.ndim)), indices.others(value.ndim, axes)

    def over_gaps() -> Array:
        every = _factors_of_fill(value.fill, own, value.ndim)
        along_sum = Factor(Constant(1, indices.pick(value.shape, axes), value.dtype), tuple(axes))
        shape = indices.pick(value.shape, kept)
        return gaps.sum_over_gaps(weights.stored().pattern, own, [*every, along_sum], kept, shape)

    return fills.linear_in(weights, lambda x: total(maps.multiply(x, other), axes), over_gaps, None)


def _has_a_cheap_fill(value: Value) -> bool:
    """A broadcast, or a product: one too large to build, or one that the entries are added to."""
    fill, is_avoidable = value.fill, not value.fits or (_is_thin(value) and fills.is_shifted(value))
    return fills.is_broadcast(fill) or (is_avoidable and _virtual_factors(fill) is not None)


def _is_thin(value: Value) -> bool:
    return value.is_large and 16 * _storage(value) <= value.size


def _storage(value: Value) -> float:
    support = value.support if value.is_sparse else None
    return value.size if support is None else support.likely


def _least_storage(value: Value) -> float:
    """Of a product of sparse arrays: that of its factors, since a chain is reordered throughout."""
    factors = factors_of(value) if value.comes_from_sparse and not value.is_listed else None
    inner = (factors.left, factors.right) if factors else ()
    return min(_storage(value), max(map(_storage, inner), default=math.inf))


def _virtual_factors(value: Value) -> Factors | None:
    """Of a product that is far larger than its factors."""
    factors = factors_of(value)
    if factors is None or not value.is_large or value.is_listed or value.dtype == bool:
        return None
    operands = factors.left, factors.right
    if any(operand.dtype != value.dtype for operand in operands):
        return None
    stored = max(map(_least_storage, operands))
    if planner().can_resize and value.is_sparse and _storage(value) < stored:
        return None  # listing its entries is cheaper still
    return factors if value.size > _MUCH * stored else None


def _reassociate(product: Product, *, is_ours: bool = False) -> Value | None:
    """`(a @ b) @ c` as `a @ (b @ c)`."""
    outer, c = product.left, product.right
    inner = _virtual_factors(outer)
    if inner is None or not outer.dtype == c.dtype == product.dtype:
        return None
    is_ours |= any(x.is_sparse for x in (outer, c, inner.left, inner.right))
    is_ours |= tuple(sorted(outer.shape)) in planner().sparse_extents  # a gradient, most likely
    if outer.fits and not is_ours:
        return None  # dense code is XLA's, as it is written
    fresh = itertools.count(max(product.left_labels + product.right_labels) + 1)
    names = dict(zip(inner.labels, product.left_labels, strict=True))
    pairs = []
    for value, labels in ((inner.left, inner.left_labels), (inner.right, inner.right_labels)):
        pairs.append(
            (
                value,
                tuple(names[n] if n in names else names.setdefault(n, next(fresh)) for n in labels),
            )
        )
    sizes = {
        n: size
        for v, ls in (*pairs, (c, product.right_labels))
        for n, size in zip(ls, v.shape, strict=True)
    }
    options = []
    for (a, a_labels), (b, b_labels) in (pairs, pairs[::-1]):
        every = dict.fromkeys(b_labels + product.right_labels)
        kept = tuple(n for n in every if n in a_labels + product.labels)
        options.append((math.prod(sizes[n] for n in kept), a, a_labels, b, b_labels, kept))
    size, a, a_labels, b, b_labels, kept = min(options, key=lambda option: option[0])
    if _MUCH * size > outer.size:
        return None
    first = contract(Factors(b, b_labels, c, product.right_labels, kept), product.work_dtype)
    return contract(Factors(a, a_labels, first, kept, product.labels), product.dtype)


def _scale(product: Product) -> Value | None:
    """`diag(v) @ A` as `v[:, None] * A`."""
    square, other, dtype = product.left, product.right, product.work_dtype
    if not other.comes_from_sparse or product.batch or len(product.summed) != 1:
        return None
    if not (square.is_large and square.has_zero_fill and maps.is_diagonal(square)):
        return None

    def build() -> Array:
        line = Pattern.full(square.shape[:1])
        with line.deriving():
            diagonal = line.renamed(line.coords * 2, square.shape, ordered=True)
        return square.at(diagonal).astype(dtype)

    (free,) = axes_of(product.labels, product.left_free)
    axes = [product.labels.index(n) if n in product.labels else free for n in product.right_labels]
    scale = spread(Deferred(square.shape[:1], dtype, [square], build=build), [free], product.shape)
    scaled = maps.multiply(scale, spread(maps.convert(other, dtype), axes, product.shape))
    return as_product(maps.convert(scaled, product.dtype))


def _unbroadcast(product: Product) -> Value | None:
    """Multiply by one copy of an operand that only repeats itself along some axes."""
    value = product.left
    kept = [axis for axis in range(value.ndim) if axis in value.varies or value.shape[axis] == 1]
    if len(kept) == value.ndim or not (value.is_sparse or product.right.is_sparse):
        return None
    if value.is_zero:
        return zeros(product.shape, product.dtype)
    shape = indices.pick(value.shape, kept)
    if not value.is_sparse:
        one = without_repeats(value, kept)
    elif isinstance(value, Spread) and all(axis is None or axis in kept for axis in value.axes):
        one = spread(
            value.operand, [None if n is None else kept.index(n) for n in value.axes], shape
        )
    else:
        return None
    return maps.convert(_times_one_copy(product, one, kept), product.dtype)


def _times_one_copy(product: Product, one: Value, kept: Sequence[int]) -> Value:
    """`one` stands for the left operand, with only its axes `kept`."""
    own, dtype = indices.pick(product.left_labels, kept), product.work_dtype
    present = tuple(n for n in product.labels if n in own + product.right_labels)
    one, right = (maps.convert(x, dtype) for x in (one, product.right))
    result = contract(Factors(one, own, right, product.right_labels, present), dtype)
    return spread(result, axes_of(product.labels, present), product.shape)


def _split_fill(product: Product) -> Value | None:
    """`S @ X` as `(S - fill) @ X + fill @ X`, where the fill is cheap."""
    value = product.left
    if not value.is_sparse or value.has_zero_fill:
        return None
    dtype, other = product.work_dtype, product.right
    is_within_right = other.is_sparse and not product.left_free
    if product.extent(product.summed) == 1 or (
        is_within_right and (other.has_zero_fill or not product.right_free)
    ):
        return _still(product, as_product(product.elementwise()))
    if not _has_a_cheap_fill(value):
        dense = Dense(value.dense(), given=True)
        return contract(dataclasses.replace(product, left=dense), product.dtype)

    def times_right(part: Value) -> Value:
        if not part.is_sparse and not fills.is_broadcast(part):
            converted = maps.convert(product.right, dtype)
            of_fill = dataclasses.replace(product, left=part, right=converted, dtype=dtype)
            if (reordered := _reassociate(of_fill, is_ours=True)) is not None:
                return reordered
        if part.is_sparse or len(part.varies) == part.ndim:
            return _times_one_copy(product, part, range(part.ndim))
        return _times_one_copy(product, without_repeats(part), sorted(part.varies))

    left, right = (maps.convert(x, dtype) for x in (value, other))
    result = _fill_apart(dataclasses.replace(product, left=left, right=right), times_right)
    return _still(product, maps.convert(result, product.dtype))


def _distribute(product: Product) -> Value | None:
    """`(S + a @ b) @ c` as `S @ c + a @ (b @ c)`: a low-rank update, or a polynomial."""
    value, dtype = product.left, product.dtype
    if not value.comes_from_sparse or product.right.support or not product.summed:
        return None
    is_wide = value.dtype == product.right.dtype == dtype == product.work_dtype
    if not is_wide or dtype.kind not in "fc" or (parts := _terms_of(value)) is None:
        return None
    op, terms_of_sum = parts
    sides = [dataclasses.replace(product, left=term) for term in terms_of_sum]
    quicker = [_reassociate(side, is_ours=True) or _distribute(side) for side in sides]
    is_cheap = (found or x.has_zero_fill for found, x in zip(quicker, terms_of_sum, strict=True))
    if not any(quicker) or not all(is_cheap):
        return None
    results = [found or contract(side, dtype) for found, side in zip(quicker, sides, strict=True)]
    return _still(product, maps.apply(op, results, dtype))


def _terms_of(value: Value) -> tuple[maps.Op, list[Value]] | None:
    """Of a sum or a difference that does not exist yet."""
    if value.is_built or value.is_listed:
        return None
    if isinstance(value, Spread) and value.repeats == 1 and (inner := _terms_of(value.operand)):
        return inner[0], [spread(term, value.axes, value.shape) for term in inner[1]]
    if isinstance(value, maps.Map) and value.op.name in ("add", "sub"):
        return value.op, value.operands
    return None


def _move_scale(product: Product) -> Value | None:
    result = scaling.moved_out(product, lambda plain: contract(plain, product.dtype))
    return result and _still(product, result)


def _still(product: Product, result: Value) -> Value:
    """With the factors that it had, so that a chain may still be reordered."""
    return View(result, result.support, product)


_REWRITES = (_scale, _reassociate, _unbroadcast, _distribute, _split_fill, _move_scale)
