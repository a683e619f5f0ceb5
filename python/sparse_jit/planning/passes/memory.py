"""The memory check of a finished plan: its dense arrays, its lists of entries, and the whole."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from ... import runtime
from ...backend.targets import Target
from ..costs import thresholds
from ..rules.table import RULES
from ..state import Shape, indices, remarks
from ..state.jaxprs import equations, variables
from ..state.remarks import Cause
from ..state.signature import Call
from ..state.sites import Site
from .footprint import FUSED, Footprint, Peak, nbytes

# These functions treat each line alone, so they can be applied to a slice of the other axes.
_BY_LINES = {"fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "dct", "idct", "sort", "argsort"}
_BY_LINES |= {"partition", "argpartition", "cumsum", "cumprod", "cumlogsumexp"}
_FOR_A_RESULT = {
    Cause.ENTRIES: "Pass output_format='sparse' if it is a result with few entries. ",
    Cause.FILL: "Its zeros were lost. If only the entries matter, write where(A != 0, f(A), 0). ",
    Cause.OTHER: "",
}
_FEW_COLUMNS = (
    "A few columns at either end are found without it, if they are read by constant indices, as in "
    "[:, :8], and differentiated from outside the function. "
)
_SPARSE_USES = {
    "lu": "Its sparse factors are those of a reordered matrix, so they serve only for whole solves "
    "and log-determinants: lu_solve, slogdet. ",
    "eigh": _FEW_COLUMNS,
    "svd": f"{_FEW_COLUMNS}So are the solution and the residual of lstsq, but not its rank. ",
    **dict.fromkeys(["qr", "geqrf"], "Only a whole solution is found without it, as by lstsq. "),
}


@dataclasses.dataclass(frozen=True)
class DenseArray:
    text: str
    size: int  # elements
    nbytes: int
    limit: int
    remedy: str = ""  # advice besides raising the limit

    @property
    def refusal(self) -> str:
        """Return the error message, or an empty string if the array may be built."""
        if self.nbytes <= self.limit:
            return ""
        return (
            f"{self.text}, more than max_dense_bytes={self.limit}. {self.remedy}"
            f"If the memory is there, raise max_dense_bytes to {self.nbytes}."
        )


def dense_arrays(
    program: ClosedJaxpr, call: Call, sparse_shapes: Collection[Shape]
) -> list[DenseArray]:
    """List the arrays that a remark explains, and then any other of a sparse array's full size."""
    jaxpr = program.jaxpr
    explained = [
        _explained(each.params["remark"], each.outvars[0].aval)
        for each in equations(jaxpr)
        if each.primitive is remarks.remark_p and each.params["remark"].densified
    ]
    # What is no larger than an argument or a result is no surprise. A result has its own limit.
    ends = [x.aval for x in (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)]
    expected = max((x.size for x in ends if isinstance(x, jax.core.ShapedArray)), default=0)
    # Lists of entries have any length. Only the user's own shapes can be merged axes.
    avals = (x.aval for each in equations(call.program.jaxpr) for x in each.outvars)
    written = {getattr(aval, "shape", None) for aval in avals}
    limit = call.max_dense_bytes
    others: dict[tuple[str, Shape], DenseArray] = {}
    for aval, site in _built(jaxpr, None):
        may_be_merged = aval.shape in written and nbytes(aval) > thresholds.SMALL_BYTES
        if not indices.is_full_size(aval.shape, sparse_shapes, or_merged=may_be_merged):
            continue
        text = f"{site.call} builds an array of a sparse argument's full size, {_described(aval)}"
        array_limit = max(limit, nbytes(aval)) if aval.size <= expected else limit
        found = DenseArray(text, aval.size, nbytes(aval), array_limit)
        if not any(x.size == found.size and (x.refusal or not found.refusal) for x in explained):
            key = site.line, aval.shape
            others[key] = max(others.get(key, found), found, key=lambda x: x.nbytes)
    return [*dict.fromkeys(explained), *others.values()]


