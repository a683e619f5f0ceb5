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
from ..state import Array, indices, planner
from ..state.indices import take

Term = Callable[..., Array]  # from some vectors over entries, to a number or a vector for each

SCATTERS = {
    "reduce_sum": "add",
    "reduce_prod": "multiply",
    "reduce_max": "max",
    "reduce_min": "min",
}
_BITWISE = {
    "reduce_or": lax.bitwise_or,
    "reduce_and": lax.bitwise_and,
    "reduce_xor": lax.bitwise_xor,
}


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
    operation: str, into: Array, rows: Array, term: Term, vectors: Sequence[Array], is_sorted: bool
) -> Array:
    """`into`, with each entry's term reduced into its row. A row past the end drops it."""

    def step(total: Array, chunk: Sequence[Array]) -> tuple[Array, None]:
        scatter = getattr(total.at[chunk[0]], SCATTERS[operation])
        options = {"mode": "drop", "wrap_negative_indices": False, "indices_are_sorted": is_sorted}
        return scatter(term(*chunk[1:]), **options), None

    width = into.size // len(into)
    chunks = _chunks([rows], width, len(into)) + _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return step(into, [rows, *vectors])[0]
    return lax.scan(step, into, chunks)[0]


def _identity(operation: str, shape: Sequence[int], dtype: Any) -> Array:
    return jnp.broadcast_to(getattr(lax, operation)(jnp.zeros(0, dtype), (0,)), shape)


def along_rows(
    operation: str, matrix: Matrix, term: Term, vectors: Sequence[Array], like: Any
) -> Array:
    """`like` has the shape and dtype of the result. A long sum goes in blocks, to stay accurate."""
    rows, (height, *lanes) = _rows(matrix), like.shape
    blocks, count = indices.count_up(matrix.nse), matrix.nse
    is_sum, is_sorted = operation == "reduce_sum" and like.dtype.kind in "fc", True
    while is_sum and count > thresholds.PORTABLE_BLOCK:
        blocks, count = blocks // thresholds.PORTABLE_BLOCK, count // thresholds.PORTABLE_BLOCK + 1
        pieces, blank = rows + blocks, jnp.zeros((height + count, *lanes), like.dtype)
        pieces = indices.masked(pieces, rows < height, len(blank))
        sums = scattered(operation, blank, pieces, term, vectors, is_sorted)
        rows, blocks = (indices.place(x, pieces, len(blank), height) for x in (rows, blocks))
        term, vectors, is_sorted = (
            functools.partial(take, sums),
            [indices.count_up(len(sums))],
            False,
        )
    start = _identity(operation, like.shape, like.dtype)
    return scattered(operation, start, rows, term, vectors, is_sorted)


def _rows(matrix: Matrix) -> Array:
    return index_ops.expand(matrix.positions, matrix.nse)


def multiply(
    side: Any, dense: Array, *, inner_first: bool = True, rows_first: bool = True
) -> Array:
    """As `spmm.multiply`. It takes the entries in any order, so nothing is converted."""
    pattern, height, dense = side.pattern, side.shape[0], dense if inner_first else dense.T
    with pattern.deriving():
        rows = indices.masked(pattern.key(side.rows), pattern.valid, height)

    def term(values: Array, columns: Array) -> Array:
        return lax.expand_dims(values, range(1, dense.ndim)) * take(dense, columns)

    vectors = side.stored.values.astype(side.dtype), pattern.key(side.columns)
    start = jnp.zeros((height, *dense.shape[1:]), side.dtype)
    result = scattered("reduce_sum", start, rows, term, vectors, pattern.in_order(side.rows))
    return result if rows_first else result.T


def reduce_rows(operation: str, matrix: Matrix, values: Array) -> Array:
    like = jax.ShapeDtypeStruct((matrix.shape[0], *values.shape[1:]), values.dtype)
    if operation not in _BITWISE:
        places = [indices.count_up(matrix.nse)]
        return along_rows(operation, matrix, functools.partial(take, values), places, like)

    def combine(one: Any, other: Any) -> Any:  # no scatter has these
        return other[0], jnp.where(
            one[0] == other[0], _BITWISE[operation](one[1], other[1]), other[1]
        )

    lanes = range(1, values.ndim)
    totals = lax.associative_scan(combine, (lax.expand_dims(_rows(matrix), lanes), values))[1]
    is_empty = lax.expand_dims(jnp.diff(matrix.positions) == 0, lanes)
    start = _identity(operation, like.shape, like.dtype)
    return jnp.where(is_empty, start, take(totals, matrix.positions[1:] - 1))


