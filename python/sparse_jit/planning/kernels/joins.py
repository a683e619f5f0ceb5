"""Relating two patterns: their union, and where the entries of one are in the other."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.attributes import Result

from ...backend import index_ops
from ...backend.arithmetic import Arithmetic, Operation
from ...backend.index_ops import MOST_ENTRIES
from ...backend.targets import portably
from ..costs import cycles, thresholds
from ..patterns import CANONICAL, Matrix, Pattern, Stored
from ..state import Array, checks, counts, indices, planner
from . import portable, record
from .arguments import Argument


def afford_dense_keys(patterns: Sequence[Pattern]) -> bool:
    return any(pattern.affords_dense(math.prod(pattern.shape)) for pattern in patterns)


def shared_keys(*patterns: Pattern) -> tuple[list[Array], int]:
    """Return a small key for each entry of each pattern, and a bound on the keys.

    Keys sort as the coordinates do, and equal coordinates get equal keys. A dense array over the
    keys is affordable, however large the shape is.
    """
    shape, sizes = patterns[0].shape, [pattern.nse for pattern in patterns]
    if afford_dense_keys(patterns):
        return [pattern.key(range(len(shape))) for pattern in patterns], math.prod(shape)
    coords = [jnp.concatenate(each) for each in zip(*(p.coords for p in patterns), strict=True)]
    valid = jnp.concatenate([pattern.mask() for pattern in patterns])
    group, _, _ = index_ops.rank(coords, shape, valid)
    return jnp.split(indices.masked(group, valid), np.cumsum(sizes[:-1])), sum(sizes)


def _aligned(left: Pattern, right: Pattern) -> tuple[Matrix, Matrix]:
    """View two canonical patterns as matrices of one shape, keeping the order of the entries."""
    rank, entries = len(left.shape), counts.generous(left.nse + right.nse)
    most_rows = thresholds.MERGED_ROWS_PER_ENTRY * entries
    for split in (*range(rank - 1, 0, -1), 0):
        rows, columns = range(split), range(split, rank)
        height, width = left.extent(rows), left.extent(columns)
        if height <= max(most_rows, thresholds.LEAST_MERGED_ROWS) and width <= MOST_ENTRIES:
            return left.matrix(rows, columns), right.matrix(rows, columns)
    keys, width = shared_keys(left, right)
    one, other = (
        pattern.compressed(jnp.zeros_like(key), key, (1, width), in_order=True)
        for pattern, key in zip((left, right), keys, strict=True)
    )
    return one, other


def _parts(pattern: Pattern) -> frozenset[Pattern]:
    return pattern.entries.memo.get(("parts", pattern.axes), frozenset([pattern]))


def includes(whole: Pattern, part: Pattern) -> bool:
    """Tell whether `whole` is known to have every entry of `part`, without reading any index."""
    return all(
        any(piece.is_within(whole_piece) for whole_piece in _parts(whole)) for piece in _parts(part)
    )


def union(patterns: Sequence[Pattern], *, is_loose: bool = False) -> Pattern:
    """Return the union of patterns that have no duplicates.

    `is_loose` says that the patterns may be mostly padding.
    """
    merged, *rest = patterns
    for pattern in rest:
        if not includes(merged, pattern):
            merged = (
                pattern if includes(pattern, merged) else _union_of_two(merged, pattern, is_loose)
            )
    return merged


def _union_of_two(one: Pattern, other: Pattern, is_loose: bool) -> Pattern:
    def derive() -> Pattern:
        indices.check_count(one.nse + other.nse, "a sum of sparse arrays")
        left, right = one.canonical(), other.canonical()
        cached = one.cached and other.cached
        matrix, *places = _merged(*_aligned(left.pattern, right.pattern), is_loose, cached)
        if matrix.shape == one.shape:
            merged = Pattern.of_matrix(matrix, cached=cached)
        else:
            coords = [
                jnp.where(places[0] >= 0, indices.take(a, places[0]), indices.take(b, places[1]))
                for a, b in zip(left.pattern.coords, right.pattern.coords, strict=True)
            ]
            merged = Pattern.listing(coords, one.shape, matrix.valid(), cached=cached, **CANONICAL)
        for source, canonical, found in zip((one, other), (left, right), places, strict=True):
            merged.entries.memo["locate", merged.axes, source] = _through(canonical.first, found)
        merged.entries.memo["parts", merged.axes] = _parts(one) | _parts(other)
        return merged

    return one.entries.once(("union", one.axes, other), derive, other.entries)


@portably(portable.merged)
def _merged(
    left: Matrix, right: Matrix, is_loose: bool, is_cached: bool
) -> tuple[Matrix, Array, Array]:
    """Return the merged pattern, and the place of each of its entries in each operand, or -1."""
    arguments = [Argument.pattern(matrix, np.int64, "numbers") for matrix in (left, right)]
    room = counts.at_most(left.nse + right.nse, left.shape[0] * left.shape[1])
    work = cycles.merging(counts.likely(room))
    merge = functools.partial(record.reduce, "ij,ij->ij", arguments, work=work, body=_pair())
    lengths = merge(left.shape[:1], result=Result.COUNT)
    total, check = index_ops.offsets(lengths, 0)[1], None
    if counts.is_counted(room):
        room, check = counts.narrowed(room, total)
    elif is_loose and room > thresholds.LEAST_COUNTED:
        likely = max(left.nse, right.nse)
        room, check = checks.reserve(lambda _: total, room, likely, room, is_cached=is_cached)
    positions, _ = index_ops.offsets(lengths if check is None else lengths + check, room)
    columns, *places = merge([room], given=[positions], result=Result.PLACES)
    return Matrix(left.shape, positions, columns, is_cleared=True), places[0], places[1]


@functools.cache
def _pair() -> Arithmetic:
    """Return a kernel body that packs the numbers of two entries into the halves of an int64."""
    multiply = tuple(jax.make_jaxpr(lax.mul)(1, 1).eqns[0].params.items())
    shifted = Operation(lax.mul_p, multiply, (1, float(1 << 32).hex()))
    return Arithmetic(np.dtype(np.int64), (shifted, Operation(lax.add_p, (), (0, 2))))


def combined(left: Stored, right: Stored, body: Arithmetic, *, intersects: bool) -> Stored:
    """Return the sum, difference or product of two matrices, with values computed in the merge.

    That beats gathering the values afterwards, if the places to gather from would not be kept.
    """
    sides = [side.canonical() for side in (left, right)]
    with sides[0].pattern.deriving(sides[1].pattern.scope):
        matrices = [side.pattern.matrix([0], [1]) for side in sides]
        (height, width), sizes = matrices[0].shape, [matrix.nse for matrix in matrices]
        room, work = (
            min(min(sizes) if intersects else sum(sizes), height * width),
            cycles.merging(sum(sizes)),
        )
        merge = functools.partial(record.reduce, "ij,ij->ij", work=work, body=body)
        patterns = [Argument.pattern(matrix, body.dtype) for matrix in matrices]
        positions, _ = index_ops.offsets(merge(patterns, [height], result=Result.COUNT), room)
    arguments = [Argument.sparse(x, side.values) for x, side in zip(matrices, sides, strict=True)]
    columns, values = merge(arguments, [room], given=[positions], result=Result.ENTRIES)
    merged = Matrix((height, width), positions, columns, is_cleared=True)
    pattern = Pattern.of_matrix(merged)
    return Stored(pattern, values, planner().scope, cleared=pattern)


def _located(wanted: Matrix, stored: Matrix) -> Array:
    """Return the place in `stored` of each entry of `wanted`, or -1 where there is none."""
    arguments = [Argument.pattern(wanted), Argument.pattern(stored, values="numbers")]
    work = cycles.merging(counts.likely(wanted.nse + stored.nse))
    numbers: Array = record.reduce(
        "ij,ij->ij", arguments, [wanted.nse], work, result=Result.SAMPLED
    )
    return numbers - 1


def _through(first: Array | None, places: Array) -> Array:
    return places if first is None else indices.take_or(first, places, places)


def locate(wanted: Pattern, stored: Pattern) -> Array:
    """Return, for each entry of `wanted`, the entry of `stored` at the same coordinates, or -1."""

    def derive() -> Array:
        table = stored.canonical()
        if (few := _searched(wanted, table.pattern)) is not None:
            return indices.masked(_through(table.first, few), wanted.valid, -1)
        query = wanted.canonical()
        found = _located(*_aligned(query.pattern, table.pattern))
        return indices.masked(_through(table.first, query.backward(found)), wanted.valid, -1)

    return wanted.entries.once(("locate", wanted.axes, stored), derive, stored.entries)


def _searched(wanted: Pattern, table: Pattern) -> Array | None:
    """Locate entries by bisection, if so few are wanted that a merge would mostly skip others."""
    rank = len(table.shape)
    if not rank or thresholds.SEARCHED_RATIO * wanted.likely > table.likely:
        return None
    rows, columns = range(rank - 1), [rank - 1]
    if not table.affords_dense(table.extent(rows)) or table.shape[-1] > MOST_ENTRIES:
        return None
    return index_ops.search(table.matrix(rows, columns).csr, wanted.key(rows), wanted.key(columns))
