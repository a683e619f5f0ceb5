"""Rewrites that find the entries of what the function makes: masks, one-hot rows and pairs."""

from __future__ import annotations

import math

import numpy as np

from ..costs import thresholds
from ..patterns import Matrix, Pattern, Stored
from ..products import sparse_products
from ..products.product import Product, axes_of
from ..state import Array, deepest, indices, inspecting, planner
from ..state.rewriting import rewrite
from ..values import (
    Constant,
    Dense,
    Factors,
    Support,
    Value,
    broadcast,
    cells,
    like,
    terms,
    vectors,
    zeros,
)
from ..values.broadcasts import Iota
from ..values.maps import Map

_MASKING = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "select_n", "mul", "sub")


def _is_matrix(value: Value) -> bool:
    return len(value.varies) == 2 and max(value.shape) < 2**31 - 1


@rewrite(
    "list-mask", Map, "abs(i[:, None] - i) < w -> the entries of a band, or of any other shape",
    legal="Interval arithmetic on the positions shows it to be one constant everywhere else.",
    pays="It is large, and the entries are few.",
)  # fmt: skip
def _list_mask(value: Map) -> Value | None:
    shape = indices.pick(value.shape, sorted(value.varies))
    is_new = value.support is None or (value.positional and value.dtype == bool)
    # The mask may yet be repeated along a short axis, such as the heads of attention.
    is_large = math.prod(shape) * thresholds.SHORT_AXIS >= thresholds.LEAST_STRUCTURED
    is_large |= not value.fits
    if not (value.op.name in _MASKING and is_new and is_large and _is_matrix(value)):
        return None
    if (found := cells.search(value)) is None:
        return None
    (fill, covering), (height, width) = found, shape
    if not (count := sum(each.area((height, width)) for each in covering)):
        return None

    def entries() -> Stored:
        indices.check_count(count, value.site.call)
        positions, columns = map(Dense.of_constant, cells.compressed(covering, (height, width)))
        with inspecting(planner().root):
            matrix = Matrix((height, width), positions.dense(), columns.dense())
            pattern = Pattern.of_matrix(matrix, is_full=True, cached=True, uniform=True)
        return Stored.here(pattern, sample(pattern))

    def sample(pattern: Pattern) -> Array:
        projected = pattern.project(places)
        if value.is_broadcast:
            with projected.deriving(shape=value.shape):
                projected = projected.renamed(projected.coords, value.shape, unique=pattern.unique)
        return value.at(projected)

    axes = sorted(value.varies)
    places = indices.find(axes, range(value.ndim))
    rest = Constant(fill, shape, value.dtype)
    support = Support(rest, count, returns_sparse=False, is_fixed=True)
    mask = cells.Mask(
        shape, value.dtype, value.operands, build=lambda: value.compact().reshape(shape),
        sample=sample, entries=entries, support=support, positional=value.positional,
    )  # fmt: skip
    mask.formula = broadcast(value, places, shape)
    return broadcast(mask, axes, value.shape)


