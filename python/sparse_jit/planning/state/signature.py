"""What the primitive holds: a dense program, and how its operands and results are stored."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend.core import ClosedJaxpr

from sparse_jit_passes.support.formats import Layout

from ...backend.targets import Target
from . import sharding
from .indices import Shape
from .jaxprs import equations
from .memo import Memo

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Storage:
    """The layout of a sparse array's buffers: its data, and its indices level by level."""

    format: Layout
    shape: Shape
    n_batch: int = 0
    n_dense: int = 0
    block: tuple[int, int] | None = None
    container: str = "SparseArray"  # Or "BCOO" or "BCSR". Only a SparseArray is surely canonical.
    is_static: bool = False  # The pattern is part of a model, and is not a pytree leaf.
    by_columns: bool = False  # The array is prepared, and stored as its transpose.
    capacity: int = 0  # the `nse` of a prepared array

    @property
    def is_prepared(self) -> bool:
        return self.format in (Layout.GROUPS, Layout.BITMAP)

    @property
    def is_transposed(self) -> bool:
        """Tell whether the levels store the two sparse axes in reverse order."""
        return self.by_columns or self.format == Layout.CSC

    @property
    def extents(self) -> Shape:
        """Return `sparse_shape` in the order of the levels."""
        return self.sparse_shape[:: -1 if self.is_transposed else 1]

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: self.n_batch]

    @property
    def sparse_shape(self) -> Shape:
        """Return the shape of the axes that the indices span. For BSR, it is in blocks."""
        spanned = self.shape[self.n_batch : len(self.shape) - self.n_dense]
        sizes = self.block or (1,) * len(spanned)
        return tuple(n // size for n, size in zip(spanned, sizes, strict=True))

    @property
    def entry_shape(self) -> Shape:
        return self.block or self.shape[len(self.shape) - self.n_dense :]

    @property
    def index_count(self) -> int:
        if self.format in (Layout.DCSR, Layout.CSF):
            return 2 * len(self.sparse_shape)
        return {Layout.COO: 1, Layout.GROUPS: 5}.get(self.format, 2)

    def nse(self, index_buffers: Sequence[Any]) -> int:
        return self.capacity or int(index_buffers[-1].shape[self.n_batch])

    def data_shape(self, nse: int) -> Shape:
        return (*self.batch_shape, nse, *self.entry_shape)

    def index_lengths(self, nse: int) -> list[int]:
        """Return the length of each index buffer, along the axis after the batch axes."""
        if self.format == Layout.COO:
            return [nse]
        if self.format not in (Layout.DCSR, Layout.CSF):
            return [self.extents[0] + 1, nse]
        inner = (min(nse, math.prod(self.extents[:n])) for n in range(1, len(self.extents)))
        levels = itertools.pairwise([1, *inner, nse] if self.extents else [])
        return [length for parents, nodes in levels for length in (parents + 1, nodes)]

    def typed_like(self, aval: Any, shape: Sequence[int], dtype: Any = None) -> Any:
        """Return a type for a buffer or for the whole array.

        The type is on the mesh of `aval`, and its batch axes are sharded as those of `aval` are.
        """
        placed = sharding.along_leading(aval.sharding, self.n_batch, len(shape))
        dtype = np.dtype(dtype or aval.dtype)
        return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=placed)

    def batched(self, size: int) -> Storage:
        return dataclasses.replace(self, shape=(size, *self.shape), n_batch=self.n_batch + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class PatternSlot:
    """The index buffers of one pattern. They are operands, unless the program has `constants`."""

    storage: Storage
    constants: tuple[Any, ...] | None = None

    @property
    def operand_count(self) -> int:
        return self.storage.index_count if self.constants is None else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    pattern: int | None = None  # an index into the call's patterns, or None for a dense input
    constant: Any = None  # the operand itself, where it is known while tracing


class Kind(enum.StrEnum):
    """The way in which an output is stored."""

    DENSE = "dense"
    SAMPLED = "sampled"  # sparse, at one of the call's patterns
    NEW = "new"  # sparse, with new index buffers
    AUTO = "auto"  # undecided
    SPARSE = "sparse"  # undecided, but not dense


@dataclasses.dataclass(frozen=True)
class Output:
    """The format in which a result of the dense program is to be returned."""

    kind: Kind
    pattern: int | None = None
    # The storage of a new output. An undecided output takes it if it turns out to be new.
    storage: Storage | None = None
    nse: int | None = None
    if_dense: str = ""  # the error message, if an undecided output must not come out dense
    as_sparse_array: bool = False  # An undecided output becomes a SparseArray, not a BCOO or BCSR.

    @property
    def buffer_count(self) -> int:
        return 1 + self.storage.index_count if self.kind == Kind.NEW and self.storage else 1

    @classmethod
    def like(cls, pattern: int | None) -> Output:
        return DENSE if pattern is None else cls(Kind.SAMPLED, pattern)


DENSE = Output(Kind.DENSE)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call that scatters its inputs into dense arrays, runs `program`, and samples the results.

    Its operands are one array for each input of `program` (the data, for a sparse one), and then
    the index buffers of `patterns`. A new pattern's result is its data and then its index buffers.
    """

    program: ClosedJaxpr
    inputs: tuple[Input, ...]
    patterns: tuple[PatternSlot, ...]
    outputs: tuple[Output, ...]
    max_dense_bytes: int
    nse: int | None = None  # the capacity of values that cross a loop or a branch
    target: Target = Target.KERNELS
    memo: Memo = dataclasses.field(default_factory=Memo, init=False)  # data derived from this call

    def on(self, target: Target) -> Call:
        make = functools.partial(dataclasses.replace, self, target=target)
        return self if target == self.target else self.memo.once(target, make)

    def for_arrays(self, operands: Sequence[Any]) -> Call:
        return self.on(Target.for_arrays(operands, is_placed=self.is_placed))

    def __repr__(self) -> str:
        formats = [
            "dense" if x.pattern is None else self.patterns[x.pattern].storage.format
            for x in self.inputs
        ]
        return f"({', '.join(formats)}) -> ({', '.join(output.kind for output in self.outputs)})"

    @functools.cached_property
    def is_placed(self) -> bool:
        """Tell whether the program names a mesh or a device."""
        names = {each.primitive.name for each in equations(self.program.jaxpr)}
        return not names.isdisjoint(("shard_map", "sharding_constraint", "device_put"))

    def index_buffers(self, operands: Sequence[T]) -> list[Sequence[T]]:
        """Return each pattern's share of `operands`."""
        return split(operands[len(self.inputs) :], [slot.operand_count for slot in self.patterns])

    def by_output(self, results: Sequence[T]) -> list[Sequence[T]]:
        return split(results, [output.buffer_count for output in self.outputs])


def split(items: Sequence[T], counts: Sequence[int]) -> list[Sequence[T]]:
    ends = itertools.accumulate(counts, initial=0)
    return [items[start:end] for start, end in itertools.pairwise(ends)]
