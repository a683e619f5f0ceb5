"""Rewrites of a product, in the order in which they are tried.

Each rewrite is offered the product both ways round, so it need only match the left operand.
"""

from __future__ import annotations

import functools

import numpy as np

from ..algebra import fills, open_lines, polynomials
from ..algebra.regrouping import regrouped
from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..products import sparse_products, vector_products
from ..products.contraction import as_product, contract, total
from ..products.product import Product, axes_of
from ..state import Array, indices
from ..state.rewriting import rewrite
from ..values import Broadcast, Factor, Sparse, Support, Value, View, broadcast, like, maps, vectors
from ..values.diagonals import diagonal_of, is_diagonal, without_diagonal
from ..values.kinds import deferred, zeros
from . import scaling


@rewrite(
    "reassociate", Product, "(a @ b) @ c -> a @ (b @ c), or a cheaper order",
    legal="All that it looks into have one dtype. The terms are regrouped, so the rounding may "
    "change. A sum of plain sparse arrays is never split, since they may cancel.",
    pays="The estimate of its cost is under half that of the written order. Or it spares a "
    "product of sparse arrays. Or a sparse operand meets a diagonal matrix or a broadcast.",
    is_symmetric=True,
)  # fmt: skip
def _reassociate(product: Product) -> Value | None:
    if product.is_ordered:
        return None
    factors = [Factor(side.left, side.left_labels) for side in (product, product.swapped())]
    result = regrouped(factors, product.labels, product.shape, product.dtype)
    return result and as_product(result)


def _times_diagonal(product: Product, line: Value, other: Value) -> Value:
    """Return `product` for a diagonal left operand with the diagonal `line`, times `other`."""
    (free,) = axes_of(product.labels, product.left_free)
    axes = [product.labels.index(n) if n in product.labels else free for n in product.right_labels]
    scale = broadcast(line, [free], product.shape)
    return maps.multiply(scale, broadcast(other, axes, product.shape))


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
    across = [n for n in indices.others(value.ndim, outline.vector_axes) if value.shape[n] > 1]
    places = {product.left_labels[n]: n for n in across}
    is_weight = places.keys().isdisjoint(product.right_labels) and not other.is_sparse
    if not is_weight and not places.keys() <= set(product.right_labels):
        return None
    if places.keys().isdisjoint(product.labels):
        return product.lazy(
            build=lambda: vector_products.by_entries(
                product, outline.pattern, places, product.labels
            )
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

    def sample(pattern: Pattern) -> Array | None:
        has_vectors = product.extent([n for n in product.labels if n not in places]) > 1
        return None if has_vectors else vector_products.vectors_at(product, pattern, ())

    result: Value = like(
        product, [value, other], vectors=functools.partial(vector_products.vectors_at, product),
        outlines=lambda: outlines,
        entries=lambda: vectors.listed(result, outlines), sample=sample, support=support,
    )  # fmt: skip
    return result


def _terms_of(value: Value) -> tuple[maps.Map, list[Value]] | None:
    """Return the operation and the terms of a sum or a difference, or else None."""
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
    return _with_factors_of(
        product, whole.on([along, apart]) if is_negated else maps.add(apart, along)
    )


@rewrite(
    "split-fill", Product, "S @ X -> (S - fill) @ X + fill @ X",
    legal="Always: where a check at run time finds that terms may cancel, the gaps are summed.",
    pays="The fill is a polynomial in thin factors. With any other, S is made dense.",
)  # fmt: skip
def _split_fill(product: Product) -> Value | None:
    value = product.left
    if not value.is_sparse or value.has_zero_fill:
        return None
    dtype, other = product.work_dtype, product.right
    is_within_right = other.is_sparse and not product.left_free
    is_within_right &= other.has_zero_fill or not product.right_free
    if product.extent(product.summed) == 1 or is_within_right:
        return _with_factors_of(product, as_product(product.elementwise()))
    left, right = (maps.convert(x, dtype) for x in (value, other))

    def times_right(part: Value) -> Value:
        return contract(product.but(left=part, right=right), dtype)

    is_worth_it = polynomials.is_worth_taking_apart(left, is_optional=False)
    if not is_worth_it or (terms := polynomials.of_fill(left)) is None:
        if is_worth_it and (result := open_lines.linear(left, times_right)):
            return _with_factors_of(product, maps.convert(result, product.dtype))
        if is_worth_it:
            polynomials.note_obstacle(left)
        whole = like(value, [value], build=value.dense)
        whole.is_given = True
        return _with_factors_of(
            product, contract(product.but(left=whole), product.dtype, is_ordered=True)
        )
    left_labels, partner = product.left_labels, Factor(right, product.right_labels)
    linear = fills.Linear(
        left, left_labels, left.shape, partner, product.labels, product.shape, times_right,
        [term.relabelled(left_labels, product.fresh_label) for term in terms],
    )  # fmt: skip

    def vectors_at(pattern: Pattern, vector_axes: Axes) -> Array | None:
        """Compute a few vectors of a product with a weight, as in the gradient of edge features."""
        is_weight = not other.is_sparse and not product.batch and product.left_free[1:]
        has_vectors = set(axes_of(product.labels, product.right_free)) <= set(vector_axes)
        is_few = (
            pattern.likely * product.extent(product.summed)
            <= value.size // thresholds.SPARSE_ENOUGH
        )
        return (
            vector_products.vectors_at(product, pattern, vector_axes)
            if is_weight and has_vectors and is_few
            else None
        )

    whole = deferred(
        product.shape, product.dtype, [value, other],
        lambda: maps.convert(linear.result(), product.dtype), factors=lambda: product,
        vectors=vectors_at,
    )  # fmt: skip
    if whole.fits or not (right.is_sparse and right.has_zero_fill):
        return whole

    def sample(pattern: Pattern) -> Array:
        """Sample the product, as in the gradient of a function of `A @ B`.

        Only the elements that are read get summed, and no fill is subtracted, so nothing can
        cancel.
        """
        met = _met_by(product, pattern)
        part = Sparse(Stored.here(met, left.at(met)))
        return maps.convert(times_right(part), product.dtype).at(pattern)

    return product.lazy(build=whole.dense, sample=sample)


def _met_by(product: Product, pattern: Pattern) -> Pattern:
    """Return where the elements at `pattern` read the left operand. The right one is sparse."""
    marks = [Sparse(Stored.ones(x, np.int32)) for x in (pattern, product.right.summands().pattern)]
    back = Product(
        marks[0], product.labels, marks[1], product.right_labels, product.left_labels,
        np.dtype(np.int32),
    )  # fmt: skip
    return sparse_products.sparse_times_sparse(back).stored().pattern


@rewrite(
    "move-scale", Product, "x @ (W * s) -> (x @ W) * s, or (x * s) @ W",
    legal="W holds integers or float16, or s is a moderate constant. Another scale may be what "
    "keeps the product in range.",
    pays="W is prepared or its layout is kept, and there are few elements to scale instead.",
)  # fmt: skip
def _move_scale(product: Product) -> Value | None:
    result = scaling.moved_out(product)
    return result and _with_factors_of(product, result)


def _with_factors_of(product: Product, result: Value) -> Value:
    """Return `result` with the factors of `product`, so that a chain may still be reordered."""
    return View(result, result.support, product)
