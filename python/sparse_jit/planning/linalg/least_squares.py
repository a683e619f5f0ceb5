"""The pseudo-inverse of a matrix of full rank, times vectors.

For a tall A, least squares and the solution of least norm are two right-hand sides of one system:

    [ weight   A ] [ r ]   [ b ]
    [   A^H    0 ] [ x ] = [ c ]

With a large weight, its pivots come from the diagonal, and it costs what the normal equations do.
It also has their squared condition. With a weight near the least singular value, it has that of A.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from ..costs import thresholds
from ..state import Array
from .primitives import solved
from .routine import Checked, Routine, is_zero, no_change
from .vectors import adjoint_times, length, noise, only_if, power_of_two, saddle, times


def _tall(matrix: Array) -> tuple[Array, Array]:
    """Return the matrix, transposed if wide and scaled to no entry above two, and the divisor."""
    unit = power_of_two(abs(matrix).max())
    return (matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T) / unit, unit


class _Power(NamedTuple):
    """A power iteration, which bounds a largest eigenvalue from both sides."""

    vector: Array
    below: Array
    growth: Array  # the logarithm of the product of all its ratios

    def after(self, image: Array) -> _Power:
        peak = power_of_two(abs(image).max())
        ratio = peak * length(image / peak)
        return _Power(image / ratio, ratio, self.growth + jnp.log(ratio))

    def above(self, steps: Array) -> Array:
        """Return an upper bound, unless the start was improbably orthogonal to the eigenvector."""
        slack = math.log(thresholds.UNLIKELY * math.sqrt(len(self.vector)))
        return jnp.exp((self.growth + slack) / steps)


class _Weighing(NamedTuple):
    """The state of the loop that chooses the weight and tests the rank."""

    weight: Array
    steps: Array  # the steps taken at this weight
    of_gram: _Power
    of_inverse: _Power
    is_settled: Array
    has_full_rank: Array


def _weight(matrix: Array, cutoff: Array, *, is_by_qr: bool, **_: Any) -> list[Array]:
    """Return a good weight, or NaN if some singular value is under `cutoff` times the largest."""
    tall, unit = _tall(matrix)
    (rows, columns), sizes = tall.shape, abs(tall)
    bound, one = sizes.sum(0).max() * sizes.sum(1).max(), jnp.ones_like(unit)
    start = noise(columns, tall.dtype)
    fresh = _Power(start / length(start), one, 0 * one)
    # Factors are always in double precision, which cannot tell a smaller singular value from zero.
    least = math.ulp(1)

    def step(state: _Weighing) -> _Weighing:
        system, steps = saddle(tall, state.weight, None), state.steps + 1
        image = solved(system, jnp.pad(state.of_inverse.vector, (rows, 0)))[rows:] / state.weight
        of_inverse = state.of_inverse.after(image)
        of_gram = state.of_gram.after(adjoint_times(tall, times(tall, state.of_gram.vector)))
        smallest = jnp.nan_to_num(lax.rsqrt(of_inverse.below))
        # Rounding adds about epsilon times the weight to the square of each singular value.
        is_blurred = smallest**2 < thresholds.LEAST_BY_DIAGONAL**2 * state.weight
        is_heavy = (
            is_blurred
            & (thresholds.WEIGHT_SLACK * smallest < state.weight)
            & (state.weight > least)
        )
        at_least = jnp.sqrt(of_gram.below) * jnp.sqrt(of_inverse.below)
        at_most = jnp.sqrt(jnp.minimum(bound, of_gram.above(steps))) * jnp.sqrt(
            of_inverse.above(steps)
        )
        has_full_rank = at_least * jnp.maximum(cutoff, least) < 1
        is_known = ~has_full_rank | (at_most * cutoff < 1) | (steps >= thresholds.MOST_POWERS)
        lighter = jnp.maximum(smallest, state.weight * thresholds.LEAST_BY_DIAGONAL**2)
        again = _Weighing(power_of_two(lighter), 0 * steps, fresh, fresh, ~is_heavy, has_full_rank)
        going = _Weighing(state.weight, steps, of_gram, of_inverse, is_known, has_full_rank)
        chosen: _Weighing = jax.tree.map(lambda x, y: jnp.where(is_heavy, x, y), again, going)
        return chosen

    first = _Weighing(one, 0 * one, fresh, fresh, jnp.isnan(unit), jnp.bool(True))
    last = lax.while_loop(lambda state: ~state.is_settled, step, first)
    # The dense QR does not check the rank, so its replacement does not either.
    return [jnp.where(last.has_full_rank | is_by_qr, last.weight, jnp.nan)]


def _solution(
    matrix: Array, cutoff: Array, weight: Array, right: Array, *, fits: bool, is_by_qr: bool,
    is_for_derivative: bool = False, **_: Any,
) -> list[Array | Checked]:  # fmt: skip
    """Solve least squares, falling back on the dense program if the matrix lacks full rank.

    That is an error instead if the dense matrix does not fit, or in a derivative, since ours would
    then differ from the dense program's.
    """
    found, lacks_rank = _of_full_rank(matrix, weight, right), jnp.isnan(weight)
    if is_by_qr:
        return [found]
    if is_for_derivative or not fits:
        return [Checked(found, lacks_rank)]

    def densely(given: tuple[Array, Array]) -> tuple[Array, Array]:
        one = given[1]  # This factor keeps the dense matrix inside the branch.
        return _dense_solution(matrix * one, cutoff, weight, right, is_by_qr=False)[0], one

    return [only_if(lacks_rank, densely, (found, jnp.ones_like(weight)))[0]]


def _of_full_rank(matrix: Array, weight: Array, right: Array) -> Array:
    tall, unit = _tall(matrix)
    (rows, columns), is_wide = tall.shape, tall.shape != matrix.shape
    given = (
        jnp.pad(right.conj(), [(0, 0), (rows, 0)])
        if is_wide
        else jnp.pad(right, [(0, 0), (0, columns)])
    )
    system = saddle(tall, weight, None)
    found = solved(system, given)
    # The library's error is small for each row. Refining once makes it small for each entry.
    above, below = found[:, :rows], found[:, rows:]
    image = jnp.hstack([weight * above + times(tall, below), adjoint_times(tall, above)])
    found += solved(system, given - image)
    return (found[:, :rows].conj() if is_wide else found[:, rows:]) / unit


def _dense_solution(
    matrix: Array, cutoff: Array, weight: Array, right: Array, *, is_by_qr: bool, **_: Any
) -> list[Array]:
    if not is_by_qr:
        u, values, vt = jnp.linalg.svd(matrix, full_matrices=False)
        is_kept = (values > 0) & (values >= cutoff * values[0])
        return [right @ u.conj() * jnp.where(is_kept, 1 / values, 0) @ vt.conj()]
    if matrix.shape[0] >= matrix.shape[1]:
        q, r = jnp.linalg.qr(matrix)
        return [solve_triangular(r, (right @ q.conj()).T).T]
    q, r = jnp.linalg.qr(matrix.T)
    return [times(q.conj(), solve_triangular(r, right.T, trans=1).T)]


def _can_factor(can_factor: bool, *_: Any, **__: Any) -> bool:
    return can_factor


weight_of = Routine(
    "weight", lambda _, cutoff, **__: [jnp.ones_like(cutoff)], _weight, suits=_can_factor
)
solution = Routine(
    "least_squares", _dense_solution, _solution, "a saddle-point system",
    "has a matrix without full rank: a singular value is under rcond times the largest. By default "
    "rcond is the dtype's epsilon times the longer side, so in float32 pass a smaller one. "
    "Otherwise stack a small multiple of the identity below the matrix, and zeros below the "
    "right-hand side.", _can_factor,
)  # fmt: skip


@weight_of.jvp
def _weight_jvp(primals: Sequence[Array], _: Any, **params: Any) -> Any:
    results = weight_of(*primals, **params)
    return results, list(map(no_change, results))


@solution.transpose
def _transposed(matrix: Array, *rest: Array, **params: Any) -> Array:
    return solution(matrix.mT, *rest, **params)[0]


@solution.jvp
def _solution_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    """Differentiate by Golub and Pereyra's formula for the pseudo-inverse."""
    (matrix, *facts, right), (change, *_, d_right) = primals, tangents

    def solve(rows: Array) -> Array:
        return solution(matrix, *facts, rows, **params)[0]

    def solve_adjoint(rows: Array) -> Array:
        return solution(matrix.mT, *facts, rows.conj(), **params)[0].conj()

    x = solve(right)
    if is_zero(change):
        return [x], [no_change(x) if is_zero(d_right) else solve(d_right)]
    params["is_for_derivative"] = True
    rotation = adjoint_times(change, solve_adjoint(x))
    moved = solve_adjoint(adjoint_times(change, right - times(matrix, x)))
    moved -= times(change, x) + times(matrix, rotation)
    return [x], [rotation + solve(moved if is_zero(d_right) else moved + d_right)]
