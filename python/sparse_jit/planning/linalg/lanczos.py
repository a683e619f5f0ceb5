"""The largest eigenpairs of a Hermitian operator, by Lanczos's method with thick restarts.

A *run*, the iteration from one start vector, sees each eigenvalue once, however often it is
repeated. So the pairs that a run finds are locked, and another run starts orthogonal to them. The
search ends when a run has shown that no further copy is hidden.

To show that, the run tracks a *phantom*: the component that each basis vector would have along a
hidden eigenvector, if the start vector's were one. No real component can exceed one. So once the
phantom is huge, the start vector's real component is smaller than a random vector's could be.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..state import Array
from .vectors import length, noise


def basis_size(count: int) -> int:
    """Count the vectors of a search for `count` pairs: the locked ones, a run's, and the next."""
    return count + (2 * count + thresholds.SPARE_VECTORS) + 1


class Outcome(NamedTuple):
    vectors: Array
    is_done: Array
    leader: Array  # a lower bound on the largest eigenvalue; NaN if the operator gave NaN
    doubt: Array  # Some eigenvalue is within this distance of the leader.


class _State(NamedTuple):
    basis: Array
    locked: Array  # the locked eigenvalues, in falling order; -inf for an empty place
    projected: Array  # the operator in the run's basis, column by column
    phantom: Array
    kept: Array  # the number of vectors kept from before the restart; 0 if a run begins
    steps: Array
    is_done: Array
    leader: Array
    doubt: Array


