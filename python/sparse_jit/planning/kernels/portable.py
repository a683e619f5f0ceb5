"""The families of kernels as gathers and scatters, for where our kernels cannot go.

`families.py` says what each gives. A product takes its entries in chunks, so that it holds no
vector for each of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import index_ops, portable_indices
from ..costs import thresholds
from ..patterns import Matrix
from ..state import Array, Shape, checks, indices
from ..state.indices import take
from .long_sums import has_a_long_row, may_be_long, widened
from .monoid import SUM, Monoid

Term = Callable[..., Array]  # from some vectors over entries, to a number or a vector for each


def _chunks(vectors: Sequence[Array], width: int, padding: int) -> list[Array]:
    """Each as `[chunks, entries]`."""
    nse = vectors[0].size
    count = math.ceil(nse / max(thresholds.PORTABLE_CHUNK // width, 1))
    extra = [(0, -nse % count, 0)]
    return [
        lax.pad(x, np.array(padding).astype(x.dtype), extra).reshape(count, -1) for x in vectors
    ]


def at_entries(term: Term, vectors: Sequence[Array], width: int) -> Array:
    """`term` holds `width` numbers for each entry, and gives one."""
    chunks = _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return term(*vectors)
    results: Array = lax.map(lambda chunk: term(*chunk), chunks)
    return results.reshape(-1)[: vectors[0].size]


def scattered(
    monoid: Monoid, into: Array, rows: Array, term: Term, vectors: Sequence[Array], is_sorted: bool
) -> Array:
    """`into`, with each entry's term reduced into its row. A row past the end drops it."""

    def step(total: Array, chunk: Sequence[Array]) -> tuple[Array, None]:
        scatter = getattr(total.at[chunk[0]], monoid.scatter)
        options = {"mode": "drop", "wrap_negative_indices": False, "indices_are_sorted": is_sorted}
        return scatter(term(*chunk[1:]), **options), None

    width = into.size // len(into)
    chunks = _chunks([rows], width, len(into)) + _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return step(into, [rows, *vectors])[0]
    return lax.scan(step, into, chunks)[0]


def along_rows(
    monoid: Monoid, matrix: Matrix, term: Term, vectors: Sequence[Array], like: Any
) -> Array:
    """`like` has the shape and dtype of the result. A long sum goes in blocks, to stay accurate."""
    rows, (height, *lanes) = matrix.rows(), like.shape
    blocks, count = indices.count_up(matrix.nse), matrix.nse
    block, is_sorted = monoid.block(like.dtype), True
    while block and count > block:
        blocks, count = blocks // block, count // block + 1
        pieces, blank = rows + blocks, jnp.zeros((height + count, *lanes), like.dtype)
        pieces = indices.masked(pieces, rows < height, len(blank))
        sums = scattered(monoid, blank, pieces, term, vectors, is_sorted)
        rows, blocks = (indices.place(x, pieces, len(blank), height) for x in (rows, blocks))
        term, vectors = functools.partial(take, sums), [indices.count_up(len(sums))]
        is_sorted = False
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return scattered(monoid, start, rows, term, vectors, is_sorted)


def multiply(
    side: Any, dense: Array, *, inner_first: bool = True, rows_first: bool = True
) -> Array:
    """As `spmm.multiply`. It takes the entries in any order, so nothing is converted."""
    pattern, height, dense = side.pattern, side.shape[0], dense if inner_first else dense.T
    with pattern.deriving():
        rows = indices.masked(pattern.key(side.rows), pattern.valid, height)

    def term(values: Array, columns: Array) -> Array:
        return lax.expand_dims(values, range(1, dense.ndim)) * take(dense, columns)

    values, columns = side.stored.values.astype(side.dtype), pattern.key(side.columns)
    like = jax.ShapeDtypeStruct((height, *dense.shape[1:]), side.dtype)

    def at_once() -> Array:
        is_sorted = pattern.in_order(side.rows)
        return scattered(SUM, jnp.zeros_like(like), rows, term, (values, columns), is_sorted)

    def in_blocks() -> Array:
        positions, coordinates, order = index_ops.compress(rows, columns, height)
        matrix = Matrix(side.shape, positions, coordinates, order)
        return along_rows(SUM, matrix, term, (matrix.arranged(values), coordinates), like)

    if side.dtype.kind in "fc" and min(len(dense), pattern.nse) > thresholds.LONG_ROW:
        with pattern.deriving():
            is_long = has_a_long_row(rows, height, thresholds.LONG_ROW)
        result = lax.cond(is_long, in_blocks, at_once)
    else:
        result = at_once()
    return result if rows_first else result.T


