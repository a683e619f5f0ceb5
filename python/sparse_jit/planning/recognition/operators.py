"""Rules for an operator: a matrix that is expensive to build, but cheap to apply to a few vectors.

Scaling an operator, adding to it and multiplying it by other matrices give operators again. A
product with a thin array, or a read of a few lines, is replaced by applying the operator.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..linalg.vectors import times
from ..state import Array, Shape, indices
from .indexing import Lines
from .meanings import Meaning, Node, Role, Step, arranged, rule

# This maps rows `[*batch, vectors, length]`, and whether to transpose, to rows of that form.
Apply = Callable[[Array, bool], Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    apply: Apply
    is_differentiated: bool
    parts: int = 1  # the number of operators combined; each is traced at every application


def meaning_of(apply: Apply, axes: Sequence[int], *, is_differentiated: bool) -> Meaning:
    return Meaning(
        Role.OPERATOR, tuple(axes), Operator(apply, is_differentiated), conjugated=(False,)
    )


def _operator(node: Node) -> Meaning | None:
    found = node.playing(Role.OPERATOR)
    return found if found and not found.is_constant else None


def gathered(array: Array, places: Sequence[int | None], shape: Shape) -> Array:
    """Put the array's axes at `places`, and add axes of length one up to the rank of `shape`."""
    sizes = {place: size for place, size in zip(places, array.shape, strict=True)}
    return arranged(array, places, tuple(sizes.get(n, 1) for n in range(len(shape))))


def _is_widened(node: Node, step: Step) -> bool:
    return bool(jnp.promote_types(node.array.dtype, step.aval.dtype) == step.aval.dtype)


def _for_wider_types(function: Apply, dtype: Any) -> Apply:
    def apply(rows: Array, transposed: bool) -> Array:
        if rows.dtype.kind == dtype.kind:
            return function(rows.astype(dtype), transposed).astype(rows.dtype)
        parts = function(jnp.concatenate([rows.real, rows.imag], -2).astype(dtype), transposed)
        return lax.complex(*jnp.split(parts, 2, -2)).astype(rows.dtype)

    return apply


def _function(node: Node, axes: Sequence[int | None]) -> Apply:
    """Return a function that applies the node, which is an operator or any other matrix.

    `axes` are the node's axes for the batch, the rows and the columns.
    """
    meaning = _operator(node)
    if (
        meaning
        and meaning.axes[:-2] == tuple(axes[:-2])
        and set(meaning.axes[-2:]) == set(axes[-2:])
    ):
        flip, is_swapped = (
            jnp.conj if meaning.conjugated[0] else jnp.asarray,
            meaning.axes[-1] != axes[-1],
        )
        return _for_wider_types(
            lambda rows, transposed: flip(meaning.of.apply(flip(rows), transposed != is_swapped)),
            node.array.dtype,
        )

    def apply(rows: Array, transposed: bool) -> Array:
        matrix = gathered(node.array, indices.find(axes, range(len(node.shape))), rows.shape)
        return times(matrix.mT if transposed else matrix, rows)

    return apply


def _made(step: Step, apply: Apply, axes: Sequence[int]) -> Meaning | None:
    """Return the meaning of a new operator, made from those among the step's operands."""
    given = [meaning.of for node in step.operands if (meaning := _operator(node))]
    operator = Operator(apply, given[0].is_differentiated, sum(each.parts for each in given))
    is_short = operator.parts <= thresholds.MOST_OPERATORS
    return Meaning(Role.OPERATOR, tuple(axes), operator, conjugated=(False,)) if is_short else None


class Labels(NamedTuple):
    """Labels for the axes of a `dot_general`, as in `einsum`, seen from one of its operands."""

    operand: Sequence[int]
    other: Sequence[int]
    result: Sequence[int]

    @classmethod
    def of(cls, step: Step, n: int) -> Labels:
        (summed, batch), (left, right) = (
            step.params["dimension_numbers"],
            (len(x.shape) for x in step.operands),
        )
        shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
        sides = list(range(left)), [int(shared.get(axis, left + axis)) for axis in range(right)]
        free = [x for x in (*sides[0], *sides[1]) if x not in shared.values()]
        return cls(sides[n], sides[1 - n], [*map(int, batch[0]), *free])

    @property
    def summed(self) -> list[int]:
        return [label for label in self.operand if label not in self.result]

    def as_rows(self, other: Node, batch: Sequence[int]) -> tuple[Array, list[int]]:
        """Return the other operand as `[*batch, *free, summed]`, and its free axes' labels."""
        long = [x for x, size in zip(self.other, other.shape, strict=True) if size > 1]
        free = [x for x in long if x in self.result and x not in batch]
        order = [*batch, *free, *self.summed]
        return gathered(other.array, indices.find(order, self.other), tuple(order)), free

    def as_result(self, array: Array, labels: Sequence[int], shape: Shape) -> Node:
        return Node(arranged(array, indices.find(self.result, labels), shape))


