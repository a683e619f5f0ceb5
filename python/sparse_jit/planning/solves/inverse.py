"""The inverse of a sparse matrix as an operator: a product with it is a solve."""

from __future__ import annotations

from collections.abc import Callable

from jax import lax

from ..costs import thresholds
from ..patterns import Axes, Pattern
from ..products.contraction import as_product
from ..products.product import Product, axes_of
from ..state import Array, indices
from ..state.rewriting import rewrite
from ..values import Lazy, Value, broadcast, maps
from ..values.broadcasts import Iota, untransposed

# A solver takes a right-hand side, its axes for the batch and the rows, and whether to transpose.
Solver = Callable[[Value, Axes, bool], Value]


class Inverse(Lazy):
    def __init__(
        self, matrix: Value, solve: Solver, sample: Callable[[Pattern], Array | None]
    ) -> None:
        shape = matrix.shape

        def build() -> Array:
            *batch, row, column = range(len(shape))
            rows, columns = (Iota(shape, indices.index_dtype(shape[-1]), n) for n in (row, column))
            eye = maps.convert(maps.binary(lax.eq, rows, columns), matrix.dtype)
            return solve(eye, (*batch, row), False).dense()

        super().__init__(shape, matrix.dtype, [matrix], build=build, sample=sample)
        self.solve, self.work_per_column = solve, thresholds.SOLVE_COST * matrix.sparsity.likely


@rewrite(
    "solve", Product, "inv(A) @ b -> solve(A, b)",
    legal="Always, for a matrix that is factored sparsely. The rounding changes.",
    pays="Always: the inverse is dense, and its factors are sparse.",
)  # fmt: skip
def _solve(product: Product) -> Value | None:
    inverse, labels = untransposed(product.left, product.left_labels)
    if not isinstance(inverse, Inverse) or not product.has_one_dtype:
        return None
    *batch, row, column = labels
    if product.right.has_zero_fill and {row, column} <= set(product.right_labels):
        # This product needs the inverse only at the other operand's entries.
        return as_product(product.elementwise())
    is_transposed = product.summed == (row,)
    kept, summed = (column, row) if is_transposed else (row, column)
    if product.summed != (summed,) or kept in product.right_labels:
        return None
    right_labels = [kept if label == summed else label for label in product.right_labels]
    right = broadcast(product.right, axes_of(product.labels, right_labels), product.shape)
    return inverse.solve(right, axes_of(product.labels, [*batch, kept]), is_transposed)
