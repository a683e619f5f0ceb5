"""Reducing a `Term` in one kernel, along a pattern's rows or at each of its entries."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from sparse_jit_passes.support import tuning
from sparse_jit_passes.support.attributes import LoopOptions, Result

from ...backend.kernel import Operand
from ..costs import cycles, thresholds, tiles
from ..kernels import record
from ..kernels.arguments import Argument
from ..kernels.monoid import MAX, MIN, SUM, Monoid
from ..patterns import Axes, Matrix, Pattern, Stored
from ..state import Array, indices, planner
from ..state.indices import pick
from ..values import Value, broadcast, terms, union_of
from ..values.terms import Term, Unsuitable

# A span lists the loops that index an operand: 0 for rows, 1 for columns, 2 for the vector axes.
_ENTRIES, _ROWS, _COLUMNS, _VECTOR = (0, 1), (0, 2), (1, 2), (2,)


class Totals(NamedTuple):
    """For each position of a flat result, the total and the number of the elements reduced."""

    values: Array
    counts: Array


def over_entries(monoid: Monoid, value: Value, axes: Axes) -> Totals | None:
    """Reduce a value over its entries in one kernel, or return None if listing them is better.

    The value equals its fill at every element that the totals leave out.
    """
    with contextlib.suppress(Unsuitable):
        term = _term_over_entries(value, among=tuple(range(value.ndim)))
        # A maximum's gradient finds the maximum again by comparing bits, perhaps in XLA.
        if monoid is SUM or (monoid in (MAX, MIN) and term.is_exact):
            return _by_rows(term, monoid, axes)
    return None


def summed_vectors(value: Value, axes: Axes) -> Stored | None:
    """List the sum over `axes`, if the value repeats a pattern along exactly those axes.

    The value's fill must be zero.
    """
    with contextlib.suppress(Unsuitable):
        term = _term_over_entries(value, among=axes)
        if set(term.vector_axes) == {n for n in axes if value.shape[n] > 1}:
            pattern = term.pattern.project(indices.others(value.ndim, axes))
            return Stored.here(pattern, _at_entries(term))
    return None


def summed_at(value: Value, axes: Axes, pattern: Pattern) -> Array | None:
    """Sample the sum over `axes` at `pattern`, or return None if listing the lines is better."""
    kept, length = indices.others(value.ndim, axes), math.prod(pick(value.shape, axes))
    is_long = length > 1 and pattern.likely * length >= thresholds.LEAST_FUSED
    if is_long and not value.is_built and not value.is_listed:
        with contextlib.suppress(Unsuitable):
            projected = pattern.project(indices.find(kept, range(value.ndim)))
            return _at_entries(Term(value, projected, axes))
    return None


def _term_over_entries(value: Value, among: Axes) -> Term:
    """Return `value` as a term on a pattern that, repeated along vector axes, has all its entries.

    The vector axes are chosen from `among`. Raise `Unsuitable` if there is no such term.
    """
    if value.ndim < 3 or value.sparsity.bound < thresholds.LEAST_FUSED:
        raise Unsuitable
    drivers = terms.drivers(value, {})
    vector_axes = {n for n in among if value.shape[n] > 1}.difference(*(x.varies for x in drivers))
    while vector_axes:
        pattern = union_of([terms.narrowed(x, vector_axes) for x in drivers])
        try:
            return Term(value, pattern, tuple(sorted(vector_axes)))
        except Unsuitable as error:  # One cause is a weight for each entry and attention head.
            if vector_axes.isdisjoint(error.axes):
                raise
            vector_axes = vector_axes.difference(error.axes)
    raise Unsuitable


def _sides(term: Term, kept: Iterable[int] = ()) -> tuple[Axes, Axes]:
    """Choose the row and column axes, so that each dense leaf is indexed by only one of the two."""
    pattern = term.pattern
    every = {n for n, size in enumerate(pattern.shape) if size > 1}
    spans = [x.varies & every for x in term.leaves if not x.varies.isdisjoint(term.vector_axes)]
    needed, options = every.intersection(kept), []
    for extra in (set(), *spans, *(every - span for span in spans)):
        rows = needed | extra
        columns = every.difference(rows).union(*(span for span in spans if not span <= rows))
        sides = tuple(sorted(rows)), tuple(sorted(columns))
        height, width = map(pattern.extent, sides)
        most_rows = max(pattern.likely, pattern.extent(sorted(needed)))
        if 1 < height <= most_rows and 1 < width <= pattern.likely:
            options.append((height + width, not pattern.in_order(sides[0]), sides))
    if not spans or not options:
        raise Unsuitable
    return min(options, key=lambda x: (x[0] > 2 * min(options)[0], x[1], x[0]))[2]


class _Loops:
    """The operands of a kernel that visits each entry of a term's pattern, with its vector."""

    def __init__(self, term: Term, rows: Axes, columns: Axes) -> None:
        self.term, self.sides, self.dtype = term, (rows, columns), term.value.dtype
        self.matrix: Matrix = term.pattern.matrix(rows, columns)
        self.length = math.prod(pick(term.value.shape, term.vector_axes))
        self.spans = [self._span(leaf) for leaf in term.leaves]

    def _span(self, leaf: Value) -> Axes:
        pattern_axes = leaf.varies.difference(self.term.vector_axes)
        if pattern_axes == leaf.varies and pattern_axes:
            return _ENTRIES
        return (
            _VECTOR
            if not pattern_axes
            else _ROWS
            if pattern_axes.issubset(self.sides[0])
            else _COLUMNS
        )

    def _array(self, leaf: Value, span: Axes) -> Array:
        term = self.term
        if span == _ENTRIES:
            whole = broadcast(leaf, range(leaf.ndim), term.pattern.shape)
            return self.matrix.arranged(whole.at(term.pattern).astype(self.dtype))
        axes = [*(self.sides[span[0]] if span != _VECTOR else ()), *term.vector_axes]
        places = indices.find(axes, range(leaf.ndim))
        array = broadcast(leaf, places, pick(term.value.shape, axes)).dense().astype(self.dtype)
        return array.reshape(self.length if span == _VECTOR else (-1, self.length))

    def run(self, monoid: Monoid | None, options: LoopOptions) -> Array:
        """Reduce along the rows. Without a monoid, sum over the vector axes of each entry."""
        matrix, spans, machine = self.matrix, self.spans, planner().machine
        arrays = list(map(self._array, self.term.leaves, spans))
        first = spans.index(_ENTRIES) if _ENTRIES in spans else None
        others = sorted(set(range(len(spans))) - {first}, key=lambda n: (spans[n] == _ENTRIES, n))
        at_entries = Operand(matrix.shape, self.dtype, values="entries")
        ones = Argument.pattern(matrix, self.dtype)
        arguments = [ones if first is None else Argument.sparse(matrix, arrays[first])]
        for n in others:
            dense = Argument.dense(arrays[n])
            arguments.append(Argument(at_entries, dense.buffers) if spans[n] == _ENTRIES else dense)
        term = self.term.arithmetic([first, *others])
        vectors = self.length / machine.lanes(self.dtype.itemsize)
        work = cycles.fused_term(
            self.term.pattern.likely, vectors, len(term.operations), term.function_count
        )
        column_bytes = matrix.shape[1] * self.length * self.dtype.itemsize
        ahead = tiles.prefetch_distance(machine, column_bytes * spans.count(_COLUMNS))
        labels = ",".join(
            ["ij", *("".join(pick("ijn" if monoid else "ijk", spans[n])) for n in others)]
        )
        fields: dict[str, Any] = {
            "body": term,
            "stored_only": True,
            "options": options._replace(prefetch=ahead),
        }
        if monoid is None:
            return record.reduce(
                f"{labels}->ij", arguments, [matrix.nse], work, result=Result.SAMPLED, **fields
            )
        shape = matrix.shape[0], self.length
        return record.reduce(f"{labels}->in", arguments, shape, work, monoid=monoid, **fields)


