"""One end of a spectrum, stated as the largest eigenvalues of a Hermitian operator M.

M is the matrix, or its Gram matrix for singular values, negated for the lower end. Products with M
find eigenvalues that are well separated. If they are clustered, M is shifted and inverted.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..state import Array
from . import lanczos
from .primitives import solved, widest_level_p
from .vectors import adjoint_times, inner, noise, only_if, power_of_two, saddle, times

# This damping outweighs the factors' rounding, which could make a zero eigenvalue negative.
_DAMPING = thresholds.LEAST_SHIFT * math.ulp(1)


@dataclasses.dataclass(frozen=True)
class End:
    """A request for the `count` largest or smallest eigenvalues or singular values."""

    is_singular: bool  # Singular values need a matrix that is not wide.
    is_top: bool
    count: int

    @property
    def sign(self) -> int:
        return 1 if self.is_top else -1

    @property
    def needs_factors(self) -> bool:
        """Tell whether products alone fail, as rounding hides a Gram matrix's small eigenvalues."""
        return self.is_singular and not self.is_top

    def apply(self, matrix: Array, rows: Array) -> Array:
        image = times(matrix, rows)
        return self.sign * (adjoint_times(matrix, image) if self.is_singular else image)


def unit_of(matrix: Array) -> Array:
    """Estimate the matrix's norm from a single product, as a power of two."""
    return power_of_two(abs(times(matrix, noise(matrix.shape[1], matrix.dtype))).max())


def _purified(inverse: Any, vectors: Array) -> Array:
    """Solve once more, to remove components far from the shift that would spoil the residuals."""
    images = inverse(vectors)
    return jnp.linalg.qr((images / abs(images).max(1, keepdims=True)).T)[0].T


class _Shifts(NamedTuple):
    """The state of a loop that repeats the search with better shifts."""

    outcome: lanczos.Outcome
    used: Array  # the shift that gave the outcome, or NaN
    next: Array
    steps: Array  # the limit on the next search's steps
    tries: Array


