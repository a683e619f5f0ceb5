"""The host CPU, and the cost model that sizes vectors and tiles for it."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import pathlib
import platform

from .formats import RUN_LENGTH

ISA_VARIABLE = "SPARSE_JIT_ISA"
CACHE_LINE = 64  # bytes
SAMPLED_AT_ONCE = 4  # entries of a row
_OUTER_CACHE_BYTES = 16 << 20  # that can be counted on, other processes having their share
_LEAST_PANEL_BYTES = 6 << 10  # that a row of a mask reads of the right operand, in each panel
_MOST_VECTORS = 8  # of a tile: enough independent sums to keep the multipliers busy
_FAR_LOAD = 4.5  # what a vector from beyond level 2 costs more, in loads from level 1


@dataclasses.dataclass(frozen=True)
class Target:
    isa: str
    vector_bytes: int
    registers: int
    cpu: str  # LLVM's name for it
    features: str = ""
    masks_loads: bool = False
    gathers: bool = False

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)


# Scalar loads beat the gather instructions, by far where microcode mitigates Downfall. They do not
# on Intel's servers from Sapphire Rapids on, which are those with AVX512-FP16.
_NO_GATHERS = "+prefer-no-gather,+prefer-no-scatter"
_AVX2_FLAGS = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}
_AVX512_FLAGS = _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

TARGETS = {
    "avx512": Target("avx512", 64, 32, "x86-64-v4", _NO_GATHERS, masks_loads=True),
    "avx2": Target("avx2", 32, 16, "x86-64-v3", _NO_GATHERS, masks_loads=True),
    "sse": Target("sse", 16, 16, "x86-64", "+sse2"),  # with no feature named, LLVM takes the host's
    "neon": Target("neon", 16, 32, "generic"),
}


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        lines = pathlib.Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(listed.partition(":")[2].split())


def is_intel() -> bool:
    return "sse2" in cpu_features() and "sse4a" not in cpu_features()


def supported_isas() -> list[str]:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return ["neon"]
    needs = {"avx512": _AVX512_FLAGS, "avx2": _AVX2_FLAGS, "sse": set()}
    return [isa for isa, features in needs.items() if features <= cpu_features()]


@functools.cache
def target() -> Target:
    """The widest vectors of this CPU, unless SPARSE_JIT_ISA asks for narrower ones."""
    supported = supported_isas()
    asked = os.environ.get(ISA_VARIABLE) or supported[0]
    if asked not in supported:
        raise ValueError(f"{ISA_VARIABLE}={asked} cannot run here; use {' or '.join(supported)}")
    if asked == "avx512" and is_intel() and "avx512_fp16" in cpu_features():
        return dataclasses.replace(TARGETS[asked], features="+prefer-no-scatter", gathers=True)
    return TARGETS[asked]


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at level 1 or 2."""
    for folder in sorted(pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((folder / f).read_text() for f in ("level", "type", "size"))
            if int(found) == level and kind.strip() != "Instruction":
                return int(size.strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return 32 << 10 if level == 1 else 512 << 10


def tile_width(
    columns: int,
    itemsize: int,
    rows_at_once: int = 1,
    entries_in_cache: float = math.inf,
    copies: float = 0,
) -> int:
    """How many of a dense operand's columns to keep in registers along a sparse row."""
    lanes = target().lanes(itemsize)
    most = max(min(_MOST_VECTORS, (target().registers * 3 // 4) // rows_at_once), 1)
    widths = (min(vectors * lanes, columns) for vectors in range(1, most + 1))
    return min(widths, key=lambda x: cost_in_tiles(columns, x, itemsize, entries_in_cache, copies))


def cost_in_tiles(
    columns: int, width: int, itemsize: int, entries_in_cache: float, copies: float, level: int = 1
) -> float:
    """In loads for each entry: the entry itself in each tile, the vectors, and what is moved.

    With panels, `entries_in_cache` is what a row has in one for a tile of one column. `copies` is
    the rows that are copied into and out of tiles for each entry, unless one tile holds them all.
    A vector costs as many loads as the `level` of the cache that it comes from.
    """
    lanes = target().lanes(itemsize)
    # Sums come from level 2 and go back there, which hides poorly behind loads of whole lines.
    reload = 5 if target().vector_bytes == CACHE_LINE else 2
    moves = width / entries_in_cache + copies * (width < columns)
    entry = 1 if width.bit_count() == 1 else 1.5  # a shift finds its dense row
    tiles, vectors = math.ceil(columns / width), math.ceil(columns / lanes)
    for_a_vector = level + reload * moves
    total = tiles * entry + vectors * for_a_vector
    if entries_in_cache == math.inf:
        return total
    # Panels have long rows, so the few sums of a narrow last tile wait for each other.
    last = entry + math.ceil((columns % width or width) / lanes) * for_a_vector
    return total + max(_MOST_VECTORS / group_rows(width, itemsize) - last, 0)


def cost_in_place(rows: int, columns: int, width: int, itemsize: int) -> float:
    """As `cost_in_tiles`, with no panels, where entries pick at random among so many dense rows."""
    beyond_1 = max(1 - cache_bytes(1) / (rows * width * itemsize), 0)
    beyond_2 = max(1 - cache_bytes(2) / (rows * columns * itemsize), 0)
    for_a_vector = 1 + beyond_1 + _FAR_LOAD * beyond_2
    if columns * itemsize % target().vector_bytes:  # some of them then lie in two cache lines
        for_a_vector *= 1 + target().vector_bytes / CACHE_LINE / 4
    vectors = math.ceil(columns / target().lanes(itemsize))
    return math.ceil(columns / width) + vectors * for_a_vector


def last_tile_width(columns: int, width: int, itemsize: int) -> int:
    """What is left for it, in whole vectors. So it may overlap the tile before."""
    lanes = target().lanes(itemsize)
    return min(math.ceil((columns % width or width) / lanes) * lanes, width)


def row_width(rows: int, columns: int, itemsize: int) -> int:
    """As `tile_width`, without panels. Dense rows come from afar most quickly in long pieces."""
    most = target().vector_bytes * (target().registers * 3 // 4)
    if (tiles := math.ceil(columns * itemsize / most)) == 1:
        return columns
    if rows * columns * itemsize <= 4 * cache_bytes(2):
        return tile_width(columns, itemsize)
    return math.ceil(columns * itemsize / tiles / CACHE_LINE) * CACHE_LINE // itemsize


def group_rows(width: int, itemsize: int) -> int:
    """How many rows to sum at once in a panel, so that they share the cost of a short loop.

    Nearly as many vectors as a tile can have do better alone: no row is then cut to fit another.
    """
    vectors, registers = math.ceil(width / target().lanes(itemsize)), target().registers
    if 8 * vectors <= registers:
        return 4
    return 2 if 3 * vectors < registers and vectors < _MOST_VECTORS - 1 else 1


def _rows_in_registers(columns: int, itemsize: int) -> int:
    """How many rows of sums fit. A quarter of the registers is left for the operands."""
    return max((target().registers * 3 // 4) // math.ceil(columns / target().lanes(itemsize)), 1)


def block_rows(rows: int, columns: int, itemsize: int) -> int:
    """How many of a block's rows to sum at once, each in `columns` lanes: a divisor of `rows`."""
    most = _rows_in_registers(columns, itemsize)
    return max(count for count in range(1, min(rows, most) + 1) if rows % count == 0)


def strip_shape(rows: int, columns: int, itemsize: int) -> tuple[int, int]:
    """The rows and columns of a dense product that are summed at once, in registers."""
    width = min(columns, target().lanes(itemsize) * target().registers // 8)
    return min(_rows_in_registers(width, itemsize), _MOST_VECTORS, rows), width


def prefetch_distance(dense_bytes: int) -> int:
    """In entries, for a dense operand whose rows they pick.

    Intel's cores reach the outer cache in time by themselves, so there it would only take slots.
    """
    room = _OUTER_CACHE_BYTES // 2 if is_intel() else cache_bytes(2) // 2
    return 10 if dense_bytes > room else 0


def stream_distance(sparse_bytes: int, columns: int) -> int:
    """In entries, for the entries themselves. It pays only where they come quickly from memory."""
    return 512 if columns == 1 and sparse_bytes > _OUTER_CACHE_BYTES else 0


def bypasses_caches(shape: tuple[int, int], row_bytes: int, tile_bytes: int) -> bool:
    """Whether a product's result would only push its dense operand out, and not stay itself."""
    is_in_lines = row_bytes % CACHE_LINE == tile_bytes % CACHE_LINE == 0
    return is_in_lines and row_bytes * min(2 * shape[0], sum(shape)) > _OUTER_CACHE_BYTES


def least_fill(entries: int, itemsize: int) -> float:
    """The entries that a run must hold to be quicker than they are alone.

    The further from the core it is kept, the nearer its bytes must come to theirs.
    """
    alone, run = itemsize + 2, RUN_LENGTH * itemsize + 2
    if entries * alone > _OUTER_CACHE_BYTES // 2:
        return run / alone
    return run / alone / (2 if entries * alone <= 2 * cache_bytes(2) else 1.5)


def partial_sums(row_length: float, width: int, itemsize: int) -> int:
    """Into how many to split a row's sum, so that the multipliers need not wait. 0 for one."""
    if row_length < 8 or width > 2 * target().lanes(itemsize):
        return 0
    return 4 if width <= 1 or row_length >= 32 else 2


def reduction_width(length: int, itemsize: int) -> int:
    """How many terms of a dense sum to multiply at once. It divides `padded_length`.

    Few, since each further vector is a further sum to add up at the end. Neighbouring entries
    overlap, so a short chain of multiply-adds does not wait.
    """
    lanes = target().lanes(itemsize)
    if length <= 8 * lanes:
        return length if length % lanes else lanes
    return next((v * lanes for v in (2, 1) if length % (v * lanes) == 0), 1)


def sampled_panels(shape: tuple[int, int], entries: int, row_bytes: int) -> int:
    """How many panels of a mask's columns to go through in turn, so that their rows stay cached.

    Each reads the left operand again, and needs enough entries in a row to repay that.
    """
    rows, columns = shape
    if rows * row_bytes > _OUTER_CACHE_BYTES // 2 or columns * row_bytes <= 2 * cache_bytes(1):
        return 1
    least_in_panel = max(_LEAST_PANEL_BYTES // row_bytes, 2 * SAMPLED_AT_ONCE)
    most = min(columns * row_bytes // cache_bytes(1), entries // (rows * least_in_panel))
    return 1 << (max(most, 1).bit_length() - 1)  # few values, so that kernels are shared


def padded_length(length: int, itemsize: int) -> int:
    lanes = target().lanes(itemsize)
    return length if length <= 8 * lanes else math.ceil(length / lanes) * lanes
