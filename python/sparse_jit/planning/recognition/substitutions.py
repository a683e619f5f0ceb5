"""Rules for the steps of a solve. The last step is replaced by the whole solve."""

from __future__ import annotations

import jax.numpy as jnp

from ..state import Array, indices
from .meanings import Meaning, Node, Role, Step, Substitution, rule

FORWARD = Substitution(lower=True, unit=False, transposed=False)
_CHOLESKY = FORWARD, FORWARD._replace(transposed=True)
_LU = Role.PERMUTATION, FORWARD._replace(unit=True), FORWARD._replace(lower=False)
_LU_TRANSPOSED = (*(x._replace(transposed=True) for x in _LU[:0:-1]), Role.INVERSE_PERMUTATION)


def after(step: Role | Substitution, factors: Meaning, right: Node) -> Meaning | Node | None:
    """Take one more step of a solve. The axes of `factors` are those of the right-hand side."""
    if factors.of.for_solves is None:
        return None
    now = factors.but(role=Role.HALFWAY, stand_in=right, steps=(step,))
    before = right.playing(Role.HALFWAY)
    if before and before.of is now.of and before.axes == now.axes:
        if before.conjugated and now.conjugated and before.is_constant != now.is_constant:
            return None
        now = before.but(
            steps=(*before.steps, step),
            conjugated=before.conjugated + now.conjugated,
            is_constant=before.is_constant or now.is_constant,
        )
    is_real, are_alike = not jnp.iscomplexobj(right.array), len(set(now.conjugated)) == 1
    if now.of.is_hermitian:
        if now.steps != _CHOLESKY or (are_alike and not is_real):
            return now
        return Node(hermitian_solve(now))
    if now.steps not in (_LU, _LU_TRANSPOSED) or not (are_alike or is_real):
        return now
    return _lu_solve(now)


def hermitian_solve(halfway: Meaning) -> Array:
    # The conjugate of a Hermitian matrix is its transpose.
    return halfway.solved(halfway.stand_in.array, transposed=halfway.conjugated[0])


def _lu_solve(done: Meaning) -> Meaning | Node | None:
    transposed, conjugated = done.steps == _LU_TRANSPOSED, done.conjugated[0]
    if (triangle := done.of.triangle) is not None:
        # The matrix is a Cholesky factor, so this solve is only a step of another solve.
        is_swapped = triangle.axes[-1] < triangle.axes[-2]
        factors = triangle.but(axes=done.axes, conjugated=(triangle.conjugated[0] != conjugated,))
        step = FORWARD._replace(transposed=transposed != is_swapped)
        return after(step, factors, done.stand_in)
    flip = jnp.conj if conjugated else jnp.asarray
    return Node(flip(done.solved(flip(done.stand_in.array), transposed=transposed)))


@rule("triangular_solve")
def _substitute(step: Step, matrix: Node, right: Node) -> Meaning | Node | None:
    params, factors = step.params, matrix.playing(Role.FACTORS)
    *_, row, column = range(step.aval.ndim)
    if factors is None or set(factors.axes[-2:]) != {row, column}:
        return None
    is_swapped = factors.axes[-1] == row
    transposes = params["transpose_a"] == params["left_side"]
    taken = Substitution(
        params["lower"] != is_swapped, params["unit_diagonal"], transposes != is_swapped
    )
    along = factors.but(
        axes=(*factors.axes[:-2], row if params["left_side"] else column),
        conjugated=(factors.conjugated[0] != params["conjugate_a"],),
    )
    return after(taken, along, right)


@rule("add", "add_any", "sub")
def _add_right_sides(step: Step, left: Node, right: Node) -> Meaning | None:
    one, other = left.playing(Role.HALFWAY), right.playing(Role.HALFWAY)
    if not (one and other and one.shares_factors_with(other)):
        return None
    are_alike = len({(x.axes, x.steps, x.conjugated) for x in (one, other)}) == 1
    return one.but(stand_in=step.on_stand_ins(Role.HALFWAY)) if are_alike else None


@rule("dot_general")
def _combine_columns(step: Step, *operands: Node) -> Meaning | None:
    """A product along other axes commutes with the steps, as in `inv(L) @ y`."""
    summed, batch = step.params["dimension_numbers"]
    free = [indices.others(len(x.shape), summed[n], batch[n]) for n, x in enumerate(operands)]
    for n, operand in enumerate(operands):
        halfway = operand.playing(Role.HALFWAY)
        if halfway is None or step.aval.dtype != operand.array.dtype:
            continue
        axes = indices.find([*batch[n], *[None] * (n * len(free[0])), *free[n]], halfway.axes)
        if None not in axes and halfway.axes[-1] in free[n]:
            stand_in = step.on(*operands[:n], halfway.stand_in, *operands[n + 1 :])
            return halfway.but(axes=axes, stand_in=stand_in)
    return None
