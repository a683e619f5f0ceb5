"""An operand of a kernel, together with its buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparse_jit_passes.support.formats import Format, Layout

from ...backend.kernel import Operand
from ..patterns import Matrix
from ..state import Array

_CSR = Format(Layout.CSR)


class Argument(NamedTuple):
    """An operand of a kernel. Its buffers are the indices level by level, and then any values."""

    operand: Operand
    buffers: tuple[Array, ...]
    given: Sequence[Array] = ()  # the buffers that map the operand's rows to the result's rows
    is_in_order: bool = True  # The entries are sorted by row.

    @classmethod
    def dense(cls, array: Array) -> Argument:
        return cls(Operand(array.shape, array.dtype), (array,))

    @classmethod
    def sparse(cls, matrix: Matrix, values: Array) -> Argument:
        return cls(Operand(matrix.shape, values.dtype, _CSR), (*matrix.csr, values))

    @classmethod
    def pattern(cls, matrix: Matrix, dtype: Any = np.int32, values: str = "ones") -> Argument:
        return cls(Operand(matrix.shape, np.dtype(dtype), _CSR, values), matrix.csr)

    @property
    def matrix(self) -> Matrix:
        """Return the pattern of an argument that is in compressed rows."""
        height, width = self.operand.shape
        return Matrix((height, width), self.buffers[0], self.buffers[1])

    def with_values(self, values: Array) -> Argument:
        operand = dataclasses.replace(self.operand, dtype=values.dtype)
        return self._replace(operand=operand, buffers=(*self.buffers[:-1], values))
