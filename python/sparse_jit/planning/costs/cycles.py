"""Rough costs in cycles of the work on two sparse operands, and of fused terms.

They decide among ways to multiply, and how many threads a kernel gets.
"""

from __future__ import annotations

from typing import Any


def merging(entries: int) -> int:
    """Of the rows of two patterns that have so many between them."""
    return 8 * entries


def inner_products(count: int) -> int:
    """Of short sparse rows."""
    return 20 * count


def row_by_row(left_entries: int, right_entries: int, inner: int) -> float:
    """One pass over the terms of a product of two matrices."""
    return 4 * left_entries * (2 + right_entries / inner)


def clearing(elements: int) -> float:
    return elements / 4


def into_dense(terms: float, left_entries: int, elements: int) -> float:
    """A product of two sparse matrices, with a dense result."""
    return 3 * terms + 6 * left_entries + clearing(elements)


def making_dense(elements: int, entries: int) -> float:
    return elements / 2 + 4 * entries


def by_inner_products(steps: Any, entries: Any) -> Any:
    """In terms of a row-by-row product: so many `steps` of merges, after sorting the `entries`."""
    return 4 * steps + 50.0 * entries


def fused_term(entries: int, vectors: float, operations: int, functions: int) -> float:
    """With so many `vectors` for each entry. The `functions` are the likes of `exp`."""
    return entries * (4 + vectors * (operations + 15 * functions + 1))


def contraction(terms: float, entries: float, sparse_operands: int, is_new: bool = False) -> float:
    """One step of a regrouped product, whose result has `entries`, perhaps in a new pattern."""
    return terms * (0.4, 1, 8)[sparse_operands] + entries * (16 if is_new else 1)
