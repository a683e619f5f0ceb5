"""The memory check: which dense arrays of a finished plan stand where sparse ones might have."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from . import notes
from .context import Site
from .dataflow import variables
from .indices import Shape
from .notes import Cause
from .signature import Call
from .values import SMALL_BYTES

# XLA computes these where they are read, so by themselves they build no array.
_FUSED = {"broadcast_in_dim", "iota", "squeeze", "transpose", "rev", "pad"}
_FUSED |= {"slice", "dynamic_slice", "gather", "concatenate", notes.note_p.name}
_SOLVERS = {"solve", "solve_triangular", "lu_factor", "lu_solve", "cho_factor", "cho_solve", "inv"}
_FACTORIZATIONS = {"lu", "cholesky", "qr", "svd", "eig", "eigh", "triangular_solve", "schur"}
_FOR_A_RESULT = {
    Cause.ENTRIES: "Pass output_format='sparse' if it is a result with few entries. ",
    Cause.FILL: "Its zeros were lost. Keep them, as in where(A != 0, f(A), 0). ",
    Cause.OTHER: "",
}


@dataclasses.dataclass(frozen=True)
class DenseArray:
    text: str
    size: int  # in elements
    nbytes: int
    limit: int
    remedy: str = ""  # besides a higher limit

    @property
    def refusal(self) -> str:
        """Empty if it may be built."""
        if self.nbytes <= self.limit:
            return ""
        return (
            f"{self.text}, more than max_dense_bytes={self.limit}. {self.remedy}"
            f"If the memory is there, raise max_dense_bytes to {self.nbytes}."
        )


def is_full_size(shape: Shape, sparse_shapes: Collection[Shape], *, or_merged: bool = True) -> bool:
    """Whether it has all the axes of one of these, and perhaps more.

    A size that merely divides is no sign: a tall batch of activations often has one.
    """
    merged, axes = (math.prod(shape), *shape) * or_merged, collections.Counter(shape)
    return any(
        math.prod(full) in merged or collections.Counter(n for n in full if n > 1) <= axes
        for full in sparse_shapes
        if math.prod(full) > 1
    )


def dense_arrays(
    program: ClosedJaxpr,
    call: Call,
    sparse_shapes: Collection[Shape],
    families: Mapping[str, str],
) -> list[DenseArray]:
    """First those that a note explains, and then any other of a sparse array's full size.

    `families` has the family of each operation that has a rule.
    """
    jaxpr = program.jaxpr
    explained = [
        _explained(each.params["note"], each.outvars[0].aval, families)
        for each in notes.equations(jaxpr)
        if each.primitive is notes.note_p and each.params["note"].densified
    ]
    # What is no larger than an argument or a result is no surprise. A result has its own limit.
    ends = [x.aval for x in (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)]
    expected = max((x.size for x in ends if isinstance(x, jax.core.ShapedArray)), default=0)
    fused = _FUSED | {name for name, family in families.items() if family == "Elementwise"}
    # Lists of entries have any length. Only the user's own shapes can be merged axes.
    written = {
        getattr(x.aval, "shape", None)
        for each in notes.equations(call.program.jaxpr)
        for x in each.outvars
    }
    limit = call.max_dense_bytes
    others: dict[tuple[str, Shape], DenseArray] = {}
    for aval, site in _built(jaxpr, fused, None):
        may_be_merged = aval.shape in written and _nbytes(aval) > SMALL_BYTES
        if not is_full_size(aval.shape, sparse_shapes, or_merged=may_be_merged):
            continue
        text = f"{site.call} builds an array of a sparse argument's full size, {_described(aval)}"
        own_limit = max(limit, _nbytes(aval)) if aval.size <= expected else limit
        found = DenseArray(text, aval.size, _nbytes(aval), own_limit)
        if not any(x.size == found.size and (x.refusal or not found.refusal) for x in explained):
            key = site.line, aval.shape
            others[key] = max(others.get(key, found), found, key=lambda x: x.nbytes)
    return [*dict.fromkeys(explained), *others.values()]


def _built(jaxpr: Any, fused: Collection[str], caller: Site | None) -> Iterator[tuple[Any, Site]]:
    """Each array that is a result, or that an operation which XLA cannot fuse reads or makes."""
    unfused = [each for each in jaxpr.eqns if each.primitive.name not in fused]
    read = set(variables([*jaxpr.outvars, *(x for each in unfused for x in each.invars)]))
    for equation in jaxpr.eqns:
        site, bodies = Site.of(equation, caller), list(jaxprs_in_params(equation.params))
        for body in bodies:
            yield from _built(body, fused, site)
        for variable in equation.outvars:
            is_built = variable in read or equation.primitive.name not in fused
            if is_built and isinstance(variable.aval, jax.core.ShapedArray):
                yield variable.aval, site


def _explained(note: notes.Note, aval: Any, families: Mapping[str, str]) -> DenseArray:
    why = note.densified
    assert why is not None
    text = f"{why.consumer.call} needs {note.text} as {_described(aval)}"
    return DenseArray(text, aval.size, _nbytes(aval), why.limit, _remedy(why, families))


def _remedy(why: notes.Densified, families: Mapping[str, str]) -> str:
    consumer, cause = why.consumer, why.cause
    if why.is_result:
        return _FOR_A_RESULT[cause]
    if consumer.source_info is None or cause is Cause.OTHER:
        return ""
    if consumer.function in _SOLVERS:
        return (
            f"{consumer.function} has no sparse form. Solve by iteration, as in "
            "jax.scipy.sparse.linalg.gmres(lambda v: A @ v, b). "
        )
    if consumer.operation in _FACTORIZATIONS:
        return f"{consumer.function} has no sparse form. "
    if consumer.operation in families and cause is Cause.FILL:
        return (
            "It differs from place to place where nothing is stored. Put a constant there, as in "
            "where(A != 0, f(A), 0). "
        )
    return f"{consumer.function} has no sparse form. Apply it to a slice that fits. "


def _nbytes(aval: Any) -> int:
    return int(aval.size * aval.dtype.itemsize)


def _described(aval: Any) -> str:
    return f"a dense {notes.type_text(aval)} ({notes.size_text(_nbytes(aval))})"
