"""The loop that computes several reductions of the same scores, a block of rows at a time.

A reduction may read the totals of earlier ones, as a softmax does. Each *pass* over the tiles of a
block computes the reductions that are ready. No array has more than a few tiles' worth of scores.
Here a *strip* is a fixed number of neighbouring tiles that covers all visible tiles of a block.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import targets
from ..costs import thresholds
from ..kernels.monoid import SUM, Monoid
from ..products.product import Labels, Product, axes_of
from ..state import Array, Shape, branch, indices, loop_body, remarks
from ..values import Dense, Value
from .hidden import Hidden, Range
from .scores import Mask, Roles, ScoreAxes, Scores, visible_tiles
from .tiles import Stretch, Tile, multiplied, roles_of
from .visibility import visible_in


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction of `operand` along one side of its frame.

    If there is a `product`, `operand` is its left factor, and its right factor is the *partner*.
    """

    result: Value
    operand: Value
    scores: Scores
    labels: Labels  # the labels of the operand
    kept: Labels
    monoid: Monoid = SUM
    product: Product | None = None

    @property
    def roles(self) -> Roles:
        """Return the roles of the result's axes."""
        return roles_of(self.kept, self.labels, self.scores.roles)

    @property
    def partner_roles(self) -> Roles:
        assert self.product is not None
        return roles_of(self.product.right_labels, self.labels, self.scores.roles)

    @property
    def is_by_rows(self) -> bool:
        """Tell whether the result has a total for each row, as opposed to each column."""
        return self.scores.frame.rows in self.roles

    @property
    def dtype(self) -> Any:
        return indices.arithmetic_dtype(self.result.dtype)

    def of(self, operand: Value, partner: Value | None) -> Array:
        """Apply the same reduction to other operands."""
        if self.product is None or partner is None:
            axes = indices.others(len(self.labels), axes_of(self.labels, self.kept))
            # Fused with broadcasts, XLA's reduction takes several times as long.
            array = lax.optimization_barrier(operand.dense().astype(self.dtype))
            return self.monoid.reduce(array, axes)
        return multiplied(self.product.but(left=operand, right=partner, dtype=self.dtype))


class _Schedule(NamedTuple):
    size: int  # the length of a tile's sides
    visible: np.ndarray[Any, Any] | None  # the tiles that are not known to be hidden
    width: int = 0  # the number of tiles in a strip, or 0 if there are no strips


