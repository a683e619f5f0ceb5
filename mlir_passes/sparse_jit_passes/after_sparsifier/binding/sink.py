"""What all the ways of storing a kernel's result have in common."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from mlir import ir

from ...support import attributes, irtools
from .builders import Buffer, Index
from .frame import Frame
from .operands import Argument


@dataclasses.dataclass(frozen=True)
class Site:
    """What a sink knows of its kernel."""

    frame: Frame
    result: Argument
    initial: ir.Attribute
    positions: Buffer  # of the first operand; its values, if it has none
    block_rows: int  # rows of the result in one turn of the row loop
    sums: bool  # whether one element of the result may be stored several times
    factors: Buffer | None  # for each entry of the first operand, of its sampled sum
    has_epilogue: bool

    def start_value(self) -> ir.Value:
        return irtools.constant(self.result.element, self.initial)


class Sink(abc.ABC):
    """The meaning of the loads and stores of the result, with hooks around the emitted loops."""

    panels = 1  # in how many tiles a result without a tiled axis is made

    def __init__(self, site: Site) -> None:
        self.site, self.frame, self.result = site, site.frame, site.result

    def final_buffer(self) -> Buffer:
        """A dense result's. Any epilogue is applied to what is stored through this view of it."""
        buffer = self.frame.next_buffer(self.result.stored_type.element_type)
        if self.site.has_epilogue:
            buffer.memory.owner.attributes[attributes.FINAL] = ir.UnitAttr.get()
        return buffer

    @contextlib.contextmanager
    def around_loops(self) -> Iterator[tuple[Index, Index]]:
        """Yields the rows that the loops are to run over."""
        yield self.frame.begin, self.frame.end

    def start_row(self, row: Index) -> None:  # noqa: B027
        pass

    def end_row(self, row: Index) -> None:  # noqa: B027
        pass

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.site.start_value()

    @abc.abstractmethod
    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None: ...