def reduce_rows(monoid: Monoid, matrix: Matrix, values: Array) -> Array:
    like = jax.ShapeDtypeStruct((matrix.shape[0], *values.shape[1:]), values.dtype)
    if monoid.scatter:
        places = [indices.count_up(matrix.nse)]
        return along_rows(monoid, matrix, functools.partial(take, values), places, like)

    def combine(one: Any, other: Any) -> Any:  # no scatter has these
        return other[0], jnp.where(one[0] == other[0], monoid.combine(one[1], other[1]), other[1])

    lanes = range(1, values.ndim)
    totals = lax.associative_scan(combine, (lax.expand_dims(matrix.rows(), lanes), values))[1]
    is_empty = lax.expand_dims(jnp.diff(matrix.positions) == 0, lanes)
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return jnp.where(is_empty, start, take(totals, matrix.positions[1:] - 1))


def reduce_vectors(monoid: Monoid, matrix: Matrix, vectors: Array) -> Array:
    return reduce_rows(monoid, matrix, matrix.arranged(vectors))


def masked_product(mask: Matrix, u: Array, v: Array, factors: Array | None) -> Array:
    def term(rows: Array, columns: Array) -> Array:
        return (take(u, rows) * take(v, columns)).sum(1, u.dtype)

    sums = at_entries(term, [mask.rows(), mask.coordinates], u.shape[1])
    return sums if factors is None else sums * factors


def locate(wanted: Matrix, stored: Matrix) -> Array:
    return index_ops.search(stored.csr, wanted.rows(), wanted.coordinates)


def _distinct(
    rows: Array, columns: Array, height: int, capacity: int
) -> tuple[Array, Array, Array, Array]:
    """The sorted rows and columns, the place of each given pair among them, and their count."""
    group, first, count = index_ops.rank([rows, columns], (), rows < height)
    first, is_kept = first[:capacity], indices.count_up(capacity) < count
    own = indices.masked(take(rows, first), is_kept, height)
    return own, indices.masked(take(columns, first), is_kept), group, count


def union(left: Matrix, right: Matrix) -> tuple[Matrix, Array, Array]:
    height, capacity = left.shape[0], min(left.nse + right.nse, math.prod(left.shape))
    rows = jnp.concatenate([left.rows(), right.rows()])
    columns = jnp.concatenate([left.coordinates, right.coordinates])
    rows, columns, group, _ = _distinct(rows, columns, height, capacity)
    in_left, in_right = (
        indices.place(indices.count_up(own.size), own, capacity, -1)
        for own in jnp.split(group, [left.nse])
    )
    positions = index_ops.compress(rows, columns, height)[0]
    return Matrix(left.shape, positions, columns, is_cleared=True), in_left, in_right