def applied(function: Apply, rows: Array, batch: int) -> Array:
    """Apply the function to `[*batch, *free, length]`, with any number of free axes."""
    result = function(rows.reshape(*rows.shape[:batch], -1, rows.shape[-1]), False)
    return result.reshape(*result.shape[:batch], *rows.shape[batch:-1], result.shape[-1])


def _is_thin(vectors: int, node: Node, meaning: Meaning) -> bool:
    return thresholds.SAMPLE_ENOUGH * vectors <= max(indices.pick(node.shape, meaning.axes[-2:]))


@rule("dot_general")
def _product(step: Step, *operands: Node) -> Meaning | Node | None:
    for n, (node, other) in enumerate([operands, operands[::-1]]):
        meaning, labels = _operator(node), Labels.of(step, n)
        if meaning is None or not step.aval.size or not _is_widened(node, step):
            continue
        *batch, row, column = indices.pick(labels.operand, meaning.axes)
        kept = row if labels.summed == [column] else column
        if labels.summed not in ([row], [column]) or kept in labels.other:
            continue
        first = _function(node, indices.find(labels.operand, [*batch, kept, *labels.summed]))
        rows, free = labels.as_rows(other, batch)
        if _is_thin(math.prod(rows.shape[len(batch) : -1]), node, meaning):
            result = applied(first, rows.astype(step.aval.dtype), len(batch))
            return labels.as_result(result, [*batch, *free, kept], step.aval.shape)
        if len(free) == 1:
            second = _function(other, indices.find(labels.other, [*batch, *labels.summed, *free]))
            return _made(
                step,
                _chained(first, second),
                [labels.result.index(x) for x in (*batch, kept, *free)],
            )
    return None


def _chained(left: Apply, right: Apply) -> Apply:
    def apply(rows: Array, transposed: bool) -> Array:
        first, second = (left, right) if transposed else (right, left)
        return second(first(rows, transposed), transposed)

    return apply


@rule("slice", "dynamic_slice", "gather", "reduce_sum")
def _lines(step: Step, node: Node, *starts: Node) -> Node | None:
    """Read or sum a few lines of an operator, by applying it to those lines of an identity."""
    if (meaning := _operator(node)) is None or len(meaning.axes) != 2:
        return None
    shape, every = step.aval.shape, range(len(node.shape))
    if step.name == "gather":
        places = Lines(step, node.shape, shape).places
    elif step.name == "reduce_sum":
        places = {axis: n for n, axis in enumerate(indices.others(len(every), step.params["axes"]))}
    else:
        places = {axis: axis for axis in every if shape[axis] == node.shape[axis]}
    is_square = len(set(indices.pick(node.shape, meaning.axes))) == 1
    for kept, read in (meaning.axes, meaning.axes[::-1]):
        if (
            is_square
            and kept in places
            and _is_thin(step.aval.size // node.shape[kept], node, meaning)
        ):
            identity = arranged(
                jnp.eye(node.shape[kept], dtype=step.aval.dtype), meaning.axes, node.shape
            )
            rows = jnp.moveaxis(step.on(Node(identity), *starts).array, places[kept], -1)
            function = _function(node, (kept, read))
            return Node(jnp.moveaxis(applied(function, rows, 0), -1, places[kept]))
    return None


@rule("neg", "mul", "div")
def _scale(step: Step, *operands: Node) -> Meaning | None:
    for n, node in enumerate(operands[: 1 if step.name == "div" else None]):
        scalars = [x.scalar() for x in (*operands[:n], *operands[n + 1 :])]
        if (
            (meaning := _operator(node))
            and node.shape == step.aval.shape
            and not any(x is None for x in scalars)
        ):
            return _made(
                step, _scaled(_function(node, meaning.axes), step.name, *scalars), meaning.axes
            )
    return None


def _scaled(function: Apply, name: str, number: Any = -1) -> Apply:
    operation = jnp.divide if name == "div" else jnp.multiply
    return lambda rows, transposed: operation(function(rows, transposed), number).astype(rows.dtype)


@rule("add", "sub")
def _add(step: Step, *operands: Node) -> Meaning | None:
    meaning = _operator(operands[0]) or _operator(operands[1])
    if meaning is None or any(x.shape != step.aval.shape for x in operands):
        return None
    if math.prod(indices.pick(step.aval.shape, meaning.axes)) != step.aval.size:
        return None
    (left, right), combine = (
        (_function(x, meaning.axes) for x in operands),
        jnp.add if step.name == "add" else jnp.subtract,
    )
    return _made(step, lambda *x: combine(left(*x), right(*x)), meaning.axes)


@rule("convert_element_type")
def _convert(step: Step, node: Node) -> Meaning | None:
    meaning = _operator(node)
    return (
        _made(step, _function(node, meaning.axes), meaning.axes)
        if meaning and _is_widened(node, step)
        else None
    )
