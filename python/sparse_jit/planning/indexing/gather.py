"""Gather, as a product with selection matrices: see `addressing`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ...backend import index_ops
from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from ..kernels import joins
from ..patterns import Matrix, Pattern, Stored
from ..state import Array, checks, counts, indices, planner
from ..values import Constant, Lazy, Sparse, Support, Value, layers, like, maps, union_of, zeros
from ..values.rearrange import reshape
from .addressing import Addressing, Group, reached


def gather(
    value: Value, addressing: Addressing, outside: object, build: Callable[[], Array]
) -> Value:
    """Gather from `value`. The result holds `outside` wherever an index is dropped."""
    shape, operands = addressing.shape, [value, *addressing.operands]
    filler = Constant(outside if addressing.drops else 0, shape, value.dtype)

    def sample(pattern: Pattern) -> Array:
        source, inside = addressing.pointed_at(pattern)
        return indices.masked(value.at(source), inside, filler.constant())

    if not value.is_sparse or not (value.comes_from_sparse or value.has_zero_fill):
        if addressing.has_sparse_starts:
            return _looked_up(value, addressing, outside, sample)
        factors = functools.partial(addressing.as_product, value, scatters=False)
        return Lazy(
            shape, value.dtype, operands, build=build, sample=sample, picks_from=value,
            varies=addressing.varies, factors=None if addressing.drops else factors,
        )  # fmt: skip
    if layer := addressing.layer:
        chosen = reshape((options := layers.along(value, 0))[0], shape)
        chosen = filler if addressing.drops else chosen
        for n, option in enumerate(options):
            is_chosen = maps.binary(lax.eq, layer, Constant(n, (), layer.dtype))
            chosen = maps.where(is_chosen, reshape(option, shape), chosen)
        return chosen
    if not addressing.groups:
        return addressing.through_selections(value)
    if not value.has_zero_fill:
        return _gather_with_fill(value, addressing, outside)
    if len(addressing.groups) == 1 and not addressing.passed_through:
        return _points(value, addressing, filler, sample)

    selected = addressing.through_selections(value)

    def in_range() -> Value:
        groups = addressing.groups
        masks = [
            reached(addressing.selection(g), g.axes, shape, range(len(g.axes))) for g in groups
        ]
        return functools.reduce(maps.multiply, masks)

    if selected.support is None:
        return maps.where(in_range(), selected, filler)
    sparsity = value.sparsity
    support = selected.support.but(returns_sparse=sparsity.returns_sparse, sources=sparsity.sources)
    build = _builder(selected) if value.comes_from_sparse else build
    if filler.is_zero:
        rows = _row_reader(value, addressing, support.bound)
        return Lazy(
            shape, value.dtype, operands, build=build, sample=sample, support=support,
            entries=lambda: _picked(value, addressing) or selected.stored(), summands=rows,
            factors=None if rows else selected.factors,
        )  # fmt: skip

    def entries() -> Stored:
        message = (
            f"sparse_jit: {planner().site} has an index out of range, where the dense program "
            "gives its fill value, and a sparse array cannot. Pass mode='clip' or fill_value=0."
        )
        stored, selections = selected.stored(), list(map(addressing.selection, addressing.groups))
        dropped = functools.reduce(lax.add, (each.nse - each.count() for each in selections))
        return stored.unless(dropped, message)

    return Lazy(
        shape, value.dtype, operands, sample=sample, entries=entries, support=support,
        build=lambda: lax.select(in_range().dense(), _builder(selected)(), filler.dense()),
    )  # fmt: skip


def by_elements(value: Value, addressing: Addressing, outside: object) -> Value:
    """Gather from `value`, where the user's program has no operation that builds the result."""

    def build() -> Array:
        if result.is_broadcast:
            return jnp.broadcast_to(result.compact(), result.shape)
        return result.by_sampling()

    result = gather(value, addressing, outside, build)
    return result


def _looked_up(
    table: Value, addressing: Addressing, outside: object, sample: Callable[[Pattern], Array]
) -> Value:
    """Look up a table at sparse indices, as one more elementwise function of the indices."""
    fill = by_elements(table, addressing.with_starts(lambda start: start.fill), outside)
    starts = addressing.operands

    def entries() -> Stored:
        pattern = union_of(starts)
        return Stored.here(pattern, sample(pattern))

    facts = {"support": Support.joint(fill, starts), "varies": addressing.varies}
    return like(fill, [table, *starts], sample=sample, entries=entries, **facts)