def _schedule(frame: ScoreAxes, masks: Sequence[Mask]) -> _Schedule:
    assert frame.rows is not None
    sides, size, tile = (frame.rows, frame.columns), thresholds.STRIP_TILE, thresholds.TILE
    if targets.current().is_portable:
        size = tile = min(thresholds.PORTABLE_TILE, min(indices.pick(frame.shape, sides)) // 2)
    if (visible := visible_tiles(masks, frame.shape, sides, size)) is not None:
        spans = visible.shape[1] - visible[:, ::-1].argmax(1) - visible.argmax(1)
        width = int(spans.max(where=visible.any(1), initial=1))
        is_even = width * len(visible) <= thresholds.STRIP_WASTE * visible.sum()
        if is_even and width * size <= min(
            thresholds.WIDEST_STRIP, frame.shape[frame.columns] // 2
        ):
            return _Schedule(size, visible, width)
    return _Schedule(tile, visible_tiles(masks, frame.shape, sides, tile))


class Sweep:
    def __init__(
        self, passes: Sequence[Sequence[Reduction]], masks: Sequence[Mask], batch: Sequence[int]
    ) -> None:
        """Plan the loop. It cuts the rows into blocks, and may cut the axes in `batch` too."""
        self.passes, self.masks = passes, masks
        self.reductions = [each for one_pass in passes for each in one_pass]
        self.frame = frame = self.reductions[0].scores.frame
        assert frame.rows is not None
        self.rows, self.columns = frame.rows, frame.columns
        self.size, self.visible, self.width = _schedule(frame, masks)
        self.length = frame.shape[self.columns]
        self.count = math.ceil(self.length / self.size)  # the number of tiles in a block
        self.sizes = self._batch_sizes(batch) | {self.rows: self.size}

    def _batch_sizes(self, batch: Sequence[int]) -> dict[int, int]:
        """Return the size of a block along each batch axis that is cut.

        A tile should stay in the caches. Without strips, a batch element with its own mask goes
        alone.
        """
        if not targets.current().runs_whole_kernels:  # A batch may be sharded, or fill a GPU.
            return {}
        shape = self.frame.shape
        mask_axes = set() if self.width else set().union(*(mask.axes for mask in self.masks))
        batch_size = math.prod(shape) // shape[self.rows] // self.length
        elements, sizes = batch_size * self.size**2 * max(self.width, 1), {}
        for axis in sorted(batch, key=lambda axis: (axis not in mask_axes, axis)):
            most = 1 if axis in mask_axes else max(thresholds.IN_TILE * shape[axis] // elements, 1)
            if most < shape[axis]:
                sizes[axis] = max(n for n in range(1, most + 1) if not shape[axis] % n)
                elements = elements // shape[axis] * sizes[axis]
        return sizes

    def results(self) -> list[Array]:
        """Emit the loop, and return the result of each reduction in the order of the passes."""
        grid = [math.ceil(self.frame.shape[axis] / size) for axis, size in self.sizes.items()]

        @loop_body
        def run_block(number: Array, totals: list[Any]) -> list[Any]:
            places = dict(zip(self.sizes, indices.delinearize(number, grid), strict=True))
            block = _Block(self, places, dict(zip(self.reductions, totals, strict=True)))
            for reductions in self.passes:
                block.run(reductions)
            return [block.totals[each] for each in self.reductions]

        blank = list(map(self._blank, self.reductions))
        totals = lax.fori_loop(np.int32(0), np.int32(math.prod(grid)), run_block, blank)
        return list(map(self._finished, self.reductions, totals))

    def _blank(self, reduction: Reduction) -> Any:
        """Return the initial total of `reduction`.

        A total for each column has a second part, which is added to all columns of a tile.
        """
        shape = reduction.result.shape
        if reduction.is_by_rows:
            return jnp.zeros(shape, reduction.result.dtype)
        by_tiles = indices.replaced(shape, reduction.roles.index(self.columns), self.count)
        return jnp.zeros(shape, reduction.dtype), jnp.zeros(by_tiles, reduction.dtype)

    def _finished(self, reduction: Reduction, total: Any) -> Array:
        if not reduction.is_by_rows:
            axis = reduction.roles.index(self.columns)
            common = lax.slice_in_dim(
                jnp.repeat(total[1], self.size, axis), 0, self.length, axis=axis
            )
            total = (total[0] + common).astype(reduction.result.dtype)
        how = "a strip of each block of rows" if self.width else "those that its mask does not hide"
        text = f"{reduction.result.site} runs in tiles of {self.size} x {self.size}: {how}."
        return remarks.note(total, text)


def _along(vector: Array, axis: int, shape: Shape) -> Array:
    return lax.broadcast_in_dim(vector, indices.replaced(shape, axis, len(vector)), [axis])


class _Block:
    """One iteration of a sweep. Its tiles are ranked: first the visible, and then the hidden."""

    def __init__(
        self,
        sweep: Sweep,
        places: dict[int, Array],
        totals: dict[Reduction, Any],
    ) -> None:
        self.sweep, self.totals, self.place = sweep, totals, places[sweep.rows]
        self.row_totals: dict[Value, Array] = {}
        # At an edge that the size does not divide, a tile overlaps the one before it.
        stretches = {
            axis: Stretch(jnp.minimum(places[axis] * size, sweep.frame.shape[axis] - size), size)
            for axis, size in sweep.sizes.items()
        }
        self.rows = Tile(sweep.frame, stretches, self.row_totals)
        self.hidden, numbers = Hidden(self.rows, sweep.masks), indices.count_up(sweep.count)
        self.visible: Any  # the number of visible tiles
        if sweep.width:
            assert sweep.visible is not None
            firsts = np.minimum(sweep.visible.argmax(1), sweep.count - sweep.width).astype(np.int32)
            self.first = Dense.of_constant(firsts).dense()[self.place]
            self.strip, self.visible = self._tiles(self.first, sweep.width), np.int32(sweep.width)
            self.ranks = (numbers - self.first) % sweep.count
        else:
            is_visible = self._visible()
            self.visible, before = (
                is_visible.sum(dtype=np.int32),
                jnp.cumsum(is_visible, dtype=np.int32),
            )
            self.ranks = jnp.where(is_visible, before - 1, self.visible + numbers - before)

    def _visible(self) -> Array:
        sweep = self.sweep
        if sweep.visible is None or sweep.visible.all():
            return visible_in(self.rows, sweep.masks, sweep.size, jnp.ones(sweep.count, bool))
        known = Dense.of_constant(sweep.visible).dense()[self.place]
        is_fixed = all(mask.value.from_constants for mask in sweep.masks)
        return known if is_fixed else visible_in(self.rows, sweep.masks, sweep.size, known)

    def _tiles(self, first: Array, count: int) -> Tile:
        width = count * self.sweep.size
        start = jnp.minimum(first * self.sweep.size, self.sweep.length - width)
        return self.rows.along(self.sweep.columns, start, width)

    def run(self, reductions: Sequence[Reduction]) -> None:
        """Run one pass. It goes on to the hidden tiles for as long as bounds do not settle them."""
        sweep = self.sweep
        ranges = [self.hidden.range_of(x.operand, x.scores.roles) for x in reductions]
        sums = [self._start(each) for each in reductions]
        if sweep.width:
            sums = [
                self._added(x, total, self.strip, self.first)
                for x, total in zip(reductions, sums, strict=True)
            ]

        def goes_on(state: tuple[Array, list[Array]]) -> Array:
            is_open = functools.reduce(lax.bitwise_or, map(_is_open, reductions, ranges, state[1]))
            return (state[0] < self.visible) | (state[0] < sweep.count) & is_open

        @loop_body
        def visit(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            number = jnp.argmax(self.ranks == state[0]).astype(np.int32)
            tile, pairs = self._tiles(number, 1), zip(reductions, state[1], strict=True)
            return state[0] + 1, [self._added(x, total, tile, number) for x, total in pairs]

        visited: Any = np.int32(sweep.width)
        if not sweep.width or not all(each.is_exact for each in ranges):
            visited, sums = lax.while_loop(goes_on, visit, (visited, sums))
        for reduction, total, (low, _) in zip(reductions, sums, ranges, strict=True):
            finish = self._finish_rows if reduction.is_by_rows else self._finish_columns
            finish(
                reduction,
                total,
                jnp.where(visited < sweep.count, low, reduction.monoid.identity(low.dtype)),
                self.ranks >= visited,
            )

    def _start(self, reduction: Reduction) -> Array:
        if not reduction.is_by_rows:
            return jnp.asarray(self.totals[reduction][0])
        shape = self.rows.shape_of(reduction.result.shape, reduction.roles)
        return lax.full(shape, reduction.monoid.identity(reduction.dtype), reduction.dtype)

    def _is_new(
        self, tile: Tile, axis: int, first: Array, array: Array, roles: Roles
    ) -> Array | None:
        """Mark the elements outside the overlap with an earlier tile, or return None if all are."""
        if not self.sweep.frame.shape[axis] % self.sweep.size:
            return None
        start, size = tile.stretches[axis]
        is_new = start + indices.count_up(size) >= first * self.sweep.size
        return _along(is_new, roles.index(axis), array.shape)

    def _without_overlap(
        self, reduction: Reduction, operand: Value, tile: Tile, axis: int, first: Array
    ) -> Value:
        is_new = self._is_new(tile, axis, first, operand.dense(), reduction.scores.roles)
        identity = reduction.monoid.identity(operand.dtype)
        return operand if is_new is None else Dense(jnp.where(is_new, operand.dense(), identity))

    def _partner(self, reduction: Reduction, tile: Tile) -> Value | None:
        if reduction.product is None:
            return None
        return tile.factor(reduction.product.swapped(), reduction.labels, reduction.scores.roles)

    def _added(self, reduction: Reduction, total: Array, tile: Tile, first: Array) -> Array:
        operand = tile.of(reduction.operand, reduction.scores.roles)
        operand = self._without_overlap(reduction, operand, tile, self.sweep.columns, first)
        if reduction.is_by_rows:
            return reduction.monoid.combine(
                total, reduction.of(operand, self._partner(reduction, tile))
            )
        operand = self._without_overlap(reduction, operand, tile, self.sweep.rows, self.place)
        return _added_within(
            total, reduction.of(operand, self._partner(reduction, tile)), tile, reduction.roles
        )

    def _finish_rows(
        self, reduction: Reduction, total: Array, hidden: Array, is_skipped: Array
    ) -> None:
        """Add the skipped tiles to the totals of the rows, and store those totals.

        Every score in a skipped tile equals its row's element of `hidden`.
        """
        sweep, hidden = self.sweep, hidden.astype(reduction.dtype)
        is_skipped = jnp.repeat(is_skipped, sweep.size)[: sweep.length].astype(reduction.dtype)

        @branch
        def with_partner() -> Array:
            """Add up the partner along the skipped columns, as a mean since a sum may overflow."""
            partner = self._partner(
                reduction, self.rows.along(sweep.columns, np.int32(0), sweep.length)
            )
            assert partner is not None
            axis, array = reduction.partner_roles.index(sweep.columns), partner.dense()
            weighted = array * _along(is_skipped / sweep.length, axis, array.shape)
            mean = Dense(weighted.sum(axis, keepdims=True))
            return total + reduction.of(Dense(hidden * sweep.length), mean)

        if reduction.product:  # Only a row that is hidden altogether gives skipped tiles weight.
            total = lax.cond((hidden != 0).any(), with_partner, lambda: total)
        else:
            copies = hidden * is_skipped.sum() if reduction.monoid is SUM else hidden
            total = reduction.monoid.combine(total, reduction.of(Dense(copies), None))
        self.row_totals[reduction.result] = total = total.astype(reduction.result.dtype)
        whole, roles = self.totals[reduction], reduction.roles
        if (is_new := self._is_new(self.rows, sweep.rows, self.place, total, roles)) is not None:
            total = jnp.where(is_new, total, self.rows.slice(whole, roles))
        self.totals[reduction] = lax.dynamic_update_slice(whole, total, self.rows.starts(roles))

    def _finish_columns(
        self, reduction: Reduction, total: Array, hidden: Array, is_skipped: Array
    ) -> None:
        operand = self._without_overlap(
            reduction, Dense(hidden), self.rows, self.sweep.rows, self.place
        )
        each = reduction.of(operand, self._partner(reduction, self.rows))
        added = jnp.where(
            _along(is_skipped, reduction.roles.index(self.sweep.columns), each.shape), each, 0
        )
        common = _added_within(self.totals[reduction][1], added, self.rows, reduction.roles)
        self.totals[reduction] = total, common


def _added_within(total: Array, part: Array, tile: Tile, roles: Roles) -> Array:
    return lax.dynamic_update_slice(total, tile.slice(total, roles) + part, tile.starts(roles))


def _is_open(reduction: Reduction, hidden: Range, total: Array) -> Array:
    """Tell whether some row's hidden scores may differ from each other, and affect the total."""
    if hidden.is_exact:
        return jnp.asarray(False)
    is_settled = hidden.low == hidden.high
    if reduction.monoid is not SUM:
        is_settled |= hidden.high <= lax.broadcast_in_dim(
            total, is_settled.shape, axes_of(reduction.labels, reduction.kept)
        )
    return ~is_settled.all()
