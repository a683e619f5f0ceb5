"""What the library can compute from a sparse square matrix, in whatever order it factors it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp

from ...backend import index_ops, solves, targets
from ...errors import ArgumentError
from ...runtime.solves import pardiso
from ..costs import thresholds
from ..linalg.primitives import by_vectors
from ..patterns import Axes, Matrix, Pattern, Stored
from ..products.product import Product
from ..state import Array, checks, indices, planner, remarks
from ..values import Factors, Lazy, Sparse, Support, Value, broadcast, broadcasts, like, zeros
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
    """Return the entries of a canonical pattern that are factored, as compressed rows."""
    rank = len(pattern.shape)

    def derive() -> Matrix:
        kept = (
            pattern.selected(jnp.greater_equal(*pattern.coords[-2:])) if is_hermitian else pattern
        )
        return kept.matrix(range(rank - 1), [rank - 1])

    return pattern.entries.once(("factored", is_hermitian, pattern.axes), derive)


def _factor_pattern(given: Pattern, bound: int) -> tuple[Matrix, Pattern]:
    """Return the pattern of the Cholesky factor of a canonical pattern, in two forms.

    The first has the factor's columns as compressed rows. The second is not transposed.
    """
    lower, (*batch, size, _) = _in_rows(given, is_hermitian=True), given.shape
    lengths = solves.count_factor(lower.csr, size)
    _, total = index_ops.offsets(lengths, 0)
    likely = thresholds.FILL_OF_A_FACTOR * given.likely
    capacity, check = checks.reserve(lambda _: total, bound, likely, is_cached=given.cached)
    positions, _ = index_ops.offsets(lengths + check, capacity)
    rows = solves.list_factor(lower.csr, size, positions, capacity)
    listed = Matrix(lower.shape, positions, rows, is_cleared=True)
    pattern, (*leading, row, column) = (
        Pattern.of_matrix(listed, cached=given.cached),
        range(len(given.axes)),
    )
    if batch:
        coords = [*indices.delinearize(pattern.coords[0], (*batch, size)), pattern.coords[1]]
        pattern = pattern.renamed(coords, given.shape, unique=True, ordered=True)
    return listed, pattern.project([*leading, column, row])


def widest_levels(matrix: Value) -> Array:
    pattern = matrix.stored().canonical().pattern

    def derive() -> Array:
        rows = _in_rows(pattern, is_hermitian=False)
        return solves.widest_levels(rows.csr, matrix.shape[-1]).reshape(matrix.shape[:-2])

    return pattern.entries.once(("widest level", pattern.axes), derive)


@dataclasses.dataclass(frozen=True)
class Factorization:
    matrix: Value  # one matrix or a batch
    # Hermitian also means positive definite here, and only the lower triangle is read.
    is_hermitian: bool

    @functools.cached_property
    def _by_pardiso(self) -> bool:
        """Tell whether solves use PARDISO. Nothing else can, since PARDISO hides its factors."""
        each = self.matrix.sparsity.likely / math.prod(self.matrix.shape[:-2])
        return pardiso.is_chosen(pays=each >= thresholds.LEAST_BY_PARDISO)

    def _squares(self, *, by_pardiso: bool = False) -> solves.Squares:
        _check_target()
        stored, is_hermitian = self.matrix.stored().canonical(), self.is_hermitian
        matrix = _in_rows(stored.pattern, is_hermitian=is_hermitian)
        kind = "Cholesky" if is_hermitian else "LU"
        library = "PARDISO" if by_pardiso else "Eigen"
        text = f"{planner().site} uses a sparse {kind} factorisation, from {library}."
        values = remarks.note(stored.arranged(matrix, self.matrix.dtype), text)
        return solves.Squares((*matrix.csr, values), self.matrix.shape[-1], is_hermitian)

    def slogdet(self) -> tuple[Array, Array]:
        key = "determinant", self, planner().scope
        found = planner().memo.once(key, lambda: solves.determinant(self._squares()))
        pairs = found.reshape(*self.matrix.shape[:-2], 2)
        if self.is_hermitian:  # Where Cholesky fails, the determinant need not be zero.
            pairs = jnp.where(pairs[..., :1] == 0, jnp.nan, pairs)
        return pairs[..., 0], pairs[..., 1].real

    def in_given_order(self, build: Callable[[], Array]) -> Value:
        """Return the Cholesky factor without reordering, as the dense program `build` gives it."""
        matrix, size = self.matrix, self.matrix.shape[-1]
        bound = min(matrix.size // size * (size + 1) // 2, index_ops.MOST_ENTRIES)

        def entries() -> Stored:
            given = matrix.stored().canonical().pattern
            listed, pattern = given.entries.once(
                ("factor", given.axes), lambda: _factor_pattern(given, bound)
            )
            return Stored.here(pattern, solves.factor_at(self._squares(), *listed.csr))

        likely = min(thresholds.FILL_OF_A_FACTOR * max(matrix.sparsity.likely, 1), bound)
        support = Support(zeros(matrix.shape, matrix.dtype), bound, likely, False, matrix.sources)
        return like(matrix, [matrix], build=build, entries=entries, support=support)

    def inverse(self) -> Inverse:
        def sample(pattern: Pattern) -> Array:
            *rows, column = range(self.matrix.ndim)
            wanted = pattern.matrix(rows, [column])
            return wanted.restored(solves.inverse_at(self._squares(), *wanted.csr), pattern.scope)

        make = functools.partial(Inverse, self.matrix, self.solved, sample)
        inverse: Inverse = planner().memo.once(("inverse", self, planner().scope), make)
        return inverse

    def solved(self, right: Value, axes: Axes, transposed: bool) -> Value:
        """Return the solution. `axes` are those of `right` for the batch, and then for the rows."""
        inverse, (*batch, row), labels = self.inverse(), axes, tuple(range(right.ndim))
        ends = (right.ndim, row) if transposed else (row, right.ndim)
        summed = tuple(indices.replaced(labels, row, right.ndim))
        product = Factors(inverse, (*batch, *ends), right, summed, labels)

        def solve(vectors: Array) -> Array:
            _check_target()
            squares = self._squares(by_pardiso=self._by_pardiso)
            return solves.solve(
                squares, vectors, is_transposed=transposed, by_pardiso=self._by_pardiso
            )

        def build() -> Array:
            return by_vectors(right.dense(), axes, solve)

        def sample(pattern: Pattern) -> Array | None:
            """Sample the solution if `right` is a sparse square, as in derivatives of `slogdet`."""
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
            oriented = broadcasts.transpose(inverse, (1, 0)) if transposed else inverse
            if is_diagonal(square):
                return oriented.at(at) * indices.take(diagonal_of(square).dense(), at.coords[1])
            return _traced_product(oriented, square, at) if pattern.likely <= size else None

        return like(
            right, [self.matrix, right], build=build, sample=sample, factors=lambda: product
        )


def _traced_product(inverse: Value, square: Value, pattern: Pattern) -> Array:
    """Sample `inverse @ square` at a few entries, reading only the needed part of `inverse`."""
    product = Product(square, (2, 1), inverse, (0, 2), (0, 1), square.dtype)
    return product.elementwise(Sparse(Stored.ones(pattern, square.dtype))).at(pattern)


def _with_whole_diagonal(pattern: Pattern, *, lower: bool) -> tuple[Matrix, Array]:
    """List a strict triangle of a canonical pattern with a full diagonal, as compressed rows.

    The diagonal comes last if `lower`, and otherwise first. The second result gives the pattern's
    entry at each place of the diagonal, or -1.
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
    """Solve with the lower or the upper triangle of a matrix."""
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
