"""The portable lowering of a kernel: gathers and scatters, for where our kernels cannot run.

The entries are taken in chunks, so that there is never a vector in memory for every entry. A new
pattern comes from a sort here, and is not counted and filled row by row.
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

from sparse_jit_passes.support.attributes import Result
from sparse_jit_passes.support.formats import Format, Layout

from ...backend import index_ops, portable_indices
from ...backend.kernel import Kernel, spread
from ..costs import thresholds
from ..patterns import Matrix
from ..state import Array, Shape, checks, indices
from ..state.indices import take
from .arguments import Argument
from .long_sums import widened
from .monoid import MONOIDS, Monoid

_ENTRY = "#"  # the label of an axis that runs over entries

Term = Callable[..., Array]  # maps arrays over the entries to a number or a vector for each entry


def _chunks(vectors: Sequence[Array], width: int, padding: int) -> list[Array]:
    """Pad each of `vectors`, and reshape it to `[chunks, entries]`."""
    nse = vectors[0].size
    count = math.ceil(nse / max(thresholds.PORTABLE_CHUNK // width, 1))
    extra = [(0, -nse % count, 0)]
    return [
        lax.pad(x, np.array(padding).astype(x.dtype), extra).reshape(count, -1) for x in vectors
    ]


def _at_entries(term: Term, vectors: Sequence[Array], width: int) -> Array:
    """Evaluate `term` in chunks. For each entry, it works on `width` numbers and gives one."""
    chunks = _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return term(*vectors)
    results: Array = lax.map(lambda chunk: term(*chunk), chunks)
    return results.reshape(-1)[: vectors[0].size]


def _scattered(
    monoid: Monoid, into: Array, rows: Array, term: Term, vectors: Sequence[Array], is_sorted: bool
) -> Array:
    """Reduce each entry's term into its row of `into`. A row past the end drops the term."""

    def step(total: Array, chunk: Sequence[Array]) -> tuple[Array, None]:
        scatter = getattr(total.at[chunk[0]], monoid.scatter)
        options = {"mode": "drop", "wrap_negative_indices": False, "indices_are_sorted": is_sorted}
        return scatter(term(*chunk[1:]), **options), None

    width = into.size // len(into)
    chunks = _chunks([rows], width, len(into)) + _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return step(into, [rows, *vectors])[0]
    return lax.scan(step, into, chunks)[0]


def _along_rows(
    monoid: Monoid, matrix: Matrix, term: Term, vectors: Sequence[Array], like: Any
) -> Array:
    """Reduce the terms of each row, into a result with the shape and dtype of `like`.

    A long sum is taken in blocks, to stay accurate.
    """
    rows, (height, *vector_shape) = matrix.rows(), like.shape
    blocks, count = indices.count_up(matrix.nse), matrix.nse
    block, is_sorted = monoid.block(like.dtype), True
    while block and count > block:
        blocks, count = blocks // block, count // block + 1
        pieces, blank = rows + blocks, jnp.zeros((height + count, *vector_shape), like.dtype)
        pieces = indices.masked(pieces, rows < height, len(blank))
        sums = _scattered(monoid, blank, pieces, term, vectors, is_sorted)
        rows, blocks = (indices.place(x, pieces, len(blank), height) for x in (rows, blocks))
        term, vectors = functools.partial(take, sums), [indices.count_up(len(sums))]
        is_sorted = False
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return _scattered(monoid, start, rows, term, vectors, is_sorted)


def lowered(kernel: Kernel, arguments: Sequence[Argument], given: Sequence[Array]) -> Array:
    """Emit a kernel as plain XLA operations.

    The sparse operands are in compressed rows. If there is only one, it may also be a list of
    entries.
    """
    if not any(operand.format for operand in kernel.operands[1:]):
        return _over_entries(kernel, arguments)
    if kernel.result != Result.SAMPLED:
        return _over_pairs(kernel, arguments, given)
    wanted, stored = arguments  # Both have the same labels.
    places = index_ops.search(stored.matrix.csr, wanted.matrix.rows(), wanted.matrix.coordinates)
    values = _values(wanted, indices.count_up(places.size))
    return indices.masked(kernel.scalar(values, _values(stored, places), by_xla=True), places >= 0)


def _values(argument: Argument, places: Array) -> Array:
    """Return the values at `places` of an operand that has a value for each entry."""
    dtype, implied = argument.operand.dtype, argument.operand.values
    if implied in ("ones", "numbers"):
        return jnp.ones_like(places, dtype) if implied == "ones" else (places + 1).astype(dtype)
    return take(argument.buffers[-1], places)


