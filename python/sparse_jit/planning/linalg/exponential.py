"""The exponential of a matrix times vectors, by steps of Taylor's series, and its derivatives."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import expm
from scipy.special import beta

from ..costs import thresholds
from ..state import Array
from .routine import Checked, Routine, is_zero
from .vectors import power_of_two, times


def _reach(dtype: Any) -> float:
    """Return the norm of one step. Its series' terms grow to about `exp(norm)`, and then cancel."""
    return math.log(1 / jnp.finfo(dtype).eps) * thresholds.DIGITS_FOR_TAYLOR


@dataclasses.dataclass(frozen=True)
class _Steps:
    """`expm(matrix)` as `count` equal factors. The mean of the diagonal is taken out of each."""

    matrix: Array
    mean: Array
    count: Array
    terms: Array  # the number of terms in each series, after the first
    is_too_long: Array

    @classmethod
    def of(cls, matrix: Array, reach: float) -> _Steps:
        diagonal, sizes = jnp.diagonal(matrix), abs(matrix)
        mean = diagonal.mean()
        change = abs(diagonal - mean) - abs(diagonal)
        sums = sizes.sum(0) + change
        # The powers of a graph with hubs grow far more slowly than its norm says.
        norm, root = sums.max(), jnp.sqrt((sums @ sizes + sums * change).max())
        rate = jnp.fmin(jnp.fmax(root, norm / thresholds.MOST_NORM_EXCESS), norm)
        is_too_long = jnp.isfinite(norm) & (rate > thresholds.MOST_EXPONENT)
        is_sane = rate <= thresholds.MOST_EXPONENT
        count = jnp.where(is_sane, jnp.maximum(jnp.ceil(rate / reach), 1), 1)
        numbers = np.arange(1, _most_terms(reach, matrix.dtype) + 1, dtype=norm.dtype)
        bounds = jnp.cumprod(jnp.where(numbers == 1, norm, rate) / count / numbers)
        terms = 1 + (bounds > jnp.finfo(norm.dtype).eps / 2).sum(dtype=jnp.int32)
        return cls(
            matrix, jnp.where(is_sane, mean, jnp.nan), count.astype(jnp.int32), terms, is_too_long
        )

    @property
    def growth(self) -> Array:
        return jnp.exp(self.mean / self.count)

    def transposed(self) -> _Steps:
        return dataclasses.replace(self, matrix=self.matrix.T)

    def next_term(self, term: Array, number: Array) -> Array:
        share = 1 / (self.count * number).astype(term.real.dtype)
        return (times(self.matrix, term) - self.mean * term) * share

    def once(self, rows: Array) -> Array:
        """Apply one factor by Horner's rule, which moves one array less than adding up terms."""
        total: Array = lax.fori_loop(
            jnp.int32(0), self.terms, lambda n, x: rows + self.next_term(x, self.terms - n), rows
        )
        return self.growth * total

    def series(self, rows: Array, length: int) -> Array:
        """Return the first `length` terms of one factor's series, stacked."""

        def step(term: Array, number: Array) -> tuple[Array, Array]:
            return self.next_term(term, number), term

        return lax.scan(step, rows, jnp.arange(1, length + 1, dtype=jnp.int32))[1]


def _most_terms(reach: float, dtype: Any) -> int:
    least = float(jnp.finfo(dtype).eps) / thresholds.MOST_NORM_EXCESS
    return next(n for n in itertools.count(1) if reach**n / math.factorial(n) < least)


def _action(matrix: Array, rows: Array, **_: Any) -> list[Checked]:
    steps = _Steps.of(matrix, _reach(matrix.dtype))
    result = lax.fori_loop(jnp.int32(0), steps.count, lambda _, x: steps.once(x), rows)
    return [Checked(result, steps.is_too_long)]


