"""Elementwise operations. Whether one keeps zeros is found by applying it to the fills."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from ... import settings
from ...backend import targets
from ...backend.arithmetic import Arithmetic, Operation
from ..costs import thresholds
from ..kernels import joins
from ..patterns import Pattern, Stored
from ..state import Array, counts, indices, planner
from ..state.rewriting import rewritten
from .broadcasts import Broadcast, broadcast, broadcast_to
from .kinds import Constant, Sparse, View, zeros
from .value import Support, Value, union_of

# The operands whose unstored zeros make the result zero, whatever the others hold.
_ABSORBING = {"mul": (0, 1), "and": (0, 1), "div": (0,)}
# The operands in which the operation is linear, so that duplicates need not be merged first.
_LINEAR = {"mul": (0, 1), "div": (0,), "neg": (0,), "conj": (0,), "real": (0,), "imag": (0,)}
_NEUTRAL_ZEROS = {"add": (0, 1), "sub": (1,)}  # the operands whose zeros leave the other as it is
_MERGED = ("add", "sub", "mul")  # The sparsifier knows what these make of a gap.
_SLOW_AS_SCALARS = ("erf", "exp", "expm1", "log", "log1p", "logistic", "rsqrt", "sqrt", "tanh")


@dataclasses.dataclass(frozen=True)
class Op:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *arrays: Any) -> Array:
        return self.primitive.bind(*arrays, **dict(self.params))


@functools.lru_cache(maxsize=4096)
def _evaluate(op: Op, scalars: tuple[tuple[bytes, np.dtype[Any]], ...]) -> Any:
    arguments = [np.frombuffer(data, dtype).reshape(()) for data, dtype in scalars]
    if op.name == "convert_element_type" and arguments[0] in (0, 1):  # This spares a compile.
        return np.array(int(arguments[0].real), dict(op.params)["new_dtype"])[()]
    with settings.eagerly():
        return np.asarray(op(*arguments))[()]


class Map(Value):
    """An elementwise operation. Its pattern comes from the operands in `drivers`."""

    def __init__(self, op: Op, operands: Sequence[Value], dtype: Any) -> None:
        self.op, self.operands = op, list(operands)
        self.shape, self.size, self.dtype = operands[0].shape, operands[0].size, dtype
        self.drivers: list[Value] = []  # Their patterns are merged, unless `intersects` is set.
        self.intersects = False
        self.keep: tuple[Value, bool] | None = None  # a test of position that selects entries
        # A sample of a dense operand is a gather, which XLA does not vectorize at any length.
        self._reads_entries_alone: bool = all(
            x._reads_entries_alone if isinstance(x, Map) else isinstance(x, (Sparse, Constant))
            for x in operands
        )
        super().__init__(
            self.shape, dtype, operands, support=self._derive_support(),
            varies=frozenset().union(*(operand.varies for operand in operands)),
            positional=all(operand.positional for operand in operands),
        )  # fmt: skip

    def _derive_support(self) -> Support | None:
        if not any(operand.support for operand in self.operands):
            return None
        absorbing = [self.operands[n] for n in _ABSORBING.get(self.op.name, ())]
        if self.op.name == "div" and _marks_missing(*self.operands):
            absorbing = []
        if zeroed := [operand for operand in absorbing if operand.has_zero_fill]:
            return self._intersection(zeroed, zeros(self.shape, self.dtype))
        if self.op.name in ("add", "sub") and (support := self._unbounded()):
            return support
        if self.op.name == "select_n" and (support := self._selection()):
            return support
        fills = [operand.fill for operand in self.operands]
        for n in _NEUTRAL_ZEROS.get(self.op.name, ()):
            # The buffer itself is the fill, so that it can be updated in place.
            if fills[n].is_zero and fills[1 - n].is_buffer:
                return self._union(self.operands, fills[1 - n])
        return self._union(self.operands, apply(self.op, fills, self.dtype))

    def _unbounded(self) -> Support | None:
        """Return the support of a sum or a difference in which an operand's fill is infinite.

        Such a fill absorbs what is added to it, as a zero absorbs what it is multiplied by.
        """
        (first, second), is_sum = self.operands, self.op.name == "add"
        is_small = self.fits and self.size < thresholds.LEAST_STRUCTURED
        if not jnp.issubdtype(self.dtype, jnp.floating) or is_small or first is second:
            return None
        for operand, other in ((first, second), (second, first)):
            if not operand.is_sparse or (constant := operand.fill.constant()) is None:
                continue
            # A softmax subtracts its maximum, which may be that infinity.
            may_be_maximum = not is_sum and (other.support or other.is_broadcast)
            if not np.isinf(constant) or may_be_maximum:
                continue
            fill = Constant(
                constant if is_sum or operand is first else -constant, self.shape, self.dtype
            )
            if other.fill.constant() is None:
                return self._intersection([operand], fill)
            if other.is_sparse and other.fill.constant() == constant:
                return self._intersection([operand, other], fill)
        return None

    def _union(self, operands: Sequence[Value], fill: Value) -> Support:
        self.drivers = [operand for operand in dict.fromkeys(operands) if operand.support]
        fill.is_updated |= fill.is_buffer and jnp.issubdtype(fill.dtype, jnp.floating)
        if (constant := fill.constant()) is not None:
            fill = Constant(constant, self.shape, self.dtype)
        return Support.joint(fill, self.drivers)

    def _intersection(self, operands: Sequence[Value], fill: Value) -> Support:
        drivers = [operand for operand in dict.fromkeys(operands) if operand.support]
        drivers.sort(key=lambda x: (not x.is_sparse, not x.is_cheap_to_list, x.sparsity.bound))
        # A diagonal has far fewer entries than a sparse vector that is repeated for every column.
        least = min(drivers, key=lambda x: (bool(x.sparsity.expected), x.sparsity.bound))
        is_thick = thresholds.SPARSE_ENOUGH * drivers[0].sparsity.bound >= self.size
        if is_thick and self.size > thresholds.SMALL_BYTES and not least.sparsity.expected:
            drivers.sort(key=lambda x: x is not least)
        if not self.fits and thresholds.SPARSE_ENOUGH * drivers[0].sparsity.likely >= self.size:
            drivers.sort(key=lambda x: x.sparsity.likely)  # Even listing a product is cheaper.
        self.drivers, self.intersects = drivers, True
        first, sources = drivers[0].sparsity, frozenset().union(*(x.sources for x in drivers))
        return first.but(
            fill=fill, expected=first.expected if first.sources or not sources else 0,
            returns_sparse=any(x.sparsity.returns_sparse for x in drivers), sources=sources,
        )  # fmt: skip

    def _selection(self) -> Support | None:
        """Return the support of a `select_n`, or None if the general rule must find it."""
        test, *cases = self.operands
        agree = all_equal([case.fill.constant() for case in cases])
        if test.support and (choice := test.fill.constant()) is not None:
            chosen, other = cases[int(choice)], cases[int(choice) - 1]
            if len(cases) == 2 and chosen.is_zero and other.has_zero_fill:
                return self._intersection([test, other], chosen)
            if not (agree and chosen.support):  # Otherwise the cases' entries are enough.
                return self._union([test, chosen], chosen.fill)
        if not agree:
            return None
        if test.positional and len(cases) == 2 and not all(case.support for case in cases):
            self.keep = test, cases[1].support is not None
        return self._union(cases, cases[0].fill) if any(case.support for case in cases) else None

    @functools.cached_property
    def _folded(self) -> Any:
        scalars = []
        for operand in self.operands:
            if (scalar := operand.constant()) is None:
                return None
            scalars.append((scalar.tobytes(), scalar.dtype))
        return _evaluate(self.op, tuple(scalars))

    def on(self, operands: Sequence[Value]) -> Value:
        """Apply the same operation to other operands."""
        return apply(self.op, operands, self.dtype)

    def constant(self) -> Any:
        return self._folded if self.positional and not self.varies else None

    def dense(self) -> Array:
        if not self.positional:
            return super().dense()
        # Each scope that uses a positional value emits it, so that XLA fuses it there.
        return planner().memo.once(("dense", self, planner().scope), self._build)

    def _build(self) -> Array:
        if self.is_sparse and self.comes_from_sparse:
            return self._scatter()
        return self.op(*(operand.dense() for operand in self.operands))

    def _sample(self, pattern: Pattern) -> Array:
        if self.is_built and self.fits and not self.comes_from_sparse:
            return self._gather(pattern)
        for one, other in itertools.permutations(self.operands) if self.op.name == "mul" else ():
            if (product := one.times_at(other, pattern)) is not None:
                return product
        vectors = [operand.at(pattern) for operand in self.operands]
        if self.positional:
            with pattern.deriving():
                return self.op(*vectors)
        return _at_entries(self.op, vectors) if self._reads_entries_alone else self.op(*vectors)

    def _list(self) -> Stored:
        if self._is_a_result_of_two_matrices() and (merged := _by_one_merge(self)):
            return merged
        if not self.intersects:
            pattern = union_of(self.drivers)
            return Stored.here(self._kept(pattern), self.at(pattern))
        first, *rest = self.drivers
        whole = pattern = first.stored().pattern
        for other in rest:
            are_few = other.sparsity.bound <= thresholds.MOST_TO_INTERSECT * whole.likely
            is_cheap = other.is_listed or isinstance(other, Sparse) or are_few
            if is_cheap and not other.sparsity.expected:
                pattern = _intersect(whole, pattern, other.stored().pattern)
        return Stored.here(pattern, self.at(whole))

    def _is_a_result_of_two_matrices(self) -> bool:
        is_result = (escape := planner().escape) is not None and escape.site is self.site
        has_two = len(self.drivers) == 2 and set(self.drivers) == set(self.operands)
        are_plain = all(x.has_zero_fill and x.is_cheap_to_list for x in self.operands)
        if self.intersects and has_two:  # A far larger factor is sampled, and never listed.
            few, many = sorted(x.sparsity.bound for x in self.operands)
            are_plain &= many <= thresholds.MOST_TO_INTERSECT * few
        return is_result and has_two and are_plain and self.ndim == 2 and min(self.shape) > 1

    def _kept(self, pattern: Pattern) -> Pattern:
        if self.keep is None:
            return pattern
        test, wanted = self.keep
        with pattern.deriving():
            return pattern.selected(test.at(pattern).astype(bool) == wanted)

    @property
    def is_cast(self) -> bool:
        """Tell whether this casts real numbers to floats, as for a weight of another precision."""
        is_real = self.operands[0].dtype.kind != "c" and jnp.issubdtype(self.dtype, jnp.floating)
        return self.op.name == "convert_element_type" and is_real

    def _list_summands(self) -> Stored:
        if self.is_cast and self.has_zero_fill:
            return self.operands[0].stored().cast(self.dtype)
        linear = [self.operands[n] for n in _LINEAR.get(self.op.name, ())]
        driver = self.drivers[0]
        is_linear = driver in linear and self.operands.count(driver) == len(self.drivers) == 1
        is_inexact = np.issubdtype(indices.arithmetic_dtype(driver.dtype), np.inexact)
        if not (is_linear and is_inexact and driver.has_zero_fill):
            return self.stored()
        terms = driver.summands()
        vectors = [terms.values if x is driver else x.at(terms.pattern) for x in self.operands]
        return Stored.here(terms.pattern, self.op(*vectors))


def _by_one_merge(value: Map) -> Stored | None:
    """List the result with one kernel that merges the two operands, or return None.

    The operands must have different patterns, which may be new on each call.
    """
    is_float = value.dtype.kind == "f" and value.dtype == indices.arithmetic_dtype(value.dtype)
    is_modelled = value.op.name in _MERGED and all(x.dtype == value.dtype for x in value.operands)
    if not (is_float and is_modelled and targets.current().runs_whole_kernels):
        return None
    left, right = (operand.stored() for operand in value.operands)
    one, other = patterns = left.pattern, right.pattern
    if (one.cached and other.cached) or joins.includes(one, other) or joins.includes(other, one):
        return None
    if any(counts.is_counted(x.nse) or not x.affords_dense(max(x.shape)) for x in patterns):
        return None
    body = Arithmetic(value.dtype, (Operation(value.op.primitive, value.op.params, (0, 1)),))
    return joins.combined(left, right, body, intersects=value.intersects)


def _marks_missing(numerator: Value, denominator: Value) -> bool:
    """Tell whether the gaps of a quotient are `0 / 0`, which is NaN.

    Only a dense denominator lets them stay zero.
    """
    if denominator.is_sparse_by_contract:
        return True
    if not denominator.has_zero_fill:
        cast = denominator.operand if isinstance(denominator, Broadcast) else denominator
        is_mask = isinstance(cast, Map) and cast.is_cast and cast.operands[0].dtype == bool
        return is_mask and not numerator.comes_from_sparse
    # Sums and products of sparse arrays are dense by the contract, however few entries they have.
    is_dense = denominator.is_broadcast or numerator.is_sparse_by_contract
    return not (is_dense and denominator.comes_from_sparse)


def _at_entries(op: Op, vectors: Sequence[Array]) -> Array:
    """Apply `op` to `vectors`, with the remainder of an uneven length done separately.

    XLA vectorizes a long loop only if its threads get equal shares.
    """
    length = vectors[0].size
    if counts.is_counted(length):
        return op(*vectors)
    even = length - length % thresholds.EVEN_LENGTH
    is_uneven = length >= thresholds.LEAST_SHARED_LOOP and length % planner().machine.cores
    if op.name not in _SLOW_AS_SCALARS or not is_uneven or even == length:
        return op(*vectors)
    most = lax.optimization_barrier(op(*(vector[:even] for vector in vectors)))
    return lax.concatenate([most, op(*(vector[even:] for vector in vectors))], 0)


def all_equal(constants: Sequence[Any]) -> bool:
    return all(constant is not None and constant == constants[0] for constant in constants)


def _intersect(whole: Pattern, kept: Pattern, other: Pattern) -> Pattern:
    if joins.includes(other, whole):
        return kept
    found = joins.locate(whole, other)
    key = "intersect", kept.axes, other
    return kept.entries.once(
        key, lambda: kept.selected(found >= 0, cached=other.cached), other.entries
    )


def _built_if_repeated(value: Value, partners: Sequence[Value]) -> Value:
    """Treat a nearly empty sum that is broadcast back as dense.

    Its repeated entries would otherwise far outnumber those of a sparse partner.
    """
    if not isinstance(value, Broadcast) or not value.sparsity.expected or not value.operand.fits:
        return value
    fewest = min(x.sparsity.likely for x in partners)
    is_swamping = value.sparsity.likely > thresholds.SPARSE_ENOUGH * max(value.operand.size, fewest)
    is_swamping |= (
        not value.has_zero_fill
        and value.sparsity.likely > thresholds.SPARSE_ENOUGH * value.operand.size
    )
    if not is_swamping or value.sparsity.returns_sparse:
        return value
    return broadcast(View(value.operand, None), value.axes, value.shape)


def apply(op: Op, operands: Sequence[Value], dtype: Any) -> Value:
    """Apply `op` elementwise. The operands may be scalars, or have axes of length one."""
    shape = tuple(map(max, zip(*(x.shape for x in operands if x.shape), strict=True)))
    operands = [broadcast_to(operand, shape) for operand in operands]
    value = Map(op, [_built_if_repeated(operand, operands) for operand in operands], dtype)
    return rewritten(value) or value


def binary_op(function: Any, left: Value, right: Value) -> tuple[Op, Any]:
    """Return the `Op` that a `lax` function binds for these operands, and its result's dtype."""
    scalars = [jax.ShapeDtypeStruct((), value.dtype) for value in (left, right)]
    (equation,) = jax.make_jaxpr(function)(*scalars).eqns
    result: Any = equation.outvars[0].aval
    return Op(equation.primitive, tuple(equation.params.items())), result.dtype


def binary(function: Any, left: Value, right: Value) -> Value:
    op, dtype = binary_op(function, left, right)
    return apply(op, [left, right], dtype)


def add(left: Value, right: Value) -> Value:
    return binary(lax.bitwise_or if left.dtype == bool else lax.add, left, right)


def multiply(left: Value, right: Value) -> Value:
    return binary(lax.bitwise_and if left.dtype == bool else lax.mul, left, right)


def negative(value: Value) -> Value:
    return apply(Op(lax.neg_p), [value], value.dtype)


def absolute(value: Value) -> Value:
    return apply(Op(lax.abs_p), [value], np.finfo(value.dtype).dtype)


def where(test: Value, if_true: Value, if_false: Value) -> Value:
    return apply(Op(lax.select_n_p), [test, if_false, if_true], if_true.dtype)


def convert(value: Value, dtype: Any) -> Value:
    if value.dtype == dtype:
        return value
    params = ("new_dtype", np.dtype(dtype)), ("weak_type", False), ("sharding", None)
    return apply(Op(lax.convert_element_type_p, params), [value], np.dtype(dtype))
