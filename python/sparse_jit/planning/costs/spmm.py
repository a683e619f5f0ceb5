"""Choosing the schedule of a sparse matrix times a dense one (SpMM, or SpMV for one column).

Each candidate layout has a function that returns its schedule, or None if the layout does not suit.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from sparse_jit_passes.support.attributes import LoopOptions
from sparse_jit_passes.support.formats import LONGEST_PIECE, RUN_LENGTH, STRIP_ROWS, Layout
from sparse_jit_passes.support.machine import CACHE_LINE, Machine
from sparse_jit_passes.support.tuning import MOST_VECTORS

from . import thresholds, tiles
from .grouping import Grouping, Runs, most_bands

SINGLE_PRECISION = ("float32", "complex64")


@dataclasses.dataclass(frozen=True)
class Problem:
    """The facts about a product `[rows, inner] @ [inner, columns]` whose left operand is sparse."""

    rows: int
    inner: int
    columns: int
    entries: int
    dtype: Any
    stored_as: Layout = Layout.CSR  # the layout that needs no sort
    block: tuple[int, ...] | None = None
    inner_first: bool = True  # If false, the dense operand is `[columns, inner]`, as in `x @ W`.
    rows_first: bool = True  # If false, the result is `[columns, rows]`.
    is_in_order: bool = True  # The entries are sorted by row.
    is_layer: bool = False  # The matrix is one layer of a stack that is converted as a whole.
    is_pattern_cached: bool = False  # The pattern's conversions last from call to call.
    is_pattern_remembered: bool = False  # The runtime finds the conversions if the pattern recurs.
    are_values_cached: bool = False
    is_loop_invariant: bool = False
    runs: Runs | None = None
    transposed_runs: Runs | None = None
    is_unique: bool = False  # The pattern has no duplicates.
    grouping: Grouping | None = None  # the grouping that a prepared matrix is stored in
    most_entries: int = 0  # an upper bound, for when `entries` is only an estimate

    @property
    def longest_row(self) -> int:
        return min(self.inner, max(self.entries, self.most_entries))

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def is_vectorized(self) -> bool:
        return self.columns > 1 and self.dtype.kind != "c"

    @property
    def is_upright(self) -> bool:
        return self.inner_first and self.rows_first

    @property
    def are_values_reused(self) -> bool:
        return self.are_values_cached or self.is_loop_invariant

    @property
    def repays_converting(self) -> bool:
        is_reused = self.is_pattern_cached or self.is_pattern_remembered or self.is_loop_invariant
        return is_reused and self.entries >= thresholds.LEAST_CONVERTED


@dataclasses.dataclass(frozen=True)
class Schedule:
    layout: Layout
    reason: str
    options: LoopOptions = LoopOptions()
    grouping: Grouping | None = None
    runs: Runs | None = None
    block_rows: int = 0  # the height of the slices that a block is cut into
    passes: int = 0  # the passes over each strip of a bitmap, which share the dense columns equally
    cached_rows: int = 0  # the cache size, in dense rows, that the sparse rows are reordered for
    work: float = 0  # estimated cycles


def schedule(problem: Problem, machine: Machine) -> Schedule:
    """Return the schedule of the first layout that suits the problem."""
    chosen = _first(
        problem, machine, _prepared, _blocks, _streamed_bitmap, _runs, _bands, _scattered,
        _as_stored, _narrow, _panels, _slim, _rows,
    )  # fmt: skip
    options, size, entries = chosen.options, problem.itemsize, problem.entries
    if chosen.layout == Layout.CSR and (problem.is_vectorized or problem.columns == 1):
        is_long = problem.dtype.kind in "fc" and problem.longest_row > thresholds.LONG_ROW
        sums = _partial_sums(entries / problem.rows, machine.vectors(options.width, size))
        options = options._replace(sums=sums, block=thresholds.LONG_ROW_BLOCK * is_long)
    # A packed tile is aligned, and its rows do not compete for the same cache sets.
    is_reused = entries >= thresholds.PACK_REUSE * problem.inner
    is_cached = problem.inner * options.width * size <= 2 * machine.level_2
    pack = is_reused and is_cached and 0 < options.width < problem.columns and not options.parts
    work = chosen.work or (entries + 2 * problem.rows) * (1 + problem.columns / machine.lanes(size))
    return dataclasses.replace(chosen, options=options._replace(pack=pack), work=work)


def longest_plain_row(problem: Problem, chosen: Schedule) -> int | None:
    """Return the length from which a row needs wider sums, or None if no row can need them."""
    most = thresholds.LONG_ROW * (2 * chosen.options.parts or 1)
    if chosen.grouping:  # One running total adds up the sums of a row's pieces.
        most = thresholds.LONG_ROW * LONGEST_PIECE
    is_in_blocks = chosen.options.block or chosen.layout == Layout.BITMAP
    may_be_long = problem.dtype in SINGLE_PRECISION and problem.longest_row > most
    return most if may_be_long and not is_in_blocks else None


def in_same_layout(problem: Problem, machine: Machine, other: Schedule) -> Schedule:
    """Return a schedule for `problem` that can read the buffers of `other`.

    `other` was chosen for a different number of dense columns.
    """
    if other.layout == Layout.BITMAP:
        return _in_passes(problem, machine, other.reason)
    best = schedule(problem, machine)
    buffers = [
        (x.layout, x.grouping, x.block_rows, x.options.parts, x.options.reordered)
        for x in (best, other)
    ]
    plain = dataclasses.replace(other, options=other.options._replace(pack=False, bypass=False))
    return best if buffers[0] == buffers[1] else plain


def to_prepare(problem: Problem, machine: Machine) -> Schedule:
    """Return the best schedule among the layouts that a prepared array can be stored in."""
    reused = dataclasses.replace(problem, is_pattern_cached=True, are_values_cached=True)
    return _first(reused, machine, _bitmap, _narrow, _panels, _in_one_panel)


def _first(problem: Problem, machine: Machine, *choices: Callable[..., Any]) -> Schedule:
    return next(filter(None, (choose(problem, machine) for choose in choices)))


def depends_on_runs(problem: Problem, machine: Machine) -> bool:
    """Tell whether a pattern that differs only in its runs might get another schedule."""
    extremes = (None, Runs(True, RUN_LENGTH))
    others = (dataclasses.replace(problem, runs=x, transposed_runs=x) for x in extremes)
    return len({schedule(other, machine) for other in others}) > 1


def _prepared(problem: Problem, machine: Machine) -> Schedule | None:
    """Use the layout that the matrix was prepared in, if any.

    The matrix may have been prepared for another number of dense columns, or on another CPU.
    """
    reason, stored = "it was prepared so", problem.grouping
    if problem.stored_as == Layout.BITMAP:
        return _in_passes(problem, machine, reason)
    if stored is None:
        return None
    usual = to_prepare(problem, machine)
    options = usual.options
    if problem.columns > 1 and not (
        usual.grouping and usual.grouping.group_size == stored.group_size
    ):
        width = tiles.tile_width(machine, problem.columns, problem.itemsize, stored.group_size)
        options = LoopOptions(width)
    return Schedule(Layout.GROUPS, reason, options._replace(guarded=True), stored)


def _streamed_bitmap(problem: Problem, machine: Machine) -> Schedule | None:
    """Use a bitmap if reading the matrix from memory sets the time.

    Only then does a copy in this layout pay.
    """
    is_large = problem.rows * problem.inner >= thresholds.LEAST_IN_BITMAP
    is_streamed = is_large and problem.columns <= thresholds.STREAMED_COLUMNS
    return _bitmap(problem, machine) if is_streamed else None


def _bitmap(problem: Problem, machine: Machine) -> Schedule | None:
    """Use a bitmap if the matrix is full enough.

    The time then grows with the number of positions, and not of entries. But no index is read, and
    no dense element is gathered.
    """
    is_few = problem.columns <= thresholds.FEW_COLUMNS
    least = thresholds.BITMAP_DENSITY if is_few else thresholds.BITMAP_DENSITY_FOR_MANY
    suits = problem.is_unique and problem.dtype == "float32" and not problem.is_layer
    is_large = min(problem.rows, problem.inner) >= thresholds.LEAST_BITMAP_SIDE
    if not (suits and is_large and problem.are_values_reused and machine.masks_loads):
        return None
    if problem.entries < least * problem.rows * problem.inner:
        return None
    if not problem.repays_converting or problem.inner > thresholds.LONG_ROW:
        return None
    return _in_passes(problem, machine, "it is so full that a bit for each position beats an index")


def _in_passes(problem: Problem, machine: Machine, reason: str) -> Schedule:
    """Return a bitmap's schedule, with enough passes that the sums of each fit in registers."""
    at_once = min(tiles.rows_in_registers(machine, STRIP_ROWS, problem.itemsize), MOST_VECTORS)
    vectors = problem.rows * problem.inner / machine.lanes(problem.itemsize)
    passes = math.ceil(problem.columns / at_once)
    return Schedule(Layout.BITMAP, reason, passes=passes, work=vectors * (3 + problem.columns / 2))


