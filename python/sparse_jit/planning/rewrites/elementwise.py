"""Rewrites of one elementwise operation."""

from __future__ import annotations

import math

import numpy as np

from ...errors import ArgumentError
from ..algebra.structure import has_a_varying_fill, without_repeats
from ..patterns import Stored
from ..state.rewriting import rewrite
from ..values import Constant, Lazy, Support, Value, broadcast, diagonals, wide, zeros
from ..values.broadcasts import Iota
from ..values.maps import Map, all_equal
from ..values.rearrange import Renamed, reshape


@rewrite(
    "offset-iota", Map, "iota + k -> an iota that starts at k",
    legal="The integers are signed.",
    pays="Always: `eye(n, k=k)` is then seen to be a diagonal.",
)  # fmt: skip
def _offset_iota(value: Map) -> Value | None:
    iota, offset = value.operands[0], value.operands[-1]
    is_sum = value.op.name == "add" and value.dtype.kind == "i"
    if not (is_sum and isinstance(iota, Iota) and isinstance(offset, Constant)):
        return None
    return Iota(value.shape, value.dtype, iota.axis, iota.offset + int(offset.constant()))


@rewrite(
    "select-of-equals", Map, "where(test, c, c) -> c",
    legal="The cases are the same, or the test is constant. The test is not sparse, since its "
    "pattern would be the result's.",
    pays="Always: a fill that is chosen by a test stays a constant.",
)  # fmt: skip
def _select_of_equals(value: Map) -> Value | None:
    test, *cases = value.operands
    if value.op.name != "select_n" or test.comes_from_sparse:
        return None
    if len(set(cases)) == 1:
        return cases[0]
    if (choice := test.constant()) is not None and not any(case.support for case in cases):
        return cases[min(max(int(choice), 0), len(cases) - 1)]
    constants = [case.constant() if isinstance(case, Constant) else None for case in cases]
    return cases[-1] if all_equal(constants) else None


@rewrite(
    "count-in-64-bits", Map, "count // n -> the same in int64",
    legal="The count is of more positions than int32 can number, so the dense program cannot run.",
    pays="Always: `jnp.nonzero` then has the right coordinates.",
)  # fmt: skip
def _count_in_64_bits(value: Map) -> Value | None:
    counts = next((x for x in value.operands if isinstance(x, wide.WideCounts)), None)
    if counts is None or value.dtype not in (counts.dtype, bool):
        return None
    divisor = value.operands[-1].constant() if value.op.name == "div" else None
    if divisor and counts.total % int(divisor):  # the stride of `nonzero` has itself wrapped
        raise ArgumentError(
            f"{value.site.call} counts {counts.total:,} positions, which {counts.dtype} cannot "
            "number. Set jax_enable_x64."
        )
    return wide.computed(value.op, value.operands, value.dtype)


@rewrite(
    "reshape-last", Map, "f(S.ravel()) -> f(S).ravel()",
    legal="Always. Its other operands are reshaped in the same way, or are scalars.",
    pays="S is too large to build, or its fill varies. Only its own axes show its factors.",
)  # fmt: skip
def _reshape_last(value: Map) -> Value | None:
    varying = [operand for operand in value.operands if operand.varies]
    reshaped = [x for x in varying if isinstance(x, Renamed) and x.renaming.is_reshape]
    sources: dict[Value, Value] = {x: x.operand for x in reshaped}
    shapes = {source.shape for source in sources.values()}
    if len(shapes) != 1 or any(operand not in sources for operand in varying):
        return None
    if not any(has_a_varying_fill(x) or not (x.fits or x.is_sparse) for x in sources.values()):
        return None
    (shape,) = shapes
    scalars = {x: without_repeats(x)[0] for x in value.operands if not x.varies}
    if any(scalar.ndim for scalar in scalars.values()):
        return None
    operands = [sources.get(x) or broadcast(scalars[x], [], shape) for x in value.operands]
    return reshape(value.on(operands), value.shape)


@rewrite(
    "list-diagonal", Map, "rows == columns + k -> the entries of one diagonal",
    legal="Both sides are iotas along different axes, and neither can overflow.",
    pays="Always: it is listed only for a sparse partner, or where it is too large to build.",
)  # fmt: skip
def _list_diagonal(test: Map) -> Value | None:
    one, other = test.operands[0], test.operands[-1]
    if not (test.op.name == "eq" and isinstance(one, Iota) and isinstance(other, Iota)):
        return None
    shape, shift = test.shape, one.offset - other.offset
    begin, end = max(0, -shift), min(shape[one.axis], shape[other.axis] - shift)
    largest = max(shape) + abs(one.offset) + abs(other.offset)
    exact = one.dtype.kind in "iu" and largest < np.iinfo(one.dtype).max
    if one.axis == other.axis or end <= begin or not exact:
        return None
    count = math.prod(shape) // (shape[one.axis] * shape[other.axis]) * (end - begin)

    def entries() -> Stored:
        return Stored.ones(diagonals.pattern_of(shape, one.axis, other.axis, shift), bool)

    support = Support(zeros(shape, test.dtype), count, returns_sparse=False, is_fixed=True)
    is_main = not shift and shape == (end, end)
    return (diagonals.MainDiagonal if is_main else Lazy)(
        shape, test.dtype, [], build=test.dense, sample=test.at, entries=entries,
        support=support, varies=test.varies, positional=True,
    )  # fmt: skip
