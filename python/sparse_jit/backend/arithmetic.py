"""Scalar arithmetic inside a kernel: the term that it reduces, or its epilogue."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .functions import FUNCTIONS

# Each of these is one instruction and gives XLA's answer. Neither holds for a function like `exp`.
CHEAP = frozenset("abs add and div eq ge gt le lt max min mul ne neg or select_n sub".split())  # noqa: SIM905


class Reach(NamedTuple):
    """The way in which an operand of an epilogue is broadcast to the result.

    Element `n` of the flat result reads element `n // repeats % period` of the operand.
    """

    repeats: int
    period: int  # 0 if the operand is traversed only once


class Operation(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    # An int is a place among the arguments, followed by the operations. A string is a constant in
    # the form of `float.hex`, so that -0.0 differs from 0.0.
    inputs: tuple[int | str, ...]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A list of elementwise operations, the last of which gives the result."""

    dtype: np.dtype[Any]
    operations: tuple[Operation, ...]

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        return self._run(scalars, FUNCTIONS)

    def by_xla(self, *arrays: jax.Array) -> jax.Array:
        """Apply the operations to arrays of one shape, with XLA's functions in place of ours."""
        return self._run(arrays, {})

    def _run(self, given: Sequence[jax.Array], functions: Mapping[str, Any]) -> jax.Array:
        known = list(given)
        for primitive, params, inputs in self.operations:
            arguments: list[Any] = [
                known[x]
                if isinstance(x, int)
                else lax.full(given[0].shape, float.fromhex(x), self.dtype)
                for x in inputs
            ]
            ours = functions.get(primitive.name)
            known.append(ours(*arguments) if ours else primitive.bind(*arguments, **dict(params)))
        return known[-1]

    @property
    def function_count(self) -> int:
        return sum(operation.primitive.name in FUNCTIONS for operation in self.operations)

    def __str__(self) -> str:
        return ", ".join(operation.primitive.name for operation in self.operations)


@dataclasses.dataclass(frozen=True)
class Epilogue(Arithmetic):
    """Arithmetic that a kernel applies to each element of a dense result before storing it.

    That element is the first argument. `operands` describes the other arguments.
    """

    operands: tuple[Reach, ...]