def reduce_vectors(operation: str, matrix: Matrix, vectors: Array) -> Array:
    return reduce_rows(operation, matrix, matrix.arranged(vectors))


def masked_product(mask: Matrix, u: Array, v: Array, factors: Array | None) -> Array:
    def term(rows: Array, columns: Array) -> Array:
        return (take(u, rows) * take(v, columns)).sum(1, u.dtype)

    sums = at_entries(term, [_rows(mask), mask.coordinates], u.shape[1])
    return sums if factors is None else sums * factors


def locate(wanted: Matrix, stored: Matrix) -> Array:
    csr = stored.positions, stored.coordinates
    return index_ops.search(csr, _rows(wanted), wanted.coordinates)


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
    rows = jnp.concatenate([_rows(left), _rows(right)])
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
    rows, height = _rows(left), left.shape[0]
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


def product_pattern(left: Matrix, right: Matrix, bound: int) -> Matrix:
    """Each chunk of terms is merged into the entries that were found so far."""
    height = left.shape[0]

    @functools.cache
    def merged(capacity: int) -> tuple[Array, Array, Array]:
        def step(state: Any, rows: Array, columns: Array, *places: Array) -> Any:
            rows, columns = jnp.concatenate([state[0], rows]), jnp.concatenate([state[1], columns])
            rows, columns, _, count = _distinct(rows, columns, height, capacity)
            # What did not fit may come again, so beyond the capacity this count is too large.
            lost = jnp.minimum(state[2], index_ops.MOST_ENTRIES - count) + (count - capacity).clip(
                0
            )
            return rows, columns, lost

        blank = jnp.zeros(capacity, np.int32)
        size = max(capacity, _chunk_of_terms(left.nse))
        rows, columns, lost = _over_terms(
            left, right, size, step, (blank + height, blank, blank[0])
        )
        count = (rows < height).sum(dtype=np.int32) + lost
        return rows, columns, jnp.minimum(count, min(bound, index_ops.MOST_ENTRIES))

    capacity, check = planner().reserve(lambda n: merged(n)[2], bound, left.nse + right.nse)
    rows, columns, _ = merged(capacity)
    positions = index_ops.compress(rows, columns, height)[0] + check
    return Matrix((height, right.shape[1]), positions, columns, is_cleared=True)


def _summed_terms(left: Any, right: Any, start: Array, where: Callable[..., Any]) -> Array:
    """Each is added at the index that `where` gives for its row and column."""
    a, b = (Matrix(x.operand.shape, *x.buffers[:2]) for x in (left, right))

    def step(total: Array, rows: Array, columns: Array, own: Array, other: Array) -> Array:
        terms = take(left.buffers[2], own) * take(right.buffers[2], other)
        return total.at[where(rows, columns)].add(terms, mode="drop", wrap_negative_indices=False)

    result: Array = _over_terms(a, b, _chunk_of_terms(a.nse, b.nse), step, start)
    return result


def product_values(wanted: Matrix, left: Any, right: Any, work: float) -> Array:
    rows = _rows(wanted)  # its columns may be unsorted, and may repeat
    order = portable_indices.sorting_order([rows, wanted.coordinates])
    find = functools.partial(index_ops.search, (wanted.positions, take(wanted.coordinates, order)))
    sums = _summed_terms(left, right, jnp.zeros(wanted.nse, left.operand.dtype), find)
    return take(sums, find(rows, wanted.coordinates))


def product_to_dense(left: Any, right: Any, work: float) -> Array:
    start = jnp.zeros((left.operand.shape[0], right.operand.shape[1]), left.operand.dtype)
    return _summed_terms(left, right, start, lambda rows, columns: (rows, columns))
