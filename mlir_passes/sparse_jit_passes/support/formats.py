"""Storage formats, from which encodings, buffer order and cache keys all derive."""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import NamedTuple

RUN_LENGTH = 8  # as in runtime/indices/runs.h
BAND_WIDTH, ROW_ALIGNMENT = 1 << 16, 16  # as in runtime/indices/row_groups.h
LONGEST_PIECE = 128  # as in runtime/indices/row_groups.h
STRIP_ROWS = 16  # as in runtime/indices/bitmap.h
NARROW_VALUES = ("bfloat16", "float16", "int8", "uint8")  # Kernels widen these on loading.
_SPELLING = re.compile(
    rf"([a-z]+)(?:\((\d+),(\d+)(,columns)?\))?(?::u(16|32))?(?::({'|'.join(NARROW_VALUES)}))?"
)


class Layout(enum.StrEnum):
    COO = "coo"
    CSR = "csr"
    CSC = "csc"
    DCSR = "dcsr"
    CSF = "csf"
    BSR = "bsr"
    # The planner and `prepare` make the layouts below. `Format` describes them.
    GROUPS = "groups"
    BITMAP = "bitmap"
    BANDS = "bands"
    RUNS = "runs"
    DIAGONALS = "diagonals"
    STRIPS = "strips"
    PAIRS = "pairs"


NAMES = ("coo", "csr", "csc", "dcsr", "csf", "bsr")  # the formats that users may give
_IN_RUNS = (Layout.RUNS, Layout.DIAGONALS)
_IN_GROUPS = (Layout.GROUPS, Layout.BANDS, *_IN_RUNS)


@dataclasses.dataclass(frozen=True)
class Level:
    """One level of storage: `axis`, `axis floordiv outer`, or `axis mod inner`."""

    kind: str  # "dense", "compressed" or "singleton"
    axis: int
    unique: bool = True
    outer: int = 0
    inner: int = 0
    # "positions" or "coordinates", if that array just counts up and so needs no buffer.
    implied: str = ""


class Strides(NamedTuple):
    """The offsets, in elements, at which a product of `strips` finds its operands."""

    batches: int  # the number of products, whose results follow each other
    height: int  # the rows of the left operand
    overlap: int  # if the batches are parts of one sum, the excess terms of the last part
    left_batch: int
    left_row: int
    left_column: int
    right_batch: int
    right_row: int


@dataclasses.dataclass(frozen=True)
class Format:
    """A storage format, spelled as `csr`, `bsr(4,8)`, `bsr(4,8,columns)` or `csr:u16:int8`.

    The suffixes in the last spelling give narrow types for the coordinates and the values.

    `groups` is a matrix as [window, group, step, member, column]. A group's members are pieces of
    rows, all of one length, and each has one entry at each step. In `bands`, each group has an
    origin from which its columns count.

    `runs` and `diagonals` have a sixth axis, or vector elements: each entry is `RUN_LENGTH` places
    that meet neighbouring elements of a vector. In `runs`, the places go along a row from `column`.
    In `diagonals`, they go down a strip of rows, and end at `column`. A gap is stored as a value
    with only the sign bit set.

    `strips` is a dense matrix as [strip, column, row of the strip], read in place by its `Strides`.
    The last strip is moved back to end where the matrix does.

    `pairs` is a matrix as [part, entry, row, column], read in place from a BCOO's indices. Its
    buffers are the positions of the parts, and then the index pairs, which may hold anything.

    `bitmap` is a matrix as [strip, pass, column, row of the strip], the same in every pass. Its
    buffers are where each strip's values start, a word for each strip and column with a bit for
    each of the `STRIP_ROWS`, and the values of the bits that are set.
    """

    layout: Layout
    block: tuple[int, int] | None = None
    block_by_columns: bool = False
    coordinate_bits: int = 32
    narrow_values: str | None = None

    def __post_init__(self) -> None:
        if (self.layout == Layout.BSR) != (self.block is not None) or min(self.block or (1,)) < 1:
            raise ValueError("bsr, and no other format, takes a positive block size: bsr(4,4)")

    @classmethod
    def parse(cls, text: str) -> Format:
        match = _SPELLING.fullmatch(text)
        if match is None or match[1] not in list(Layout):
            raise ValueError(f"unknown format '{text}'; use one of {', '.join(NAMES)}")
        name, rows, columns, by_columns, bits, narrow = match.groups()
        block = (int(rows), int(columns)) if rows else None
        return cls(Layout(name), block, bool(by_columns), int(bits or 32), narrow)

    def __str__(self) -> str:
        text = str(self.layout)
        if self.block:
            text += f"({self.block[0]},{self.block[1]}{',columns' * self.block_by_columns})"
        bits = None if self.coordinate_bits == 32 else f"u{self.coordinate_bits}"
        return ":".join(filter(None, (text, bits, self.narrow_values)))

    @property
    def has_groups(self) -> bool:
        return self.layout in _IN_GROUPS

    @property
    def has_runs(self) -> bool:
        return self.layout in _IN_RUNS

    @property
    def has_vector_entries(self) -> bool:
        """Tell whether the last axis of this format becomes the lanes of a vector."""
        return self.has_runs or self.layout == Layout.BITMAP

    def levels(self, rank: int) -> tuple[Level, ...]:
        """Return the levels of storage for a tensor of this rank, outermost first."""
        last = rank - 1
        if rank < 1 or (self.layout in (Layout.CSC, Layout.DCSR, Layout.BSR) and rank != 2):
            raise ValueError(f"{self.layout} cannot describe {rank} dimensions; use coo or csf")
        if self.has_groups:
            if rank not in (5, 5 + self.has_runs):
                raise ValueError(f"{self.layout} has {5 + self.has_runs} dimensions, not {rank}")
            counted = (Level("compressed", axis, implied="coordinates") for axis in (1, 2))
            column = Level("compressed", 4, implied="positions")
            run = (Level("dense", axis) for axis in range(5, rank))
            return Level("dense", 0), *counted, Level("dense", 3), column, *run
        if self.layout == Layout.PAIRS:
            if rank != 4:
                raise ValueError(f"pairs has 4 dimensions, not {rank}")
            pair = (Level("compressed", axis, implied="positions") for axis in (2, 3))
            return Level("dense", 0), Level("compressed", 1, implied="coordinates"), *pair
        if self.layout in (Layout.STRIPS, Layout.BITMAP):
            if rank not in (3, full_rank := 3 + self.has_vector_entries):
                raise ValueError(f"{self.layout} has {full_rank} dimensions, not {rank}")
            return tuple(Level("dense", axis) for axis in range(rank))
        if self.block:
            # Upstream aborts on `floordiv 1` and `mod 1`, so such an axis is left whole.
            rows, columns = sizes = [0 if size == 1 else size for size in self.block]
            if rows and not columns:
                raise ValueError(f"the sparsifier cannot map {self}; use csr")
            within = tuple(Level("dense", n, inner=size) for n, size in enumerate(sizes) if size)
            across = Level("dense", 0, outer=rows), Level("compressed", 1, outer=columns)
            return across + (within[::-1] if self.block_by_columns else within)
        if self.layout == Layout.CSC:
            return Level("dense", 1), Level("compressed", 0)
        if self.layout == Layout.CSR:
            return *(Level("dense", axis) for axis in range(last)), Level("compressed", last)
        if self.layout == Layout.COO:
            # The sparsifier miscompiles a last level that is marked nonunique.
            kinds = ["compressed"] + ["singleton"] * last
            return tuple(Level(kind, axis, axis == last) for axis, kind in enumerate(kinds))
        return tuple(Level("compressed", axis) for axis in range(rank))
