"""Relating two patterns: their union, and where the entries of one are in the other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ...backend import index_ops
from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from ..patterns import CANONICAL, Matrix, Pattern
from ..state import Array, counts, indices
from . import families


def afford_dense_keys(patterns: Sequence[Pattern]) -> bool:
    return any(pattern.affords_dense(math.prod(pattern.shape)) for pattern in patterns)


def shared_keys(*patterns: Pattern) -> tuple[list[Array], int]:
    """Small numbers for the coordinates of each pattern, in their order, and how many there may be.

    Equal coordinates get equal numbers. However large the shape, a dense array may span them.
    """
    shape, sizes = patterns[0].shape, [pattern.nse for pattern in patterns]
    if afford_dense_keys(patterns):
        return [pattern.key(range(len(shape))) for pattern in patterns], math.prod(shape)
    coords = [jnp.concatenate(each) for each in zip(*(p.coords for p in patterns), strict=True)]
    valid = jnp.concatenate([pattern.mask() for pattern in patterns])
    group, _, _ = index_ops.rank(coords, shape, valid)
    return jnp.split(indices.masked(group, valid), np.cumsum(sizes[:-1])), sum(sizes)


def _aligned(left: Pattern, right: Pattern) -> tuple[Matrix, Matrix]:
    """Two canonical patterns as matrices with the same rows and columns, in the entries' order."""
    rank, entries = len(left.shape), counts.room(left.nse + right.nse)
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
    """Whether it is known, without looking at them, that `whole` has every entry of `part`."""
    return all(any(piece.is_within(own) for own in _parts(whole)) for piece in _parts(part))


def union(patterns: Sequence[Pattern]) -> Pattern:
    """Of patterns that are free of duplicates."""
    merged, *rest = patterns
    for pattern in rest:
        if not includes(merged, pattern):
            merged = pattern if includes(pattern, merged) else _union_of_two(merged, pattern)
    return merged


def _union_of_two(one: Pattern, other: Pattern) -> Pattern:
    def derive() -> Pattern:
        indices.check_count(one.nse + other.nse, "a sum of sparse arrays")
        left, right = one.canonical(), other.canonical()
        matrix, *places = families.union(*_aligned(left.pattern, right.pattern))
        cached = one.cached and other.cached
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


def _through(first: Array | None, places: Array) -> Array:
    return places if first is None else indices.take_or(first, places, places)


def locate(wanted: Pattern, stored: Pattern) -> Array:
    """For each entry of `wanted`, the entry of `stored` at its coordinates, or -1."""

    def derive() -> Array:
        table = stored.canonical()
        if (few := _searched(wanted, table.pattern)) is not None:
            return indices.masked(_through(table.first, few), wanted.valid, -1)
        query = wanted.canonical()
        found = families.locate(*_aligned(query.pattern, table.pattern))
        return indices.masked(_through(table.first, query.backward(found)), wanted.valid, -1)

    return wanted.entries.once(("locate", wanted.axes, stored), derive, stored.entries)


def _searched(wanted: Pattern, table: Pattern) -> Array | None:
    """By bisection, if so few are wanted that a merge would mostly pass over the others."""
    rank = len(table.shape)
    if not rank or thresholds.SEARCHED_RATIO * wanted.likely > table.likely:
        return None
    rows, columns = range(rank - 1), [rank - 1]
    if not table.affords_dense(table.extent(rows)) or table.shape[-1] > MOST_ENTRIES:
        return None
    return index_ops.search(table.matrix(rows, columns).csr, wanted.key(rows), wanted.key(columns))
