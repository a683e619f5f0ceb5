"""The parameters of the layouts that take rows in groups."""

from __future__ import annotations

import dataclasses
import math

from sparse_jit_passes.support.formats import BAND_WIDTH, ROW_ALIGNMENT, RUN_LENGTH

from . import thresholds


@dataclasses.dataclass(frozen=True)
class Grouping:
    group_size: int  # rows in a group
    panel: int  # columns, or 0 for all
    windows: int
    row_cost: int
    most_rows: int  # in a window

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
        windows = 2 * math.ceil(total / window_cost / 2)  # so that two threads share few evenly
        most_rows = math.ceil(total / windows / row_cost) + ROW_ALIGNMENT + 1
        return cls(group_size, panel, windows, row_cost, most_rows)

    @classmethod
    def of_prepared(cls, rows: int, group_size: int, windows: int) -> Grouping:
        """A row costs there as much as its entries on average, which bounds a window's height."""
        return cls(group_size, 0, windows, 0, 2 * math.ceil(rows / windows) + ROW_ALIGNMENT + 1)


def most_bands(width: int) -> int:
    """In a window, whose bands may begin at any column."""
    return math.ceil(width / BAND_WIDTH) + 1


@dataclasses.dataclass(frozen=True)
class Runs:
    """How well runs cover a matrix. Roughly, so that like patterns share a plan."""

    diagonal: bool
    fill: int  # entries in a run, on average and at least

    @classmethod
    def better(cls, entries: int, rows: int, along_rows: int, diagonal: int) -> Runs | None:
        """Given how many runs of either kind it takes."""
        row_cost = thresholds.RUN_ROW_COST * rows
        is_diagonal = diagonal + row_cost // RUN_LENGTH < along_rows + row_cost
        fill = min(entries // (diagonal if is_diagonal else along_rows), RUN_LENGTH)
        return cls(is_diagonal, fill) if fill >= thresholds.LEAST_RUN_FILL else None
