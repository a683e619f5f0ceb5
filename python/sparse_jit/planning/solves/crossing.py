"""LU factors that a loop or a branch replaces, as in a chord method. Their matrix crosses instead.

The runtime finds factors by their matrix, so nothing is factored twice.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from ..values import Value, zeros
from ..values.conventions import Convention
from .factorization import Factorization
from .parts import LU_RESULTS, Meaning, Part, Role


class Mismatch(Exception):
    """The values that meet are not the same parts of a factorisation."""


class _Slot(NamedTuple):
    role: Role
    axes: tuple[int, ...]
    first: int  # the place of the first part of the same factorisation, which holds the matrix
    shape: tuple[int, ...]
    dtype: Any

    def part(self, own: Factorization) -> Part:
        def build() -> Any:
            return lax.linalg.lu(own.matrix.dense())[LU_RESULTS.index(self.role)]

        return Part(self, Meaning(own, self.role, self.axes), [own.matrix], build)


@dataclasses.dataclass(frozen=True)
class Crossing:
    slots: dict[int, _Slot]  # by place

    @classmethod
    def of(cls, values: Sequence[Value]) -> Crossing:
        firsts, slots = dict[Factorization, int](), {}
        for n, value in enumerate(values):
            own = value.meaning if isinstance(value, Part) else None
            if own and own.role in LU_RESULTS and not own.factorization.is_hermitian:
                first = firsts.setdefault(own.factorization, n)
                slots[n] = _Slot(own.role, own.axes, first, value.shape, value.dtype)
        return cls(slots)

    def folded(self, values: Sequence[Value]) -> list[Value]:
        if Crossing.of(values) != self:
            raise Mismatch
        return [self._carried(n, value) for n, value in enumerate(values)]

    def _carried(self, place: int, value: Value) -> Value:
        if place not in self.slots:
            return value
        assert isinstance(value, Part)
        is_first = self.slots[place].first == place
        return value.meaning.factorization.matrix if is_first else zeros((), value.dtype)

    def unfolded(self, values: Sequence[Value]) -> list[Value]:
        own = {x.first: Factorization(values[x.first], False) for x in self.slots.values()}
        parts = {n: slot.part(own[slot.first]) for n, slot in self.slots.items()}
        return [parts.get(n, value) for n, value in enumerate(values)]

    def conventions(self, of_folded: Sequence[Convention]) -> list[Convention]:
        unpacked: dict[int, Factorization] = {}
        return [
            _AsMatrix(self, n, kind, unpacked) if n in self.slots else kind
            for n, kind in enumerate(of_folded)
        ]


@dataclasses.dataclass(frozen=True)
class _AsMatrix(Convention):
    crossing: Crossing
    place: int
    inner: Convention
    unpacked: dict[int, Factorization]  # shared, so that later parts find the first one's

    def pack(self, value: Value) -> Any:
        return self.inner.pack(self.crossing._carried(self.place, value))

    def unpack(self, packed: Any) -> Value:
        slot = self.crossing.slots[self.place]
        if slot.first == self.place:
            self.unpacked[self.place] = Factorization(self.inner.unpack(packed), False)
        return slot.part(self.unpacked[slot.first])