def _over_entries(kernel: Kernel, arguments: Sequence[Argument]) -> Array:
    """Lower a kernel with one sparse matrix, whose rows or columns index the dense operands."""
    first, sparse_labels, kept = arguments[0], kernel.operand_labels[0], kernel.result_labels
    pairs = list(zip(arguments, kernel.operand_labels, strict=True))
    sizes = {
        n: x for each, labels in pairs for n, x in zip(labels, each.operand.shape, strict=True)
    }
    vector_labels = "".join(label for label in sizes if label not in sparse_labels)
    monoid, is_list = MONOIDS[kernel.monoid], first.operand.format == Format(Layout.COO)
    rows, columns = first.buffers[1:3] if is_list else (first.matrix.rows(), first.buffers[1])
    width, dtype = math.prod(sizes[label] for label in vector_labels), first.operand.dtype
    # An operand with a number for each entry is chunked with the indices, and needs no gather.
    by_entry = [
        x.buffers[-1]
        for x, labels in pairs
        if labels == sparse_labels and x.operand.values != "ones"
    ]

    def term(rows: Array, columns: Array, *numbers: Array) -> Array:
        at, remaining, parts = (
            dict(zip(sparse_labels, (rows, columns), strict=True)),
            iter(numbers),
            [],
        )
        for argument, labels in pairs:
            array = argument.buffers[-1]
            if labels == sparse_labels:
                is_ones = argument.operand.values == "ones"
                array, labels = jnp.ones(rows.size, dtype) if is_ones else next(remaining), _ENTRY
            elif picked := next((label for label in labels if label in at), None):
                array = take(jnp.moveaxis(array, labels.index(picked), 0), at[picked])
                labels = _ENTRY + labels.replace(picked, "")
            parts.append(spread(array, labels, _ENTRY + vector_labels, sizes | {_ENTRY: rows.size}))
        summed = [1 + n for n, label in enumerate(vector_labels) if label not in kept]
        terms = kernel.scalar(*parts, by_xla=True)
        return monoid.reduce(terms, summed) if summed else terms

    vectors = rows, columns, *by_entry
    if kernel.result == Result.SAMPLED:
        return _at_entries(term, vectors, width)
    labels = sparse_labels[0] + "".join(label for label in vector_labels if label in kept)
    like = jax.ShapeDtypeStruct([sizes[label] for label in labels], dtype)
    if is_list:
        start = jnp.full(like.shape, monoid.identity(dtype))
        result = _scattered(monoid, start, rows, term, vectors, first.is_in_order)
    else:
        reduce = _along_rows if monoid.scatter else _by_prefixes
        result = reduce(monoid, first.matrix, term, vectors, like)
    return result.transpose([labels.index(label) for label in kept])


def _by_prefixes(
    monoid: Monoid, matrix: Matrix, term: Term, vectors: Sequence[Array], like: Any
) -> Array:
    """Reduce rows as `_along_rows` does, but by a scan, for a monoid that has no scatter."""

    def combine(one: Any, other: Any) -> Any:
        return other[0], jnp.where(one[0] == other[0], monoid.combine(one[1], other[1]), other[1])

    vector_axes = range(1, like.ndim)
    rows = lax.expand_dims(matrix.rows(), vector_axes)
    totals = lax.associative_scan(combine, (rows, term(*vectors)))[1]
    is_empty = lax.expand_dims(matrix.lengths() == 0, vector_axes)
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return jnp.where(is_empty, start, take(totals, matrix.positions[1:] - 1))


def _distinct(
    rows: Array, columns: Array, height: int, capacity: int
) -> tuple[Array, Array, Array, Array]:
    """Sort the pairs of a row and a column, and remove duplicates.

    Return their rows, their columns, the place of each given pair among them, and their count.
    """
    group, first, count = index_ops.rank([rows, columns], (), rows < height)
    first, is_kept = first[:capacity], indices.count_up(capacity) < count
    distinct_rows = indices.masked(take(rows, first), is_kept, height)
    return distinct_rows, indices.masked(take(columns, first), is_kept), group, count


def merged(left: Matrix, right: Matrix, *hints: bool) -> tuple[Matrix, Array, Array]:
    height, capacity = left.shape[0], min(left.nse + right.nse, math.prod(left.shape))
    rows = jnp.concatenate([left.rows(), right.rows()])
    columns = jnp.concatenate([left.coordinates, right.coordinates])
    rows, columns, group, _ = _distinct(rows, columns, height, capacity)
    in_left, in_right = (
        indices.place(indices.count_up(places.size), places, capacity, -1)
        for places in jnp.split(group, [left.nse])
    )
    positions = index_ops.compress(rows, columns, height)[0]
    return Matrix(left.shape, positions, columns, is_cleared=True), in_left, in_right


