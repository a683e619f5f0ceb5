"""A few eigenpairs or singular triplets, from one end inwards, and their derivatives.

Vectors are rows. Each routine's last result is its *setting*: the matrix's unit and the search's
shift, with which a derivative finds the search's factors again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..state import Array
from .ends import End, Operator, unit_of
from .routine import Checked, Routine, no_change
from .vectors import adjoint_times, inner, power_of_two, times

_METHOD = "Lanczos's iteration"
_NOT_CONVERGED = (
    "has not converged, since the values at this end of the spectrum lie too close together. Read "
    "more of them, which gives the iteration more room, or compute in float64."
)


def _few(array: Array, end: End, *, are_rising: bool) -> Array:
    """Return the `end.count` items at that end of a sorted array, outermost first."""
    return (array[::-1] if end.is_top == are_rising else array)[: end.count]


def _dense_setting(values: Array) -> Array:
    return jnp.stack([power_of_two(abs(values).max()), jnp.nan])


def _dense_eigenpairs(matrix: Array, *, end: End) -> list[Array]:
    columns, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return [*(_few(x, end, are_rising=True) for x in (values, columns.T)), _dense_setting(values)]


def _dense_triplets(matrix: Array, *, end: End) -> list[Array]:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    triplets = values, right.conj(), left.T
    return [*(_few(x, end, are_rising=False) for x in triplets), _dense_setting(values)]


def _searched(matrix: Array, end: End, can_factor: bool) -> tuple[Array, Array, Array]:
    """Return the vectors that span the answer, whether the search failed, and the setting."""
    unit = unit_of(matrix)
    outcome, shift = Operator(matrix, unit, end, can_factor).subspace()
    # A matrix that is not finite gives NaN, as it does in LAPACK.
    vectors = jnp.where(jnp.isnan(unit), jnp.nan, outcome.vectors)
    return vectors, ~outcome.is_done & ~jnp.isnan(unit), jnp.stack([unit, shift])


def _eigenpairs(matrix: Array, *, end: End, can_factor: bool, **_: Any) -> list[Any]:
    vectors, has_failed, setting = _searched(matrix, end, can_factor)
    # With first estimates subtracted, the long sums are of small numbers, and round less.
    estimates = inner(vectors, images := times(matrix, vectors))
    rest = vectors.conj() @ (images - estimates * vectors).T
    values, mixture = jnp.linalg.eigh(rest + jnp.diag(estimates[:, 0]))
    pairs = (_few(x, end, are_rising=True) for x in (values, mixture.T @ vectors))
    return [*(Checked(x, has_failed) for x in pairs), setting]


def _triplets(matrix: Array, *, end: End, can_factor: bool, **_: Any) -> list[Any]:
    vectors, has_failed, setting = _searched(matrix, end, can_factor)
    images = times(matrix, vectors) / setting[0]
    order = jnp.argsort(-(values := jnp.sqrt(inner(images, images))[:, 0]))
    # Dividing the images by the values would fail for a value of zero.
    left, upper = jnp.linalg.qr(images[order].T)
    left = (left * jnp.where(jnp.diagonal(upper).real < 0, -1, 1)).T
    triplets = values[order] * setting[0], vectors[order], left
    values, right, left = (_few(x, end, are_rising=False) for x in triplets)
    has_left_failed = has_failed
    if end.needs_factors:  # The image of a null vector is only rounding error.
        rest = (adjoint_times(matrix, left) - values[:, None] * right) / setting[0]
        has_left_failed |= inner(rest, rest).max() > jnp.finfo(values.dtype).eps
    checked = Checked(values, has_failed), Checked(right, has_failed)
    return [*checked, Checked(left, has_left_failed), setting]


def _can_reach(can_factor: bool, *_: Any, end: End) -> bool:
    return can_factor or not end.needs_factors


eigenpairs = Routine("eigenpairs", _dense_eigenpairs, _eigenpairs, _METHOD, _NOT_CONVERGED)
triplets = Routine(
    "singular_triplets", _dense_triplets, _triplets, _METHOD,
    f"{_NOT_CONVERGED} A singular value near zero has a vector only on the matrix's shorter side.",
    _can_reach,
)  # fmt: skip


def _dense_resolvent(
    matrix: Array, values: Array, vectors: Array, setting: Array, rows: Array, *, end: End
) -> list[Array]:
    whole = end.apply(matrix / setting[0], jnp.eye(matrix.shape[1], dtype=matrix.dtype)).T
    others, columns = (x[..., : -end.count] for x in jnp.linalg.eigh(whole))
    return [rows @ columns.conj() / (values[:, None] - others) @ columns.T]


def _resolvent(
    matrix: Array,
    values: Array,
    vectors: Array,
    setting: Array,
    rows: Array,
    *,
    end: End,
    can_factor: bool,
    **_: Any,
) -> list[Checked]:
    operator = Operator(matrix, setting[0], end, can_factor)
    return [Checked(*operator.resolved(values, vectors, setting[1], rows))]


resolvent = Routine(
    "resolvent", _dense_resolvent, _resolvent, "conjugate gradients",
    "has no derivative that converges, since a value that is read nearly equals one that is not. "
    "Read all of the equal ones.", _can_reach,
)  # fmt: skip


def _turned(
    matrix: Array,
    values: Array,
    vectors: Array,
    setting: Array,
    pushed: Array,
    blur: Array,
    end: End,
) -> Array:
    """Return the tangents of M's eigenvectors, given `pushed`, M's tangent times each of them.

    M is scaled by the setting's unit. Two `values` within their `blur` count as equal, and their
    vectors do not rotate towards each other.
    """
    unit = setting[..., :1, None]

    def inside(rows: Array) -> Array:
        return times(vectors.mT, times(vectors.conj(), rows))

    def shifted(rows: Array) -> Array:
        outside = rows - inside(rows)
        image = values[..., None] * outside - end.apply(matrix / unit, outside)
        return rows - outside + image - inside(image)

    def solve(_: Any, rows: Array) -> Array:
        return resolvent(matrix, values, vectors, setting, rows, end=end)[0] + inside(rows)

    def solve_transposed(_: Any, rows: Array) -> Array:
        return solve(_, rows.conj()).conj()

    gaps = values[..., :, None] - values[..., None, :]
    are_apart = abs(gaps) > blur[..., :, None] + blur[..., None, :]
    rates = are_apart / jnp.where(are_apart, gaps, 1)
    beyond: Array = lax.custom_linear_solve(
        shifted, pushed - inside(pushed), solve, solve_transposed
    )
    return times(vectors.mT, rates * times(vectors.conj(), pushed)) + beyond


def _blur(values: Array) -> Array:
    """Return the uncertainty of each eigenvalue, relative to the matrix's unit."""
    return jnp.full_like(values, thresholds.CONVERGED * jnp.finfo(values.dtype).eps)


@eigenpairs.jvp
def _eigenpairs_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, end: End) -> Any:
    values, vectors, setting = results = eigenpairs(*primals, end=end)
    pushed, unit = times(tangents[0], vectors), end.sign * setting[..., :1]
    turned = _turned(
        primals[0], values / unit, vectors, setting, pushed / unit[..., None], _blur(values), end
    )
    return results, [inner(vectors, pushed)[..., 0], turned, no_change(setting)]


@triplets.jvp
def _triplets_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, end: End) -> Any:
    (matrix,), (change,) = primals, tangents
    values, right, left, setting = results = triplets(matrix, end=end)
    moved, unit = times(change, right), setting[..., :1, None]
    growth, sizes = inner(left, moved), values[..., None] / unit
    pushed = (sizes * adjoint_times(change, left) + adjoint_times(matrix, moved / unit)) / unit
    squares, blur = end.sign * sizes[..., 0] ** 2, _blur(values) * sizes[..., 0]
    turned = _turned(matrix, squares, right, setting, end.sign * pushed, blur, end)
    of_left = (moved + times(matrix, turned) - growth * left) / values[..., None]
    return results, [growth[..., 0], turned, of_left, no_change(setting)]
