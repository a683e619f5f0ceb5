"""What a plan may do when one of its checks fails, in place of raising an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval

from ...errors import CapacityError
from ..state import remarks
from ..state.remarks import Topic
from ..state.signature import Output

Program = Callable[..., list[Any]]


def _reporting(program: ClosedJaxpr, operands: Sequence[Any]) -> tuple[jax.Array, list[Any]]:
    """Run `program`, and return whether a check failed, and the results.

    The program must have been planned so as not to raise errors.
    """
    error, results = checkify.checkify(jaxpr_as_fun(program))(*operands)
    return jnp.stack([x.any() for x in jax.tree.leaves(error) if x.dtype == bool]).any(), results


def or_else(program: ClosedJaxpr, other: ClosedJaxpr) -> Program:
    """Return a program that runs `program`, and takes the results of `other` if a check fails.

    Any counts that `program` returns after its results are passed on in either case.
    """

    def either(*operands: Any) -> list[Any]:
        failed, results = _reporting(program, operands)
        text = "If a check at run time fails, the results come from a plan with dense arrays."
        checked, counts = results[: len(other.out_avals)], results[len(other.out_avals) :]
        found = lax.cond(
            remarks.note(failed, text), lambda: jaxpr_as_fun(other)(*operands), lambda: checked
        )
        return [*found, *counts]

    return either


def or_nan(program: ClosedJaxpr) -> Program:
    """Return a program whose results are NaN if a check fails, since an export cannot raise."""

    def spoiled(*operands: Any) -> list[Any]:
        failed, results = _reporting(program, operands)
        return [jnp.where(failed, jnp.nan, x) if _can_be_nan(x) else x for x in results]

    return spoiled


def refuse_silent_failures(program: ClosedJaxpr, outputs: Sequence[Output]) -> None:
    """Refuse to export a program in which a check guards a result that cannot be NaN."""
    is_data = [n == 0 for output in outputs for n in range(output.buffer_count)]
    avals = program.out_avals
    silent = [
        holds_data and not _can_be_nan(x) for holds_data, x in zip(is_data, avals, strict=True)
    ]
    if found := remarks.texts_on(Topic.CHECK, partial_eval.dce_jaxpr(program.jaxpr, silent)[0]):
        raise CapacityError(
            f"{found[0]} is checked as it runs. An exported program can report a failure only "
            "as NaN, which an integer or boolean result cannot hold. Return such results as floats."
        )


def _can_be_nan(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))
