"""Recognising whole calls of `expm` and `pinv`, by what those public functions trace to.

The steps of `expm` branch on a norm, so no rule could follow them. The steps of `pinv` can be
followed, but its custom derivative hides them, and a user's custom derivative must stay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import settings
from ..linalg import exponential
from ..state import Array, indices
from ..state.jaxprs import bind, body_of, equations, without_dead_code
from . import operators
from .meanings import Node, Step


def _text(equation: Any) -> str:
    return f"{equation.primitive.name} {without_dead_code(body_of(equation))}"


@functools.lru_cache
def _spellings(function: Callable[..., Any], avals: tuple[Any, ...], is_x64: bool) -> list[str]:
    """Return the text that `function` traces to, under each possible number of `vmap`s."""
    found = []
    for _ in avals[0].shape[1:]:
        found.append(_text(jax.make_jaxpr(function)(*avals).eqns[-1]))
        function = jax.vmap(function, (0, *[None] * len(avals[1:])))
    return found


def _calls(step: Step, function: Callable[..., Any], *, telltale: set[str]) -> bool:
    """Tell whether the step calls `function`. Checking `telltale` first spares most comparisons."""
    avals = tuple(atom.aval for atom in step.equation.invars)
    names = {each.primitive.name for each in equations(body_of(step.equation).jaxpr)}
    return telltale <= names and _text(step.equation) in _spellings(
        function, avals, settings.is_x64()
    )


def gives_a_transposed_shape(step: Step) -> bool:
    """Tell whether the step maps a matrix, and perhaps a number, to the transposed shape.

    Both `expm` and `pinv` do.
    """
    shapes: list[Any] = [
        getattr(x.aval, "shape", ()) for x in (*step.equation.invars, *step.equation.outvars)
    ]
    if len(step.equation.outvars) != 1 or not step.operands or len(shapes[0]) < 2:
        return False
    *batch, rows, columns = shapes[0]
    is_inexact = jnp.issubdtype(step.aval.dtype, jnp.inexact)
    return is_inexact and shapes[1:-1] in ([], [()]) and shapes[-1] == (*batch, columns, rows)


def is_pinv(step: Step) -> bool:
    return step.name == "custom_jvp_call" and _calls(step, jnp.linalg.pinv, telltale={"svd"})


def is_expm(step: Step) -> bool:
    is_square = len(step.operands) == 1 and step.operands[0].shape == step.aval.shape
    return (
        step.name == "jit"
        and is_square
        and _calls(step, jax.scipy.linalg.expm, telltale={"lu", "scan"})
    )


def as_exponential(step: Step, *, is_differentiated: bool) -> Node:
    matrix = step.operands[0].array
    axes = [axis for axis, size in enumerate(matrix.shape) if size > 1]
    squeezed = matrix.reshape(indices.pick(matrix.shape, axes)).astype(step.aval.dtype)

    def apply(rows: Array, transposed: bool) -> Array:
        return exponential.action(squeezed.mT if transposed else squeezed, rows)[0]

    meaning = operators.meaning_of(apply, axes, is_differentiated=is_differentiated)
    return Node(bind(step.equation, [matrix])[0], meaning)
