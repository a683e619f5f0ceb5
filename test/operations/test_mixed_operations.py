"""Updates, scatters, loops and BCOO's methods on sparse operands, against the dense program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

from helpers import assert_close, bcoo, bcsr, check, normal, pruned
from sparse_jit import sparse_jit

SIDE = 160  # a square is then large enough to be kept lazy
A, B, X = (
    pruned(SIDE, SIDE, density=0.02),
    pruned(SIDE, SIDE, seed=1, density=0.02),
    normal(SIDE, 4),
)
ROWS, BEYOND = np.array([5, 0, 5, 9]), np.array([3, SIDE + 7])


def halved_until_small(a, limit):
    return lax.while_loop(lambda c: abs(c).sum() > limit, lambda c: c / 2, a)


SPARSE_THROUGHOUT = {
    "an updated slice": lambda a, b, x: lax.dynamic_update_slice(a, b[:9], (x.argmax() % 99, 0)),
    "a row that is set": lambda a, b, x: a.at[3].set(0).at[5].set(0).at[ROWS[1:]].add(b[:3]),
    "the last of equal rows": lambda a, b, x: a.at[np.array([2, 2])].set(b[:2])[2] @ x,
    "a scattered maximum": lambda a, b, x: jnp.zeros((3, SIDE)).at[np.arange(SIDE) % 3].max(a - 1),
    "a count": lambda a, b, x: jnp.bincount((abs(a) * 2).astype(int).ravel(), length=4),
    "a weighted count": lambda a, b, x: jnp.zeros(3).at[(a > 0).astype(int)].add(b + x[:, :1]),
    "a reduction of the user's": lambda a, b, x: lax.reduce(a, np.float32(0.5), lax.max, [1]),
    "rows out of range": lambda a, b, x: a.at[BEYOND].get(mode="fill", fill_value=0) @ x,
    "rows with a fill": lambda a, b, x: (a + x[:, :1])[ROWS] @ x,
    "a batch of loops": lambda a, b, x: jax.vmap(halved_until_small, (None, 0))(a, x[0] + 99),
    "a carry that grows": lambda a, b, x: lax.fori_loop(
        0, 3, lambda _, c: c + jnp.roll(c, 1, 0), a
    ),
    "stacked results": lambda a, b, x: lax.scan(lambda _, s: (0, a * s), 0, x[0])[1],
    "one entry, scaled by a product": lambda a, b, x: a[:1, :1] * (b[3] @ x[:, 0]),
    "no turns": lambda a, b, x: lax.scan(lambda c, _: (c + b, 1.0), a, length=0),
    "pairs of entries": lambda a, b, x: jnp.kron(a[:40], b[:30]).sum(1),
    "integers with a fill": lambda a, b, x: (a.astype(int) + 1) @ (9 * x).astype(int),
    "a short axis": lambda a, b, x: jnp.concatenate([a, jnp.ones((1, SIDE))]) @ x,
    "a reshape that transposes": lambda a, b, x: lax.reshape(a, (2 * SIDE, SIDE // 2), (1, 0)),
}


@pytest.mark.parametrize("name", SPARSE_THROUGHOUT)
def test_without_a_dense_square(name):
    check(SPARSE_THROUGHOUT[name], bcsr(A), bcoo(B), X, tolerance=1e-4, max_dense_bytes=SIDE**2)


def test_what_bcoo_objects_bind():
    a, b = sparse.BCOO.fromdense(A), bcoo(B)
    twice = jnp.concatenate([a.indices, a.indices[:3]])
    numbers = ((1,), (1,)), ((), ())

    def f(x):
        first = sparse.bcoo_extract(sparse.BCOO((twice[:, 0], twice), shape=A.shape), x @ x.T)
        sampled = sparse.bcoo_dot_general_sampled(x, x, a.indices, dimension_numbers=numbers)
        return a @ x, a.T @ x, (a @ b).todense() @ x, (a @ b).data.sum(), first.data, sampled

    assert_close(sparse_jit(f)(X), jax.jit(f)(X), 1e-4)
