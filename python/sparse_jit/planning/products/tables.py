"""Products with a dense table that has far more rows than the sparse factor has entries.

Such a table is read only where the sparse factor points, and its gradient has only those rows.
"""

from __future__ import annotations

from collections.abc import Callable

from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from ..kernels.rows import weighted_sums, with_entries_as_columns
from ..patterns import Matrix, Pattern
from ..state import Array, indices
from ..values import Support, Value, vectors, zeros
from ..values.broadcasts import untransposed
from .product import Labels, Product, axes_of


def touches_few_rows(picks: int, rows: int, length: int) -> bool:
    # If a row is one number, a sweep is so quick that more rows must be skipped to beat it.
    is_long = length >= thresholds.LEAST_VECTOR
    least = thresholds.SAMPLE_ENOUGH if is_long else thresholds.SPARSE_ENOUGH
    return rows * length >= thresholds.LEAST_TABLE and least * picks <= rows


def _touches_few(product: Product, lines: Labels) -> bool:
    """Tell whether the left factor, which is sparse, has entries at few indices of `lines`."""
    sizes = product.left.sparsity.bound, product.extent(lines), product.extent(product.right_free)
    return product.work_dtype.kind == "f" and touches_few_rows(*sizes)


def by_picked_rows(product: Product) -> Array | None:
    """Return `X @ g(V)` with `g` applied only to the rows that `X` picks, or None.

    `g` may be a cast or a transpose.
    """
    table, rows = product.right, product.batch + product.left_free
    source, labels = untransposed(table, product.right_labels)
    is_lazy = not source.is_built and not source.is_broadcast and not source.is_sparse
    is_transposed = product.extent(product.right_free) > 1 and labels[-1] not in product.right_free
    is_copied = is_lazy or is_transposed or table.dtype != product.work_dtype
    if not is_copied or not _touches_few(product, product.batch + product.summed):
        return None
    stored, dtype = product.left.summands_for(product.dtype), product.work_dtype
    picks = stored.pattern.project(indices.find(product.left_labels, product.right_labels))
    vector_axes = tuple(sorted(axes_of(product.right_labels, product.right_free)))
    picked = vectors.at(table, picks, vector_axes).astype(dtype).reshape(picks.nse, -1)
    lines = stored.pattern.lines(axes_of(product.left_labels, rows))
    result = weighted_sums(with_entries_as_columns(lines), stored.arranged(lines, dtype), picked)
    return product.finished(result, rows + indices.pick(product.right_labels, vector_axes))


def with_few_rows(product: Product, build: Callable[[], Array]) -> Value | None:
    """Return `X.T @ G` as only those rows in which `X.T` has entries, or None if they are many."""
    inner = product.batch + product.summed
    is_suited = product.right.fits and 1 < product.extent(inner) <= MOST_ENTRIES
    if not is_suited or not _touches_few(product, product.batch + product.left_free):
        return None

    def places() -> Pattern:
        """Return the pattern of the result's rows, with a duplicate for each contributing entry."""
        pattern = product.left.summands_for(product.dtype).pattern
        return pattern.project(indices.find(product.left_labels, product.labels))

    def compute(_: Pattern) -> Array:
        stored, sums = product.left.summands_for(product.dtype), places().canonical().duplicates()
        with stored.pattern.deriving():
            picks = sums.arranged(stored.pattern.key(axes_of(product.left_labels, inner)))
        matrix = Matrix((sums.shape[0], product.extent(inner)), sums.positions, picks)
        weights = sums.arranged(stored.values.astype(product.work_dtype))
        table = product.swapped().merged(inner, product.right_free)
        return weighted_sums(matrix, weights, table).astype(product.dtype)

    sparsity, length = product.left.sparsity, product.extent(product.right_free)
    fill = zeros(product.shape, product.dtype)
    support = Support(
        fill, sparsity.bound * length, max(sparsity.likely, 1) * length, False, sparsity.sources
    )
    return vectors.Rows(
        [product.left, product.right], axes_of(product.labels, product.right_free), support,
        lambda: places().canonical().pattern, compute, build=build, factors=lambda: product,
    )  # fmt: skip
