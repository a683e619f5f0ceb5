"""The sums of one row of a product of two sparse matrices, in scratch."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, complex

from ...support import irtools
from .builders import IndexLike
from .sink import KernelFacts


class RowSums:
    """The sums of one row. If they are `wide`, they have twice the precision of their terms."""

    def __init__(self, facts: KernelFacts, *, wide: bool) -> None:
        self._site, self._is_wide, element = facts, wide, facts.result.element
        double = ir.F64Type.get()
        wider = ir.ComplexType.get(double) if isinstance(element, ir.ComplexType) else double
        self._sums = facts.frame.scratch(
            wider if wide else element, facts.result.shape[1], zeroed=True
        )

    def clear(self, column: IndexLike) -> None:
        self._sums.store(_converted(self._site.start_value(), self._sums.element), column)

    def total(self, column: IndexLike) -> ir.Value:
        return _converted(self._sums.load(column), self._site.result.element)

    def load(self, column: IndexLike) -> ir.Value:
        """Return the value that the loops add a term to. It is zero if `store` does the adding."""
        return self._site.start_value() if self._is_wide else self._sums.load(column)

    def store(self, value: ir.Value, column: IndexLike) -> None:
        if self._is_wide:
            value = irtools.add(self._sums.load(column), _converted(value, self._sums.element))
        self._sums.store(value, column)


def _converted(value: ir.Value, type: ir.Type) -> ir.Value:
    if value.type == type:
        return value
    if isinstance(type, ir.ComplexType):
        parts = (_converted(x(value), type.element_type) for x in (complex.re, complex.im))
        return complex.create_(type, *parts)
    return (arith.extf if isinstance(type, ir.F64Type) else arith.truncf)(type, value)