def _runs(problem: Problem, machine: Machine) -> Schedule | None:
    """Use runs, in which one load replaces a gather.

    The load is masked at the gaps, so an infinity there reaches no sum.
    """
    runs, size = problem.runs, problem.itemsize
    suits = problem.columns == 1 and problem.are_values_reused and problem.dtype.kind == "f"
    if runs is None or not suits or not machine.masks_loads:
        return None
    # The further the matrix lies from the core, the fewer extra bytes its runs may take.
    plain_bytes = problem.entries * (size + 2)
    slack = 2 if plain_bytes <= 2 * machine.level_2 else 1.5
    slack = 1 if plain_bytes > thresholds.OUTER_CACHE_BYTES // 2 else slack
    if runs.occupancy < (RUN_LENGTH * size + 2) / (size + 2) / slack:
        return None
    count, row_cost = problem.entries // runs.occupancy, thresholds.RUN_ROW_COST
    rows = math.ceil(problem.rows / RUN_LENGTH) if runs.diagonal else problem.rows
    stream = _stream_distance(count * RUN_LENGTH * size) // RUN_LENGTH
    return Schedule(
        Layout.DIAGONALS if runs.diagonal else Layout.RUNS,
        f"a run of {RUN_LENGTH} places holds {runs.occupancy} entries or more, and needs no gather",
        LoopOptions(width=RUN_LENGTH, stream=stream),
        Grouping.of(count, rows, thresholds.RUNS_AT_ONCE, row_cost, thresholds.RUN_WINDOW_COST),
        runs,
        work=3 * (count + row_cost * rows),
    )


