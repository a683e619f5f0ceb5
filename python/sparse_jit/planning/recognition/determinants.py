"""Recognising `slogdet` by what it traces to.

`slogdet` counts swaps and negative pivots, and each count depends on the order of the factors. So
no rule for one step can follow it. Instead, a result is compared with the public function's trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ... import settings
from ..state import Shape
from .meanings import RESULTS, Meaning, Node, Role

Run = Callable[[Any, list[Node]], list[Node]]


class _Formula(NamedTuple):
    """How a node is computed, without its arrays."""

    operation: Any
    operands: tuple[_Formula, ...] = ()


def _operation(node: Node) -> Any:
    if node.origin is None:
        return node.number()
    if node.origin.name == "lu":
        return node.meaning and node.meaning.role
    return node.origin.name, node.origin.params


def _operands(node: Node) -> list[Node]:
    return list(node.origin.operands) if node.origin and node.origin.name != "lu" else []


def _formula(node: Node) -> _Formula:
    return _Formula(_operation(node), tuple(map(_formula, _operands(node))))


def _follows(node: Node, formula: _Formula, source: Node) -> bool:
    operation, operands = _operation(node), _operands(node)
    if type(operation) is not type(formula.operation) or operation != formula.operation:
        return False
    if operation in RESULTS:
        return node.source is source
    pairs = zip(operands, formula.operands, strict=False)
    return len(operands) == len(formula.operands) and all(_follows(*x, source) for x in pairs)


@functools.lru_cache
def _formulas(shape: Shape, dtype: Any, is_x64: bool, run: Run) -> list[tuple[int, _Formula]]:
    """Return the formula of each result of `slogdet`, under each possible number of `vmap`s."""
    found, function = list[tuple[int, _Formula]](), jnp.linalg.slogdet

    def record(matrix: Any) -> None:
        results = run(jax.make_jaxpr(function)(matrix), [Node(matrix)])
        found.extend(enumerate(map(_formula, results)))

    for _ in shape[1:]:
        jax.make_jaxpr(record)(jax.ShapeDtypeStruct(shape, dtype))
        function = jax.vmap(function)
    return found


def slogdet(node: Node, run: Run) -> Node | None:
    """Return the node's replacement, if it is a result of `slogdet`. `run` walks a program."""
    factors = node.source
    if (
        factors is None
        or factors.meaning is None
        or factors.meaning.of.is_hermitian
        or node.shape != factors.shape[:-2]
    ):
        return None
    for n, formula in _formulas(factors.shape, factors.array.dtype, settings.is_x64(), run):
        if _follows(node, formula, factors):
            return Node(
                factors.meaning.slogdet()[n].reshape(node.shape), Meaning(Role.DETERMINANT, ())
            )
    return None
