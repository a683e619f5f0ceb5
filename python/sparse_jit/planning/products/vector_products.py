"""Products of values that have a vector for each entry: matmuls with an axis of entries."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..patterns import Axes, Pattern
from ..state import Array, counts, indices
from ..values import Dense, vectors
from . import thin_products
from .product import Labels, Product

ENTRY = sys.maxsize  # the label of an axis that runs over a pattern's entries


def vectors_at(product: Product, pattern: Pattern, vector_axes: Axes) -> Array:
    """An operand that has some of the pattern's axes gives a vector for each entry."""
    across = [n for n in indices.others(len(product.labels), vector_axes) if product.shape[n] > 1]
    places = {product.labels[n]: n for n in across}
    return by_entries(product, pattern, places, (ENTRY, *indices.pick(product.labels, vector_axes)))


def by_entries(
    product: Product, pattern: Pattern, places: Mapping[int, int], result: Labels
) -> Array:
    """As an `einsum` in which `ENTRY` replaces the labels that have `places` in the pattern."""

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
    left: Array, own: Labels, right: Array, other: Labels, result: Labels, precision: Any
) -> Array:
    """Of arrays of one dtype, with those labels."""
    if ENTRY in result and ENTRY not in own + other:  # it is the same for every entry
        return multiplied(left, own, right, other, result[1:], precision)[None]
    is_counted = any(map(counts.has_counted_axis, (left, right)))
    shared = [label for label in own if label in other and label in result]
    has_batch = any(left.shape[own.index(label)] != 1 for label in shared)
    # XLA's matmul is slow with a batch of entries, and puts any other batch before the entries.
    if ENTRY in shared or (ENTRY in result and is_counted and has_batch):
        every = tuple(dict.fromkeys(result + own + other))
        terms = _aligned(left, own, every) * _aligned(right, other, every)
        return terms.sum(range(len(result), len(every)), left.dtype)
    is_matmul = set(own).symmetric_difference(other) <= set(result) <= {*own, *other}
    if is_matmul and is_counted and ENTRY in result:
        sides = (left, own, right, other) if ENTRY in own else (right, other, left, own)
        return _entries_first(*sides, result, precision)
    if is_matmul and not is_counted:
        product = Product(
            Dense(left), own, Dense(right), other, result, left.dtype, precision=precision
        )
        if (
            found := thin_products.by_kernel(product if ENTRY in own else product.swapped())
        ) is not None:
            return found
    numbers = {label: n for n, label in enumerate(dict.fromkeys(own + other))}
    first, second, kept = ([numbers[label] for label in each] for each in (own, other, result))
    return jnp.einsum(left, first, right, second, kept, precision=precision)


def _entries_first(
    left: Array, own: Labels, right: Array, other: Labels, result: Labels, precision: Any
) -> Array:
    """A matmul whose counted axis stays first, as it must. Any batch axis has length one."""
    summed = [label for label in own if label in other]
    axes = [own.index(label) for label in summed], [other.index(label) for label in summed]
    product = lax.dot_general(left, right, (axes, ((), ())), precision)
    return _aligned(product, tuple(x for x in own + other if x not in summed), result)


def _aligned(array: Array, labels: Labels, every: Labels) -> Array:
    array = array.transpose(sorted(range(len(labels)), key=lambda n: every.index(labels[n])))
    return lax.expand_dims(array, [n for n, label in enumerate(every) if label not in labels])
