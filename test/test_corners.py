"""The branches of rules and rewrites that few programs reach, each against the dense program."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import sparse

from helpers import assert_close, bcoo, bcsr, check, normal, pruned
from sparse_jit import SparseJitError, asarray, sparse_jit

SIDE = 160  # a square is then large enough to be kept lazy
A, B, X = (
    pruned(SIDE, SIDE, density=0.02),
    pruned(SIDE, SIDE, seed=1, density=0.02),
    normal(SIDE, 4),
)
ROWS, BEYOND = np.array([5, 0, 5, 9]), np.array([3, SIDE + 7])


def halved_until_small(a, limit):
    return lax.while_loop(lambda c: abs(c).sum() > limit, lambda c: c / 2, a)


def on_edges(a, x):
    return (a != 0)[:, :, None] * (x[:, None] - x)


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


ON_EDGES = {
    "a network": lambda a, x: jnp.sin(jnp.sin(on_edges(a, x)) @ x[:4]).sum(1),
    "features side by side": lambda a, x: (
        jnp.concatenate([jnp.sin(on_edges(a, x)), on_edges(a, 2 * x)], 2) @ x[:8]
    ).sum(1),
    "heads": lambda a, x: jnp.sin(on_edges(a, x).reshape(SIDE, SIDE, 2, 2)).sum(3).max(1),
    "some features": lambda a, x: jnp.sin(jnp.tile(on_edges(a, x), 2)[..., 1:7]).sum(1),
    "a sum of vectors": lambda a, x: jnp.einsum("ijf,fg->ig", jnp.sin(on_edges(a, x)), x[:4]),
    "the vectors themselves": lambda a, x: (jnp.sin(on_edges(a, x)) @ x[:4])[::-1].sum(0),
}


@pytest.mark.parametrize("name", ON_EDGES)
def test_a_vector_for_each_edge(name):
    check(ON_EDGES[name], bcsr(A), X, tolerance=1e-4, max_dense_bytes=SIDE**2)


def test_what_bcoo_objects_bind():
    a, b = sparse.BCOO.fromdense(A), bcoo(B)
    twice = jnp.concatenate([a.indices, a.indices[:3]])
    numbers = ((1,), (1,)), ((), ())

    def f(x):
        first = sparse.bcoo_extract(sparse.BCOO((twice[:, 0], twice), shape=A.shape), x @ x.T)
        sampled = sparse.bcoo_dot_general_sampled(x, x, a.indices, dimension_numbers=numbers)
        return a @ x, a.T @ x, (a @ b).todense() @ x, (a @ b).data.sum(), first.data, sampled

    assert_close(sparse_jit(f)(X), jax.jit(f)(X), 1e-4)


def test_a_sparse_result_whose_fill_is_known_only_at_run_time():
    shifted = sparse_jit(lambda a, s: a + s, output_format="sparse", max_dense_bytes=SIDE**2)
    assert_close(shifted(bcsr(A), 0.0), A)
    with pytest.raises(Exception, match="is not zero where nothing is stored"):
        jax.block_until_ready(shifted(bcsr(A), 1.0))


def test_a_fill_value_for_rows_out_of_range():
    rows = sparse_jit(lambda a, at: a.at[at].get(mode="fill"), output_format="sparse")
    assert_close(rows(bcsr(A), ROWS), A[ROWS])
    with pytest.raises(Exception, match="has an index out of range"):
        jax.block_until_ready(rows(bcsr(A), BEYOND))


def test_a_carry_that_outgrows_any_static_room(monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", "1")  # kernels count its entries
    tall = sparse.BCOO((jnp.ones(1), jnp.zeros((1, 2), int)), shape=(10**5, 10**5))
    grow = sparse_jit(lambda a: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + c[::-1], a))
    with pytest.raises(SparseJitError, match="a carry whose pattern grows needs a static size"):
        jax.jit(grow)(tall)


def test_sparse_values_between_devices():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")

    def f(a, x):
        def own(rows, x):
            return 2 * rows, lax.psum(rows, "d"), lax.psum(x.T @ x, "d")

        specs = {"in_specs": P("d"), "out_specs": (P("d"), P(), P())}
        return jax.shard_map(own, mesh=mesh, **specs)(a, x)

    want = 2 * A, A.reshape(2, -1, SIDE).sum(0), X.T @ X
    assert_close(sparse_jit(f)(bcoo(A), X), want, 1e-4)


def test_a_solve_from_the_pivots_and_a_transposed_one():
    a = A + 9 * np.eye(SIDE, dtype="f4")

    def f(a, x):
        factors, pivots, _ = lax.linalg.lu(a)
        rows = x[lax.linalg.lu_pivots_to_permutation(pivots, SIDE)]
        halfway = sl.solve_triangular(factors, rows, lower=True, unit_diagonal=True)
        return sl.solve_triangular(factors, halfway), sl.lu_solve((factors, pivots), x, trans=1)

    check(f, asarray(a), X, max_dense_bytes=SIDE**2)
