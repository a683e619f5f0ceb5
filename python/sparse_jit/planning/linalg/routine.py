"""A function of a matrix with two bodies: a dense one, and an iteration for a sparse matrix.

Both bodies are written for one matrix, which is the first operand. The operands of the primitive
may have any number of leading batch axes, but all have the same number. Batch axes of length one
are broadcast.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..state import Array


class Checked(NamedTuple):
    """A result of an iteration, which must not be returned if the iteration has failed."""

    array: Array
    has_failed: Array


ROUTINES: dict[str, Routine] = {}


@dataclasses.dataclass(eq=False)
class Routine:
    name: str
    dense: Callable[..., Sequence[Array]]
    # The iteration also gets the keywords `can_factor` and `fits`.
    iterative: Callable[..., Sequence[Array | Checked]]
    method: str = ""  # the method's name, for `explain`
    failure: str = ""  # the cause and the remedy, for an error
    # This tells whether the iteration applies, given `can_factor`, the operands and the parameters.
    suits: Callable[..., bool] = lambda *_, **__: True

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(f"sparse_{self.name}")
        primitive.multiple_results, whole = True, batched(self.dense)
        primitive.def_impl(whole)
        primitive.def_abstract_eval(
            lambda *avals, **params: (
                jax.make_jaxpr(lambda *xs: whole(*xs, **params))(*avals).out_avals
            )
        )
        mlir.register_lowering(primitive, mlir.lower_fun(whole))
        batching.primitive_batchers[primitive] = self._batch
        self.jvp(self._dense_jvp)
        ROUTINES[primitive.name] = self

    def __call__(self, *operands: Array, **params: Any) -> list[Array]:
        return list(self.primitive.bind(*operands, **params))

    def _batch(self, operands: Sequence[Array], places: Sequence[Any], **params: Any) -> Any:
        pairs = zip(operands, places, strict=True)
        results = self(
            *(x[None] if n is None else jnp.moveaxis(x, n, 0) for x, n in pairs), **params
        )
        return results, [0] * len(results)

    def _dense_jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        """Differentiate the dense body, unless `jvp` sets a rule. This is right to any order."""
        moving = [n for n, x in enumerate(tangents) if not is_zero(x)]

        def function(*changed: Array) -> list[Array]:
            given = dict(zip(moving, changed, strict=True))
            return list(batched(self.dense)(*(given.get(*x) for x in enumerate(primals)), **params))

        return jax.jvp(function, [primals[n] for n in moving], [tangents[n] for n in moving])

    def jvp(self, rule: Callable[..., Any]) -> None:
        ad.primitive_jvps[self.primitive] = rule

    def transpose(self, rule: Callable[..., Array]) -> None:
        """Register the transpose in the last operand. `rule` gets the cotangent in its place."""

        def transposed(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
            *others, linear = operands
            if is_zero(cotangents[0]):
                return [None] * len(operands)
            pulled = rule(*others, cotangents[0], **params)
            shared = [n for n, size in enumerate(linear.aval.shape) if size != pulled.shape[n]]
            return [*[None] * len(others), pulled.sum(shared, keepdims=True) if shared else pulled]

        ad.primitive_transposes[self.primitive] = transposed


def kind_of(matrix: Any) -> Any:
    """Return a key that a routine's matrix shares with the operand of the steps it replaces."""
    return frozenset(matrix.shape[-2:]), matrix.dtype


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def no_change(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a function of one matrix to a routine's operands, which may have batch axes."""

    def whole(*operands: Array, **params: Any) -> Any:
        if operands[0].ndim == 2:
            with jax.default_matmul_precision("highest"):
                return list(function(*operands, **params))
        axes = [None if len(x) == 1 else 0 for x in operands]
        squeezed = [x[0] if len(x) == 1 else x for x in operands]
        if 0 not in axes:
            return jax.tree.map(lambda x: x[None], whole(*squeezed, **params))
        return jax.vmap(functools.partial(whole, **params), axes)(*squeezed)

    return whole
