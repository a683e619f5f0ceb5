"""Remarks on a plan. Each rides on an array, so that one on dead code is dropped with it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir

from .context import Site, planner

note_p = Primitive("sparse_note")
note_p.def_abstract_eval(lambda aval, note: aval)
note_p.def_impl(lambda array, note: array)
mlir.register_lowering(note_p, lambda context, value, note: [value])


class Cause(enum.Enum):
    """Of a dense array. The remedy follows from it."""

    ENTRIES = enum.auto()  # it is zero but for some entries
    FILL = enum.auto()  # it comes from a sparse array, but the zeros were lost
    OTHER = enum.auto()

    @classmethod
    def of(cls, value: Any) -> Cause:
        return cls.ENTRIES if value.fill.is_zero else cls.FILL if value.support else cls.OTHER


class Densified(NamedTuple):
    consumer: Site
    cause: Cause
    limit: int  # in bytes
    is_result: bool


@dataclasses.dataclass(frozen=True)
class Note:
    kind: str  # "constant", "conversion", "dense" or "remark"
    text: str
    densified: Densified | None = None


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


def made_dense(array: jax.Array, what: str, cause: Cause, limit: int | None = None) -> jax.Array:
    """Tells the memory check why the array is there."""
    limit = planner().max_dense_bytes if limit is None else limit
    result = planner().result
    is_result = result is not None and result.size == array.size
    why = Densified(planner().consumer, Cause.of(result) if is_result else cause, limit, is_result)
    return _attach(array, Note("dense", what, why))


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
