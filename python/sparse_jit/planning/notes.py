"""Remarks on a plan. Each rides on an array, so that one on dead code is dropped with it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir

from .context import planner

note_p = Primitive("sparse_note")
note_p.def_abstract_eval(lambda aval, note: aval)
note_p.def_impl(lambda array, note: array)
mlir.register_lowering(note_p, lambda context, value, note: [value])


@dataclasses.dataclass(frozen=True)
class Note:
    kind: str  # "constant", "conversion", "dense" or "remark"
    text: str
    refusal: str = ""  # if the array must not be built


def _attach(array: jax.Array, note: Note) -> jax.Array:
    noted: jax.Array = note_p.bind(array, note=note)
    return noted


def conversion(array: jax.Array, text: str) -> jax.Array:
    return _attach(array, Note("conversion", f"{text}, for {planner().site}"))


def traced(constant: Any) -> jax.Array:
    return _attach(constant, Note("constant", ""))


def is_constant(equation: Any) -> bool:
    return equation.primitive is note_p and equation.params["note"].kind == "constant"


def remark(array: jax.Array, text: str) -> jax.Array:
    return _attach(array, Note("remark", text))


def made_dense(array: jax.Array, what: str, limit: int | None = None) -> jax.Array:
    limit = planner().max_dense_bytes if limit is None else limit
    size = math.prod(array.shape) * array.dtype.itemsize
    text = f"{planner().consumer} needs {what} as a dense {type_text(array)} ({size_text(size)})"
    refusal = (
        f"{text}, more than max_dense_bytes={limit}. Keep its zeros, as in "
        "where(A != 0, f(A), 0), ask for output_format='sparse' if it is a result with few "
        "entries, or raise max_dense_bytes."
    )
    return _attach(array, Note("dense", text, refusal if size > limit else ""))


def type_text(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def equations(jaxpr: Any) -> Iterator[Any]:
    """All of them, those in control flow too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def notes_in(jaxpr: Any) -> list[Note]:
    return [eqn.params["note"] for eqn in equations(jaxpr) if eqn.primitive is note_p]