@rewrite(
    "list-one-hot", Map, "labels[:, None] == arange(n) -> one entry for each label",
    legal="The iota is of integers that cannot overflow.",
    pays="Always: it is listed only for a sparse partner, or where it is large.",
)  # fmt: skip
def _list_one_hot(test: Map) -> Value | None:
    labels, iota = sorted((test.operands[0], test.operands[-1]), key=_is_iota)
    if test.op.name != "eq" or test.support or not _is_iota(iota) or not test.is_large:
        return None
    (axis,), shape = iota.varies, test.shape
    if axis in labels.varies or not labels.varies or shape[axis] <= thresholds.SHORT_AXIS:
        return None

    def entries() -> Stored:
        grid = Pattern.full(indices.replaced(shape, axis, 1))
        with grid.deriving(labels.scope, shape=shape):
            hot_places = labels.at(grid.renamed(grid.coords, shape))
            coords = [hot_places if n == axis else coord for n, coord in enumerate(grid.coords)]
            keep, is_last = (
                (hot_places >= 0) & (hot_places <= shape[axis] - 1),
                axis == test.ndim - 1,
            )
            pattern = grid.renamed(coords, shape, keep, unique=True, ordered=is_last, cached=False)
        return Stored.ones(pattern, bool)

    support = Support(zeros(shape, test.dtype), test.size // shape[axis], returns_sparse=False)
    forms = {"build": test.dense, "sample": test.at, "entries": entries}
    return like(test, [labels], support=support, varies=test.varies, **forms)


def _is_iota(value: Value) -> bool:
    if not isinstance(value, Iota) or value.dtype.kind not in "iu" or not value.varies:
        return False
    return not value.offset and value.shape[value.axis] - 1 <= np.iinfo(value.dtype).max


@rewrite(
    "join-patterns", Map, "A[:, :, None] * B[None] -> the pairs of entries that meet",
    legal="Always: each operand's fill absorbs the other.",
    pays="Either operand is repeated so often that listing it would cost far more, as in `kron`.",
)  # fmt: skip
def _join_patterns(value: Map) -> Value | None:
    if not value.intersects or len(value.drivers) != 2 or value.support is None:
        return None
    one, other = value.drivers
    is_crossed = one.varies - other.varies and other.varies - one.varies
    if not is_crossed or (value.fits and value.support.bound <= thresholds.SMALL_CAPACITY):
        return None
    axes = tuple(sorted(one.varies | other.varies))
    try:
        product = Product(*_marks(one), *_marks(other), axes, np.dtype(np.int32))
    except terms.Unsuitable:
        return None
    join = sparse_products.sparse_times_sparse if product.batch else _every_pair
    pairs = broadcast(join(product), axes, value.shape)
    if thresholds.SAMPLE_ENOUGH * pairs.sparsity.likely > value.support.likely:
        return None

    def entries() -> Stored:
        return Stored.here(pairs.stored().pattern, value.at(pairs.stored().pattern))

    found, every = pairs.sparsity, tuple(range(value.ndim))
    product_of_both = Factors(one, every, other, every, every)
    return like(
        value, value.operands, build=None if value.comes_from_sparse else value.dense,
        sample=value.at, entries=entries, varies=value.varies,
        factors=lambda: product_of_both if value.op.name == "mul" else None,
        support=value.support.but(bound=found.bound, expected=found.expected, share=1),
    )  # fmt: skip


@rewrite(
    "keep-vectors", Map, "f(E) -> f of whole vectors, written over what f makes of the gaps",
    legal="Always.",
    pays="Always: E has a vector for each entry, as the gradient of a table has for a few rows.",
)  # fmt: skip
def _keep_vectors(value: Map) -> Value | None:
    if value.support is None or not any(map(vectors.has_vectors, value.drivers)):
        return None
    return vectors.MapOfVectors(value.op, value.operands, value.dtype)


def _marks(value: Value) -> tuple[Value, tuple[int, ...]]:
    """Return ones at the entries of `value`, without its repeats, and the axes that remain."""
    axes, dtype = tuple(sorted(value.varies)), np.dtype(np.int32)
    narrow = terms.narrowed(value, indices.others(value.ndim, axes))
    fill = zeros(indices.pick(value.shape, axes), dtype)

    def entries() -> Stored:
        return Stored.ones(narrow.stored().pattern.project(axes), dtype)

    return like(fill, [narrow], entries=entries, support=narrow.sparsity.but(fill=fill)), axes


def _every_pair(product: Product) -> Value:
    """Return the outer product of two patterns, with a one for each pair of entries."""

    def entries() -> Stored:
        left, right = (x.stored().pattern for x in operands)
        indices.check_count(left.nse * right.nse, planner().site.call)
        with inspecting(deepest(left.scope, right.scope), *product.shape):
            coords = indices.pick([*(x[:, None] for x in left.coords), *right.coords], order)
            grid, valid = (left.nse, right.nse), left.mask()[:, None] & right.mask()
            facts = {"unique": True, "cached": left.cached and right.cached}
            pattern = Pattern.of_grid(grid, coords, product.shape, valid, **facts)
        return Stored.ones(pattern, product.dtype)

    order = axes_of(product.left_labels + product.right_labels, product.labels)
    operands, fill = (product.left, product.right), zeros(product.shape, product.dtype)
    support = Support.joint(fill, operands, math.prod(x.sparsity.bound for x in operands))
    return product.lazy(entries=entries, support=support.but(share=1))