@dataclasses.dataclass(frozen=True)
class Search:
    apply: Callable[[Array], Array]  # the operator, whose norm should be near one or above
    size: int
    count: int
    dtype: Any
    # If this is set, each eigenvalue's tolerance is relative to itself, and not to the largest.
    is_positive: bool
    # A tolerance may also be relative to `slack * eigenvalue**2`, as suits an operator's inverse.
    slack: Any = 0

    @property
    def _run(self) -> int:
        return basis_size(self.count) - self.count - 1

    @property
    def _epsilon(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    @property
    def _huge(self) -> float:
        return thresholds.UNLIKELY * math.sqrt(self.size)

    def within(self, most_steps: Array) -> Outcome:
        """Search for about `most_steps` steps. Only whole cycles are run, and at least one."""
        real, random_numbers = jnp.finfo(self.dtype).dtype, noise(2 * self.size, self.dtype)
        zero, nothing = jnp.zeros((), real), jnp.zeros((), jnp.int32)
        start = _State(
            jnp.zeros((basis_size(self.count), self.size), self.dtype),
            jnp.full(self.count, -jnp.inf, real), jnp.zeros((self._run + 1, self._run), self.dtype),
            jnp.zeros(self._run + 1, self.dtype), nothing, nothing, jnp.bool(False), zero, zero,
        )  # fmt: skip

        def goes_on(state: _State) -> Array:
            return ~state.is_done & ~jnp.isnan(state.leader) & (state.steps <= most_steps)

        end = lax.while_loop(
            goes_on, lambda x: self._restarted(self._extended(x, random_numbers)), start
        )
        return Outcome(end.basis[: self.count], end.is_done, end.leader, end.doubt)

    def _tolerances(self, values: Array, locked: Array) -> Array:
        largest = jnp.maximum(abs(values).max(), abs(jnp.nan_to_num(locked, neginf=0)).max())
        sizes = abs(values) if self.is_positive else jnp.full_like(values, largest)
        share = thresholds.CONVERGED * self._epsilon * jnp.maximum(self.slack * sizes, 1)
        return jnp.minimum(share, thresholds.LOOSEST_RESIDUAL) * jnp.maximum(sizes, self._epsilon)

    def _least_that_matters(self, locked: Array) -> Array:
        """Return the least eigenvalue whose hidden copy would change the answer, or infinity."""
        ties = self._tolerances(jnp.nan_to_num(locked, neginf=0), locked)[-1]
        return jnp.where(locked > locked[-1] + ties, locked, jnp.inf).min()

    def _extended(self, state: _State, random_numbers: Array) -> _State:
        """Extend the basis until it is full, or until it is clear that nothing is hidden."""
        hidden = self._least_that_matters(state.locked)

        def random(steps: Array) -> Array:
            return lax.dynamic_slice(random_numbers, [steps % self.size], [self.size])

        def step(counted: tuple[Array, _State]) -> tuple[Array, _State]:
            n, state = counted
            place = self.count + n
            image = self.apply(lax.dynamic_index_in_dim(state.basis, place, keepdims=False))
            size = jnp.maximum(length(image), self._epsilon**2)
            # Subtracting the two large components first makes one pass over the basis enough.
            last = lax.dynamic_slice_in_dim(state.basis, place - 1, 2)
            near = (last.conj() * image).sum(1)
            rest = (image - near[0] * last[0] - near[1] * last[1]) / size
            # If nothing is left, this noise gives a new direction. It is far below rounding.
            rest += self._epsilon / self.size * random(state.steps + 1)
            vector, components = _orthonormal(state.basis, rest, place + 1)
            near = lax.dynamic_update_slice(jnp.zeros_like(components), near, [place - 1])
            column = (size * components + near)[self.count :]
            earlier = jnp.where(jnp.arange(self._run + 1) <= n, column * state.phantom, 0).sum()
            return n + 1, state._replace(
                basis=lax.dynamic_update_index_in_dim(state.basis, vector, place + 1, 0),
                projected=state.projected.at[:, n].set(column),
                phantom=state.phantom.at[n + 1].set(
                    (hidden * state.phantom[n] - earlier) / column[n + 1]
                ),
                steps=state.steps + 1,
            )

        place, is_new = self.count + state.kept, state.kept == 0
        first = jnp.where(is_new, random(state.steps), state.basis[place])
        basis = state.basis.at[place].set(_orthonormal(state.basis, first, place)[0])
        state = state._replace(basis=basis, phantom=jnp.where(is_new, 1, state.phantom))
        may_stop = is_new & jnp.isfinite(state.locked[-1])

        def is_clear(n: Array, phantom: Array) -> Array:
            """Tell whether nothing is hidden.

            The phantom changes sign once a Ritz value has passed the hidden eigenvalue.
            """
            has_one_sign = (phantom.real > 0).all()
            return may_stop & has_one_sign & (phantom[n].real > self._huge)

        def goes_on(counted: tuple[Array, _State]) -> Array:
            return (counted[0] < self._run) & ~is_clear(counted[0], counted[1].phantom)

        end, state = lax.while_loop(goes_on, step, (state.kept, state))
        return state._replace(is_done=is_clear(end, state.phantom))

    def _restarted(self, state: _State) -> _State:
        """Restart with the better half of the Ritz vectors, or lock some and begin a new run."""
        count, run, keep = self.count, self._run, self._run // 2
        columns, values = lax.linalg.eigh(
            state.projected[:run], lower=False, symmetrize_input=False
        )
        values, ritz = values[::-1], columns.T[::-1]
        residuals = abs(state.projected[run, -1] * ritz[:count, -1])
        tolerances = self._tolerances(values, state.locked)[:count]
        # Beside a far larger value, rounding spoils the small ones. They wait for the next run.
        is_new = (values[:count] > state.locked[::-1] + tolerances) & ~state.is_done
        is_new &= thresholds.WIDEST_RUN * tolerances >= tolerances[0]
        locks = is_new[0] & (~is_new | (residuals <= tolerances)).all()
        candidates = jnp.concatenate(
            [state.locked, jnp.where(is_new & locks, values[:count], -jnp.inf)]
        )
        locked, chosen = lax.top_k(candidates, count)
        is_clear = ~is_new[0] & ~(length(state.phantom) < self._huge)
        is_settled = jnp.isfinite(locked[-1]) & jnp.isinf(self._least_that_matters(locked))

        identity = jnp.eye(basis_size(count), dtype=self.dtype)
        of_run = jnp.concatenate([ritz[:keep] @ identity[count:-1], identity[-1:]])
        of_locked = jnp.concatenate([identity[:count], of_run[:count]])[chosen]
        mixed = jnp.concatenate([of_locked * jnp.isfinite(locked)[:, None], of_run]) @ state.basis
        # A phantom that has overflowed is NaN from here on, which counts as huge.
        phantom = jnp.pad(of_run[:, count:] @ state.phantom, (0, run - keep))
        is_lost = ~jnp.isfinite(state.projected).all()
        return _State(
            state.basis.at[: len(mixed)].set(mixed), locked,
            jnp.eye(run + 1, run, dtype=self.dtype) * values, phantom,
            jnp.where(locks, 0, keep).astype(jnp.int32), state.steps,
            (is_clear | is_settled | state.is_done) & ~is_lost,
            jnp.where(is_lost, jnp.nan, jnp.maximum(values[0], locked[0])),
            jnp.where(values[0] >= locked[0], residuals[0], 0),
        )  # fmt: skip


def _orthonormal(basis: Array, vector: Array, rows: Array) -> tuple[Array, Array]:
    """Orthonormalise `vector` against the first `rows` rows of `basis`.

    The second result has the components along those rows, followed by the length that was left.
    """
    places = jnp.arange(len(basis))

    def cleaned(state: tuple[Array, ...]) -> tuple[Array, ...]:
        vector, total, before, _ = state
        components = jnp.where(places < rows, (basis @ vector.conj()).conj(), 0)
        vector -= components @ basis
        # What cancellation leaves is partly rounding error, which may need another pass.
        after = length(vector)
        return vector, total + components, after, 2 * after < before

    none = jnp.zeros(len(basis), basis.dtype)
    start: tuple[Array, ...] = vector, none, length(vector), jnp.bool(True)
    vector, components, left, _ = lax.while_loop(lambda state: state[-1], cleaned, start)
    return vector / left, jnp.where(places == rows, left, components)
