"""Copies between a dense matrix and a tile of it, through transposes in registers."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import vector

from ...support import irtools, machine
from . import prefetch
from .builders import Index, IndexLike, Window, loop

_ROWS_AHEAD = 24
# Each row of a square is prefetched, since the hardware follows so many rows poorly.
_LINES_AHEAD = 3
_BLOCK_BYTES = 16  # A shuffle is cheap if it moves such blocks whole, or stays within them.
_LARGEST_SIDE = 16  # A larger square would not fit in the registers.


def copy(tile: Window, matrix: Window, rows: IndexLike, width: int, *, to_tile: bool) -> None:
    source, target = (matrix, tile) if to_tile else (tile, matrix)
    lanes = ir.VectorType.get([width], source.buffer.element)
    with loop(0, rows) as row:
        if to_tile:
            prefetch.fetch_lines(source.buffer, source.at(row + _ROWS_AHEAD, 0), width, level=2)
        target.buffer.store(source.buffer.load(source.at(row, 0), lanes), target.at(row, 0))


def transpose(
    tile: Window, matrix: Window, rows: IndexLike, width: IndexLike, least: int, *, to_tile: bool
) -> None:
    """Copy between `tile[row, lane]` and `matrix[lane, row]`, for `width` >= `least` lanes."""
    size = irtools.itemsize(tile.buffer.element)
    most = min(least, _LARGEST_SIDE, machine.host().lanes(size))
    side = 1 << (most.bit_length() - 1)
    whole = Index(rows) // side * side

    def square(size: int, row: Index, lane: Index) -> None:
        if to_tile:
            _transpose_square(size, matrix, tile, lane, row)
        else:
            _transpose_square(size, tile, matrix, row, lane)

    # The loop over lanes is outermost, so that few of the matrix's rows are walked at a time.
    with loop(0, width, side) as lane, loop(0, whole, side) as row:
        first = lane.at_most(Index(width) - side)
        square(side, row, first)
        ahead = _LINES_AHEAD * machine.CACHE_LINE // size
        for place in matrix.down_from(first, row + ahead, side):
            prefetch.fetch_lines(matrix.buffer, place, 1, level=1)
    with loop(whole, rows) as row, loop(0, width) as lane:
        square(1, row, lane)


def _transpose_square(side: int, source: Window, target: Window, row: Index, column: Index) -> None:
    type = ir.VectorType.get([side], source.buffer.element)
    lines = [source.buffer.load(place, type) for place in source.down_from(row, column, side)]
    places = target.down_from(column, row, side)
    size = min(side, _BLOCK_BYTES // irtools.itemsize(source.buffer.element))
    strips = [_transposed_within_blocks(lines[n : n + size]) for n in range(0, side, size)]
    for n, alike in enumerate(zip(*strips, strict=True)):
        for block, line in enumerate(_transposed_by_blocks(list(alike))):
            target.buffer.store(line, places[block * size + n])


def _transposed_within_blocks(lines: list[ir.Value]) -> list[ir.Value]:
    """Transpose each of the squares that lie side by side in `lines`, by interleaving halves."""
    size, half, side = len(lines), len(lines) // 2, lines[0].type.shape[0]
    low = [n // size * size + n % size // 2 + n % 2 * side for n in range(side)]
    masks = low, [n + half for n in low]
    for _ in range(size.bit_length() - 1):
        lines = [vector.shuffle(lines[n], lines[n + half], m) for n in range(half) for m in masks]
    return lines


def _transposed_by_blocks(lines: list[ir.Value]) -> list[ir.Value]:
    """Transpose `lines` as a square of whole blocks, by separating even blocks from odd ones."""
    count, side = len(lines), lines[0].type.shape[0]
    size = side // count
    even = [n // size * 2 * size + n % size for n in range(side)]
    masks = even, [n + size for n in even]
    for _ in range(count.bit_length() - 1):
        lines = [vector.shuffle(*lines[n : n + 2], m) for m in masks for n in range(0, count, 2)]
    return lines
