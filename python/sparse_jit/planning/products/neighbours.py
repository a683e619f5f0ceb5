"""Convolutions of a grid that has a vector at a few sites, as voxels and point clouds do.

A site is a point of the grid, and a tap is a position in the filter. Each site that is read gathers
its neighbours' vectors, and one matmul applies the filter. All operands have their axes in the
default order: batch, channels, and then space.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..costs import thresholds
from ..patterns import Pattern, Stored
from ..state import Array, Shape, checks, counts, indices, planner
from ..values import Lazy, Support, Value, vectors, zeros
from ..values.broadcasts import transpose
from .vector_products import ENTRY, multiplied

_CHANNELS = (1,)


class _Stencil(NamedTuple):
    """Along each axis, a site's neighbours are at `(site * step + tap * gap + shift) / spacing`."""

    taps: Shape
    steps: Shape
    gaps: Shape
    shifts: Shape
    spacings: Shape

    def reversed(self) -> _Stencil:
        """Return the stencil that leads from a neighbour back to the sites that read it."""
        gaps, shifts = (tuple(-n for n in each) for each in (self.gaps, self.shifts))
        return _Stencil(self.taps, self.spacings, gaps, shifts, self.steps)

    @property
    def most_hits(self) -> int:
        """Return the most taps of one site that can fall on the grid's sites, not between them."""
        each = zip(self.taps, self.gaps, self.spacings, strict=True)
        return math.prod(math.ceil(n * math.gcd(gap, space) / space) for n, gap, space in each)

    def around(self, sites: Pattern, grid: Sequence[int]) -> Pattern:
        """Return a pattern with an entry for each site and tap.

        Taps that miss the `grid` are padding.
        """
        shape = tuple(indices.replaced(grid, 1, 1))

        def derive() -> Pattern:
            coords, inside = [coord[:, None] for coord in sites.coords], sites.mask()[:, None]
            for n, tap in enumerate(np.indices(self.taps, np.int32).reshape(len(self.taps), -1)):
                spaced = coords[2 + n] * self.steps[n] + (tap * self.gaps[n] + self.shifts[n])
                coords[2 + n] = spaced // self.spacings[n]
                is_on_grid = (spaced >= 0) & (spaced % self.spacings[n] == 0)
                inside &= is_on_grid & (coords[2 + n] < shape[2 + n])
            entries = sites.nse, math.prod(self.taps)
            return Pattern.of_grid(entries, coords, shape, inside, cached=sites.cached)

        return sites.entries.once((self, sites.axes, shape), derive)


def _outline(grid: Value) -> vectors.Outline | None:
    return vectors.Outline.along(grid, _CHANNELS) if grid.has_zero_fill and grid.is_sparse else None