def _derivative(matrix: Array, rows: Array, change: Array, **_: Any) -> list[Checked]:
    """Compute the derivative as a corner of the exponential of a matrix of four blocks."""
    unit = power_of_two(abs(change).sum(0).max())
    blocks = jnp.block([[matrix, change / unit], [jnp.zeros_like(matrix), matrix]])
    ((result, has_failed),) = _action(blocks, jnp.hstack([jnp.zeros_like(rows), rows]))
    return [Checked(result[:, : len(matrix)] * unit, has_failed)]


def _gradient(matrix: Array, rows: Array, cotangents: Array, **_: Any) -> list[Array]:
    """Integrate over time the product of the cotangents' backward flow and the rows' forward flow.

    The loop runs backwards, and recomputes the rows at each step from a few checkpoints. Step `n`
    is saved in the slot of its lowest bit, so each step is computed about `log(steps)` times.
    """
    reach = _reach(matrix.dtype) / 2
    forward, length = _Steps.of(matrix, reach), _most_terms(reach, matrix.dtype)
    slots, orders = int(thresholds.MOST_EXPONENT).bit_length() + 1, np.arange(1, length + 1)
    integrals = beta(orders, orders[:, None]).astype(matrix.dtype)

    def slot(step: Array) -> Array:
        return jnp.minimum(lax.population_count((step & -step) - 1), slots - 1)

    def advance(step: Array, saved: Array) -> Array:
        return saved.at[slot(step + 1)].set(forward.once(saved[slot(step)]))

    def retreat(done: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (saved, back, total), end = state, forward.count - done
        saved = lax.fori_loop(jnp.where(done == 0, 0, end & (end - 1)), end - 1, advance, saved)
        onward = forward.series(saved[slot(end - 1)], length)
        backward = forward.growth * forward.transposed().series(back, length)
        mixed = jnp.tensordot(integrals / forward.count, onward, 1)
        left, right = (x.reshape(-1, len(matrix)) for x in (backward, mixed))
        return saved, backward.sum(0), total + left.T @ right

    start = jnp.broadcast_to(rows, (slots, *rows.shape)), cotangents, jnp.zeros_like(matrix)
    return [lax.fori_loop(jnp.int32(0), forward.count, retreat, start)[-1]]


def _has_entries(_: bool, *operands: Any) -> bool:
    """Tell whether the matrix has a zero fill, so that its entries can set the number of steps."""
    return bool(operands[0].has_zero_fill)


def _dense_action(matrix: Array, rows: Array) -> list[Array]:
    return [times(expm(matrix), rows)]


def _dense_derivative(matrix: Array, rows: Array, change: Array) -> list[Array]:
    return [times(jax.jvp(expm, [matrix], [change])[1], rows)]


def _dense_gradient(matrix: Array, rows: Array, cotangents: Array) -> list[Array]:
    return list(jax.vjp(lambda x: times(expm(x), rows), matrix)[1](cotangents))


_ABOUT: dict[str, Any] = {
    "method": "Taylor's series",
    "failure": f"has a matrix whose norm is above {thresholds.MOST_EXPONENT:,}, and needs products "
    "for each unit of that. Take implicit steps, as with solve(eye - dt * A, v).",
    "suits": _has_entries,
}
action = Routine("exponential", _dense_action, _action, **_ABOUT)
derivative = Routine("exponential_derivative", _dense_derivative, _derivative, **_ABOUT)
gradient = Routine("exponential_gradient", _dense_gradient, _gradient, **_ABOUT)
action.transpose(lambda matrix, cotangents: action(matrix.mT, cotangents)[0])
derivative.transpose(lambda *operands: gradient(*operands)[0])


@action.jvp
def _action_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    (matrix, rows), (change, d_rows) = primals, tangents
    parts = [] if is_zero(change) else derivative(matrix, rows, change)
    parts += [] if is_zero(d_rows) else action(matrix, d_rows)
    return action(matrix, rows), [sum(parts[1:], parts[0])]
