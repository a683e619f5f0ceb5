"""Remarks on a plan. Each is attached to an array, so that it is dropped with dead code."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import sharding
from .context import planner
from .jaxprs import equations
from .sites import Site

remark_p = Primitive("sparse_remark")
remark_p.def_abstract_eval(lambda aval, remark: aval)
remark_p.def_impl(lambda array, remark: array)
mlir.register_lowering(remark_p, lambda context, value, remark: [value])


class Cause(enum.Enum):
    """The reason for a dense array, which decides the remedy that is suggested."""

    ENTRIES = enum.auto()  # The array is zero but for some entries.
    FILL = enum.auto()  # The array comes from a sparse array, but the zeros were lost.
    OTHER = enum.auto()

    @classmethod
    def of(cls, value: Any) -> Cause:
        return cls.ENTRIES if value.fill.is_zero else cls.FILL if value.support else cls.OTHER


class Densified(NamedTuple):
    consumer: Site
    cause: Cause
    limit: int  # in bytes
    is_result: bool
    reader: Site  # the step that runs dense on the array, if there is one


class Topic(enum.StrEnum):
    CHECK = enum.auto()
    CONSTANT = enum.auto()
    CONVERSION = enum.auto()
    DENSE = enum.auto()
    NOTE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Remark:
    topic: Topic
    text: str
    densified: Densified | None = None

    def __repr__(self) -> str:
        return repr(f"{self.topic}: {self.text}")


def conversion(array: jax.Array, text: str) -> jax.Array:
    return remark_p.bind(array, remark=Remark(Topic.CONVERSION, f"{text}, for {planner().site}"))


def marked(array: jax.Array, topic: Topic) -> jax.Array:
    """Attach a remark to `array` that names the line being planned."""
    return remark_p.bind(array, remark=Remark(topic, planner().site.call))


def traced(constant: Any) -> jax.Array:
    return remark_p.bind(sharding.as_constant(constant), remark=Remark(Topic.CONSTANT, ""))


def is_constant(equation: Any) -> bool:
    return equation.primitive is remark_p and equation.params["remark"].topic == Topic.CONSTANT


def note(array: jax.Array, text: str) -> jax.Array:
    return remark_p.bind(array, remark=Remark(Topic.NOTE, text))


def made_dense(array: jax.Array, what: str, cause: Cause, limit: int | None = None) -> jax.Array:
    """Attach a remark that tells the memory check why `array` is dense."""
    limit, result = planner().max_dense_bytes if limit is None else limit, planner().result
    is_result = result is not None and result.size == array.size
    cause = Cause.of(result) if is_result else cause
    why = Densified(planner().consumer, cause, limit, is_result, planner().reader)
    return remark_p.bind(array, remark=Remark(Topic.DENSE, what, why))


def type_text(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def texts_on(topic: Topic, jaxpr: Any) -> list[str]:
    found = (eqn.params["remark"] for eqn in equations(jaxpr) if eqn.primitive is remark_p)
    return list(dict.fromkeys(remark.text for remark in found if remark.topic == topic))
