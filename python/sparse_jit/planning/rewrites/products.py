"""Rewrites of a product, in the order in which they are tried.

Each is offered the product both ways round, so it need only look for its shape on the left.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..costs import thresholds
from ..products.contraction import as_product, contract, total
from ..products.product import Product, axes_of
from ..state import indices, planner
from ..state.rewriting import rewrite
from ..values import Broadcast, Dense, Factors, Support, Value, View, broadcast, like, maps, vectors
from ..values.diagonals import diagonal_of, is_diagonal, without_diagonal
from ..values.kinds import zeros
from . import fills, scaling
from .factoring import virtual_factors, without_repeats


@rewrite(
    "scale-by-diagonal", Product, "diag(v) @ A -> v[:, None] * A",
    legal="Always. The terms that are left out are products with unstored zeros.",
    pays="The diagonal matrix is large, and A is sparse.",
)  # fmt: skip
def _scale_by_diagonal(product: Product) -> Value | None:
    square, other, dtype = product.left, product.right, product.work_dtype
    if not other.comes_from_sparse or product.batch or len(product.summed) != 1:
        return None
    if not (square.is_large and square.has_zero_fill and is_diagonal(square)):
        return None
    line, other = (maps.convert(x, dtype) for x in (diagonal_of(square), other))
    return as_product(maps.convert(_times_diagonal(product, line, other), product.dtype))


def _times_diagonal(product: Product, line: Value, other: Value) -> Value:
    """With `line` on the diagonal of the left operand, and `other` as the right one."""
    (free,) = axes_of(product.labels, product.left_free)
    axes = [product.labels.index(n) if n in product.labels else free for n in product.right_labels]
    scale = broadcast(line, [free], product.shape)
    return maps.multiply(scale, broadcast(other, axes, product.shape))


@rewrite(
    "reassociate", Product, "(a @ b) @ c -> a @ (b @ c)",
    legal="All have one dtype, and one is sparse or a @ b is too large to build. The terms are "
    "regrouped, so the rounding may change. a @ b may also be scaled, negated or an outer product.",
    pays="a @ b does not exist yet, and is far larger than its factors and than b @ c.",
)  # fmt: skip
def _reassociate(product: Product, *, is_ours: bool = False) -> Value | None:
    """It `is_ours` to regroup if it is part of a sparse value."""
    outer, c = product.left, product.right
    inner = virtual_factors(outer)
    if inner is None or not product.has_one_dtype:
        return None
    is_ours |= any(x.is_sparse for x in (outer, c, inner.left, inner.right))
    is_ours |= planner().may_be_gradient(outer.shape)
    if outer.fits and not is_ours:
        return None  # dense code is XLA's, as it is written
    names, fresh = dict(zip(inner.labels, product.left_labels, strict=True)), product.fresh_label
    between = (n for n in inner.left_labels + inner.right_labels if n not in inner.labels)
    names |= dict(zip(between, itertools.count(fresh)))
    options = []
    for side in (inner, inner.swapped()):
        a_labels, b_labels = (indices.pick(names, x) for x in (side.left_labels, side.right_labels))
        every = dict.fromkeys(b_labels + product.right_labels)
        kept = tuple(n for n in every if n in a_labels + product.labels)
        first = Factors(side.right, b_labels, c, product.right_labels, kept)
        options.append((first, side.left, a_labels))
    first, a, a_labels = min(options, key=lambda option: math.prod(option[0].shape))
    if thresholds.REASSOCIATION_GAIN * math.prod(first.shape) > outer.size:
        return None
    right = contract(first, product.work_dtype)
    return contract(Factors(a, a_labels, right, first.labels, product.labels), product.dtype)


@rewrite(
    "unbroadcast", Product, "broadcast(a) @ b -> broadcast(a @ b)",
    legal="An operand is sparse. Along a summed axis, b is summed first, which regroups the terms.",
    pays="Always: the copies are never multiplied.",
)  # fmt: skip
def _unbroadcast(product: Product) -> Value | None:
    value = product.left
    kept = [axis for axis in range(value.ndim) if axis in value.varies or value.shape[axis] == 1]
    if len(kept) == value.ndim or not (value.is_sparse or product.right.is_sparse):
        return None
    if value.is_zero:
        return zeros(product.shape, product.dtype)
    if not value.is_sparse:
        one = without_repeats(value, kept)
    elif isinstance(value, Broadcast) and all(axis is None or axis in kept for axis in value.axes):
        one = broadcast(
            value.operand, indices.find(kept, value.axes), indices.pick(value.shape, kept)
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
    return broadcast(result, axes_of(product.labels, present), product.shape)


@rewrite(
    "multiply-vectors", Product, "(A[:, :, None] * E) @ W -> a matmul of entries by features",
    legal="Always. The terms that are left out are products with unstored zeros.",
    pays="The other operand is a weight, or has a vector for each entry too, as in a gradient.",
)  # fmt: skip
def _multiply_vectors(product: Product) -> Value | None:
    value, other = product.left, product.right
    outline = vectors.Outline.of(value) if value.is_sparse and value.has_zero_fill else None
    if outline is None or product.dtype.kind not in "fc":
        return None
    across = [n for n in indices.others(value.ndim, outline.lanes) if value.shape[n] > 1]
    places = {product.left_labels[n]: n for n in across}
    is_weight = places.keys().isdisjoint(product.right_labels) and not other.is_sparse
    if not is_weight and not places.keys() <= set(product.right_labels):
        return None
    if places.keys().isdisjoint(product.labels):
        return product.lazy(
            build=lambda: product.by_entries(outline.pattern, places, product.labels)
        )
    if summed := tuple(label for label in places if label not in product.labels):
        kept = (*places, *(label for label in product.labels if label not in places))
        each = contract(product.but(labels=kept), product.dtype)
        rest = [label for label in kept if label not in summed]
        sums = total(each, axes_of(kept, summed))
        return broadcast(sums, axes_of(product.labels, rest), product.shape)
    axes = [product.labels.index(n) if n in places else None for n in product.left_labels]
    outlines = outline.carried(axes, product.shape)
    support = Support.joint(zeros(product.shape, product.dtype), outlines).but(returns_sparse=False)
    result: Value = like(
        product, [value, other], vectors=product.vectors_at, outlines=lambda: outlines,
        entries=lambda: vectors.listed(result, outlines), support=support,
    )  # fmt: skip
    return result


@rewrite(
    "distribute", Product, "(S + a @ b) @ c -> S @ c + a @ (b @ c)",
    legal="All have one floating dtype of 32 bits or more. The terms are regrouped. A sum of plain "
    "sparse arrays is never split, since they may cancel.",
    pays="c is dense, one term can be reassociated, and the other is sparse or can be too.",
)  # fmt: skip
def _distribute(product: Product) -> Value | None:
    value, dtype = product.left, product.dtype
    if not value.comes_from_sparse or product.right.support or not product.summed:
        return None
    is_wide = product.has_one_dtype and dtype == product.work_dtype
    if not is_wide or dtype.kind not in "fc" or (parts := _terms_of(value)) is None:
        return None
    whole, terms_of_sum = parts
    sides = [product.but(left=term) for term in terms_of_sum]
    quicker = [_reassociate(side, is_ours=True) or _distribute(side) for side in sides]
    is_cheap = (found or x.has_zero_fill for found, x in zip(quicker, terms_of_sum, strict=True))
    if not any(quicker) or not all(is_cheap):
        return None
    results = [found or contract(side, dtype) for found, side in zip(quicker, sides, strict=True)]
    return _still(product, whole.on(results))


def _terms_of(value: Value) -> tuple[maps.Map, list[Value]] | None:
    """Of a sum or a difference that does not exist yet."""
    if value.is_built or value.is_listed:
        return None
    if isinstance(value, Broadcast) and value.repeats == 1 and (inner := _terms_of(value.operand)):
        return inner[0], [broadcast(term, value.axes, value.shape) for term in inner[1]]
    if isinstance(value, maps.Map) and value.op.name in ("add", "sub"):
        return value, value.operands
    return None


@rewrite(
    "split-diagonal", Product, "(A + diag(v)) @ x -> off_diagonal(A) @ x + (diag(A) + v) * x",
    legal="All have one floating dtype. The terms are the dense program's, in another order.",
    pays="The sum would serve one product, which takes less time than merging its values.",
)  # fmt: skip
def _split_diagonal(product: Product) -> Value | None:
    value, other, dtype = product.left, product.right, product.dtype
    is_plain = product.has_one_dtype and dtype == product.work_dtype and dtype.kind in "fc"
    is_matrix = len(product.left_free) == len(product.summed) == 1 and value.ndim == 2
    is_hoisted = value.scope.is_outside_loop
    if not (is_plain and is_matrix) or other.support or is_hoisted or not value.has_zero_fill:
        return None
    whole, terms = _terms_of(value) or (None, [])
    rest = [term for term in terms if not is_diagonal(term)]
    if whole is None or len(rest) != 1 or not (rest[0].has_zero_fill and rest[0].is_cheap_to_list):
        return None
    if rest[0].sparsity.bound < thresholds.LEAST_CONVERTED:
        return None
    apart = contract(product.but(left=without_diagonal(rest[0])), dtype)
    along = _times_diagonal(product, whole.on(list(map(diagonal_of, terms))), other)
    is_negated = whole.op.name == "sub" and rest[0] is terms[1]
    return _still(product, whole.on([along, apart]) if is_negated else maps.add(apart, along))


@rewrite(
    "split-fill", Product, "S @ X -> (S - fill) @ X + fill @ X",
    legal="Always: where a check at run time finds that terms may cancel, the gaps are summed.",
    pays="The fill is a broadcast or a product. With any other fill but zero, S is made dense.",
)  # fmt: skip
def _split_fill(product: Product) -> Value | None:
    value = product.left
    if not value.is_sparse or value.has_zero_fill:
        return None
    dtype, other = product.work_dtype, product.right
    is_within_right = other.is_sparse and not product.left_free
    is_within_right &= other.has_zero_fill or not product.right_free
    if product.extent(product.summed) == 1 or is_within_right:
        return _still(product, as_product(product.elementwise()))
    if not fills.has_a_cheap_fill(value):
        return contract(product.but(left=Dense(value.dense(), given=True)), product.dtype)

    def times_right(part: Value) -> Value:
        if not part.is_sparse and not part.is_broadcast:
            of_fill = product.but(left=part, right=maps.convert(other, dtype), dtype=dtype)
            if (reordered := _reassociate(of_fill, is_ours=True)) is not None:
                return reordered
        if part.is_sparse or len(part.varies) == part.ndim:
            return _times_one_copy(product, part, range(part.ndim))
        return _times_one_copy(product, without_repeats(part), sorted(part.varies))

    left, right = (maps.convert(x, dtype) for x in (value, other))
    result = fills.apart(product.but(left=left, right=right), times_right)
    return _still(product, maps.convert(result, product.dtype))


@rewrite(
    "move-scale", Product, "x @ (W * s) -> (x @ W) * s, or (x * s) @ W",
    legal="W holds integers or float16, or s is a moderate constant. Another scale may be what "
    "keeps the product in range.",
    pays="W is prepared or its layout is kept, and there are few elements to scale instead.",
)  # fmt: skip
def _move_scale(product: Product) -> Value | None:
    result = scaling.moved_out(product)
    return result and _still(product, result)


def _still(product: Product, result: Value) -> Value:
    """With the factors that it had, so that a chain may still be reordered."""
    return View(result, result.support, product)
