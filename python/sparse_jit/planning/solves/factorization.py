"""What the library can say of a sparse square, whichever order it factors that in."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax.numpy as jnp

from ...backend import index_ops, solves, targets
from ...errors import ArgumentError
from ..patterns import Axes, Matrix, Pattern, Stored
from ..products.product import Product
from ..recognition.operations import by_vectors
from ..state import Array, indices, planner, remarks
from ..values import Factors, Lazy, Sparse, Value, broadcast, broadcasts, like
from ..values.diagonals import diagonal_of, is_diagonal
from .inverse import Inverse


def is_factorable(matrix: Value) -> bool:
    is_square = matrix.shape[-1] == matrix.shape[-2] and matrix.dtype.name[:5] in ("float", "compl")
    return is_square and matrix.dtype.itemsize >= 4 and matrix.is_sparse and matrix.has_zero_fill


def _check_target() -> None:
    if targets.current().is_portable:
        raise ArgumentError(
            f"{planner().site.call} is a direct solve, which has no portable form. It runs on the "
            "CPU, and cannot be exported. Solve by iteration, as in "
            "jax.scipy.sparse.linalg.gmres(lambda v: A @ v, b)."
        )


def _in_rows(pattern: Pattern, *, is_hermitian: bool) -> Matrix:
    """The entries that are factored, of a canonical pattern."""
    rank = len(pattern.shape)

    def derive() -> Matrix:
        kept = (
            pattern.selected(jnp.greater_equal(*pattern.coords[-2:])) if is_hermitian else pattern
        )
        return kept.matrix(range(rank - 1), [rank - 1])

    return pattern.entries.once(("factored", is_hermitian, pattern.axes), derive)


@dataclasses.dataclass(frozen=True)
class Factorization:
    matrix: Value  # or a batch of them
    is_hermitian: bool  # and positive definite. Only its lower triangle counts.

    def _squares(self) -> solves.Squares:
        _check_target()
        stored, is_hermitian = self.matrix.stored().canonical(), self.is_hermitian
        matrix = _in_rows(stored.pattern, is_hermitian=is_hermitian)
        kind = "Cholesky" if is_hermitian else "LU"
        text = f"{planner().site} uses a sparse {kind} factorisation."
        values = remarks.note(stored.arranged(matrix, self.matrix.dtype), text)
        return solves.Squares((*matrix.csr, values), self.matrix.shape[-1], is_hermitian)

    def slogdet(self) -> tuple[Array, Array]:
        key = "determinant", self, planner().scope
        found = planner().memo.once(key, lambda: solves.determinant(self._squares()))
        pairs = found.reshape(*self.matrix.shape[:-2], 2)
        if self.is_hermitian:  # where Cholesky fails, the determinant need not be zero
            pairs = jnp.where(pairs[..., :1] == 0, jnp.nan, pairs)
        return pairs[..., 0], pairs[..., 1].real

    def inverse(self) -> Inverse:
        def sample(pattern: Pattern) -> Array | None:
            if self.matrix.ndim > 2:
                return None
            wanted = pattern.matrix([0], [1])
            return wanted.restored(solves.inverse_at(self._squares(), *wanted.csr), pattern.scope)

        make = functools.partial(Inverse, self.matrix, self.solved, sample)
        inverse: Inverse = planner().memo.once(("inverse", self, planner().scope), make)
        return inverse

    def solved(self, right: Value, axes: Axes, transposed: bool) -> Value:
        """`axes` are those of the batch of matrices, and then that of their rows."""
        inverse, (*batch, row), own = self.inverse(), axes, tuple(range(right.ndim))
        ends = (right.ndim, row) if transposed else (row, right.ndim)
        summed = tuple(indices.replaced(own, row, right.ndim))
        product = Factors(inverse, (*batch, *ends), right, summed, own)

        def solve(vectors: Array) -> Array:
            if self.is_hermitian and transposed:  # its transpose is its conjugate
                return solves.solve(self._squares(), vectors.conj(), is_transposed=False).conj()
            return solves.solve(self._squares(), vectors, is_transposed=transposed)

        def build() -> Array:
            return by_vectors(right.dense(), axes, solve)

        def sample(pattern: Pattern) -> Array | None:
            """A sparse square on the right, as in the derivatives of a log-determinant."""
            size, others = self.matrix.shape[-1], indices.others(right.ndim, axes)
            columns = [axis for axis in others if right.shape[axis] > 1]
            is_square = (
                len(columns) == 1 and not batch and right.size == self.matrix.size == size**2
            )
            if not (is_square and right.has_zero_fill):
                return None
            order = [row, *columns]
            places = indices.find(order, range(right.ndim))
            square, at = broadcast(right, places, (size, size)), pattern.project(order)
            turned = broadcasts.transpose(inverse, (1, 0)) if transposed else inverse
            if is_diagonal(square):
                return turned.at(at) * indices.take(diagonal_of(square).dense(), at.coords[1])
            return _traced_product(turned, square, at) if pattern.likely <= size else None

        return like(
            right, [self.matrix, right], build=build, sample=sample, factors=lambda: product
        )


def _traced_product(inverse: Value, square: Value, pattern: Pattern) -> Array:
    """`inverse @ square` at a few entries, from only those elements of the inverse that count."""
    product = Product(square, (2, 1), inverse, (0, 2), (0, 1), square.dtype)
    return product.elementwise(Sparse(Stored.ones(pattern, square.dtype))).at(pattern)


def _with_whole_diagonal(pattern: Pattern, *, lower: bool) -> tuple[Matrix, Array]:
    """A strict triangle of a canonical pattern, listed before a diagonal if `lower`, else after.

    Also returned is the pattern's own entry at each place of that diagonal, or -1.
    """
    *batch, size, _ = pattern.shape
    height = math.prod(batch) * size

    def derive() -> tuple[Matrix, Array]:
        rows = indices.masked(pattern.key(range(len(batch) + 1)), pattern.valid, height)
        (row, column), every = pattern.coords[-2:], indices.count_up(height)
        strict = jnp.where(row > column if lower else row < column, rows, height), column
        pairs = zip(*[strict, (every, every % size)][:: 1 if lower else -1], strict=True)
        listed_rows, listed_columns = map(jnp.concatenate, pairs)
        positions, coordinates, order = index_ops.compress(listed_rows, listed_columns, height)
        matrix = Matrix((height, size), positions, coordinates, order)
        places = jnp.where(row == column, rows, height)
        return matrix, indices.place(indices.count_up(pattern.nse), places, height, -1)

    return pattern.entries.once(("triangle", lower, pattern.axes), derive)


def substituted(triangle: Value, right: Value, axes: Axes, *, lower: bool, unit: bool) -> Value:
    """The solution with the lower or the upper triangle of a matrix."""
    size, dtype = triangle.shape[-1], triangle.dtype

    def build() -> Array:
        _check_target()
        stored = triangle.stored().canonical()
        matrix, on_diagonal = _with_whole_diagonal(stored.pattern, lower=lower)

        def arranged(values: Array) -> Array:
            diagonal = jnp.ones(on_diagonal.size, dtype)
            if not unit:
                diagonal = indices.take_or(values, on_diagonal, jnp.zeros_like(diagonal))
            return matrix.arranged(jnp.concatenate([values, diagonal][:: 1 if lower else -1]))

        squares = solves.Squares((*matrix.csr, stored.converted((matrix, unit), arranged)), size)
        solve = functools.partial(solves.substitute, squares, is_lower=lower)
        return by_vectors(right.dense(), axes, solve)

    return Lazy(right.shape, dtype, [triangle, right], build=build)
