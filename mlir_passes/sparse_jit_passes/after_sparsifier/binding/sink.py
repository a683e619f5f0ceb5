"""The base class of sinks, which decide where a kernel's sums are kept and stored."""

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
class KernelFacts:
    """The facts that a sink needs about its kernel."""

    frame: Frame
    result: Argument
    initial: ir.Attribute
    positions: Buffer  # the first operand's positions, or its values if it has no positions
    block_rows: int  # rows of the result in one iteration of the row loop
    sums: bool  # whether one element of the result may be stored several times
    factors: Buffer | None  # the factor of the sampled sum at each entry of the first operand
    has_epilogue: bool

    def start_value(self) -> ir.Value:
        return irtools.constant(self.result.element, self.initial)


class Sink(abc.ABC):
    """Defines what the result's loads and stores mean, with hooks around the emitted loops."""

    panels = 1  # the number of tiles for a result without a tiled axis

    def __init__(self, facts: KernelFacts) -> None:
        self.facts, self.frame, self.result = facts, facts.frame, facts.result

    def final_buffer(self) -> Buffer:
        """Bind a dense result's buffer. Any epilogue applies to the stores through this view."""
        buffer = self.frame.next_buffer(self.result.stored_type.element_type)
        if self.facts.has_epilogue:
            buffer.memory.owner.attributes[attributes.FINAL] = ir.UnitAttr.get()
        return buffer

    @contextlib.contextmanager
    def around_loops(self) -> Iterator[tuple[Index, Index]]:
        """Yield the range of rows that the loops are to run over."""
        yield self.frame.begin, self.frame.end

    def start_row(self, row: Index) -> None:  # noqa: B027
        pass

    def end_row(self, row: Index) -> None:  # noqa: B027
        pass

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return self.facts.start_value()

    @abc.abstractmethod
    def store(self, value: ir.Value, indices: Sequence[ir.Value]) -> None: ...
