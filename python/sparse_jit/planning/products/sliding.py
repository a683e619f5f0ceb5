"""A sparse filter that slides over a dense image, without a copy of the image for each tap.

With all images of a channel as one flat line, a tap is an offset into that line. So the convolution
is a product with a matrix whose rows overlap. The product also covers the margins, which are then
cut off.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.attributes import LoopOptions

from ...backend import targets
from ...backend.index_ops import MOST_ENTRIES
from ...backend.kernel import Operand
from ..costs import gemm, thresholds, tiles
from ..kernels import record
from ..kernels.arguments import Argument
from ..patterns import Matrix, Pattern
from ..state import Array, Shape, indices, planner
from ..values import Lazy, Value


def convolved(
    image: Value, filter: Value, params: Mapping[str, Any], shape: Shape, dtype: Any
) -> Value | None:
    """Return the convolution by a sliding filter, or None if copying patches does better.

    The axes of the operands and of the result are in the default order.
    """
    is_plain = math.prod(params["window_strides"]) == params["batch_group_count"] == 1
    is_suitable = filter.is_sparse and filter.has_zero_fill and not image.is_sparse and image.fits
    is_suitable &= targets.current().runs_whole_kernels
    if not is_plain or not is_suitable or not jnp.issubdtype(dtype, jnp.floating):
        return None
    (batch, features, *sizes), (_, channels, *taps) = shape, filter.shape
    gaps = tuple(map(int, params["rhs_dilation"]))
    extents = [size + (tap - 1) * gap for size, tap, gap in zip(sizes, taps, gaps, strict=True)]
    line, outputs = batch * math.prod(extents), batch * math.prod(sizes)
    entries, patches = filter.sparsity.bound, math.prod(taps) * image.shape[1]
    if math.prod(taps) == 1 or not gemm.prefers_sliding(entries, patches, outputs, line):
        return None
    extents[-1] += line % thresholds.COLLIDING_PITCH == 0
    line, in_group = batch * math.prod(extents), features // params["feature_group_count"]
    starts = image.shape[1] * line
    if starts + line > MOST_ENTRIES:
        return None
    work_dtype = jnp.result_type(*(indices.arithmetic_dtype(x) for x in (image.dtype, dtype)))

    def as_matrix(pattern: Pattern) -> Matrix:
        feature, channel, *tap = pattern.coords
        shifts = [each * gap for each, gap in zip(tap, gaps, strict=True)]
        start = (feature // in_group * channels + channel) * line
        start += indices.linearize(shifts, extents, pattern.nse)
        return pattern.compressed(feature, start, (features, starts), pattern.in_order([0]))

    def build() -> Array:
        stored, itemsize = filter.summands(), work_dtype.itemsize
        key = "sliding", stored.pattern.axes, batch, tuple(extents), gaps, in_group
        matrix = stored.pattern.entries.once(key, lambda: as_matrix(stored.pattern))
        sparse = Argument.sparse(matrix, stored.arranged(matrix, work_dtype))
        lines = _padded(image.dense().astype(work_dtype), extents, params).swapaxes(0, 1)
        stretches = Argument(Operand((starts, line), work_dtype, values="overlapping"), (lines,))
        work = (stored.pattern.likely + 2 * features) * (
            1 + line / planner().machine.lanes(itemsize)
        )
        result = record.reduce(
            "ij,jn->in", [sparse, stretches], (features, line), work,
            options=LoopOptions(tiles.tile_width(planner().machine, line, itemsize)),
            reason="the filter is so sparse that sliding it beats copying the image's patches",
        )  # fmt: skip
        whole = result.reshape(features, batch, *extents).swapaxes(0, 1)
        return lax.slice(whole, [0] * len(shape), shape).astype(dtype)

    return Lazy(shape, dtype, [image, filter], build=build)


def _padded(image: Array, extents: list[int], params: Mapping[str, Any]) -> Array:
    """Pad the image to `extents`, and add a spare channel for the last one's margins to read."""
    edges = [(0, 0, 0), (0, 1, 0)]
    for size, extent, (low, _), step in zip(
        image.shape[2:], extents, params["padding"], params["lhs_dilation"], strict=True
    ):
        edges.append((low, extent - low - (size - 1) * step - 1, step - 1))
    return lax.pad(image, np.zeros((), image.dtype), edges)
