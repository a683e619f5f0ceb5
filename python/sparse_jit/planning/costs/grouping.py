"""The parameters of the layouts that put rows into groups."""

from __future__ import annotations

import dataclasses
import math

from sparse_jit_passes.support.formats import BAND_WIDTH, ROW_ALIGNMENT, RUN_LENGTH

from . import thresholds


@dataclasses.dataclass(frozen=True)
class Grouping:
    group_size: int  # the number of rows in a group
    panel: int  # the number of columns in a panel, or 0 for all of them
    windows: int
    row_cost: int
    most_rows: int  # the most rows that a window can have

    @classmethod
    def of(
        cls,
        entries: int,
        rows: int,
        group_size: int,
        row_cost: int,
        window_cost: int,
        panel: int = 0,
    ) -> Grouping:
        total = entries + row_cost * rows
        # The number is even, so that two threads can share a few windows equally.
        windows = 2 * math.ceil(total / window_cost / 2)
        most_rows = math.ceil(total / windows / row_cost) + ROW_ALIGNMENT + 1
        return cls(group_size, panel, windows, row_cost, most_rows)

    @classmethod
    def of_prepared(cls, rows: int, group_size: int, windows: int) -> Grouping:
        """Return the grouping of a prepared matrix.

        In such a matrix a row costs as much as the average row's entries, which bounds the height
        of a window.
        """
        return cls(group_size, 0, windows, 0, 2 * math.ceil(rows / windows) + ROW_ALIGNMENT + 1)


def most_bands(width: int) -> int:
    """Return the most bands that a window can have, given that they may begin at any column."""
    return math.ceil(width / BAND_WIDTH) + 1


@dataclasses.dataclass(frozen=True)
class Runs:
    """A measure of how well runs cover a matrix.

    It is coarse, so that similar patterns share a plan.
    """

    diagonal: bool
    occupancy: int  # the average number of entries in a run, rounded down

    @classmethod
    def better(cls, entries: int, rows: int, along_rows: int, diagonal: int) -> Runs | None:
        """Return the better kind of runs, or None if those would be too empty to pay.

        `along_rows` and `diagonal` are the numbers of runs of each kind that cover the matrix.
        """
        row_cost = thresholds.RUN_ROW_COST * rows
        is_diagonal = diagonal + row_cost // RUN_LENGTH < along_rows + row_cost
        occupancy = min(entries // (diagonal if is_diagonal else along_rows), RUN_LENGTH)
        return cls(is_diagonal, occupancy) if occupancy >= thresholds.LEAST_OCCUPANCY else None