@dataclasses.dataclass(frozen=True)
class Operator:
    """The operator M, formed from `matrix / unit`."""

    matrix: Array
    unit: Array
    end: End
    can_factor: bool

    @property
    def _epsilon(self) -> float:
        return float(jnp.finfo(self.matrix.dtype).eps)

    def apply(self, rows: Array) -> Array:
        image = times(self.matrix, rows) / self.unit
        if self.end.is_singular:
            image = adjoint_times(self.matrix, image) / self.unit
        return self.end.sign * image

    def _shifted(self, shift: Array) -> Array:
        """Return the matrix to factor for `inv(shift - M)`.

        For the smallest singular values the real shift is almost zero, and the argument `shift` is
        a weight, as in least squares.
        """
        scaled, sign = self.matrix / self.unit, self.end.sign
        if self.end.needs_factors:
            return saddle(scaled, shift, jnp.full_like(shift, -_DAMPING))
        if self.end.is_singular:
            return saddle(scaled, jnp.sqrt(shift), jnp.sqrt(shift))
        return shift * jnp.eye(len(scaled), dtype=scaled.dtype) - sign * scaled

    def inverted(self, shift: Array) -> Any:
        """Return a function that applies `inv(shift - M)`.

        The function gives NaN unless the shift is above the spectrum.
        """
        solve = functools.partial(
            solved, self._shifted(shift), is_positive=not self.end.needs_factors
        )
        if not self.end.is_singular:
            return solve
        above, divisor = len(self.matrix), -shift if self.end.needs_factors else jnp.sqrt(shift)

        def apply(rows: Array) -> Array:
            padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(above, 0)])
            return solve(padded)[..., above:] / divisor

        return apply

    def _search(
        self, apply: Any, steps: Array, *, is_positive: bool, slack: Any = 0
    ) -> lanczos.Outcome:
        size, dtype = self.matrix.shape[1], self.matrix.dtype
        return lanczos.Search(apply, size, self.end.count, dtype, is_positive, slack).within(steps)

    def subspace(self) -> tuple[lanczos.Outcome, Array]:
        """Find the subspace of M's largest eigenvalues, and the shift used (NaN if none was)."""
        none, most = jnp.full_like(self.unit, jnp.nan), jnp.int32(thresholds.MOST_ITERATIONS)
        if self.end.needs_factors:
            return self._by_weights()
        steps = self._steps_before_factoring() if self.can_factor else most
        outcome = self._search(self.apply, steps, is_positive=self.end.is_singular)
        if not self.can_factor:
            return outcome, none

        def by_shifts(given: tuple[lanczos.Outcome, Array]) -> tuple[lanczos.Outcome, Array]:
            return dataclasses.replace(self, unit=given[1])._by_shifts(given[0])

        is_open = ~outcome.is_done & ~jnp.isnan(outcome.leader)
        outcome, shift = only_if(is_open, by_shifts, (outcome, self.unit))
        return outcome, jnp.where(is_open, shift, none)

    def _steps_before_factoring(self) -> Array:
        """Return how many steps cost as much as factoring, which is a separator's size cubed."""
        width = widest_level_p.bind(self._shifted(jnp.ones_like(self.unit))).astype(jnp.float32)
        step = 2.0 * self.matrix.shape[1] * lanczos.basis_size(self.end.count)
        steps: Array = jnp.minimum(width * width * width / step, thresholds.MOST_BEFORE_FACTORING)
        return steps.astype(jnp.int32)

    def _bounds(self) -> tuple[Array, Array]:
        """Return upper bounds on M's largest eigenvalue and on M's norm."""
        sizes = abs(self.matrix / self.unit)
        if self.end.is_singular:
            return (bound := sizes.sum(0).max() * sizes.sum(1).max()), bound
        diagonal, sums = self.end.sign * jnp.diagonal(self.matrix).real / self.unit, sizes.sum(1)
        return (diagonal + sums - abs(diagonal)).max(), sums.max()

    def _by_shifts(self, first: lanczos.Outcome) -> tuple[lanczos.Outcome, Array]:
        """Search with shifts guessed just above the spectrum. Cholesky fails if one is too low."""
        bound, norm = self._bounds()
        margin = thresholds.LEAST_SHIFT * self._epsilon * (norm + self._epsilon)

        def guess(leader: Array, doubt: Array) -> Array:
            shift = jnp.minimum(leader + doubt, bound)
            # Many matrices are definite, and have eigenvalues that cluster near zero.
            return jnp.where(leader < 0, jnp.minimum(shift, 0), shift) + margin

        def attempt(state: _Shifts) -> _Shifts:
            # A cluster that rounding cannot resolve need only be as accurate as LAPACK makes it.
            inverse, slack = (
                self.inverted(state.next),
                jnp.where(state.steps > self._first_steps, norm, 0),
            )
            found = self._search(inverse, state.steps, is_positive=True, slack=slack)
            vectors = only_if(
                found.is_done & (slack > 0), functools.partial(_purified, inverse), found.vectors
            )
            is_above, known = ~jnp.isnan(found.leader), state.outcome.leader
            leader = jnp.where(is_above, jnp.maximum(state.next - 1 / found.leader, known), known)
            nearer = jnp.minimum(leader + 2 * found.doubt / found.leader**2 + margin, state.next)
            farther = state.next + thresholds.RETREAT * jnp.maximum(state.next - leader, margin)
            return _Shifts(
                found._replace(leader=leader, vectors=vectors), state.next,
                jnp.where(is_above, nearer, farther),
                jnp.where(is_above, 2 * state.steps, state.steps), state.tries + 1,
            )  # fmt: skip

        return self._attempts(attempt, first, guess(first.leader, first.doubt))

    def _by_weights(self) -> tuple[lanczos.Outcome, Array]:
        """Search for the smallest singular values, lowering the weight from one try to the next.

        The vectors are as good as LAPACK's once the weight is near the largest wanted value.
        """

        def attempt(state: _Shifts) -> _Shifts:
            found = self._search(self.inverted(state.next), state.steps, is_positive=True)
            images = times(self.matrix, found.vectors) / self.unit
            largest = jnp.sqrt(jnp.maximum(inner(images, images).max(), 1 / found.leader))
            weight = power_of_two(jnp.maximum(largest, _DAMPING))
            is_heavy = thresholds.WIDEST_RUN * weight < state.next
            return _Shifts(
                found._replace(is_done=found.is_done & ~is_heavy), state.next,
                jnp.where(is_heavy, weight, state.next), 2 * state.steps, state.tries + 1,
            )  # fmt: skip

        one, vectors = (
            jnp.ones_like(self.unit),
            jnp.zeros((self.end.count, self.matrix.shape[1]), self.matrix.dtype),
        )
        return self._attempts(attempt, lanczos.Outcome(vectors, jnp.bool(False), one, one), one)

    @property
    def _first_steps(self) -> int:
        return thresholds.CYCLES_AT_A_SHIFT * lanczos.basis_size(self.end.count)

    def _attempts(
        self, attempt: Callable[[_Shifts], _Shifts], outcome: lanczos.Outcome, shift: Array
    ) -> tuple[lanczos.Outcome, Array]:
        most = max(
            thresholds.MOST_BEFORE_FACTORING, thresholds.CYCLES_AT_A_SHIFT * self._first_steps
        )

        def goes_on(state: _Shifts) -> Array:
            has_hope = (state.tries < thresholds.MOST_SHIFTS) & (state.steps <= most)
            return ~state.outcome.is_done & ~jnp.isnan(state.outcome.leader) & has_hope

        none, steps = jnp.full_like(shift, jnp.nan), jnp.int32(self._first_steps)
        last = lax.while_loop(goes_on, attempt, _Shifts(outcome, none, shift, steps, jnp.int32(0)))
        return last.outcome, last.used

    def resolved(
        self, values: Array, vectors: Array, shift: Array, rows: Array
    ) -> tuple[Array, Array]:
        """Return `inv(values[i] - M) @ rows[i]` orthogonal to `vectors`, and whether that failed.

        On that subspace the operator is positive definite, so conjugate gradients apply. The
        search's factors are the preconditioner.
        """

        def outside(rows: Array) -> Array:
            return rows - times(vectors.conj(), rows) @ vectors

        def preconditioned(residual: Array) -> Array:
            if not self.can_factor:
                return residual
            return outside(only_if(~jnp.isnan(shift), self.inverted(shift), residual))

        def is_open(residual: Array) -> Array:
            return inner(residual, residual) > (thresholds.CONVERGED * self._epsilon) ** 2

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            steps, solution, residual, direction, before = state
            now, moves = inner(residual, descent := preconditioned(residual)), is_open(residual)
            direction = jnp.where(moves, descent + now / before * direction, 0)
            image = outside(values[:, None] * direction - self.apply(direction))
            stride = jnp.where(moves, now / inner(direction, image), 0)
            return (
                steps + 1,
                solution + stride * direction,
                outside(residual - stride * image),
                direction,
                now,
            )

        def goes_on(state: tuple[Array, ...]) -> Array:
            return is_open(state[2]).any() & (state[0] < thresholds.MOST_ITERATIONS)

        residual = outside(rows)
        sizes = power_of_two(abs(residual).max(1, keepdims=True))
        residual, zeros = outside(residual / sizes), jnp.zeros_like(residual)
        start: tuple[Array, ...] = jnp.int32(0), zeros, residual, zeros, jnp.ones_like(sizes)
        _, solution, residual, *_ = lax.while_loop(goes_on, step, start)
        return solution * sizes, is_open(residual).any()
