"""Arithmetic that a kernel does on each element of its dense result, before storing it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive


class Reach(NamedTuple):
    """Element `n` of the flat result meets element `n // repeats % period` of an operand."""

    repeats: int
    period: int  # 0 if the operand is not gone through again


class Operation(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    # Places among the result, the operands and the operations; or constants, as `float.hex` has
    # them, so that -0.0 differs from 0.0.
    inputs: tuple[int | str, ...]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    dtype: np.dtype[Any]
    operands: tuple[Reach, ...]
    operations: tuple[Operation, ...]

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        known = list(scalars)
        for primitive, params, inputs in self.operations:
            arguments = [
                known[x] if isinstance(x, int) else self.dtype.type(float.fromhex(x))
                for x in inputs
            ]
            known.append(primitive.bind(*arguments, **dict(params)))
        return known[-1]

    def __str__(self) -> str:
        return ", ".join(operation.primitive.name for operation in self.operations)