def _picked(value: Value, addressing: Addressing) -> Stored | None:
    """List a gather's entries by first gathering the entry numbers of `value`.

    That step is work on indices, so its result may be kept.
    """
    if not isinstance(value, Sparse) or not (stored := value.summands()).pattern.unique:
        return None
    with addressing.deriving(stored.pattern):
        numbers = Sparse(Stored.here(stored.pattern, indices.count_up(stored.pattern.nse)))
        picked = addressing.through_selections(numbers).stored()
    return Stored.here(picked.pattern, index_ops.take(stored.values, picked.values))


def _row_reader(value: Value, addressing: Addressing, bound: int) -> Callable[[], Stored] | None:
    """Return a function that lists a few whole rows of a matrix, such as a mini-batch, or None.

    The function never reads the other rows.
    """
    shape, groups = addressing.shape, addressing.groups
    if addressing.passed_through != {1: 1} or groups != [Group((0,), (0,))] or len(shape) != 2:
        return None
    is_few = shape[0] < value.shape[0] and shape[1] <= MOST_ENTRIES
    is_argument = isinstance(value, Sparse) and value.dtype.kind in "fc"
    if not (is_few and is_argument and value.summands().pattern.affords_dense(value.shape[0])):
        return None

    def summands() -> Stored:
        stored, selection = value.summands(), addressing.selection(groups[0])
        given, numbers = stored.pattern.entries.given, stored.values
        if given and len(given.buffers) == 2 and stored.pattern.axes == (0, 1):
            csr = given.buffers
        else:
            matrix, numbers = stored.in_rows((0,), (1,), value.dtype)
            csr = matrix.csr
        rows = indices.masked(selection.coords[1], selection.valid, -1)

        @functools.cache
        def select(capacity: int) -> list[Array]:
            return index_ops.select_rows(csr, numbers, rows, shape[1], capacity)

        # Duplicates may outnumber the positions, so the shape does not bound them.
        nse = stored.pattern.nse
        most = bound if stored.pattern.unique else shape[0] * counts.most(nse)
        likely = math.ceil(stored.pattern.likely * shape[0] / value.shape[0])
        static = max(2 * math.prod(shape), thresholds.SMALL_CAPACITY)
        static = min(static, max(counts.room(nse), thresholds.STATIC_CAPACITY))
        capacity, check = checks.reserve(lambda n: select(n)[0], most, 2 * likely, static)
        _, positions, columns, taken = select(capacity)
        matrix = Matrix((shape[0], shape[1]), positions + check, columns)
        return Stored.here(Pattern.of_matrix(matrix, is_canonical=False, likely=likely), taken)

    return summands


def _builder(selected: Value) -> Callable[[], Array]:
    """Return a function that builds `selected` from its entries.

    Building a product directly might make its factors dense.
    """
    return like(selected, [selected], entries=selected.stored, support=selected.support).dense


def _points(
    value: Value, addressing: Addressing, filler: Value, sample: Callable[[Pattern], Array]
) -> Value:
    """Gather single elements of a sparse value, by locating each index among its entries."""

    def entries() -> Stored:
        grid, stored = Pattern.full(addressing.shape), value.stored()
        source, inside = addressing.pointed_at(grid)
        found = joins.locate(source, stored.pattern)
        values = indices.masked(indices.take(stored.values, found), inside, filler.constant())
        with source.deriving(stored.pattern.scope):
            keep = found >= 0 if inside is None or filler.is_zero else (found >= 0) | ~inside
            return Stored(grid.selected(keep, cached=False), values, result.scope)

    # One value for each index is no more than the indices take, so building it needs no note.
    fill = zeros(addressing.shape, value.dtype)
    result: Value = like(
        fill, [value, *addressing.operands], build=lambda: result.by_sampling(), sample=sample,
        entries=entries, support=value.sparsity.but(fill=fill, bound=fill.size, expected=fill.size),
    )  # fmt: skip
    return result


def _gather_with_fill(value: Value, addressing: Addressing, outside: object) -> Value:
    stored, constant = value.stored(), value.fill.constant()
    marks, values = (Sparse(x, value.sources) for x in (Stored.ones(stored.pattern, bool), stored))
    if constant is None or addressing.drops:
        fill = by_elements(value.fill, addressing, outside)
    else:
        fill = Constant(constant, addressing.shape, value.dtype)
    return maps.where(by_elements(marks, addressing, 0), by_elements(values, addressing, 0), fill)
