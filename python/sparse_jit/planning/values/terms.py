"""Taking an elementwise value apart into cheap arithmetic and the small arrays that it reads.

`A[:, :, None] * abs(y[:, None] - x[None])` has a whole vector for each entry of `A`. It need not be
listed, since a kernel can compute it from the entries and from the rows of `x` and `y`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np
from jax import lax

from ...backend.arithmetic import CHEAP, Arithmetic, Operation
from ...backend.functions import FUNCTIONS
from ..costs import thresholds
from ..patterns import Axes, Pattern
from ..state import indices, planner
from . import maps
from .broadcasts import Broadcast, Iota, broadcast
from .kinds import Constant, View, zeros
from .maps import Map
from .value import Value

_PRODUCTS, _SUMS = ("mul", "div", "square", "integer_pow"), ("add", "sub")


class Unsuitable(Exception):
    """The value must be listed after all, at least along some `axes`."""

    def __init__(self, axes: Collection[int] = ()) -> None:
        self.axes = axes


def parts_of(value: Value) -> tuple[Map, list[Value]] | None:
    """Return the `Map` behind `value` and its operands with the axes of `value`, or None."""
    inner, axes = (value.operand, value.axes) if isinstance(value, Broadcast) else (value, None)
    if isinstance(inner, View):
        return parts_of(inner.inner if axes is None else broadcast(inner.inner, axes, value.shape))
    if not isinstance(inner, Map):
        return None
    return inner, [x if axes is None else broadcast(x, axes, value.shape) for x in inner.operands]


def identity(value: Value) -> Hashable:
    """Return a key for `value` that is equal for the broadcasts that `parts_of` makes anew."""
    return (value.operand, value.axes, value.shape) if isinstance(value, Broadcast) else value


def drivers(value: Value, known: dict[Hashable, list[Value]]) -> list[Value]:
    """Return values that together cover the entries of `value`, and vary along the fewest axes."""
    if (parts := parts_of(value)) is None or not parts[0].support:
        if isinstance(value, Broadcast):
            return [broadcast(x, value.axes, value.shape) for x in drivers(value.operand, known)]
        inner = value.inner if isinstance(value, View) and value.inner.support else None
        if (marks := value.outline()) is not None:
            return [broadcast(marks, range(value.ndim), value.shape)]
        return drivers(inner, known) if inner else value.outlines() or [value]
    if (key := identity(value)) not in known:
        mapped, operands = parts
        covering = mapped.drivers[:1] if mapped.intersects else mapped.drivers
        places = map(mapped.operands.index, covering)
        found = {identity(x): x for n in places for x in drivers(operands[n], known)}
        varies = frozenset().union(*(x.varies for x in found.values()))
        known[key] = [value] if varies == value.varies else list(found.values())
    return known[key]


def narrowed(value: Value, axes: Collection[int]) -> Value:
    """Return `value` with length one along `axes`, along which it must not vary."""
    shape = tuple(1 if n in axes else size for n, size in enumerate(value.shape))
    if shape == value.shape:
        return value
    if isinstance(value, Constant):
        return Constant(value.constant(), shape, value.dtype)
    if isinstance(value, Iota):
        return Iota(shape, value.dtype, value.axis, value.offset)
    if isinstance(value, Broadcast):
        inner = narrowed(value.operand, [n for n, axis in enumerate(value.axes) if axis in axes])
        return broadcast(inner, value.axes, shape)
    if (parts := parts_of(value)) is None:
        raise Unsuitable
    key = "narrowed", value, shape, planner().scope
    return planner().memo.once(key, lambda: parts[0].on([narrowed(x, axes) for x in parts[1]]))


class _Node(NamedTuple):
    place: int | str  # an operation's index, the complement of a leaf's index, or a constant
    is_exact: bool = True  # XLA would compute the same bits.


class Term:
    """A value as `arithmetic` on its `leaves`, which have length one where they do not vary."""

    def __init__(self, value: Value, pattern: Pattern, vector_axes: Axes) -> None:
        """`value` is wanted at `pattern`, which has length one along the `vector_axes`."""
        self.value, self.pattern, self.vector_axes, self._visits = value, pattern, vector_axes, 0
        self.leaves: list[Value] = []
        self._operations: list[Operation] = []
        self._nodes: dict[object, _Node] = {}
        if self.value.dtype.kind != "f" or self.value.dtype.itemsize < 4:
            raise Unsuitable
        self.is_exact = self._visit(self.value).is_exact
        if not self._operations:
            raise Unsuitable

    def arithmetic(self, order: list[int | None]) -> Arithmetic:
        """Return the term with its leaves as arguments, in `order`.

        None in `order` stands for an operand that holds ones at the pattern.
        """

        def place(x: int | str) -> int | str:
            return x if isinstance(x, str) else order.index(~x) if x < 0 else len(order) + x

        operations = [x._replace(inputs=tuple(map(place, x.inputs))) for x in self._operations]
        if None in order:  # The term must read the operand whose entries it visits.
            multiply = maps.binary_op(lax.mul, self.value, self.value)[0]
            inputs = order.index(None), place(len(operations) - 1)
            operations.append(Operation(multiply.primitive, multiply.params, inputs))
        return Arithmetic(self.value.dtype, tuple(operations))

    def _visit(self, value: Value) -> _Node:
        if (key := identity(value)) not in self._nodes:
            self._visits += 1
            is_known = value.dtype in (self.value.dtype, bool)
            if not is_known or self._visits > 2 * thresholds.TERM_OPERATIONS:
                raise Unsuitable
            self._nodes[key] = self._leaf(value) if self._is_small(value) else self._inner(value)
        return self._nodes[key]

    def _is_small(self, value: Value) -> bool:
        rows = self.pattern.extent(sorted(value.varies))
        return value.varies.isdisjoint(self.vector_axes) or (
            rows <= self.pattern.likely and not value.is_sparse and value is not self.value
        )

    def _leaf(self, value: Value) -> _Node:
        if value.dtype != bool and (constant := value.constant()) is not None:
            return _Node(float(constant).hex())
        if len(self.leaves) == thresholds.TERM_LEAVES:
            raise Unsuitable
        self.leaves.append(narrowed(value, indices.others(value.ndim, value.varies)))
        place = -len(self.leaves)
        is_bool = value.dtype == bool
        return _Node(self._add(Operation(lax.ne_p, (), (place, (0.0).hex()))) if is_bool else place)

    def _inner(self, value: Value) -> _Node:
        if (parts := parts_of(value)) is None:
            raise Unsuitable(value.varies)
        op, operands = parts[0].op, parts[1]
        if op.name == "square" or (op.name == "integer_pow" and dict(op.params)["y"] == 2):
            op, operands = maps.binary_op(lax.mul, value, value)[0], operands * 2
        elif op.name == "integer_pow" and dict(op.params)["y"] == 3:  # GELU has a cube.
            square = maps.multiply(operands[0], operands[0])
            op, operands = maps.binary_op(lax.mul, value, value)[0], [square, *operands]
        # A cast to bool becomes a comparison here, since XLA's cast would broadcast.
        if op.name == "convert_element_type" and value.dtype == bool:
            zero = zeros(value.shape, operands[0].dtype)
            op, operands = maps.Op(lax.ne_p), [operands[0], zero]
        is_function = op.name in FUNCTIONS and value.dtype == np.float32
        if op.name not in CHEAP and op.name != "convert_element_type" and not is_function:
            raise Unsuitable(value.varies)
        nodes = list(map(self._visit, operands))
        is_exact = all(node.is_exact for node in nodes)
        if op.name in ("eq", "ne") and not is_exact and not _tests_for_overflow(nodes):
            raise Unsuitable  # The gradient of a maximum finds that maximum again by its bits.
        place = self._add(Operation(op.primitive, op.params, tuple(x.place for x in nodes)))
        return _Node(place, is_exact and not is_function and not _may_be_merged(op.name, operands))

    def _add(self, operation: Operation) -> int:
        self._operations.append(operation)
        return len(self._operations) - 1


def _tests_for_overflow(compared: list[_Node]) -> bool:
    """Tell whether a comparison is that of `isnan` or `isinf`, which ignore the last bits."""
    one, other = (node.place for node in compared)
    return one == other or not {one, other}.isdisjoint({"inf", "-inf"})


def _may_be_merged(name: str, operands: list[Value]) -> bool:
    """Tell whether an FMA, a reciprocal or folded constants may change the rounding."""
    if name not in (*_PRODUCTS, *_SUMS):
        return False
    for inner, inner_operands in filter(None, map(parts_of, operands)):
        is_product, has_scalar = (
            inner.op.name in _PRODUCTS,
            any(not x.varies for x in inner_operands),
        )
        if inner.op.name == "neg" and _may_be_merged(name, inner_operands):
            return True
        if name in _SUMS and (is_product or (inner.op.name in _SUMS and has_scalar)):
            return True
        if name in _PRODUCTS and is_product and has_scalar:
            return True
    return name == "div"