def _over_terms(
    left: Matrix, right: Matrix, size: int, step: Callable[..., Any], start: Any
) -> Any:
    """`step(state, rows, columns, places in left, places in right)` for the terms of a product.

    Only a run knows their number. They come `size` at a time, padded by a row past the end.
    """
    rows, height = left.rows(), left.shape[0]
    lengths = indices.masked(take(jnp.diff(right.positions), left.coordinates), left.valid())
    with jax.enable_x64(True):
        ends = jnp.cumsum(lengths, dtype=np.int64)
        firsts = take(right.positions, left.coordinates) - (ends - lengths)

        def turn(carried: Any) -> Any:
            terms, state = carried[0] + lax.iota(np.int64, size), carried[1]
            own = jnp.searchsorted(ends, terms, side="right").astype(np.int32)
            other = (take(firsts, own) + terms).astype(np.int32)
            row = indices.masked(take(rows, own), terms < ends[-1], height)
            return terms[-1] + 1, step(state, row, take(right.coordinates, other), own, other)

        return lax.while_loop(lambda carried: carried[0] < ends[-1], turn, (np.int64(0), start))[1]


def _chunk_of_terms(*counts: int) -> int:
    return min(max(*counts, thresholds.SMALL_CAPACITY), thresholds.PORTABLE_CHUNK)


def product_pattern(left: Matrix, right: Matrix, bound: int, is_cached: bool) -> Matrix:
    """Each chunk of terms is merged into the entries that were found so far."""
    height = left.shape[0]

    @functools.cache
    def merged(capacity: int) -> tuple[Array, Array, Array]:
        def step(state: Any, rows: Array, columns: Array, *places: Array) -> Any:
            rows, columns = jnp.concatenate([state[0], rows]), jnp.concatenate([state[1], columns])
            rows, columns, _, count = _distinct(rows, columns, height, capacity)
            # What did not fit may come again, so beyond the capacity this count is too large.
            lost = jnp.minimum(state[2], index_ops.MOST_ENTRIES - count)
            return rows, columns, lost + (count - capacity).clip(0)

        blank = jnp.zeros(capacity, np.int32)
        size = max(capacity, _chunk_of_terms(left.nse))
        start = blank + height, blank, blank[0]
        rows, columns, lost = _over_terms(left, right, size, step, start)
        count = (rows < height).sum(dtype=np.int32) + lost
        return rows, columns, jnp.minimum(count, min(bound, index_ops.MOST_ENTRIES))

    capacity, check = checks.reserve(lambda n: merged(n)[2], bound, left.nse + right.nse)
    rows, columns, _ = merged(capacity)
    positions = index_ops.compress(rows, columns, height)[0] + check
    return Matrix((height, right.shape[1]), positions, columns, is_cleared=True)


def _summed_terms(
    factors: Sequence[Matrix], values: Sequence[Array], shape: Shape, where: Callable[..., Any]
) -> Array:
    """Each is added at the index that `where` gives for its row and column."""

    def summed(*values: Array) -> Array:
        def step(total: Array, rows: Array, columns: Array, own: Array, other: Array) -> Array:
            places, terms = (
                total.at[where(rows, columns)],
                take(values[0], own) * take(values[1], other),
            )
            return places.add(terms, mode="drop", wrap_negative_indices=False)

        start = jnp.zeros(shape, values[0].dtype)
        return _over_terms(left, right, _chunk_of_terms(left.nse, right.nse), step, start)

    (left, right), is_long = factors, may_be_long(factors, values[0].dtype)
    return widened(summed, *values) if is_long else summed(*values)


def product_values(wanted: Matrix, factors: Sequence[Matrix], values: Sequence[Array]) -> Array:
    rows = wanted.rows()  # its columns may be unsorted, and may repeat
    order = portable_indices.sorting_order([rows, wanted.coordinates])
    find = functools.partial(index_ops.search, (wanted.positions, take(wanted.coordinates, order)))
    return take(_summed_terms(factors, values, (wanted.nse,), find), find(rows, wanted.coordinates))


def product_to_dense(factors: Sequence[Matrix], values: Sequence[Array]) -> Array:
    shape = factors[0].shape[0], factors[1].shape[1]
    return _summed_terms(factors, values, shape, lambda rows, columns: (rows, columns))
