"""Rewrites of one elementwise operation."""

from __future__ import annotations

import math

import numpy as np
from jax import lax

from ...errors import ArgumentError
from ..algebra.structure import has_a_varying_fill, is_virtual, without_repeats
from ..patterns import Stored
from ..state.rewriting import rewrite
from ..values import (
    Broadcast,
    Constant,
    Lazy,
    Support,
    Value,
    broadcast,
    diagonals,
    maps,
    wide,
    zeros,
)
from ..values.broadcasts import Iota
from ..values.maps import Map, all_equal
from ..values.rearrange import Renamed, reshape

_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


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
    if divisor and counts.total % int(divisor):  # The stride of `nonzero` has itself wrapped.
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
    "rejoin-complex", Map, "complex(real(Z) * r, imag(Z) * r) -> Z * r, and so for /, + and -",
    legal="It is a sum; or a product of far smaller parts, which may be regrouped anyway.",
    pays="Z is large. Later versions of JAX take its parts one by one, which hides its factors.",
)  # fmt: skip
def _rejoin_complex(value: Map) -> Value | None:
    real, imaginary = value.operands[0], value.operands[-1]
    if value.op.name != "complex" or not value.is_large or not isinstance(real, Map):
        return None
    name, operands = real.op.name, real.operands
    for n, part in enumerate(operands if name in _ARITHMETIC else ()):
        whole, other = _argument_of("real", part), operands[1 - n]
        if name in ("add", "sub"):
            twin = _argument_of("neg", imaginary) if name == "sub" and n else imaginary
        elif isinstance(imaginary, Map) and imaginary.op.name == name and (name == "mul" or not n):
            is_same_scale = _are_same(other, imaginary.operands[1 - n])
            is_regrouped = whole and (
                is_virtual(whole) or (whole.is_broadcast and other.is_broadcast)
            )
            twin = imaginary.operands[n] if is_same_scale and is_regrouped else None
        else:
            return None
        if whole and twin and _are_same(whole, _argument_of("imag", twin)):
            return maps.binary(
                _ARITHMETIC[name], *[whole, maps.convert(other, value.dtype)][:: 1 - 2 * n]
            )
    return None


def _argument_of(name: str, value: Value) -> Value | None:
    """Return `x` if `value` is the elementwise function `name` of `x`, perhaps broadcast."""
    if isinstance(value, Broadcast) and (inner := _argument_of(name, value.operand)):
        return broadcast(inner, value.axes, value.shape)
    return value.operands[0] if isinstance(value, Map) and value.op.name == name else None


def _are_same(one: Value, other: Value | None) -> bool:
    if isinstance(one, Broadcast) and isinstance(other, Broadcast):
        return one.axes == other.axes and _are_same(one.operand, other.operand)
    return one is other or (other is not None and all_equal([one.constant(), other.constant()]))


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
    if shape[one.axis] == shape[other.axis] == 1:  # There are no gaps, as in a scalar's gradient.
        return Constant(True, shape, test.dtype)
    count = math.prod(shape) // (shape[one.axis] * shape[other.axis]) * (end - begin)

    def entries() -> Stored:
        return Stored.ones(diagonals.pattern_of(shape, one.axis, other.axis, shift), bool)

    support = Support(zeros(shape, test.dtype), count, returns_sparse=False, is_fixed=True)
    is_main = not shift and shape == (end, end)
    return (diagonals.MainDiagonal if is_main else Lazy)(
        shape, test.dtype, [], build=test.dense, sample=test.at, entries=entries,
        support=support, varies=test.varies, positional=True,
    )  # fmt: skip
