"""What is known of each array on the way from a factorisation to a solution.

A *part* is an array whose meaning refers to a factorisation or an operator. Some parts depend on
the order of the factors. Such a part has a *stand-in*: an array of the same shape that does not
depend on that order, and from which the final result is computed instead.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import settings
from ..linalg.primitives import dense_factors, slogdet_p, solve_p
from ..patterns import Axes
from ..state import Array, Shape
from ..state.jaxprs import bind


class Role(enum.Enum):
    # These are the results of `lu` and `cholesky`, and the inverse of that permutation.
    FACTORS = enum.auto()
    PIVOTS = enum.auto()
    PERMUTATION = enum.auto()
    INVERSE_PERMUTATION = enum.auto()
    # These have a stand-in, which does not depend on the order of the factors.
    HALFWAY = enum.auto()  # the stand-in, as a right-hand side after some steps of a solve
    MODULUS = enum.auto()  # the absolute value of a HALFWAY array
    DIAGONAL = enum.auto()  # the stand-in, times a power of the factors' diagonal
    TERMS = enum.auto()  # an array with the same sum along its axis as the stand-in
    DETERMINANT = enum.auto()  # a result of `slogdet`
    # JAX addresses the factors with these.
    COUNT = enum.auto()  # 0, 1, 2 and so on along its axis
    TRIANGLE = enum.auto()  # true where the first of its axes counts at least as far as the second
    FALSE = enum.auto()
    OPERATOR = enum.auto()  # a matrix that can be applied without being built
    # These are the results of `svd`, `qr` and `geqrf`, and the steps of least squares on them.
    VALUES = enum.auto()  # a power of the singular values
    VECTORS = enum.auto()  # orthogonal vectors, times such a power
    UPPER = enum.auto()
    REFLECTORS = enum.auto()
    REFLECTOR_SCALES = enum.auto()
    LARGEST = enum.auto()  # a multiple of the largest singular value
    KEPT = enum.auto()  # true for the singular values above such a multiple
    COORDINATES = enum.auto()  # a right-hand side in the basis of the vectors


FACTORING = "lu", "cholesky"
RESULTS = Role.FACTORS, Role.PIVOTS, Role.PERMUTATION
ORDERS = Role.PERMUTATION, Role.INVERSE_PERMUTATION


class Substitution(NamedTuple):
    lower: bool
    unit: bool
    transposed: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Factorization:
    matrix: Array  # one matrix or a batch, without any axis of length one
    # Hermitian also means positive definite here, and only the lower triangle is read.
    is_hermitian: bool
    factors: Sequence[Array]
    for_solves: Array | None  # the matrix as a solve differentiates it. None leaves that to JAX.
    is_differentiated: bool = False
    # A loop that is differentiated would save the factors of every iteration.
    is_in_loop: bool = False
    triangle: Meaning | None = None  # the matrix's meaning, if the matrix is a Cholesky factor

    @classmethod
    def of(cls, matrix: Array, *, is_hermitian: bool, **facts: Any) -> Factorization:
        factors = dense_factors(matrix, is_hermitian=is_hermitian)
        return dataclasses.replace(cls(matrix, is_hermitian, factors, matrix), **facts)

    def apply(self, operation: Callable[..., Any], matrix: Array) -> Any:
        """Call `operation` with the matrix and the dense factors."""
        if not self.is_in_loop:
            return operation(matrix, *self.factors)
        return jax.checkpoint(
            lambda x: operation(x, *dense_factors(x, is_hermitian=self.is_hermitian))
        )(matrix)


@dataclasses.dataclass(frozen=True, eq=False)
class Meaning:
    role: Role
    axes: Axes  # the array's axes for the matrix's batch, its rows, and perhaps its columns
    of: Any = None  # a `Factorization`, an `Orthogonal` or an `Operator`
    stand_in: Any = None  # a node of the same shape
    steps: tuple[Role | Substitution, ...] = ()
    conjugated: tuple[bool, ...] = ()  # a flag for each substitution, or one for the factors
    power: float = 1
    # The diagonal of LU factors has signs that depend on the order.
    is_signed: bool = False
    is_constant: bool = False  # The factors have passed through `stop_gradient`.

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def shares_factors_with(self, other: Meaning) -> bool:
        return self.of is other.of and self.is_constant == other.is_constant

    def _matrix(self, matrix: Array) -> Array:
        return lax.stop_gradient(matrix) if self.is_constant else matrix

    def solved(self, right: Array, *, transposed: bool) -> Array:
        params = {"axes": self.axes, "is_hermitian": self.of.is_hermitian, "transposed": transposed}
        matrix = self._matrix(self.of.for_solves)
        solution: Array = self.of.apply(lambda *xs: solve_p.bind(right, *xs, **params), matrix)
        return solution

    def slogdet(self) -> list[Array]:
        params = {"is_hermitian": self.of.is_hermitian}
        return list(
            self.of.apply(lambda *xs: slogdet_p.bind(*xs, **params), self._matrix(self.of.matrix))
        )


Places = np.ndarray[Any, Any]


class Order(enum.Enum):
    RISING = enum.auto()
    FALLING = enum.auto()
    VALLEY = enum.auto()  # The maximum is at one of the two ends.


class Spectral(NamedTuple):
    """What is known of an array with an axis along a matrix's eigenvalues or singular values."""

    axis: int
    take: Callable[[Places], Array | None]  # the array at those places, if they are near the ends
    order: Order | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One variable of the program that is being traced again."""

    array: Any
    meaning: Meaning | None = None
    origin: Step | None = None
    computed_from: Node | None = None  # LU factors or a Cholesky factor
    spectral: Spectral | None = None

    @property
    def shape(self) -> Shape:
        return jax.typeof(self.array).shape

    @property
    def source(self) -> Node | None:
        """Return the factors that this node is computed from, unless a whole solve lies between."""
        is_first = self.origin is not None and self.origin.name in FACTORING and self.meaning
        return self.computed_from or (self if is_first else None)

    @property
    def is_part(self) -> bool:
        """Tell whether this node is a known step from a factorisation to a solution."""
        return self.meaning is not None and self.meaning.of is not None

    @property
    def factorization(self) -> Factorization:
        assert self.meaning is not None
        factorization: Factorization = self.meaning.of
        return factorization

    def rebuilt(self, of: Factorization) -> Node:
        """Return the node that has the same role in another factorisation."""
        assert self.meaning is not None
        array = arranged(
            of.factors[RESULTS.index(self.meaning.role)], self.meaning.axes, self.shape
        )
        array = jnp.conj(array) if any(self.meaning.conjugated) else array
        return Node(array, self.meaning.but(of=of))

    def playing(self, *roles: Role) -> Meaning | None:
        """Return the node's meaning, if that has one of these roles."""
        return self.meaning if self.meaning and self.meaning.role in roles else None

    def number(self) -> Any:
        """Return the number that every element equals, if known. Only a whole one may be cast."""
        if self.origin and self.origin.name in ("broadcast_in_dim", "convert_element_type"):
            inner = self.origin.operands[0].number()
            return inner if inner is not None and inner == np.trunc(inner.real) else None
        is_known = not isinstance(self.array, jax.core.Tracer) and not self.shape
        return np.asarray(self.array)[()] if is_known else None

    def scalar(self) -> Any:
        """Return the scalar that this node repeats, if it is seen to be a broadcast of one."""
        if self.origin and self.origin.name == "broadcast_in_dim":
            return self.origin.operands[0].scalar()
        return jnp.reshape(self.array, ()) if math.prod(self.shape) == 1 else None

    @functools.cached_property
    def known(self) -> np.ndarray[Any, Any] | None:
        """Return the node's array if that is a constant, or indices that follow from constants."""
        # Random keys have no NumPy dtype.
        if not isinstance(jax.typeof(self.array).dtype, np.dtype):
            return None
        if not isinstance(self.array, jax.core.Tracer):
            return np.asarray(self.array)
        step = self.origin
        is_index = jnp.issubdtype(self.array.dtype, jnp.integer) or self.array.dtype == bool
        if not (step and is_index) or step.equation.effects or len(step.equation.outvars) != 1:
            return None
        operands = []
        for operand in step.operands:
            if (found := operand.known) is None:
                return None
            operands.append(found)
        with settings.eagerly():
            return np.asarray(bind(step.equation, operands)[0])

    def repeats_along(self, axis: int) -> bool:
        if not self.shape or self.shape[axis] == 1:
            return True
        if not self.origin or self.origin.name != "broadcast_in_dim":
            return False
        places = self.origin.params["broadcast_dimensions"]
        return axis not in places or self.origin.operands[0].repeats_along(places.index(axis))


