"""Rough costs, in cycles, of work on two sparse operands and of fused terms.

The planner uses these costs to choose how to multiply, and how many threads a kernel gets.
"""

from __future__ import annotations

from typing import Any


def merging(entries: int) -> int:
    """Return the cost of merging the rows of two patterns that have `entries` in total."""
    return 8 * entries


def inner_products(count: int) -> int:
    """Return the cost of `count` inner products of short sparse rows."""
    return 20 * count


def row_by_row(left_entries: int, right_entries: int, inner: int) -> float:
    """Return the cost of one pass over the terms of a product of two sparse matrices."""
    return 4 * left_entries * (2 + right_entries / inner)


def clearing(elements: int) -> float:
    return elements / 4


def into_dense(terms: float, left_entries: int, elements: int) -> float:
    """Return the cost of a product of two sparse matrices that has a dense result."""
    return 3 * terms + 6 * left_entries + clearing(elements)


def making_dense(elements: int, entries: int) -> float:
    return elements / 2 + 4 * entries


def by_inner_products(steps: Any, entries: Any) -> Any:
    """Return the cost of sorting `entries` and then taking `steps` steps of merges.

    The unit is not a cycle, but one term of a row-by-row product.
    """
    return 4 * steps + 50.0 * entries


def fused_term(entries: int, vectors: float, operations: int, functions: int) -> float:
    """Return the cost of a term that takes `vectors` SIMD vectors for each entry.

    `functions` counts the expensive operations, such as `exp`.
    """
    return entries * (4 + vectors * (operations + 15 * functions + 1))


def contraction(terms: float, entries: float, sparse_operands: int, is_new: bool = False) -> float:
    """Return the cost of one step of a regrouped product, whose result has `entries`.

    `is_new` says that the result needs a new pattern.
    """
    return terms * (0.4, 1, 8)[sparse_operands] + entries * (16 if is_new else 1)
