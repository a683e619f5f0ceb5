"""A sparse matrix times a dense one: choosing the layout and the tile."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any

from sparse_jit_passes import tuning
from sparse_jit_passes.formats import BAND_WIDTH, RUN_LENGTH

from ..backend.kernel import Operand
from . import as_given, kernels, layouts
from .indices import Array
from .kernels import Argument
from .layouts import Grouping, SparseSide
from .pattern import Pattern
from .survey import LEAST_FILL, WORTH_CONVERTING, Runs

LEAST_ROWS_FOR_PANELS = 64
_REUSE_TO_PACK = 8  # entries for each row of the dense operand
_LEAST_ROW_TO_MOVE = 256  # bytes of a dense row, beside which moving a value costs little
_SUMS_AT_ONCE = 8  # fewer leave the multipliers waiting for each other
_NARROW_ROWS_AT_ONCE = 4  # their loads outlast a multiply-add, and their columns are one word
# In entries. The sums of such a window stay in level 1, and threads get even shares of few.
_ROW_COST, _WINDOW_COST, _LEAST_WINDOW_COST = 4, 1 << 14, 1 << 11
_LEAST_WINDOWS_FOR_A_CORE = 12
_RUNS_AT_ONCE, _RUN_ROW_COST, _RUN_WINDOW_COST = 4, 2, 1 << 10  # the same, in runs
_TALLEST_WINDOW, _WINDOWS_FOR_A_CORE = 65000, 16  # in bands; a row's number has 16 bits
_LEAST_IN_BAND = 6144  # entries of a window; fewer hardly ever meet a cache line twice
_SHORT_ROW, _PREDICTED_ROWS = 6, 1 << 14  # the CPU learns the lengths of so many rows
_LONG_ROW, _LONG_ROW_BLOCK = 1 << 15, 256  # a plain sum of so many terms in f32 may err by 0.02%
_PANEL_BYTES = 32 << 10  # a larger level 1 needs the rest for the sums, and for a sibling thread
_STRIP_BYTES = 64 << 10  # of the sums that each panel adds to
# With fewer entries in a row, reloading its sums for each panel costs more than the cache saves.
_LEAST_IN_ROW, _LEAST_IN_PANEL = 32, 6
_LEAST_IN_SMALL_PANEL = 18  # which leaves part of level 1 to the sums and the entries
_ROWS_IN_REACH = 12  # in runs, a dense row is seldom needed again after so many sparse ones


@dataclasses.dataclass(frozen=True)
class DenseSide:
    """The dense operand, as `[k]`, `[k, n]` or `[n, k]`, and whether the result is `[m, n]`."""

    array: Array
    k_first: bool = True
    rows_first: bool = True

    @property
    def columns(self) -> int:
        return 1 if self.array.ndim == 1 else self.array.shape[int(self.k_first)]

    @property
    def is_upright(self) -> bool:
        return self.k_first and self.rows_first

    def result_shape(self, rows: int) -> tuple[int, ...]:
        if self.array.ndim == 1:
            return (rows,)
        return (rows, self.columns) if self.rows_first else (self.columns, rows)


def multiply(side: SparseSide, dense: DenseSide) -> Array:
    def on(pattern: Pattern) -> Array:
        return _multiply(dataclasses.replace(side, stored=side.stored.on(pattern)), dense)

    return as_given.checked(side.pattern, side.rows, side.columns, on, sorts=dense.columns > 1)


def _multiply(side: SparseSide, dense: DenseSide) -> Array:
    pattern, dtype, n, (height, k) = side.pattern, side.dtype, dense.columns, side.shape
    vectorizes = n > 1 and dtype.kind != "c"
    if not vectorizes and n > 1 and not dense.is_upright:
        result = _multiply(side, DenseSide(dense.array if dense.k_first else dense.array.T))
        return result if dense.rows_first else result.T

    if n == 1 and (runs := _worth_padding(side)):
        return _by_runs(side, runs, dense)
    if n == 1 and (bands := _in_bands(side)):
        return _by_bands(side, bands, dense)

    width = tuning.tile_width(n, dtype.itemsize) if vectorizes else 0
    family, rows, repays = kernels.product, height, _repays_converting(side)
    options: dict[str, Any] = {}
    if (blocks := layouts.block_pattern(pattern, side.rows, side.columns)) and dtype.kind != "c":
        sparse = side.in_blocks(*blocks, n)
        assert sparse.operand.format is not None and sparse.operand.format.block is not None
        width = width and tuning.tile_width(n, dtype.itemsize, sparse.operand.format.block[0])
    elif n == 1 and repays and not side.stored.is_reused and side.is_in_order:
        sparse = side.in_rows()  # moving the values would take longer than the product
    elif repays and (chosen := _in_groups(side, dense)):
        grouping, width = chosen
        sparse, options["given"] = side.in_groups(grouping)
        family, options["result"] = kernels.grouped_product, "grouped"
        options["stream"] = _stream_distance(side, n)
    elif n == 1:
        sparse = side.as_stored()
        rows = sparse.operand.shape[0]
    else:
        if vectorizes and dense.is_upright:
            width = tuning.row_width(k, n, dtype.itemsize)
        width = _slim_width(side, dense) or width
        row_bytes = n * dtype.itemsize
        options["prefetch"] = tuning.prefetch_distance(k * width * dtype.itemsize)
        options["bypass"] = (
            dense.rows_first
            and width > 0
            and tuning.bypasses_caches(side.shape, row_bytes, width * dtype.itemsize)
        )
        # Rows that are stored out of turn into the caches cost more than their order saves.
        if options["bypass"] and _pays_to_reorder(side, row_bytes):
            cached_rows = max(tuning.cache_bytes(2) // 2 // row_bytes, 1)
            sparse, options["given"] = side.in_nearby_rows(cached_rows)
            options["reordered"] = True
        else:
            sparse = side.in_rows()

    if sparse.operand.format == kernels.CSR and (vectorizes or n == 1):
        options["sums"] = tuning.partial_sums(side.nse / height, width, dtype.itemsize)
        if dtype.kind in "fc" and min(k, side.nse) > _LONG_ROW:
            options["block"] = _LONG_ROW_BLOCK
    work = (side.nse + 2 * height) * (1 + n / tuning.target().lanes(dtype.itemsize))
    pack = vectorizes and _pays_to_pack(side.nse, k, n, width, dtype.itemsize)
    (result,) = family(
        [sparse, Argument.dense(dense.array)], [(dense.result_shape(rows), dtype)], work,
        int(not dense.k_first), dense.rows_first, width=width, pack=pack, **options,
    )  # fmt: skip
    return result if rows == height else result[:height]


def _by_runs(side: SparseSide, runs: Runs, vector: DenseSide) -> Array:
    count, height = side.nse // runs.fill, side.shape[0]
    rows = math.ceil(height / RUN_LENGTH) if runs.diagonal else height
    grouping = Grouping.of(count, rows, _RUNS_AT_ONCE, 0, _RUN_ROW_COST, _RUN_WINDOW_COST)
    sparse, given = side.in_runs(runs, grouping)
    neighbours = Argument(Operand(sparse.operand.shape[-2:], side.dtype), (vector.array,))
    stream = tuning.stream_distance(count * RUN_LENGTH * side.dtype.itemsize, 1) // RUN_LENGTH
    (result,) = kernels.product_by_runs(
        [sparse, neighbours], [(vector.result_shape(height), side.dtype)],
        3 * (count + _RUN_ROW_COST * rows), given=given, result="grouped", width=RUN_LENGTH,
        stream=stream,
    )  # fmt: skip
    return result


def _by_bands(side: SparseSide, grouping: Grouping, vector: DenseSide) -> Array:
    height = side.shape[0]
    arguments, given = side.in_bands(grouping, vector.array.reshape(-1))
    (result,) = kernels.grouped_product(
        arguments, [(vector.result_shape(height), side.dtype)], side.nse + 2 * height,
        0, True, given=given, result="grouped", stream=_stream_distance(side, 1),
    )  # fmt: skip
    return result


def _in_bands(side: SparseSide) -> Grouping | None:
    """With tall windows, so that even scattered entries share a band's part of the vector."""
    (height, k), nse = side.shape, side.nse
    is_blocked = side.pattern.entries.blocks is not None
    is_reused = side.stored.is_reused and _repays_converting(side)
    if k <= BAND_WIDTH or is_blocked or side.layer is not None or not is_reused:
        return None
    row_cost = max(nse // height, _ROW_COST)
    even_share = (nse + row_cost * height) // (_WINDOWS_FOR_A_CORE * (os.cpu_count() or 1))
    window_cost = min(row_cost * _TALLEST_WINDOW, max(even_share, _WINDOW_COST))
    grouping = Grouping.of(nse, height, _rows_at_once(side), 0, row_cost, window_cost)
    return grouping if nse >= _LEAST_IN_BAND * grouping.windows * layouts.most_bands(k) else None


def _rows_at_once(side: SparseSide) -> int:
    """For a vector. Twice the sums hide a cache's latency; from memory, fewer prefetch better."""
    is_doubled = side.dtype.itemsize <= 4 and not _stream_distance(side, 1)
    return _SUMS_AT_ONCE * (1 + is_doubled)


def _worth_padding(side: SparseSide) -> Runs | None:
    """Its runs, if its values serve many products, and whole vectors of them beat a gather."""
    suits = side.stored.is_reused and side.dtype.kind == "f" and tuning.target().masks_loads
    runs = side.runs() if suits else None
    least = tuning.least_fill(side.nse, side.dtype.itemsize)
    return runs if runs and runs.fill >= least else None


def _stream_distance(side: SparseSide, columns: int) -> int:
    return tuning.stream_distance(side.nse * (4 + side.dtype.itemsize), columns)


def _repays_converting(side: SparseSide) -> bool:
    """Whether one conversion of its pattern would serve many products."""
    is_reused = side.pattern.entries.lasting or side.stored.is_loop_invariant
    return is_reused and side.nse >= WORTH_CONVERTING


def _in_groups(side: SparseSide, dense: DenseSide) -> tuple[Grouping, int] | None:
    return _narrow(side, dense) or _in_panels(side, dense) or _slim(side, dense)


def _slim_width(side: SparseSide, dense: DenseSide) -> int:
    """Of the tiles of an operand that must be turned, if wide ones would leave level 2; else 0.

    Each thread turns the whole of every tile that it works on, so many tiles also share that work.
    """
    n, k, itemsize = dense.columns, side.shape[1], side.dtype.itemsize
    if dense.k_first or n == 1 or side.dtype.kind == "c":
        return 0
    if k * tuning.tile_width(n, itemsize) * itemsize <= tuning.cache_bytes(2) // 4:
        return 0
    return min(n, _most_in_groups(itemsize))


def _most_in_groups(itemsize: int) -> int:
    """Columns, without panels. With more, a row by itself is as quick, and stores its sums once."""
    return min(tuning.CACHE_LINE // itemsize, 2 * tuning.target().lanes(itemsize))


def _slim(side: SparseSide, dense: DenseSide) -> tuple[Grouping, int] | None:
    if not (width := _slim_width(side, dense)):
        return None
    return _in_one_panel(side, _NARROW_ROWS_AT_ONCE, tiles=math.ceil(dense.columns / width)), width


def _narrow(side: SparseSide, dense: DenseSide) -> tuple[Grouping, int] | None:
    """Several rows at once, and the width: one row of few columns keeps few multipliers busy."""
    n, height = dense.columns, side.shape[0]
    is_wide = n > _most_in_groups(side.dtype.itemsize)
    if n > 1 and (is_wide or side.dtype.kind == "c" or not dense.is_upright):
        return None
    if n > 1 and height <= _PREDICTED_ROWS and side.nse < _SHORT_ROW * height:
        return None  # clearing and adding to the wide sums would cost more than the groups save
    lanes = _rows_at_once(side) if n == 1 else _NARROW_ROWS_AT_ONCE
    return _in_one_panel(side, lanes, least_cost=_WINDOW_COST // n), n * (n > 1)


def _in_one_panel(side: SparseSide, lanes: int, *, tiles: int = 1, least_cost: int = 0) -> Grouping:
    """With windows that the threads can share evenly. Each tile of a window is a task."""
    nse = side.nse
    even_share = nse * tiles // (_LEAST_WINDOWS_FOR_A_CORE * (os.cpu_count() or 1))
    window_cost = min(max(least_cost, _LEAST_WINDOW_COST, even_share), _WINDOW_COST)
    return Grouping.of(nse, side.shape[0], lanes, 0, _ROW_COST, window_cost)


def _in_panels(side: SparseSide, dense: DenseSide) -> tuple[Grouping, int] | None:
    """Panels whose part of a tile stays in a cache, and the tile's width, if they pay."""
    (height, k), n, itemsize = side.shape, dense.columns, side.dtype.itemsize
    in_row = side.nse // height
    if height < LEAST_ROWS_FOR_PANELS or in_row < _LEAST_IN_ROW or side.dtype.kind == "c":
        return None
    copies = (k + height) / side.nse if dense.is_upright else 0
    for level, room, least_panels, least_in_panel in (
        (1, min(tuning.cache_bytes(1) * 3 // 4, _PANEL_BYTES), 1.5, _LEAST_IN_SMALL_PANEL),
        (1, min(tuning.cache_bytes(1), _PANEL_BYTES), 1.5, _LEAST_IN_PANEL),
        (2, tuning.cache_bytes(2) // 4, 3, _LEAST_IN_PANEL),
    ):
        in_cache = in_row / k * room / itemsize
        width = tuning.tile_width(n, itemsize, 1, in_cache, copies)
        panels = k * width * itemsize / room
        if panels < least_panels or in_row / panels < least_in_panel:
            continue
        if dense.is_upright:
            cost = tuning.cost_in_tiles(n, width, itemsize, in_cache, copies, level)
            plain_width = tuning.row_width(k, n, itemsize)
            pays = cost < tuning.cost_in_place(_reach(side), n, plain_width, itemsize)
        else:  # a slim tile may do for level 2 what panels would, with less to turn
            pays = level == 1 or not _fits_as_a_tile(k, _slim_width(side, dense) or n, itemsize)
        if pays:
            lanes = tuning.group_rows(width, itemsize)
            rows_for_each_core = height * math.ceil(n / width) // (2 * (os.cpu_count() or 1))
            rows = min(_STRIP_BYTES // (width * itemsize), max(rows_for_each_core, 64))
            panel = math.ceil(k / math.ceil(panels))
            costs = in_row, 2 * in_row * rows
            return Grouping.of(side.nse, height, lanes, panel, *costs), width
    return None


def _reach(side: SparseSide) -> int:
    """Among how many dense rows a stretch of its rows picks.

    Few, if its entries lie in runs down the columns or diagonals, as those of a mesh or a band do.
    """
    height, k = side.shape
    entries = _ROWS_IN_REACH * side.nse // height
    if entries >= LEAST_FILL * k:  # so full a matrix has runs by chance
        return k
    runs = dataclasses.replace(side, rows=side.columns, columns=side.rows).runs()
    return entries // runs.fill if runs else k


def _pays_to_reorder(side: SparseSide, row_bytes: int) -> bool:
    """Whether its dense rows come from afar, more than once each, and one order would last."""
    (height, k), nse = side.shape, side.nse
    may_save = k * row_bytes > 4 * tuning.cache_bytes(2) and nse > k + height
    may_move_values = side.stored.is_kept or row_bytes >= _LEAST_ROW_TO_MOVE
    return may_save and may_move_values and side.pattern.entries.lasting and side.layer is None


def _pays_to_pack(nse: int, k: int, n: int, width: int, itemsize: int) -> bool:
    """A packed tile is aligned, and its rows do not compete for the same cache sets."""
    return _fits_as_a_tile(k, width, itemsize) and nse >= _REUSE_TO_PACK * k and width < n


def _fits_as_a_tile(k: int, width: int, itemsize: int) -> bool:
    """Whether level 2 would serve most of its loads."""
    return k * width * itemsize <= 2 * tuning.cache_bytes(2)