def too_many_entries(footprint: Footprint, program: ClosedJaxpr, call: Call) -> str:
    """Return an error message if the arrays that the plan adds take too much memory at once.

    Those are the arrays that the user's program does not have. If they fit, the message is empty.
    """

    def kind(aval: Any) -> tuple[int, bool]:  # A plan may reshape an array, and widen it.
        return aval.size, bool(jnp.issubdtype(aval.dtype, jnp.inexact))

    made = (x.aval for each in equations(call.program.jaxpr) for x in each.outvars)
    written = {kind(aval) for aval in (*call.program.in_avals, *made) if nbytes(aval)}
    peak = footprint.peak(lambda aval: kind(aval) not in written)
    # A plan may copy or pad a dense array of the user's.
    largest = footprint.largest(lambda aval: kind(aval) in written)
    constants = (x.aval for x in program.jaxpr.constvars)
    ends = sum(map(nbytes, (*constants, *program.in_avals, *program.out_avals)))
    needed = peak.nbytes - thresholds.ROOM_PER_BYTE * ends - 2 * largest
    if needed <= max(call.max_dense_bytes, thresholds.LEAST_ROOM):
        return ""
    return (
        f"{_at_its_peak(peak, 'its lists of entries take')}, more than "
        f"max_dense_bytes={call.max_dense_bytes} allows. If the memory is there, raise "
        f"max_dense_bytes to {needed}."
    )


def available(call: Call) -> int | None:
    """Return the bytes that `call` can use, or None on another device or on several machines."""
    is_here = jax.default_backend() == "cpu" and jax.process_count() == 1 and runtime.is_built()
    return runtime.memory_limit() if is_here and call.target != Target.EXPORTED else None


def too_large_for_the_machine(peak: Peak, call: Call) -> str:
    """Return an error message if `peak` exceeds the available memory, or else an empty string."""
    if peak.nbytes <= thresholds.LEAST_ROOM or peak.nbytes <= (
        limit := available(call) or math.inf
    ):
        return ""
    return (
        f"{_at_its_peak(peak, 'the program takes')}. This machine, its container and ulimit allow "
        f"{remarks.size_text(limit)}. Make the problem smaller, or give the process more memory."
    )


def _at_its_peak(peak: Peak, subject: str) -> str:
    assert peak.largest is not None
    aval, site = peak.largest.aval, peak.largest.site
    what = f"{remarks.type_text(aval)} ({remarks.size_text(nbytes(aval))})"
    return (
        f"{site.call} builds a {what}. With it, {subject} {remarks.size_text(peak.nbytes)} at once"
    )


def _built(jaxpr: Any, caller: Site | None) -> Iterator[tuple[Any, Site]]:
    """Yield each array that is a result, or that an operation XLA cannot fuse reads or makes."""
    unfused = [each for each in jaxpr.eqns if each.primitive.name not in FUSED]
    read = set(variables([*jaxpr.outvars, *(x for each in unfused for x in each.invars)]))
    for equation in jaxpr.eqns:
        site, bodies = Site.of(equation, caller), list(jaxprs_in_params(equation.params))
        for body in bodies:
            yield from _built(body, site)
        for variable in equation.outvars:
            is_built = variable in read or equation.primitive.name not in FUSED
            if is_built and nbytes(variable.aval):
                yield variable.aval, site


def _explained(remark: remarks.Remark, aval: Any) -> DenseArray:
    why = remark.densified
    assert why is not None
    text = f"{why.consumer.call} needs {remark.text} as {_described(aval)}"
    return DenseArray(text, aval.size, nbytes(aval), why.limit, _remedy(why, aval.ndim))


def _remedy(why: remarks.Densified, rank: int) -> str:
    consumer, cause = why.consumer, why.cause
    if why.reader.operation in _SPARSE_USES:
        return _SPARSE_USES[why.reader.operation]
    if why.is_result:
        return _FOR_A_RESULT[cause]
    if consumer.source_info is None or cause is Cause.OTHER:
        return ""
    if consumer.operation in RULES and cause is Cause.FILL:
        return (
            "It differs from place to place where nothing is stored. Put a constant there if "
            "only the entries matter, as in where(A != 0, f(A), 0). "
        )
    is_by_lines = consumer.function in _BY_LINES and rank > 1
    in_parts = "Apply it to a slice of the other axes at a time. " * is_by_lines
    return f"{consumer.function} has no sparse form. {in_parts}"


def _described(aval: Any) -> str:
    return f"a dense {remarks.type_text(aval)} ({remarks.size_text(nbytes(aval))})"