def _over_terms(
    left: Matrix, right: Matrix, size: int, step: Callable[..., Any], start: Any
) -> Any:
    """Fold `step(state, rows, columns, left_places, right_places)` over the terms of a product.

    The number of terms is known only at run time. They come `size` at a time, and padding has a row
    past the end.
    """
    rows, height = left.rows(), left.shape[0]
    lengths = indices.masked(take(jnp.diff(right.positions), left.coordinates), left.valid())
    with jax.enable_x64(True):
        ends = jnp.cumsum(lengths, dtype=np.int64)
        firsts = take(right.positions, left.coordinates) - (ends - lengths)

        def next_chunk(carried: Any) -> Any:
            terms, state = carried[0] + lax.iota(np.int64, size), carried[1]
            in_left = jnp.searchsorted(ends, terms, side="right").astype(np.int32)
            in_right = (take(firsts, in_left) + terms).astype(np.int32)
            row = indices.masked(take(rows, in_left), terms < ends[-1], height)
            return terms[-1] + 1, step(
                state, row, take(right.coordinates, in_right), in_left, in_right
            )

        return lax.while_loop(
            lambda carried: carried[0] < ends[-1], next_chunk, (np.int64(0), start)
        )[1]


def _chunk_of_terms(*counts: int) -> int:
    return min(max(*counts, thresholds.SMALL_CAPACITY), thresholds.PORTABLE_CHUNK)


def product_pattern(left: Matrix, right: Matrix, bound: int, is_cached: bool) -> Matrix:
    """Return the pattern of `left @ right`, by merging each chunk of terms into those found."""
    height = left.shape[0]

    @functools.cache
    def within(capacity: int) -> tuple[Array, Array, Array]:
        def step(state: Any, rows: Array, columns: Array, *places: Array) -> Any:
            rows, columns = jnp.concatenate([state[0], rows]), jnp.concatenate([state[1], columns])
            rows, columns, _, count = _distinct(rows, columns, height, capacity)
            # An entry that did not fit may come again, so a count beyond the capacity is too large.
            lost = jnp.minimum(state[2], index_ops.MOST_ENTRIES - count)
            return rows, columns, lost + (count - capacity).clip(0)

        blank = jnp.zeros(capacity, np.int32)
        size = max(capacity, _chunk_of_terms(left.nse))
        start = blank + height, blank, blank[0]
        rows, columns, lost = _over_terms(left, right, size, step, start)
        count = (rows < height).sum(dtype=np.int32) + lost
        return rows, columns, jnp.minimum(count, min(bound, index_ops.MOST_ENTRIES))

    capacity, check = checks.reserve(lambda n: within(n)[2], bound, left.nse + right.nse)
    rows, columns, _ = within(capacity)
    positions = index_ops.compress(rows, columns, height)[0] + check
    return Matrix((height, right.shape[1]), positions, columns, is_cleared=True)


def _over_pairs(kernel: Kernel, arguments: Sequence[Argument], given: Sequence[Array]) -> Array:
    """Lower a product of two sparse matrices, with a result that is dense or at `given`."""
    left, right = (argument.matrix for argument in arguments)
    shape = left.shape[0], right.shape[1]

    def summed(shape: Shape, where: Callable[[Array, Array], Any], *values: Array) -> Array:
        def step(total: Array, rows: Array, columns: Array, *places: Array) -> Array:
            terms = kernel.scalar(*map(take, values, places), by_xla=True)
            targets = total.at[where(rows, columns)]
            return targets.add(terms, mode="drop", wrap_negative_indices=False)

        start = jnp.zeros(shape, values[0].dtype)
        return _over_terms(left, right, _chunk_of_terms(left.nse, right.nse), step, start)

    def into(shape: Shape, where: Callable[[Array, Array], Any]) -> Array:
        values = [argument.buffers[-1] for argument in arguments]
        compute = functools.partial(summed, shape, where)
        return widened(compute, *values) if kernel.options.wide else compute(*values)

    if not given:
        return into(shape, lambda rows, columns: (rows, columns))
    wanted = Matrix(shape, given[0], given[1])
    rows = wanted.rows()  # The columns of `wanted` may be unsorted, and may repeat.
    order = portable_indices.sorting_order([rows, wanted.coordinates])
    find = functools.partial(index_ops.search, (wanted.positions, take(wanted.coordinates, order)))
    return take(into((wanted.nse,), find), find(rows, wanted.coordinates))
