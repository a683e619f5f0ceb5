"""The largest eigenpairs of a Hermitian operator, by Lanczos's method with thick restarts.

A run from one start vector sees each eigenvalue once, however often it is repeated. So the pairs
that a run finds are locked, and another run starts at right angles to them. The search ends when a
run has shown that no further copy is hidden.

To show that, it follows a phantom: the share that each basis vector would have of a hidden
eigenvector, if the start had a share of one. No real share can exceed one. So once the phantom is
huge, the start's real share is smaller than a random vector's could be.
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
    """The vectors that a search for `count` pairs holds: the locked ones, a run's, and its next."""
    return count + (2 * count + thresholds.SPARE_VECTORS) + 1


class Outcome(NamedTuple):
    vectors: Array
    is_done: Array
    leader: Array  # no more than the largest eigenvalue; NaN if the operator gave one
    doubt: Array  # some eigenvalue is so near the leader


class _State(NamedTuple):
    basis: Array
    locked: Array  # their eigenvalues, falling; -inf for an empty place
    projected: Array  # the operator in the run's basis, column by column
    phantom: Array
    kept: Array  # vectors of the run, from before the restart; none if a run begins
    steps: Array
    is_done: Array
    leader: Array
    doubt: Array


@dataclasses.dataclass(frozen=True)
class Search:
    apply: Callable[[Array], Array]  # its norm should be near one, or above
    size: int
    count: int
    dtype: Any
    is_positive: bool  # then each eigenvalue is found relative to itself, and not to the largest
    slack: Any = 0  # or relative to its square times this, as suits the inverse of an operator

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
        """It takes whole cycles, and at least one."""
        real, dust = jnp.finfo(self.dtype).dtype, noise(2 * self.size, self.dtype)
        zero, nothing = jnp.zeros((), real), jnp.zeros((), jnp.int32)
        start = _State(
            jnp.zeros((basis_size(self.count), self.size), self.dtype),
            jnp.full(self.count, -jnp.inf, real), jnp.zeros((self._run + 1, self._run), self.dtype),
            jnp.zeros(self._run + 1, self.dtype), nothing, nothing, jnp.bool(False), zero, zero,
        )  # fmt: skip

        def goes_on(state: _State) -> Array:
            return ~state.is_done & ~jnp.isnan(state.leader) & (state.steps <= most_steps)

        end = lax.while_loop(goes_on, lambda x: self._restarted(self._extended(x, dust)), start)
        return Outcome(end.basis[: self.count], end.is_done, end.leader, end.doubt)

    def _tolerances(self, values: Array, locked: Array) -> Array:
        largest = jnp.maximum(abs(values).max(), abs(jnp.nan_to_num(locked, neginf=0)).max())
        sizes = abs(values) if self.is_positive else jnp.full_like(values, largest)
        share = thresholds.CONVERGED * self._epsilon * jnp.maximum(self.slack * sizes, 1)
        return jnp.minimum(share, thresholds.LOOSEST_RESIDUAL) * jnp.maximum(sizes, self._epsilon)

    def _least_that_matters(self, locked: Array) -> Array:
        """Of the eigenvalues whose hidden copy would change the answer, or else infinity."""
        ties = self._tolerances(jnp.nan_to_num(locked, neginf=0), locked)[-1]
        return jnp.where(locked > locked[-1] + ties, locked, jnp.inf).min()

    def _extended(self, state: _State, dust: Array) -> _State:
        """With a full basis, unless it is clear sooner that nothing is hidden."""
        hidden = self._least_that_matters(state.locked)

        def random(steps: Array) -> Array:
            return lax.dynamic_slice(dust, [steps % self.size], [self.size])

        def step(counted: tuple[Array, _State]) -> tuple[Array, _State]:
            n, state = counted
            place = self.count + n
            image = self.apply(lax.dynamic_index_in_dim(state.basis, place, keepdims=False))
            size = jnp.maximum(length(image), self._epsilon**2)
            # Taking the two large parts off first lets one pass over the basis do.
            last = lax.dynamic_slice_in_dim(state.basis, place - 1, 2)
            near = (last.conj() * image).sum(1)
            rest = (image - near[0] * last[0] - near[1] * last[1]) / size
            # Where nothing is left, the dust gives a new direction. It is far below rounding.
            rest += self._epsilon / self.size * random(state.steps + 1)
            vector, shares = _orthonormal(state.basis, rest, place + 1)
            near = lax.dynamic_update_slice(jnp.zeros_like(shares), near, [place - 1])
            column = (size * shares + near)[self.count :]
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
            """The phantom changes its sign once a Ritz value has passed the hidden one."""
            has_one_sign = (phantom.real > 0).all()
            return may_stop & has_one_sign & (phantom[n].real > self._huge)

        def goes_on(counted: tuple[Array, _State]) -> Array:
            return (counted[0] < self._run) & ~is_clear(counted[0], counted[1].phantom)

        end, state = lax.while_loop(goes_on, step, (state.kept, state))
        return state._replace(is_done=is_clear(end, state.phantom))

    def _restarted(self, state: _State) -> _State:
        """With the better half of the run's Ritz vectors, or with some locked and a new run."""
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
    """To that many rows. Also returned are its shares of them, and after those the length left."""
    places = jnp.arange(len(basis))

    def cleaned(state: tuple[Array, ...]) -> tuple[Array, ...]:
        vector, total, before, _ = state
        shares = jnp.where(places < rows, (basis @ vector.conj()).conj(), 0)
        vector -= shares @ basis
        # What cancellation leaves is partly rounding, which has shares of its own.
        after = length(vector)
        return vector, total + shares, after, 2 * after < before

    none = jnp.zeros(len(basis), basis.dtype)
    start: tuple[Array, ...] = vector, none, length(vector), jnp.bool(True)
    vector, shares, left, _ = lax.while_loop(lambda state: state[-1], cleaned, start)
    return vector / left, jnp.where(places == rows, left, shares)
