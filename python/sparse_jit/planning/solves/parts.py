"""The results of `lu` and `cholesky`, and what is computed from them on the way to a solution.

The library reorders the matrix, so its factors are not the dense program's. Only a whole solve or a
determinant is the same in any order. So each step on the way is a `Part` that remembers what it
is. The last step calls the library. A part that is read in any other way is computed densely.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..indexing.addressing import Addressing
from ..patterns import Axes
from ..state import Array, indices
from ..values import Broadcast, Lazy, Value, broadcast, known
from ..values.broadcasts import Iota
from ..values.maps import Map
from ..values.rearrange import Renamed
from .factorization import Factorization


class Role(enum.Enum):
    FACTORS = enum.auto()
    DIAGONAL = enum.auto()  # of the factors
    PIVOTS = enum.auto()
    PERMUTATION = enum.auto()
    INVERSE_PERMUTATION = enum.auto()
    HALFWAY = enum.auto()  # a right-hand side, after some steps


class Substitution(NamedTuple):
    lower: bool
    unit: bool
    transposed: bool


LU_RESULTS = Role.FACTORS, Role.PIVOTS, Role.PERMUTATION
_ORDERS = Role.PERMUTATION, Role.INVERSE_PERMUTATION
_LU = Role.PERMUTATION, Substitution(True, True, False), Substitution(False, False, False)
_LU_TRANSPOSED = (*(x._replace(transposed=True) for x in _LU[:0:-1]), Role.INVERSE_PERMUTATION)
_CHOLESKY = Substitution(True, False, False), Substitution(True, False, True)


@dataclasses.dataclass(frozen=True)
class Meaning:
    factorization: Factorization
    role: Role
    axes: Axes  # where the matrix's are: those of its batch that are not of length one, and so on
    conjugated: tuple[bool, ...] = (False,)  # for each substitution, or for the factors
    right: Value | None = None
    steps: tuple[Role | Substitution, ...] = ()


class Part(Lazy):
    def __init__(
        self, like: Any, meaning: Meaning, operands: Sequence[Value], build: Callable[[], Array]
    ) -> None:
        super().__init__(like.shape, like.dtype, operands, build=build)
        self.meaning = meaning


def meaning_of(value: Value) -> Meaning | None:
    """It lasts through moves of whole axes, and through what JAX does to a part to use it."""
    if isinstance(value, Part):
        return value.meaning
    if isinstance(value, Broadcast) and (inner := meaning_of(value.operand)):
        axes = indices.pick(value.axes, inner.axes)
        right = inner.right and broadcast(inner.right, value.axes, value.shape)
        return dataclasses.replace(inner, axes=axes, right=right)
    if isinstance(value, Renamed) and value.renaming.is_reshape:
        inner = meaning_of(value.operand)
        if inner is None or inner.right is None:
            return None
        places = [_same_axis(value.operand.shape, axis, value.shape) for axis in inner.axes]
        axes = tuple(place for place in places if place is not None)
        moved = dataclasses.replace(inner, axes=axes, right=value.renaming(inner.right))
        return moved if len(axes) == len(places) else None
    return _of_map(value) if isinstance(value, Map) else None


def may_be_among(*values: Value) -> bool:
    return any(map(meaning_of, values))


def _same_axis(old: Sequence[int], axis: int, new: Sequence[int]) -> int | None:
    before = math.prod(old[:axis])
    found = (n for n, size in enumerate(new) if size == old[axis] and math.prod(new[:n]) == before)
    return next(found, None)


def _of_map(value: Map) -> Meaning | None:
    test, *cases = value.operands
    if value.op.name == "conj":
        if (inner := meaning_of(test)) is None or inner.role != Role.FACTORS:
            return None
        return dataclasses.replace(inner, conjugated=(not inner.conjugated[0],))
    is_choice = value.op.name == "select_n" and len(cases) == 2
    if not is_choice or not isinstance(test := getattr(test, "operand", test), Map):
        return None
    one, other = test.operands[0], test.operands[-1]
    if test.op.name == "lt" and other.is_zero and one is cases[0]:  # a negative index would wrap
        inner = meaning_of(one)
        return inner if inner and inner.role in _ORDERS else None
    is_tril = test.op.name == "ge" and cases[0].is_zero and isinstance(cases[1], Part)
    inner = meaning_of(cases[1]) if is_tril else None
    if inner is None or not inner.factorization.is_hermitian or inner.role != Role.FACTORS:
        return None
    ends = [(x.axis - x.ndim, x.offset) for x in (one, other) if isinstance(x, Iota)]
    return inner if ends == [(-2, 0), (-1, 0)] else None


def after(
    step: Role | Substitution, factors: Meaning, right: Value, axes: Axes, dense: Lazy
) -> Value:
    """`right` after one more step along its `axes`. `dense` is the dense program's result."""
    own, before = factors.factorization, meaning_of(right)
    conjugated = factors.conjugated * isinstance(step, Substitution)
    now = Meaning(own, Role.HALFWAY, axes, conjugated, right, (step,))
    if before and before.right and before.factorization is own and before.axes == axes:
        now = dataclasses.replace(
            before, steps=(*before.steps, step), conjugated=before.conjugated + conjugated
        )
    assert now.right is not None
    are_alike = len(set(now.conjugated)) == 1
    if own.is_hermitian:
        is_done = now.steps == _CHOLESKY and (right.dtype.kind != "c" or not are_alike)
    else:
        is_done = now.steps in (_LU, _LU_TRANSPOSED) and (right.dtype.kind != "c" or are_alike)
    if not is_done:
        return Part(dense, now, [right, own.matrix], dense.dense)
    transposed = now.steps == _LU_TRANSPOSED
    return own.solved(now.right, axes, transposed=transposed, conjugated=now.conjugated[0])


