"""Products of values that have a vector for each entry: matmuls with an axis of entries."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...backend import targets
from ..patterns import Axes, Pattern
from ..state import Array, counts, indices
from ..values import Dense, vectors
from . import thin_products
from .product import Labels, Product

ENTRY = sys.maxsize  # the label of an axis that runs over a pattern's entries


def vectors_at(product: Product, pattern: Pattern, vector_axes: Axes) -> Array:
    """Return the product's vector at each entry of `pattern`.

    An operand that has some of the pattern's axes contributes a vector for each entry.
    """
    across = [n for n in indices.others(len(product.labels), vector_axes) if product.shape[n] > 1]
    places = {product.labels[n]: n for n in across}
    return by_entries(product, pattern, places, (ENTRY, *indices.pick(product.labels, vector_axes)))


def by_entries(
    product: Product, pattern: Pattern, places: Mapping[int, int], result: Labels
) -> Array:
    """Compute an `einsum` in which `ENTRY` replaces the labels that are keys of `places`.

    `places` maps each such label to its axis in the pattern.
    """

    def operand(side: Product) -> tuple[Array, Labels]:
        value, labels = side.left, side.left_labels
        vector_axes = tuple(n for n, label in enumerate(labels) if label not in places)
        if len(vector_axes) == len(labels):
            return value.dense().astype(product.work_dtype), labels
        array = vectors.at(value, pattern.project([places.get(n) for n in labels]), vector_axes)
        array = array if ENTRY in result else vectors.without_padding(array, pattern)
        return array.astype(product.work_dtype), (ENTRY, *indices.pick(labels, vector_axes))

    return multiplied(
        *operand(product), *operand(product.swapped()), result, product.precision
    ).astype(product.dtype)


def multiplied(
    left: Array,
    left_labels: Labels,
    right: Array,
    right_labels: Labels,
    result: Labels,
    precision: Any,
) -> Array:
    """Return the `einsum` of two labelled arrays of one dtype, with the labels `result`."""
    if ENTRY in result and ENTRY not in left_labels + right_labels:  # All entries get one result.
        return multiplied(left, left_labels, right, right_labels, result[1:], precision)[None]
    is_counted = any(map(counts.has_counted_axis, (left, right)))
    shared = [label for label in left_labels if label in right_labels and label in result]
    has_batch = any(left.shape[left_labels.index(label)] != 1 for label in shared)
    # XLA's matmul is slow with a batch of entries, and puts any other batch before the entries.
    if ENTRY in shared or (ENTRY in result and is_counted and has_batch):
        every = tuple(dict.fromkeys(result + left_labels + right_labels))
        terms = _aligned(left, left_labels, every) * _aligned(right, right_labels, every)
        return terms.sum(range(len(result), len(every)), left.dtype)
    is_matmul = (
        set(left_labels).symmetric_difference(right_labels)
        <= set(result)
        <= {*left_labels, *right_labels}
    )
    if is_matmul and is_counted and ENTRY in result:
        sides = (
            (left, left_labels, right, right_labels)
            if ENTRY in left_labels
            else (right, right_labels, left, left_labels)
        )
        return _entries_first(*sides, result, precision)
    if is_matmul and not is_counted:
        product = Product(
            Dense(left),
            left_labels,
            Dense(right),
            right_labels,
            result,
            left.dtype,
            precision=precision,
        )
        if (
            found := thin_products.by_kernel(product if ENTRY in left_labels else product.swapped())
        ) is not None:
            return found
    numbers = {label: n for n, label in enumerate(dict.fromkeys(left_labels + right_labels))}
    first, second, kept = (
        [numbers[label] for label in each] for each in (left_labels, right_labels, result)
    )
    sums = jnp.einsum(left, first, right, second, kept, precision=precision)
    # A GPU would start the sums from a number that is added to them, such as a mask of -1e9, and so
    # round each term away. Passes that compute the same scores again would then disagree.
    return lax.optimization_barrier(sums) if targets.current().is_portable else sums


def _entries_first(
    left: Array,
    left_labels: Labels,
    right: Array,
    right_labels: Labels,
    result: Labels,
    precision: Any,
) -> Array:
    """Compute a matmul whose counted axis stays first, as it must.

    Any batch axis has length one.
    """
    summed = [label for label in left_labels if label in right_labels]
    axes = (
        [left_labels.index(label) for label in summed],
        [right_labels.index(label) for label in summed],
    )
    product = lax.dot_general(left, right, (axes, ((), ())), precision)
    return _aligned(
        product, tuple(x for x in left_labels + right_labels if x not in summed), result
    )


def _aligned(array: Array, labels: Labels, every: Labels) -> Array:
    array = array.transpose(sorted(range(len(labels)), key=lambda n: every.index(labels[n])))
    return lax.expand_dims(array, [n for n, label in enumerate(every) if label not in labels])