def _bands(problem: Problem, machine: Machine) -> Schedule | None:
    """Use bands if the dense operand is a long vector.

    The windows are tall, so that even scattered entries share a band's part of the vector.
    """
    entries, rows, bands = problem.entries, problem.rows, most_bands(problem.inner)
    suits = problem.columns == 1 and problem.are_values_reused and problem.repays_converting
    if not suits or bands <= most_bands(1) or problem.is_layer:
        return None
    row_cost = max(entries // rows, thresholds.ROW_COST)
    even_share = (entries + row_cost * rows) // (thresholds.TALL_WINDOWS_PER_CORE * machine.cores)
    window_cost = min(row_cost * thresholds.TALLEST_WINDOW, max(even_share, thresholds.WINDOW_COST))
    grouping = Grouping.of(entries, rows, _rows_for_a_vector(problem), row_cost, window_cost)
    if entries < thresholds.LEAST_IN_BAND * grouping.windows * bands:
        return None
    reason = "the vector is long, and a band of it stays cached and needs only 16-bit columns"
    return Schedule(Layout.BANDS, reason, _streamed(problem), grouping, work=entries + 2 * rows)


def _blocks(problem: Problem, machine: Machine) -> Schedule | None:
    """Use the stored blocks, cut into slices whose sums fit in the registers."""
    if problem.block is None or problem.dtype.kind == "c":
        return None
    columns, size, rows, width = problem.columns, problem.itemsize, problem.block[0], 0
    if columns > 1:
        tile = min(columns, thresholds.BLOCK_VECTORS * machine.lanes(size))
        rows = tiles.block_rows(machine, rows, tile, size)
        width = tiles.tile_width(machine, columns, size, rows)
    reason = "it is stored in blocks, whose rows share each load"
    return Schedule(Layout.BSR, reason, LoopOptions(width=width), block_rows=rows)


def _scattered(problem: Problem, machine: Machine) -> Schedule | None:
    """Read the matrix by columns, as it is stored, and add each column into the result.

    This loads and stores a sum for every entry.
    """
    if problem.stored_as not in (Layout.CSC, Layout.PAIRS) or problem.are_values_reused:
        return None
    rows, columns, size, entries = problem.rows, problem.columns, problem.itemsize, problem.entries
    width = min(columns, CACHE_LINE // size) if columns > 1 else 0
    tile_count = math.ceil(columns / max(width, 1))
    most = thresholds.SCATTERED_TILES if problem.repays_converting else thresholds.UNSORTED_TILES
    is_cached = rows * width * size <= machine.level_2
    if columns > 1 and not (problem.is_vectorized and tile_count <= most and is_cached):
        return None
    # Each part has a copy of the result to clear and add up. More parts also shorten long sums.
    affordable = entries // max(thresholds.ENTRIES_PER_PARTIAL_SUM * rows, thresholds.LEAST_PART)
    for_threads = machine.cores // math.gcd(machine.cores, tile_count)
    wanted = max(for_threads, problem.inner // thresholds.LONG_ROW)
    unrolled = _partial_sums(entries / problem.inner, 0) * (problem.stored_as == Layout.CSC)
    options = LoopOptions(width, sums=unrolled, parts=max(min(wanted, affordable), 1))
    reason = "it lies by columns or in no order, and moving it would outlast the product"
    return Schedule(problem.stored_as, reason, options)


def _as_stored(problem: Problem, machine: Machine) -> Schedule | None:
    """Use the stored layout for a product with a vector, if no conversion would pay."""
    if problem.columns > 1:
        return None
    if not problem.repays_converting:
        is_small = problem.entries < thresholds.LEAST_CONVERTED
        why = "it is small" if is_small else "its pattern serves one product"
        layout = Layout.COO if problem.stored_as == Layout.PAIRS else problem.stored_as
        return Schedule(layout, f"{why}, so no conversion would pay")
    if not problem.are_values_reused and problem.is_in_order:
        return Schedule(Layout.CSR, "its values are new, and moving them outlasts the product")
    return None


def _narrow(problem: Problem, machine: Machine) -> Schedule | None:
    """Use groups for a vector or a few dense columns.

    Several sums are then under way at once, and short rows cause no mispredicted branches.
    """
    columns, rows = problem.columns, problem.rows
    if columns == 1:
        grouping = _one_panel(problem, machine, _rows_for_a_vector(problem), thresholds.WINDOW_COST)
        reason = "it serves many products with a vector, so rows of one length go side by side"
        return Schedule(Layout.GROUPS, reason, _streamed(problem), grouping)
    suits = problem.repays_converting and problem.is_vectorized and problem.is_upright
    is_short = rows <= thresholds.PREDICTED_ROWS and problem.entries < thresholds.SHORT_ROW * rows
    if not suits or is_short or columns > _narrow_width(problem, machine):
        return None
    least = thresholds.WINDOW_COST // columns
    grouping = _one_panel(problem, machine, thresholds.NARROW_ROWS_AT_ONCE, least)
    reason = "one row of so few columns would keep few multipliers busy"
    return Schedule(Layout.GROUPS, reason, LoopOptions(width=columns), grouping)


def _panels(problem: Problem, machine: Machine) -> Schedule | None:
    """Use groups in panels, if they save more loads than moving the sums between panels adds."""
    rows, inner, columns, size = problem.rows, problem.inner, problem.columns, problem.itemsize
    in_row, room = problem.entries // rows, min(machine.level_1, thresholds.PANEL_BYTES)
    is_large = rows >= thresholds.LEAST_PANEL_ROWS and in_row >= thresholds.LEAST_IN_ROW
    if not (is_large and problem.repays_converting and problem.is_vectorized):
        return None
    copies = (inner + rows) / problem.entries if problem.is_upright else 0
    in_cache = in_row / inner * room / size
    width = tiles.tile_width(machine, columns, size, entries_in_cache=in_cache, copies=copies)
    panels = inner * width * size / room
    if panels < thresholds.LEAST_PANELS or in_row / panels < thresholds.LEAST_IN_PANEL:
        return None
    cost = tiles.cost_in_tiles(machine, columns, width, size, in_cache, copies)
    if problem.is_upright and cost >= tiles.cost_in_place(machine, _reach(problem), columns, size):
        return None
    per_core = max(rows * math.ceil(columns / width) // (2 * machine.cores), CACHE_LINE)
    window = min(thresholds.PANEL_SUMS_BYTES // (width * size), per_core)
    group_size, panel = tiles.group_rows(machine, width, size), math.ceil(inner / math.ceil(panels))
    grouping = Grouping.of(problem.entries, rows, group_size, in_row, 2 * in_row * window, panel)
    reason = f"its rows are long, so panels of {panel} dense rows pay by staying in level 1"
    return Schedule(Layout.GROUPS, reason, LoopOptions(width=width), grouping)


def _slim(problem: Problem, machine: Machine) -> Schedule | None:
    """Use groups with narrow tiles, if the dense operand is long and must be transposed."""
    is_slim = problem.repays_converting and _slim_width(problem, machine)
    return _in_one_panel(problem, machine) if is_slim else None


def _in_one_panel(problem: Problem, machine: Machine) -> Schedule:
    group_size = thresholds.NARROW_ROWS_AT_ONCE
    width = _slim_width(problem, machine)
    width = width or tiles.tile_width(machine, problem.columns, problem.itemsize, group_size)
    grouping = _one_panel(problem, machine, group_size, 0, math.ceil(problem.columns / width))
    reason = "the dense operand is long and must be transposed, so its tiles are narrow"
    return Schedule(Layout.GROUPS, reason, LoopOptions(width=width), grouping)


def _rows(problem: Problem, machine: Machine) -> Schedule:
    """Use compressed rows, which suit every problem."""
    rows, inner, size = problem.rows, problem.inner, problem.itemsize
    width = _slim_width(problem, machine) or tiles.tile_width(machine, problem.columns, size)
    width, row_bytes = width * problem.is_vectorized, problem.columns * size
    # A large result would only push the dense operand out of the caches, and not stay there itself.
    is_large = row_bytes * (rows + min(rows, inner)) > thresholds.OUTER_CACHE_BYTES
    is_in_lines = width > 0 and row_bytes % CACHE_LINE == width * size % CACHE_LINE == 0
    prefetch = tiles.prefetch_distance(machine, inner * width * size)
    options = LoopOptions(width, bypass=is_large and is_in_lines and problem.rows_first)
    options = options._replace(prefetch=prefetch)
    # Storing rows out of order through the caches costs more than reordering them saves.
    if options.bypass and _pays_to_reorder(problem, machine):
        reason = "the dense rows come from afar, so rows that share them are put together"
        cached = max(machine.level_2 // 2 // row_bytes, 1)
        return Schedule(Layout.CSR, reason, options._replace(reordered=True), cached_rows=cached)
    why = "no other layout saves loads" if problem.repays_converting else "no conversion would pay"
    return Schedule(Layout.CSR, f"a tile of each row stays in registers, and {why}", options)


def _partial_sums(row_length: float, vectors: int) -> int:
    """Return how many partial sums a row needs to keep the multipliers busy, or 0 for one sum."""
    if row_length < thresholds.LEAST_SPLIT_ROW or vectors > 2:
        return 0
    return 4 if not vectors or row_length >= 4 * thresholds.LEAST_SPLIT_ROW else 2


def _stream_distance(sparse_bytes: int) -> int:
    return thresholds.STREAM_DISTANCE if sparse_bytes > thresholds.OUTER_CACHE_BYTES else 0


def _streamed(problem: Problem) -> LoopOptions:
    return LoopOptions(stream=_stream_distance(problem.entries * (4 + problem.itemsize)))


def _rows_for_a_vector(problem: Problem) -> int:
    return max(CACHE_LINE // max(problem.itemsize, 4), MOST_VECTORS)  # A gather fills a cache line.


def _narrow_width(problem: Problem, machine: Machine) -> int:
    """Return the most dense columns for which groups pay.

    With more columns, a single row is as quick as a group, and stores its sums only once.
    """
    return min(CACHE_LINE // problem.itemsize, 2 * machine.lanes(problem.itemsize))


def _slim_width(problem: Problem, machine: Machine) -> int:
    """Return a narrow tile width for a dense operand that must be transposed, or else 0.

    Narrow tiles are used if wide ones would not stay in the level-2 cache. Each thread transposes
    every tile that it works on, so having many tiles also divides that work.
    """
    wide = tiles.tile_width(machine, problem.columns, problem.itemsize)
    if problem.inner_first or problem.inner * wide * problem.itemsize <= machine.level_2 // 4:
        return 0
    return min(problem.columns, _narrow_width(problem, machine))


def _one_panel(
    problem: Problem, machine: Machine, group_size: int, least_cost: int, tile_count: int = 1
) -> Grouping:
    """Return a grouping with one panel, whose windows the threads can share evenly.

    Each tile of a window is a task.
    """
    even_share = problem.entries * tile_count // (thresholds.WINDOWS_PER_CORE * machine.cores)
    cost = min(max(least_cost, thresholds.LEAST_WINDOW_COST, even_share), thresholds.WINDOW_COST)
    return Grouping.of(problem.entries, problem.rows, group_size, thresholds.ROW_COST, cost)


def _reach(problem: Problem) -> int:
    """Return how many dense rows a stretch of neighbouring sparse rows picks among.

    The number is small for a mesh or a banded matrix.
    """
    entries = thresholds.ROWS_IN_REACH * problem.entries // problem.rows
    runs = problem.transposed_runs
    is_by_chance = entries >= thresholds.LEAST_OCCUPANCY * problem.inner
    return entries // runs.occupancy if runs and not is_by_chance else problem.inner


def _pays_to_reorder(problem: Problem, machine: Machine) -> bool:
    """Tell whether reordering the sparse rows would pay.

    The dense rows must come from beyond the level-2 cache, more than once each, and the order must
    last from call to call.
    """
    row_bytes, inner = problem.columns * problem.itemsize, problem.inner
    may_save = inner * row_bytes > 4 * machine.level_2 and problem.entries > inner + problem.rows
    may_move_values = problem.are_values_cached or row_bytes >= thresholds.LEAST_REORDERED_ROW
    return may_save and may_move_values and problem.is_pattern_cached and not problem.is_layer
