"""The memory check: which dense arrays of a finished plan stand where sparse ones might have."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from ..costs import thresholds
from ..rules.table import RULES, Family, primitives_of
from ..state import Shape, indices, remarks
from ..state.jaxprs import equations, variables
from ..state.remarks import Cause
from ..state.signature import Call
from ..state.sites import Site

# XLA computes these where they are read, so by themselves they build no array.
_FUSED = {"broadcast_in_dim", "iota", "squeeze", "transpose", "rev", "pad"}
_FUSED |= {"slice", "dynamic_slice", "gather", "concatenate", remarks.remark_p.name}
_FACTORIZATIONS = {"qr", "svd", "eig", "eigh", "schur"}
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


def dense_arrays(
    program: ClosedJaxpr, call: Call, sparse_shapes: Collection[Shape]
) -> list[DenseArray]:
    """First those that a remark explains, and then any other of a sparse array's full size."""
    jaxpr = program.jaxpr
    explained = [
        _explained(each.params["remark"], each.outvars[0].aval)
        for each in equations(jaxpr)
        if each.primitive is remarks.remark_p and each.params["remark"].densified
    ]
    # What is no larger than an argument or a result is no surprise. A result has its own limit.
    ends = [x.aval for x in (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)]
    expected = max((x.size for x in ends if isinstance(x, jax.core.ShapedArray)), default=0)
    fused = _FUSED | primitives_of(Family.ELEMENTWISE)
    # Lists of entries have any length. Only the user's own shapes can be merged axes.
    avals = (x.aval for each in equations(call.program.jaxpr) for x in each.outvars)
    written = {getattr(aval, "shape", None) for aval in avals}
    limit = call.max_dense_bytes
    others: dict[tuple[str, Shape], DenseArray] = {}
    for aval, site in _built(jaxpr, fused, None):
        may_be_merged = aval.shape in written and _nbytes(aval) > thresholds.SMALL_BYTES
        if not indices.is_full_size(aval.shape, sparse_shapes, or_merged=may_be_merged):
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


def _explained(remark: remarks.Remark, aval: Any) -> DenseArray:
    why = remark.densified
    assert why is not None
    text = f"{why.consumer.call} needs {remark.text} as {_described(aval)}"
    return DenseArray(text, aval.size, _nbytes(aval), why.limit, _remedy(why))


def _remedy(why: remarks.Densified) -> str:
    consumer, cause = why.consumer, why.cause
    if why.reader.operation in ("lu", "cholesky"):
        return (
            "Its sparse factors are those of a reordered matrix, so they serve only for whole "
            "solves and log-determinants: lu_solve, cho_solve, log(diag(L)).sum(). "
        )
    if why.is_result:
        return _FOR_A_RESULT[cause]
    if consumer.source_info is None or cause is Cause.OTHER:
        return ""
    if consumer.operation in _FACTORIZATIONS:
        return f"{consumer.function} has no sparse form. "
    if consumer.operation in RULES and cause is Cause.FILL:
        return (
            "It differs from place to place where nothing is stored. Put a constant there, as in "
            "where(A != 0, f(A), 0). "
        )
    return f"{consumer.function} has no sparse form. Apply it to a slice that fits. "


def _nbytes(aval: Any) -> int:
    return int(aval.size * aval.dtype.itemsize)


def _described(aval: Any) -> str:
    return f"a dense {remarks.type_text(aval)} ({remarks.size_text(_nbytes(aval))})"