class Convolution:
    def __init__(
        self, image: Value, filter: Value, params: Mapping[str, Any], shape: Shape, dtype: Any
    ) -> None:
        self.image, self.filter, self.shape, self.dtype = image, filter, shape, dtype
        self.feature_groups, self.batch_groups = (
            params["feature_group_count"],
            params["batch_group_count"],
        )
        self.work_dtype = jnp.result_type(*map(indices.arithmetic_dtype, (image.dtype, dtype)))
        self.precision = planner().site.precision
        steps, gaps, spacings = (
            tuple(map(int, params[name]))
            for name in ("window_strides", "rhs_dilation", "lhs_dilation")
        )
        shifts = tuple(-int(low) for low, _ in params["padding"])
        self.stencil = _Stencil(filter.shape[2:], steps, gaps, shifts, spacings)

    def _around(self, sites: Pattern, stencil: _Stencil, grid: Value) -> Array:
        """Gather the neighbours as `[sites, taps, channels]`, with zeros outside the `grid`."""
        pattern = stencil.around(sites, grid.shape)
        has_few_sites = grid.sparsity.likely <= pattern.likely * grid.shape[1]
        if has_few_sites and (outline := _outline(grid)):
            stored = vectors.at(grid, outline.pattern, _CHANNELS)
            found = vectors.looked_up(grid, outline.pattern, stored, pattern, _CHANNELS)
        else:
            found = vectors.without_padding(vectors.at(grid, pattern, _CHANNELS), pattern)
        return found.astype(self.work_dtype).reshape(
            sites.nse, math.prod(stencil.taps), grid.shape[1]
        )

    def at_sites(self, sites: Pattern) -> Array:
        """Return the convolution at `sites`, as `[sites, features]`."""
        groups, (features, channels, *_) = self.feature_groups, self.filter.shape
        patches = self._around(sites, self.stencil, self.image)
        weights = self.filter.dense().reshape(groups, features // groups, channels, -1)
        tap, group, channel, feature = range(4)
        result = multiplied(
            patches.reshape(*patches.shape[:2], groups, channels), (ENTRY, tap, group, channel),
            weights.astype(self.work_dtype), (group, feature, channel, tap),
            (ENTRY, group, feature), self.precision,
        )  # fmt: skip
        return result.reshape(sites.nse, features).astype(self.dtype)

    def with_occupied_sites(self, by_xla: Callable[[], Array]) -> Value | None:
        """Return the result as vectors at the sites that a sparse image's sites reach, or None."""
        image, taps = self.image, self.stencil.taps
        if (outline := _outline(image)) is None or self.filter.is_sparse:
            return None
        fill, sparsity, growth = (
            zeros(self.shape, self.dtype),
            image.sparsity,
            self.shape[1] / image.shape[1],
        )
        bound = min(
            math.ceil(sparsity.bound * growth) * self.stencil.reversed().most_hits, fill.size
        )
        # Sites mostly lie on surfaces, so their neighbourhoods overlap along all axes but one.
        likely = min(sparsity.likely * growth * max(taps), bound)
        support = Support(fill, bound, max(likely, self.shape[1]), False, sparsity.sources)
        is_full = thresholds.SAMPLE_ENOUGH * likely > fill.size
        return vectors.Rows(
            [image, self.filter], _CHANNELS, support, lambda: self._reached(outline.pattern),
            self.at_sites, is_anywhere=True, build=by_xla if is_full and image.fits else None,
        )  # fmt: skip

    def _reached(self, sites: Pattern) -> Pattern:
        every = self.stencil.reversed().around(sites, self.shape).canonical().pattern

        def derive() -> Pattern:
            hits = counts.most(sites.nse) * self.stencil.reversed().most_hits
            bound = min(hits, math.prod(every.shape))
            likely = min(sites.likely * max(self.stencil.taps), bound)
            room, check = checks.reserve(
                lambda _: every.count(),
                bound,
                likely,
                counts.room(every.nse),
                1,
                is_cached=every.cached,
            )
            return Stored.ones(every, bool).shortened(room, check).pattern

        return every.entries.once("without duplicates' room", derive)

    def with_few_results(self) -> Value | None:
        """Return a small convolution of two grids, one of which has few sites, or else None.

        The gradient of a filter is of this kind. There the operands' batch and channel axes have
        changed places, and so have the results and the taps.
        """
        sizes, groups, original = self.shape[2:], self.batch_groups, self.stencil
        if self.feature_groups > 1 or math.prod(sizes) > min(
            thresholds.MOST_TAPS, math.prod(original.taps)
        ):
            return None
        image, weights = (
            transpose(x, (1, 0, *range(2, x.ndim))) for x in (self.image, self.filter)
        )
        stencil = original._replace(taps=sizes, steps=original.gaps, gaps=original.steps)
        place, group, channel, feature = range(4)
        options = [
            (weights, feature, stencil, image, channel),
            (image, channel, stencil.reversed(), weights, feature),
        ]
        if not (suited := [option for option in options if _outline(option[0])]):
            return None
        few, label, stencil, other, other_label = min(
            suited, key=lambda x: x[0].sparsity.likely / x[0].shape[1]
        )

        def build() -> Array:
            outline = _outline(few)
            assert outline is not None
            sites = outline.pattern
            at_sites = vectors.without_padding(vectors.at(few, sites, _CHANNELS), sites)
            around = self._around(sites, stencil, other)
            result = multiplied(
                around.reshape(*around.shape[:2], groups, other.shape[1] // groups),
                (ENTRY, place, group, other_label),
                at_sites.astype(self.work_dtype).reshape(sites.nse, groups, few.shape[1] // groups),
                (ENTRY, group, label), (channel, group, feature, place), self.precision,
            )  # fmt: skip
            return result.reshape(self.shape).astype(self.dtype)

        return Lazy(self.shape, self.dtype, [self.image, self.filter], build=build)
