"""Convolution, as the product of the filter with the input's patches."""

from __future__ import annotations

import math

import jax.numpy as jnp

from ..costs import thresholds
from ..patterns import Axes, Pattern
from ..products import contraction, sliding
from ..products.neighbours import Convolution
from ..products.product import axes_of
from ..state import Array, Shape, indices
from ..values import Constant, Factors, Value, broadcast, broadcasts, rearrange, vectors
from .table import Family, Step, rule


def _patches(image: Value, step: Step, taps: Shape, sizes: Shape) -> Value:
    """Cut `[batch, channel, *space]` into patches `[*taps, batch, channel, *sizes]`.

    A filter's gradient has few results and many taps. The patches are then cut by results.
    """
    params, rank = step.params, len(taps)
    strides, dilations = params["window_strides"], params["rhs_dilation"]
    is_by_results = math.prod(taps) > max(math.prod(sizes), thresholds.SHORT_AXIS)
    if is_by_results:
        taps, sizes, strides, dilations = sizes, taps, dilations, strides
    edges = [
        (*params["padding"][n], dilation - 1) for n, dilation in enumerate(params["lhs_dilation"])
    ]
    image = rearrange.pad(image, Constant(0, (), image.dtype), [(0, 0, 0)] * 2 + edges)
    for n in reversed(range(rank)):
        axis, stride = image.ndim - rank + n, strides[n]
        starts = (tap * dilations[n] for tap in range(taps[n]))
        shifted = [rearrange.slice_along(image, axis, start, sizes[n], stride) for start in starts]
        image = rearrange.concatenate([rearrange.reshape(x, (1, *x.shape)) for x in shifted], 0)
    order = *range(rank + 2, image.ndim), rank, rank + 1, *range(rank)
    return broadcasts.transpose(image, order) if is_by_results else image


@rule(Family.PRODUCTS, "conv_general_dilated")
def _convolution(step: Step, image: Value, filter: Value) -> Value | None:
    image_axes, filter_axes, result_axes = step.params["dimension_numbers"]
    whole = Convolution(
        broadcasts.transpose(image, image_axes), broadcasts.transpose(filter, filter_axes),
        step.params, indices.pick(step.aval.shape, result_axes), step.aval.dtype,
    )  # fmt: skip
    has_vectors = jnp.issubdtype(whole.dtype, jnp.floating) and whole.filter.ndim > 2
    is_local = step.params["batch_group_count"] == 1
    is_local &= math.prod(whole.filter.shape[2:]) <= thresholds.MOST_TAPS
    # A bias has filled the gaps of such an image, and its patches would be listed one by one.
    is_filled = image.fits and not image.has_zero_fill and vectors.has_vectors(image)
    if image.is_sparse or filter.is_sparse:
        found = whole.with_few_results() if has_vectors else None
        if found is None and has_vectors and is_local:
            found = whole.with_occupied_sites(
                lambda: step.builder([image, filter])().transpose(result_axes)
            )
        if found is not None:
            return broadcast(found, result_axes, step.aval.shape)
        if filter.is_sparse or not is_filled:
            return _as_product(step, image, filter)

    def vectors_at(pattern: Pattern, vector_axes: Axes) -> Array | None:
        is_few = thresholds.SAMPLE_ENOUGH * pattern.likely * whole.shape[1] <= step.aval.size
        if not (has_vectors and is_local and is_few and vector_axes == (result_axes[1],)):
            return None
        return whole.at_sites(pattern.project(result_axes))

    def sample(pattern: Pattern) -> Array | None:
        """Sample the result at a few entries, as for the gradient of a sparse filter."""
        is_few = thresholds.FILTER_SPARSITY * pattern.likely <= step.aval.size
        return _as_product(step, image, filter).at(pattern) if is_few else None

    return step.lazy([image, filter], sample=sample, vectors=vectors_at)


def _as_product(step: Step, image: Value, filter: Value) -> Value:
    image_axes, filter_axes, result_axes = step.params["dimension_numbers"]
    image = broadcasts.transpose(image, image_axes)
    filter = broadcasts.transpose(filter, filter_axes)
    shape = tuple(step.aval.shape[axis] for axis in result_axes)
    if result := sliding.convolved(image, filter, step.params, shape, step.aval.dtype):
        return broadcast(result, result_axes, step.aval.shape)
    (batch, features, *sizes), (_, channels, *taps) = shape, filter.shape
    by_batch, by_feature = step.params["batch_group_count"], step.params["feature_group_count"]

    # JAX allows one kind of group at a time, so one label serves both kinds.
    rank = len(taps)
    group, example, feature, channel, unit = range(5)
    tap_labels, space = tuple(range(5, 5 + rank)), tuple(range(5 + rank, 5 + 2 * rank))
    patches = _patches(image, step, tuple(taps), tuple(sizes))
    patches = rearrange.reshape(patches, (*taps, by_batch, batch, by_feature, channels, *sizes))
    grouped = (group, example, unit) if by_batch > 1 else (unit, example, group)
    groups = by_batch * by_feature
    filter = rearrange.reshape(filter, (groups, features // groups, channels, *taps))
    patch_labels, labels = (
        (*tap_labels, *grouped, channel, *space),
        (example, group, feature, *space),
    )
    # With the channels last, the kernel transposes its tiles itself, as it does for `x @ W`.
    result_labels = (example, *space, group, feature) if result_axes[1] == rank + 1 else labels
    if image_axes[1] == rank + 1 and math.prod(taps) == groups == 1:
        order = (example, *space, unit, group, *tap_labels, channel)
        patches, patch_labels = broadcasts.transpose(patches, axes_of(patch_labels, order)), order
    factors = Factors(
        filter, (group, feature, channel, *tap_labels), patches, patch_labels, result_labels
    )
    result = contraction.contract(factors, step.aval.dtype)
    result = rearrange.reshape(broadcasts.transpose(result, axes_of(result_labels, labels)), shape)
    return contraction.as_product(broadcast(result, result_axes, step.aval.shape))
