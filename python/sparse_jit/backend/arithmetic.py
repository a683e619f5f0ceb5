"""Arithmetic on scalars that a kernel takes in: a term to reduce, or an epilogue."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .functions import FUNCTIONS

# Each is one instruction, with the answer that XLA's has. Functions such as `exp` are neither.
CHEAP = frozenset("abs add and div eq ge gt le lt max min mul ne neg or select_n sub".split())  # noqa: SIM905


class Reach(NamedTuple):
    """Element `n` of the flat result meets element `n // repeats % period` of an operand."""

    repeats: int
    period: int  # 0 if the operand is not gone through again


class Operation(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    # Places among the arguments and then the operations; or constants, as `float.hex` has them,
    # so that -0.0 differs from 0.0.
    inputs: tuple[int | str, ...]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    dtype: np.dtype[Any]
    operations: tuple[Operation, ...]

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        return self._run(scalars, FUNCTIONS)

    def by_xla(self, *arrays: jax.Array) -> jax.Array:
        """On arrays of one shape, with XLA's own functions."""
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
            own = functions.get(primitive.name)
            known.append(own(*arguments) if own else primitive.bind(*arguments, **dict(params)))
        return known[-1]

    @property
    def function_count(self) -> int:
        return sum(operation.primitive.name in FUNCTIONS for operation in self.operations)

    def __str__(self) -> str:
        return ", ".join(operation.primitive.name for operation in self.operations)


@dataclasses.dataclass(frozen=True)
class Epilogue(Arithmetic):
    """Done on each element of a dense result before it is stored. That is its first argument."""

    operands: tuple[Reach, ...]
