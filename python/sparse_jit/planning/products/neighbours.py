"""Convolutions of a grid that has a vector at a few sites, as voxels and point clouds do.

Each site that is read gathers its neighbours' vectors, and one matmul applies the filter. All
operands have their axes in the default order: batch, channels, and then space.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..costs import thresholds
from ..patterns import Pattern
from ..state import Array, Shape, indices, planner
from ..values import Lazy, Support, Value, vectors, zeros
from ..values.broadcasts import transpose
from .vector_products import ENTRY, multiplied

_CHANNELS = (1,)


class Convolution:
    def __init__(
        self, image: Value, filter: Value, params: Mapping[str, Any], shape: Shape, dtype: Any
    ) -> None:
        self.image, self.filter, self.params, self.shape, self.dtype = (
            image,
            filter,
            params,
            shape,
            dtype,
        )
        self.work_dtype = jnp.result_type(
            *(indices.arithmetic_dtype(x) for x in (image.dtype, dtype))
        )
        self.lows = tuple(int(low) for low, _ in params["padding"])
        self.precision = planner().site.precision

    def _at_neighbours(
        self, image: Value, sites: Pattern, steps: Shape, taps: Shape, gaps: Shape
    ) -> Array:
        """`[sites, taps, channels]`: the padded `image` at `site * step + tap * gap`."""
        spacings, grid = tuple(self.params["lhs_dilation"]), (sites.nse, math.prod(taps))
        shape = tuple(indices.replaced(image.shape, 1, 1))

        def derive() -> Pattern:
            (member, channel, *space), inside = sites.coords, sites.mask()[:, None]
            offsets, coords = np.indices(taps, np.int32).reshape(len(taps), -1), []
            for n, coord in enumerate(space):
                spaced = coord[:, None] * steps[n] + (offsets[n] * gaps[n] - self.lows[n])
                coords.append(spaced // spacings[n])
                inside &= (spaced >= 0) & (spaced % spacings[n] == 0) & (coords[n] < shape[2 + n])
            return Pattern.of_grid(
                grid,
                [member[:, None], channel[:, None], *coords],
                shape,
                inside,
                cached=sites.cached,
            )

        key = "neighbours", sites.axes, shape, steps, taps, gaps, self.lows, spacings
        pattern = sites.entries.once(key, derive)
        if image.has_zero_fill and (outline := vectors.Outline.along(image, _CHANNELS)):
            own = vectors.at(image, outline.pattern, _CHANNELS)
            found = vectors.looked_up(image, outline.pattern, own, pattern, _CHANNELS)
        else:
            found = vectors.without_padding(vectors.at(image, pattern, _CHANNELS), pattern)
        return found.astype(self.work_dtype).reshape(*grid, image.shape[1])

    def at_sites(self, sites: Pattern) -> Array:
        """`[sites, features]`."""
        groups, (features, channels, *taps) = self.params["feature_group_count"], self.filter.shape
        steps, gaps = (tuple(self.params[name]) for name in ("window_strides", "rhs_dilation"))
        patches = self._at_neighbours(self.image, sites, steps, tuple(taps), gaps)
        patches = patches.reshape(sites.nse, math.prod(taps), groups, channels)
        weights = (
            self.filter.dense()
            .astype(self.work_dtype)
            .reshape(groups, features // groups, channels, -1)
        )
        tap, group, channel, feature = range(4)
        result = multiplied(
            patches, (ENTRY, tap, group, channel), weights.transpose(0, 3, 2, 1),
            (group, tap, channel, feature), (ENTRY, group, feature), self.precision,
        )  # fmt: skip
        return result.reshape(sites.nse, features).astype(self.dtype)

    def with_own_sites(self) -> Value | None:
        """As the vectors at the sites that the image's own reach. None unless those are few."""
        image, taps = self.image, self.filter.shape[2:]
        outline = vectors.Outline.along(image, _CHANNELS) if image.has_zero_fill else None
        if outline is None or not image.is_sparse or self.filter.is_sparse:
            return None
        fill, own = zeros(self.shape, self.dtype), image.sparsity
        growth = math.prod(taps) * self.shape[1] / image.shape[1]
        bound = min(math.ceil(own.bound * growth), fill.size)
        # Sites mostly lie on surfaces, so that their neighbourhoods overlap along all axes but one.
        likely = min(own.likely * growth / math.prod(taps) * max(taps), bound)
        support = Support(fill, bound, max(likely, self.shape[1]), False, own.sources)

        return vectors.Rows(
            [image, self.filter], _CHANNELS, support, lambda: self._reached(outline.pattern),
            self.at_sites, is_anywhere=True,
        )  # fmt: skip

    def _reached(self, sites: Pattern) -> Pattern:
        taps, shape = self.filter.shape[2:], tuple(indices.replaced(self.shape, 1, 1))
        with sites.deriving(shape=shape):
            (member, channel, *space), inside = sites.coords, sites.mask()[:, None]
            offsets, coords = np.indices(taps, np.int32).reshape(len(taps), -1), []
            for n, coord in enumerate(space):
                spaced = coord[:, None] * self.params["lhs_dilation"][n] + self.lows[n]
                start, step = (
                    spaced - offsets[n] * self.params["rhs_dilation"][n],
                    self.params["window_strides"][n],
                )
                coords.append(start // step)
                inside &= (start >= 0) & (start % step == 0) & (coords[n] < shape[2 + n])
            grid, every = (sites.nse, math.prod(taps)), [member[:, None], channel[:, None], *coords]
            return (
                Pattern.of_grid(grid, every, shape, inside, cached=sites.cached).canonical().pattern
            )

    def of_sparse_filter(self) -> Value | None:
        """As in the gradient of a filter, where the cotangent is the filter and has few sites."""
        turned = [transpose(x, (1, 0, *range(2, x.ndim))) for x in (self.image, self.filter)]
        outline = vectors.Outline.along(turned[1], _CHANNELS) if self.filter.has_zero_fill else None
        (members, features, *sizes), groups = self.shape, self.params["batch_group_count"]
        is_suited = self.filter.is_sparse and self.params["feature_group_count"] == 1
        if outline is None or not is_suited or math.prod(sizes) > thresholds.MOST_TAPS:
            return None

        def build() -> Array:
            sites, params = outline.pattern, self.params
            steps, gaps = tuple(params["rhs_dilation"]), tuple(params["window_strides"])
            patches = self._at_neighbours(turned[0], sites, steps, tuple(sizes), gaps)
            weights = vectors.without_padding(vectors.at(turned[1], sites, _CHANNELS), sites)
            place, group, member, feature = range(4)
            result = multiplied(
                patches.reshape(sites.nse, math.prod(sizes), groups, members),
                (ENTRY, place, group, member),
                weights.astype(self.work_dtype).reshape(sites.nse, groups, features // groups),
                (ENTRY, group, feature), (member, group, feature, place), self.precision,
            )  # fmt: skip
            return result.reshape(self.shape).astype(self.dtype)

        return Lazy(self.shape, self.dtype, [self.image, self.filter], build=build)