def permuted(value: Value, addressing: Addressing, dense: Lazy, *, scatters: bool) -> Value | None:
    """A gather of `value` or a scatter of it, if that moves its rows by the pivots."""
    starts = {n: each.start for n, each in enumerate(addressing.coordinates) if each.start}
    order = meaning_of(next(iter(starts.values()))) if len(starts) == 1 else None
    if order is None or order.role not in _ORDERS:
        return None
    (target,), each = starts, enumerate(addressing.coordinates)
    places = {n: x.offset_axis for n, x in each if x.offset_axis is not None and x.most == 0}
    places[target] = order.axes[-1]
    is_whole = all(size == 1 or n in places for n, size in enumerate(addressing.target))
    if not is_whole or addressing.shape[places[target]] != addressing.target[target]:
        return None
    if scatters and value.size != dense.size:
        return None
    if not scatters:
        moved = broadcast(value, [places.get(n) for n in range(value.ndim)], dense.shape)
        return after(order.role, order, moved, order.axes, dense)
    back = {axis: n for n, axis in places.items()}
    moved = broadcast(value, [back.get(n) for n in range(value.ndim)], dense.shape)
    is_inverse = order.role == Role.INVERSE_PERMUTATION
    undone = Role.PERMUTATION if is_inverse else Role.INVERSE_PERMUTATION
    return after(undone, order, moved, tuple(back[axis] for axis in order.axes), dense)


def diagonal(value: Value, addressing: Addressing, dense: Lazy) -> Value | None:
    """A gather of `value`, if that is the diagonal of a Cholesky factor."""
    factors = meaning_of(value)
    if not factors or factors.role != Role.FACTORS or not factors.factorization.is_hermitian:
        return None
    *batch, row, column = factors.axes
    starts = [addressing.coordinates[n].start for n in (row, column)]
    axes = (*(addressing.passed_through.get(n, -1) for n in batch), dense.ndim - 1)
    is_whole = dense.size * value.shape[row] == value.size and min(axes) >= 0
    if not is_whole or not all(x and known.is_iota(x, axes[-1]) for x in starts):
        return None
    return Part(dense, Meaning(factors.factorization, Role.DIAGONAL, axes), [value], dense.dense)


def in_any_order(value: Value, axes: Axes, is_inside: bool = False) -> Value | None:
    """What has the same sum over `axes`, if that is a multiple of a log-determinant.

    That is a scaled logarithm, which `is_inside` has a scaled power of such a diagonal.
    """
    if isinstance(value, Part) and value.meaning.role == Role.DIAGONAL:
        own, shape = value.meaning, indices.pick(value.shape, value.meaning.axes)
        pivots = own.factorization.pivots
        roots = Lazy(shape, value.dtype, [], build=lambda: jnp.sqrt(pivots()).reshape(shape))
        is_whole = is_inside and own.axes[-1] in axes
        return broadcast(roots, own.axes, value.shape) if is_whole else None
    if not isinstance(value, Map):
        return None
    name, varying = value.op.name, [x for x in value.operands if x.varies]
    is_scaled = name in ("neg", "real") or (name == "mul" and len(varying) == 1)
    is_kept = name in ("abs", "square", "integer_pow", "mul") if is_inside else name == "log"
    if len(set(varying)) != 1 or not (is_scaled or is_kept):
        return None
    inner = in_any_order(varying[0], axes, is_inside or name == "log")
    return inner and value.on([inner if x.varies else x for x in value.operands])
