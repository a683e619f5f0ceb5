"""The normal form: a coefficient times a sum of a product of factors over labelled axes.

Matmuls, sums, products, whole powers and scalars all become that form. Transposes, broadcasts,
diagonal matrices and reshapes become labels. A factor is an atom or an addition. An addition stays
nested, since whether to distribute over it is a question of cost.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..costs import thresholds
from ..patterns import Pattern
from ..state import Array, Shape, indices, planner
from ..values import Broadcast, Constant, Dense, Factor, Lazy, Value, broadcast, maps, zeros
from ..values.diagonals import diagonal_of, is_diagonal, is_identity
from ..values.rearrange import reshape
from .structure import Monomial, Reshape, addition_in, reading, without_repeats

Labels = tuple[int, ...]
# For each axis, the labels that are merged into that axis by a reshape.
_Runs = list[Labels]


@dataclasses.dataclass(frozen=True)
class Form:
    """A normal form. Each label that is not among `labels` is summed over."""

    factors: tuple[Factor, ...]
    labels: Labels  # the labels of the result, before it is reshaped to `shape`
    extents: dict[int, int]
    shape: Shape
    coefficient: Any = 1
    opened: tuple[Value, ...] = ()  # the values that were replaced by their parts

    def verify(self) -> None:
        for value, labels in self.factors:
            assert value.shape == indices.pick(self.extents, labels), "a factor has other extents"
            assert len(set(labels)) == len(labels), "a factor repeats a label"
        used = {label for factor in self.factors for label in factor.labels}
        assert used | set(self.labels) == set(self.extents), "a label is summed over nothing"
        assert len(set(self.labels)) == len(self.labels), "the result repeats a label"
        assert math.prod(indices.pick(self.extents, self.labels)) == math.prod(self.shape)
        assert 1 not in self.extents.values(), "an axis of length one has a label"


def normal_form(factors: Iterable[Factor], labels: Labels, shape: Sequence[int]) -> Form:
    """Return the normal form of the `einsum` of `factors` into `labels`.

    `labels` may also name axes that no factor has.
    """
    factors, builder = list(factors), _Builder()
    extents = dict(zip(labels, shape, strict=True))
    for value, factor_labels in factors:
        extents |= {
            n: size for n, size in zip(factor_labels, value.shape, strict=True) if size != 1
        }
    runs = collections.defaultdict(tuple, {n: builder.fresh(size) for n, size in extents.items()})
    for value, factor_labels in reversed(factors):
        builder.wait(value, [runs[label] for label in factor_labels])
    form = builder.finished([runs[label] for label in labels], tuple(shape))
    form.verify()
    return form


class _Builder:
    """The state of `normal_form` as it opens values, one at a time, down to their atoms."""

    def __init__(self) -> None:
        self._extents: list[int] = []
        # Each label here has been split into others, or found equal to another.
        self._parts: dict[int, Labels] = {}
        self._waiting: list[tuple[Value, _Runs]] = []
        self._atoms: list[tuple[Value, _Runs]] = []
        self._opened: dict[Value, None] = {}
        self._coefficient: Any = 1

    def fresh(self, extent: int) -> Labels:
        """Return a new label in a tuple, or no label for an axis of length one."""
        self._extents.append(extent)
        return (len(self._extents) - 1,) * (extent != 1)

    def wait(self, value: Value, runs: _Runs) -> None:
        pairs = zip(runs, value.shape, strict=True)
        self._waiting.append((value, [run if size != 1 else () for run, size in pairs]))

    def _resolved(self, run: Iterable[int]) -> Labels:
        each = (self._resolved(self._parts[n]) if n in self._parts else (n,) for n in run)
        return tuple(itertools.chain.from_iterable(each))

    def _open(self, value: Value, runs: _Runs) -> None:
        if (constant := value.constant()) is not None and value.dtype != bool:
            self._coefficient *= constant.item()
            return
        has_room = len(self._atoms) + len(self._waiting) < thresholds.MOST_FACTORS
        structure = reading(value).structure if has_room else None
        if value.dtype == bool and isinstance(value, Broadcast):
            structure = Monomial([(value.operand, value.axes)])
        if isinstance(structure, Monomial):
            self._coefficient *= structure.coefficient
            names: dict[int | None, Labels] = {None: (), **dict(enumerate(runs))}
            for part, part_labels in reversed(structure.factors):
                for label, extent in zip(part_labels, part.shape, strict=True):
                    names[label] = names[label] if label in names else self.fresh(extent)
                self.wait(part, [names[label] for label in part_labels])
        elif isinstance(structure, Reshape) and (cut := self._cut(runs, structure.operand.shape)):
            self.wait(structure.operand, cut)
        else:
            narrow, kept = planner().memo.once(("atom", value), lambda: without_repeats(value))
            self._atoms.append((narrow, [runs[axis] for axis in kept]))
            return
        self._opened[value] = None

    def _cut(self, runs: _Runs, shape: Shape) -> _Runs | None:
        """Share the labels of `runs` out among the axes of `shape`, splitting labels as needed.

        Return None if an axis would end inside a label that cannot be split evenly.
        """
        labels, found = list(self._resolved(itertools.chain(*runs))), []
        if len(set(labels)) < len(labels):
            return None
        for size in shape:
            run = []
            while size > 1:
                extent = self._extents[label := labels.pop(0)]
                if size % extent and extent % size:
                    return None
                if extent > size:
                    self._parts[label] = self.fresh(size) + self.fresh(extent // size)
                    labels[:0] = self._parts[label]
                else:
                    run.append(label)
                    size //= extent
            found.append(tuple(run))
        return found

    def _without_diagonals(self, free: _Runs) -> Iterator[tuple[Value, _Runs]]:
        """Yield the atoms, with each diagonal matrix as a vector and its two labels made one."""
        for value, runs in self._atoms:
            line = _line_of(value)
            one, other = map(self._resolved, runs) if line else ((), ())
            kept = self._resolved(itertools.chain(*free))
            one, other = (other, one) if set(one) & set(kept) else (one, other)
            if line is None or len(one) != 1 or one[0] in kept + other:
                yield value, runs
                continue
            self._parts[one[0]] = other
            if line.constant() != 1:
                yield line, [other]

    def finished(self, free: _Runs, shape: Shape) -> Form:
        while self._waiting:
            self._open(*self._waiting.pop())
        atoms = list(self._without_diagonals(free))
        lists = [list(map(self._resolved, runs)) for runs in (free, *(x for _, x in atoms))]
        extents = {n: x for n, x in enumerate(self._extents) if x != 1 and n not in self._parts}
        for label in extents.keys() - {n for runs in lists for run in runs for n in run}:
            self._coefficient *= extents.pop(label)
        result, *atom_labels = _merged(lists, extents)
        factors = [
            _factor(x, labels, extents) for (x, _), labels in zip(atoms, atom_labels, strict=True)
        ]
        masked = tuple(_with_masks_applied(factors))
        return Form(masked, result, extents, shape, self._coefficient, tuple(self._opened))


def _line_of(value: Value) -> Value | None:
    """Return the diagonal of a square matrix that is known to be diagonal, or else None."""
    if value.ndim != 2 or value.shape[0] != value.shape[1]:
        return None
    if value.has_zero_fill and is_diagonal(value):
        is_one = is_identity(value)
        return Constant(1, value.shape[:1], value.dtype) if is_one else diagonal_of(value)
    if not isinstance(value, Dense) or value.known is None or value.is_large:
        return None
    known = np.asarray(value.known, value.dtype)
    line = known.diagonal()
    if np.count_nonzero(known) != np.count_nonzero(line):
        return None
    is_one = (line == 1).all()
    return Constant(1, line.shape, value.dtype) if is_one else Dense.of_constant(line.copy())


def _merged(lists: list[_Runs], extents: dict[int, int]) -> list[Labels]:
    """Merge labels that always follow each other within an axis, and update `extents` to match."""
    after, before = collections.defaultdict(set), collections.defaultdict(set)
    for run in itertools.chain(*lists):
        for one, other in itertools.pairwise((None, *run, None)):
            after[one].add(other)
            before[other].add(one)
    pairs = ((n, x) for n in extents for x in before[n] if x is not None)
    followers = {n: x for n, x in pairs if before[n] == {x} and after[x] == {n}}
    for label in followers:
        leader = label
        while leader in followers:
            leader = followers[leader]
        extents[leader] *= extents.pop(label)
    return [tuple(n for run in runs for n in run if n in extents) for runs in lists]


def _with_masks_applied(factors: list[Factor]) -> list[Factor]:
    """Turn each boolean mask into a `where` on another factor, if one is suitable.

    The elements that a mask leaves out may not be finite, so multiplying by zero is not enough.
    """
    numbers, masks = ([x for x in factors if (x.value.dtype == bool) == n] for n in (False, True))
    for mask, mask_labels in masks:
        suited = [
            x for x in numbers if set(mask_labels) <= set(x.labels) and not x.value.work_per_column
        ]
        if not (suited := [x for x in suited if not addition_in(x.value)]):
            numbers.append(Factor(mask, mask_labels))
            continue
        value, labels = host = min(suited, key=lambda x: (x.value.is_sparse, x.value.size))
        test = broadcast(mask, [labels.index(label) for label in mask_labels], value.shape)
        numbers[numbers.index(host)] = Factor(
            maps.where(test, value, zeros((), value.dtype)), labels
        )
    return numbers


def _factor(value: Value, labels: Labels, extents: dict[int, int]) -> Factor:
    """Return `value` with one axis for each distinct label. A repeated label takes a diagonal."""
    shape, distinct = indices.pick(extents, labels), tuple(dict.fromkeys(labels))
    shaped = planner().memo.once(("shaped", value, shape), lambda: reshape(value, shape))
    if distinct == labels:
        return Factor(shaped, labels)
    distinct_shape = indices.pick(extents, distinct)

    def build() -> Array:
        grid = Pattern.full(distinct_shape)
        with grid.deriving(shape=shape):
            coords = [grid.coords[distinct.index(label)] for label in labels]
            diagonal = grid.renamed(coords, shape, unique=True)
        return shaped.at(diagonal).reshape(distinct_shape)

    return Factor(Lazy(distinct_shape, value.dtype, [shaped], build=build), distinct)
