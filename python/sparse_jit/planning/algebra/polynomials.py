"""An elementwise value as a polynomial in thin factors, so that its sums need no array."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from jax import lax

from ..costs import thresholds
from ..state import indices, planner
from ..values import Constant, Factor, Value, maps, terms
from .forms import Labels, normal_form
from .structure import power_of


@dataclasses.dataclass(frozen=True)
class _Atom:
    key: Hashable
    value: Value = dataclasses.field(compare=False)
    is_sign: bool = False  # The atom is the sign of `value`, taken as 1 at zero.


# A polynomial maps each product of atoms, with their powers, to its coefficient.
_Polynomial = dict[frozenset[tuple[_Atom, int]], Any]


@dataclasses.dataclass(frozen=True)
class Term:
    """A product of atoms. Each atom is a sum of a product of thin factors, over private labels."""

    atoms: Sequence[Sequence[Factor]]  # The first atom is the coefficient.
    may_cancel: bool = False  # The term comes from multiplying sums out.

    @property
    def factors(self) -> list[Factor]:
        return [factor for atom in self.atoms for factor in atom]

    @property
    def dtype(self) -> Any:
        return self.atoms[0][0].value.dtype

    @property
    def degree(self) -> int:
        return sum(len(atom) > 1 for atom in self.atoms)

    def mapped(self, function: Callable[[Value], Value]) -> Term:
        once = functools.cache(function)
        return Term(
            [[Factor(once(x), labels) for x, labels in atom] for atom in self.atoms],
            self.may_cancel,
        )

    def relabelled(self, axis_labels: Labels, fresh: int) -> Term:
        """Relabel the value's axes as `axis_labels`, and the summed labels from `fresh` on."""

        def renamed(labels: Labels) -> Labels:
            return tuple(axis_labels[n] if n < len(axis_labels) else fresh + n for n in labels)

        atoms = [[Factor(x, renamed(labels)) for x, labels in atom] for atom in self.atoms]
        return Term(atoms, self.may_cancel)


class _NotThin(Exception):
    def __init__(self, part: Value) -> None:
        self.part = part


def is_thin(value: Value) -> bool:
    """Tell whether `value` is a polynomial in thin factors."""
    return obstacle_in(value) is None


def is_worth_taking_apart(value: Value, *, is_optional: bool) -> bool:
    """Tell whether it pays to treat the entries and the fill of `value` separately.

    A broadcast fill is reason enough, unless taking the value apart `is_optional`.
    """
    has_few_entries = thresholds.SPARSE_ENOUGH * value.sparsity.likely <= value.size
    is_cheap = value.fill.is_broadcast and not is_optional
    return not value.fits or is_cheap or (value.is_large and has_few_entries)


def terms_of(value: Value) -> list[Term] | None:
    return None if isinstance(found := _terms_or_obstacle(value), Value) else found


def of_fill(value: Value) -> list[Term] | None:
    """Return the terms of the fill of `value`, if they are thin enough to pay."""
    if (found := terms_of(value.fill)) is None:
        return None
    if value.fits and any(term.may_cancel for term in found):
        return None
    work = thresholds.REASSOCIATION_GAIN * sum(_work(term, value) for term in found)
    return found if not value.fits or value.fill.is_broadcast or work < value.size else None


def note_obstacle(value: Value) -> None:
    """Record, for `explain`, why `value` is made dense."""
    part = obstacle_in(value.fill)
    why = "its fill has too many terms in its sums to gain by them"
    if part is not None:
        why = f"in its gaps, {part.site} gives no polynomial in thin factors"
    planner().obstacles.append(f"{planner().site} takes a sparse operand as dense: {why}.")


def obstacle_in(value: Value) -> Value | None:
    """Return the part that keeps `value` from being a polynomial in thin factors, if any."""
    return found if isinstance(found := _terms_or_obstacle(value), Value) else None


def _work(term: Term, value: Value) -> float:
    """Estimate the cost of summing `term`, for comparison with the size of `value`.

    The longest axis of `value` is replaced by the terms of the inner sums.
    """
    extents = {
        n: size for x, labels in term.factors for n, size in zip(labels, x.shape, strict=True)
    }
    inner = math.prod(size for label, size in extents.items() if label >= value.ndim)
    return inner ** (1 / max(term.degree, 1)) * value.size / max(value.shape)


def _terms_or_obstacle(value: Value) -> list[Term] | Value:
    def expanded() -> list[Term] | Value:
        try:
            polynomial = (expansion := _Expansion()).of(value)
            may_cancel = expansion.has_multiplied_sums and len(polynomial) > 1
            return [Term(_atoms(value, *each), may_cancel) for each in polynomial.items()]
        except _NotThin as error:
            return error.part

    found: list[Term] | Value = planner().memo.once(("polynomial", value), expanded)
    return found