def _by_rows(term: Term, monoid: Monoid, axes: Axes) -> Totals:
    """Reduce along the rows in a kernel, and let XLA reduce any remaining `axes` afterwards."""
    shape, kept = term.value.shape, indices.others(term.value.ndim, axes)
    rows, columns = _sides(term, kept)
    loops = _Loops(term, rows, columns)
    # Registers hold the totals, the term being computed, and the leaves that are fixed in a row.
    in_registers = 2 + loops.spans.count(_ROWS) + loops.spans.count(_VECTOR)
    width = tiles.tile_width(planner().machine, loops.length, loops.dtype.itemsize, in_registers)
    options = LoopOptions(width, block=monoid.block(loops.dtype))
    values, kernel_axes = loops.run(monoid, options), (*rows, *term.vector_axes)
    counts = jnp.broadcast_to(loops.matrix.lengths()[:, None], values.shape)

    def finished(array: Array, by: Monoid) -> Array:
        left = [n for n in kernel_axes if n not in axes]
        array = by.reduce(
            array.reshape(pick(shape, kernel_axes)),
            [kernel_axes.index(n) for n in kernel_axes if n in axes],
        )
        return lax.transpose(array, [left.index(n) for n in sorted(left)]).reshape(-1)

    return Totals(finished(values, monoid), finished(counts, SUM))


def _at_entries(term: Term) -> Array:
    loops = _Loops(term, *_sides(term))
    width = tuning.reduction_width(planner().machine, loops.length, loops.dtype.itemsize)
    return loops.matrix.restored(loops.run(None, LoopOptions(width)), term.pattern.scope)
