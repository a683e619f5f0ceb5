"""Rules for how JAX addresses factors: their triangle, their diagonal, and the order of rows."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from ..state import Shape, indices
from .meanings import ORDERS, Meaning, Node, Role, Step, arranged, rule
from .substitutions import after


@rule("iota")
def _count(step: Step) -> Meaning | None:
    is_exact = step.aval.dtype.kind == "i" and step.aval.dtype.itemsize >= 4
    is_long = step.aval.shape[step.params["dimension"]] > 1
    return Meaning(Role.COUNT, (step.params["dimension"],)) if is_exact and is_long else None


@rule("concatenate")
def _equal_counts(step: Step, *parts: Node) -> Meaning | None:
    counts = [part.playing(Role.COUNT) for part in parts]
    are_equal = len({count and count.axes for count in counts}) == 1
    is_across = counts[0] and step.params["dimension"] not in counts[0].axes
    return counts[0] if are_equal and is_across else None


@rule("lt")
def _is_negative(step: Step, index: Node, bound: Node) -> Meaning | None:
    """Recognise JAX's test for a negative index, which is false for a count or a permutation."""
    return (
        Meaning(Role.FALSE, ())
        if index.playing(Role.COUNT, *ORDERS) and bound.number() == 0
        else None
    )


@rule("ge")
def _triangle(step: Step, left: Node, right: Node) -> Meaning | None:
    rows, columns = left.playing(Role.COUNT), right.playing(Role.COUNT)
    return rows and columns and Meaning(Role.TRIANGLE, rows.axes + columns.axes)


@rule("select_n")
def _clear_above(step: Step, test: Node, outside: Node, *inside: Node) -> Meaning | None:
    triangle, factor = (
        test.playing(Role.TRIANGLE),
        inside[-1].playing(Role.FACTORS) if inside else None,
    )
    if not (triangle and factor and factor.of.is_hermitian):
        return None
    return factor if triangle.axes == factor.axes[-2:] and outside.number() == 0 else None


@rule("lu_pivots_to_permutation")
def _permutation(step: Step, operand: Node) -> Meaning | None:
    pivots = operand.playing(Role.PIVOTS)
    is_whole = pivots and operand.shape == step.aval.shape and pivots.axes[-1] == step.aval.ndim - 1
    return pivots.but(role=Role.PERMUTATION) if pivots and is_whole else None


@rule("sort")
def _inverse_permutation(step: Step, keys: Node, *values: Node) -> Meaning | None:
    order, count = (
        keys.playing(Role.PERMUTATION),
        values[-1].playing(Role.COUNT) if values else None,
    )
    is_along = order and count and order.axes[-1:] == count.axes == (step.params["dimension"],)
    return order.but(role=Role.INVERSE_PERMUTATION) if order and is_along else None


class Lines:
    """How a gather or a scatter pairs the axes of the indexed array with the result or updates."""

    def __init__(self, step: Step, target: Shape, other: Shape) -> None:
        # Gather and scatter list the same five things, in the same order.
        window, collapsed, self.indexed, target_batch, idx_batch = step.params["dimension_numbers"]
        self.of_indices = indices.others(len(other), window)
        pairs = [
            *zip(indices.others(len(target), collapsed, target_batch), window, strict=True),
            *zip(target_batch, indices.pick(self.of_indices, idx_batch), strict=True),
        ]
        # These axes are not indexed, and pass through whole.
        self.places = {n: x for n, x in pairs if n not in self.indexed and target[n] == other[x]}
        self.is_whole = all(
            size == 1 or n in self.places or n in self.indexed for n, size in enumerate(target)
        ) and all(other[x] == 1 for n, x in pairs if n in self.indexed)


@rule("gather")
def _diagonal(step: Step, operand: Node, vectors: Node) -> Meaning | None:
    factors, count = operand.playing(Role.FACTORS), vectors.playing(Role.COUNT)
    if not (factors and count):
        return None
    lines, (*batch, row, column) = Lines(step, operand.shape, step.aval.shape), factors.axes
    is_full = (
        count.axes[0] < len(lines.of_indices) and vectors.shape[count.axes[0]] == operand.shape[row]
    )
    if not (is_full and lines.is_whole and set(lines.indexed) == {row, column}):
        return None
    return factors.but(
        role=Role.DIAGONAL,
        axes=(*indices.pick(lines.places, batch), lines.of_indices[count.axes[0]]),
        stand_in=Node(jnp.ones(step.aval.shape, step.aval.dtype)),
        power=1,
        is_signed=not factors.of.is_hermitian,
    )


@rule("gather", "scatter-add")
def _permute(step: Step, target: Node, vectors: Node, *updates: Node) -> Meaning | Node | None:
    """Recognise a permutation of rows. A scatter into zeros, a gather's transpose, undoes one."""
    if (order := vectors.playing(*ORDERS)) is None or (updates and target.number() != 0):
        return None
    right, shape = (updates or [target])[0], step.aval.shape
    other = right.shape if updates else shape
    lines = Lines(step, target.shape, other)
    if not lines.is_whole or len(lines.indexed) != 1:
        return None
    axes = indices.pick(lines.of_indices, order.axes)
    places, role = lines.places | {lines.indexed[0]: axes[-1]}, order.role
    if other[axes[-1]] != target.shape[lines.indexed[0]]:
        return None
    if updates:
        places, (role,) = {x: n for n, x in places.items()}, set(ORDERS) - {role}
        if any(size != 1 and n not in places for n, size in enumerate(other)):
            return None
        axes = indices.pick(places, axes)
    moves = [places.get(axis) for axis in range(len(right.shape))]
    return after(role, order.but(axes=axes), _arranged(right, moves, shape))


def _arranged(node: Node, places: Sequence[int | None], shape: Shape) -> Node:
    if halfway := node.playing(Role.HALFWAY):
        stand_in = _arranged(halfway.stand_in, places, shape)
        halfway = halfway.but(axes=indices.pick(places, halfway.axes), stand_in=stand_in)
    return Node(arranged(node.array, places, shape), halfway)