class Step(NamedTuple):
    """An equation, with what is known of its operands."""

    equation: Any
    operands: Sequence[Node]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def aval(self) -> Any:
        """Return the type of the last result, which is the only one that a rule describes."""
        return self.equation.outvars[-1].aval

    @property
    def reads_a_part(self) -> bool:
        return any(operand.is_part or operand.spectral for operand in self.operands)

    def results(self) -> list[Node]:
        """Trace the step, and let the first rule that applies describe the last result."""
        source = next(filter(None, (x.source for x in self.operands)), None)
        arrays = bind(self.equation, [x.array for x in self.operands])
        results = [Node(array, None, self, source) for array in arrays]
        answers = (each(self, *self.operands) for each in RULES.get(self.name, ()))
        found = next(filter(None, answers), None)
        if isinstance(found, Meaning):
            results[-1] = dataclasses.replace(results[-1], meaning=found)
        elif found and found in self.operands:
            results[-1] = found
        elif found:
            results[-1] = dataclasses.replace(found, origin=self)
        return results

    def on(self, *operands: Node) -> Node:
        """Trace the same equation on other operands, and return the last result."""
        return Step(self.equation, operands).results()[-1]

    def on_stand_ins(self, role: Role) -> Node:
        return self.on(*(x.stand_in if (x := y.playing(role)) else y for y in self.operands))


# A rule gives the result's meaning, or a node that replaces the result. None means neither.
Rule = Callable[..., Meaning | Node | None]
RULES: dict[str, list[Rule]] = collections.defaultdict(list)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            RULES[name].append(function)
        return function

    return register


def arranged(array: Array, places: Sequence[int | None], shape: Shape) -> Array:
    """Broadcast an array with each axis at its given place. One of length one may have None."""
    kept = {axis: place for axis, place in enumerate(places) if place is not None}
    squeezed = lax.squeeze(array, [axis for axis in range(array.ndim) if axis not in kept])
    order = np.argsort(list(kept.values())).tolist()
    return lax.broadcast_in_dim(lax.transpose(squeezed, order), shape, sorted(kept.values()))