def _atoms(
    whole: Value, powers: Iterable[tuple[_Atom, int]], coefficient: Any
) -> list[list[Factor]]:
    """Return the atoms of one term as lists of thin factors, or raise `_NotThin`."""
    axes = [axis for axis, size in enumerate(whole.shape) if size != 1]
    atoms, fresh = [], whole.ndim
    for atom, power in sorted(powers, key=lambda each: _serial(each[0].value)):
        all_axes = tuple(range(whole.ndim))
        form = normal_form([Factor(atom.value, all_axes)], all_axes, whole.shape)
        is_split = len(form.labels) != len(axes)
        is_full = any(set(form.labels) <= set(x.labels) for x in form.factors)
        if (
            atom.is_sign
            or is_split
            or is_full
            or any(x.value.work_per_column for x in form.factors)
        ):
            raise _NotThin(atom.value)
        typed = [Factor(maps.convert(x, whole.dtype), labels) for x, labels in form.factors]
        for _ in range(power):
            names = dict(zip(form.labels, axes, strict=True))
            names |= zip(sorted(form.extents.keys() - names), itertools.count(fresh))
            fresh += len(form.extents)
            atoms.append([Factor(x, indices.pick(names, labels)) for x, labels in typed])
            coefficient *= form.coefficient
    number = Factor(Constant.wrapping(coefficient, whole.dtype), ())
    return [[number], *filter(None, atoms)]


def _serial(value: Value) -> int:
    return getattr(value, "operand", value).serial


class _Expansion:
    """The multiplying out of an elementwise expression into a polynomial."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Polynomial] = {}
        self.has_multiplied_sums = False

    def _multiplied(self, factors: Sequence[Value]) -> _Polynomial:
        each = list(map(self.of, factors))
        self.has_multiplied_sums |= sum(len(polynomial) > 1 for polynomial in each) > 1
        return functools.reduce(_product, each, _constant(1))

    def of(self, value: Value) -> _Polynomial:
        if (key := terms.identity(value)) not in self._known:
            self._known[key] = self._expanded(value)
            if len(self._known[key]) > thresholds.MOST_TERMS:
                raise _NotThin(value)
        return self._known[key]

    def _expanded(self, value: Value) -> _Polynomial:
        if (constant := value.constant()) is not None:
            return _constant(constant.item())
        parts = None if value.is_broadcast or value.factors() else terms.parts_of(value)
        if parts is None:
            return _atom(value)
        operation, operands = parts
        name, first, last = operation.op.name, operands[0], operands[-1]
        if name in ("add", "sub"):
            return _sum(
                self.of(first), _product(_constant(1 if name == "add" else -1), self.of(last))
            )
        if name == "neg":
            return _product(_constant(-1), self.of(first))
        if name == "mul":
            return self._multiplied(operands)
        if (exponent := power_of(operation, operands)) is not None:
            return self._multiplied([first] * exponent)
        if name == "div" and last.is_broadcast and value.dtype.kind in "fc":
            one = Constant(1, last.shape, last.dtype)
            return _product(self.of(first), self.of(operation.on([one, last])))
        if name == "abs" and first.dtype == value.dtype:
            return _product(_atom(first, is_sign=True), self.of(first))
        if name == "convert_element_type" and first.dtype.kind == value.dtype.kind == "f":
            return self.of(first) if first.dtype.itemsize <= value.dtype.itemsize else _atom(value)
        if name == "select_n" and len(operands[1:]) == 2 and first.dtype == bool:
            chosen = self._indicators(first)
            return _sum(
                *(_product(x, self.of(y)) for x, y in zip(chosen, operands[1:], strict=True))
            )
        return _atom(value)

    def _indicators(self, test: Value) -> Sequence[_Polynomial]:
        """Return two polynomials: one is 1 where `test` fails, and the other where it holds."""
        if (constant := test.constant()) is not None:
            return _constant(int(not constant)), _constant(int(constant))
        operation, operands = terms.parts_of(test) or (None, [])
        if (
            operation
            and operation.op.name == "ge"
            and operands[1].is_zero
            and not test.is_broadcast
        ):
            sign = _atom(operands[0], is_sign=True)  # The derivative of `abs` has this test.
            return [_sum(_constant(0.5), _product(_constant(x), sign)) for x in (-0.5, 0.5)]
        return _atom(maps.apply(maps.Op(lax.not_p), [test], test.dtype)), _atom(test)


def _constant(number: Any) -> _Polynomial:
    return {frozenset(): number} if number != 0 else {}


def _atom(value: Value, *, is_sign: bool = False) -> _Polynomial:
    return {frozenset([(_Atom(terms.identity(value), value, is_sign), 1)]): 1}


def _sum(*polynomials: _Polynomial) -> _Polynomial:
    total: _Polynomial = collections.defaultdict(int)
    for polynomial in polynomials:
        for powers, coefficient in polynomial.items():
            total[powers] += coefficient
    return {powers: coefficient for powers, coefficient in total.items() if coefficient != 0}


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    def term(one: Any, other: Any) -> _Polynomial:
        powers = collections.Counter(dict(one)) + collections.Counter(dict(other))
        reduced = ((atom, n % 2 if atom.is_sign else n) for atom, n in powers.items())
        return {frozenset((atom, n) for atom, n in reduced if n): left[one] * right[other]}

    return _sum(*(term(one, other) for one in left for other in right))
