"""The second lowering of a kernel: gathers and scatters, for where the sparsifier's cannot go.

It takes the entries in chunks, so that it holds no vector for each of them. A new pattern is not
counted and filled row by row here, but comes from a sort.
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

Term = Callable[..., Array]  # from some vectors over entries, to a number or a vector for each


def _chunks(vectors: Sequence[Array], width: int, padding: int) -> list[Array]:
    """Each as `[chunks, entries]`."""
    nse = vectors[0].size
    count = math.ceil(nse / max(thresholds.PORTABLE_CHUNK // width, 1))
    extra = [(0, -nse % count, 0)]
    return [
        lax.pad(x, np.array(padding).astype(x.dtype), extra).reshape(count, -1) for x in vectors
    ]


def _at_entries(term: Term, vectors: Sequence[Array], width: int) -> Array:
    """`term` holds `width` numbers for each entry, and gives one."""
    chunks = _chunks(vectors, width, 0)
    if len(chunks[0]) == 1:
        return term(*vectors)
    results: Array = lax.map(lambda chunk: term(*chunk), chunks)
    return results.reshape(-1)[: vectors[0].size]


def _scattered(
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


def _along_rows(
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
        sums = _scattered(monoid, blank, pieces, term, vectors, is_sorted)
        rows, blocks = (indices.place(x, pieces, len(blank), height) for x in (rows, blocks))
        term, vectors = functools.partial(take, sums), [indices.count_up(len(sums))]
        is_sorted = False
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return _scattered(monoid, start, rows, term, vectors, is_sorted)


def lowered(kernel: Kernel, arguments: Sequence[Argument], given: Sequence[Array]) -> Array:
    """Its sparse operands are in compressed rows. A single one may also be a list of entries."""
    if not any(operand.format for operand in kernel.operands[1:]):
        return _over_entries(kernel, arguments)
    if kernel.result != Result.SAMPLED:
        return _over_pairs(kernel, arguments, given)
    wanted, stored = arguments  # with the same labels
    places = index_ops.search(stored.matrix.csr, wanted.matrix.rows(), wanted.matrix.coordinates)
    own = _values(wanted, indices.count_up(places.size))
    return indices.masked(kernel.scalar(own, _values(stored, places), by_xla=True), places >= 0)


def _values(argument: Argument, places: Array) -> Array:
    """Of an operand that has one for each entry."""
    dtype, implied = argument.operand.dtype, argument.operand.values
    if implied in ("ones", "numbers"):
        return jnp.ones_like(places, dtype) if implied == "ones" else (places + 1).astype(dtype)
    return take(argument.buffers[-1], places)


def _over_entries(kernel: Kernel, arguments: Sequence[Argument]) -> Array:
    """One sparse matrix, and dense operands that its rows or its columns pick from."""
    first, own, kept = arguments[0], kernel.operand_labels[0], kernel.result_labels
    pairs = list(zip(arguments, kernel.operand_labels, strict=True))
    sizes = {
        n: x for each, labels in pairs for n, x in zip(labels, each.operand.shape, strict=True)
    }
    lanes = "".join(label for label in sizes if label not in own)
    monoid, is_list = MONOIDS[kernel.monoid], first.operand.format == Format(Layout.COO)
    rows, columns = first.buffers[1:3] if is_list else (first.matrix.rows(), first.buffers[1])
    width, dtype = math.prod(sizes[label] for label in lanes), first.operand.dtype
    # What has a number for each entry is cut into chunks with the indices, and needs no gather.
    by_entry = [
        x.buffers[-1] for x, labels in pairs if labels == own and x.operand.values != "ones"
    ]

    def term(rows: Array, columns: Array, *numbers: Array) -> Array:
        at, remaining, parts = dict(zip(own, (rows, columns), strict=True)), iter(numbers), []
        for argument, labels in pairs:
            array = argument.buffers[-1]
            if labels == own:
                is_ones = argument.operand.values == "ones"
                array, labels = jnp.ones(rows.size, dtype) if is_ones else next(remaining), _ENTRY
            elif picked := next((label for label in labels if label in at), None):
                array = take(jnp.moveaxis(array, labels.index(picked), 0), at[picked])
                labels = _ENTRY + labels.replace(picked, "")
            parts.append(spread(array, labels, _ENTRY + lanes, sizes | {_ENTRY: rows.size}))
        summed = [1 + n for n, label in enumerate(lanes) if label not in kept]
        terms = kernel.scalar(*parts, by_xla=True)
        return monoid.reduce(terms, summed) if summed else terms

    vectors = rows, columns, *by_entry
    if kernel.result == Result.SAMPLED:
        return _at_entries(term, vectors, width)
    labels = own[0] + "".join(label for label in lanes if label in kept)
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
    """As `_along_rows`, for a monoid that no scatter has."""

    def combine(one: Any, other: Any) -> Any:
        return other[0], jnp.where(one[0] == other[0], monoid.combine(one[1], other[1]), other[1])

    lanes = range(1, like.ndim)
    rows = lax.expand_dims(matrix.rows(), lanes)
    totals = lax.associative_scan(combine, (rows, term(*vectors)))[1]
    is_empty = lax.expand_dims(matrix.lengths() == 0, lanes)
    start = jnp.full(like.shape, monoid.identity(like.dtype))
    return jnp.where(is_empty, start, take(totals, matrix.positions[1:] - 1))


def _distinct(
    rows: Array, columns: Array, height: int, capacity: int
) -> tuple[Array, Array, Array, Array]:
    """The sorted rows and columns, the place of each given pair among them, and their count."""
    group, first, count = index_ops.rank([rows, columns], (), rows < height)
    first, is_kept = first[:capacity], indices.count_up(capacity) < count
    own = indices.masked(take(rows, first), is_kept, height)
    return own, indices.masked(take(columns, first), is_kept), group, count


def merged(left: Matrix, right: Matrix, *hints: bool) -> tuple[Matrix, Array, Array]:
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
    def within(capacity: int) -> tuple[Array, Array, Array]:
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

    capacity, check = checks.reserve(lambda n: within(n)[2], bound, left.nse + right.nse)
    rows, columns, _ = within(capacity)
    positions = index_ops.compress(rows, columns, height)[0] + check
    return Matrix((height, right.shape[1]), positions, columns, is_cleared=True)


def _over_pairs(kernel: Kernel, arguments: Sequence[Argument], given: Sequence[Array]) -> Array:
    """A sum over the pairs of entries that meet in a product: dense, or at a `given` pattern."""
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
        own = functools.partial(summed, shape, where)
        return widened(own, *values) if kernel.options.wide else own(*values)

    if not given:
        return into(shape, lambda rows, columns: (rows, columns))
    wanted = Matrix(shape, given[0], given[1])
    rows = wanted.rows()  # its columns may be unsorted, and may repeat
    order = portable_indices.sorting_order([rows, wanted.coordinates])
    find = functools.partial(index_ops.search, (wanted.positions, take(wanted.coordinates, order)))
    return take(into((wanted.nse,), find), find(rows, wanted.coordinates))
