"""Where algebra that is exact on paper would give another answer than the dense program's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

from helpers import HUGE, assert_close, bcoo, bcsr, check, is_sparse, normal, pruned, random_csr
from sparse_jit import asarray, sparse_jit

N = 300
A = pruned(N, N, density=0.02)
A[:, 7], A[7], A[20] = 1, 1, 0
A[20, 7] = 1
HUGE_AT_7 = np.where(np.arange(N) == 7, 1e12, 1).astype(np.float32)

HIDDEN = {
    "a default for each column": lambda a, v, x: jnp.where(a != 0, a, v) @ x,
    "a default for each row": lambda a, v, x: jnp.where(a != 0, a, v[:, None]) @ x,
    "from the left": lambda a, v, x: x.T @ jnp.where(a != 0, a, v[:, None]),
    "a masked element": lambda a, v, x: (a == 0) @ (x * v[:, None]),
    "a sum": lambda a, v, x: jnp.where(a != 0, a, v).sum(1),
    "a total": lambda a, v, x: jnp.where(a != 0, a, v).sum(),
    "an outer product": lambda a, v, x: jnp.where(a != 0, a, jnp.outer(x[:, 0], v)) @ x,
    "a low-rank default": lambda a, v, x: jnp.where(a != 0, a, x @ (x.T * v)) @ x,
    "a default whose terms cancel": lambda a, v, x: jnp.where(
        a != 0, a, (x * jnp.array([1, -1, 0.5])) @ (x.T * v)
    ).sum(0)[7:8],
    "a sparse operand": lambda a, v, x: jnp.where(a != 0, a, v) @ abs(a),
    "no sum": lambda a, v, x: jnp.einsum("ij,k->ijk", jnp.where(a != 0, 2, v), x[0]).reshape(N, -1)[
        :, 21:24
    ],
    "a batch": lambda a, v, x: jax.vmap(lambda w: jnp.where(a != 0, a, w) @ x)(jnp.stack([v, -v])),
    "in a loop": lambda a, v, x: jax.lax.map(lambda y: jnp.where(a != 0, a, v) @ y, x.T),
    "scores below the mask": lambda a, v, x: (
        jax.nn.softmax(jnp.where(a != 0, -1e6, -1e4)) @ (x * v[:, None])
    )[8:],
    "centring": lambda a, v, x: (a * v - jnp.where(v > 1, v, 0)).T[7:8] @ x,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_term_that_the_dense_program_never_adds(name):
    a = abs(A) if name != "centring" else np.where(np.arange(N) == 7, 1, A)
    x = abs(normal(N, 3))
    check(HIDDEN[name], bcsr(a), HUGE_AT_7, x, tolerance=1e-4, max_dense_bytes=N * N)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_reaches_the_same_elements(bad):
    def f(a, v):
        return jnp.exp(-a) @ v, jnp.where(a != 0, 2, v) @ jnp.ones(N), jnp.where(a != 0, 2, bad) @ v

    check(f, bcoo(A), np.where(np.arange(N) == 7, bad, 1).astype(np.float32))
    check(f, bcoo(A), np.where(np.arange(N) == 9, bad, 1).astype(np.float32))


def test_the_gradient_of_a_softmax_with_scores_below_the_mask():
    def loss(scale, a, x):
        weights = jax.nn.softmax(jnp.where(a != 0, -1e6 * scale, -1e4))
        return ((weights @ x)[8:] ** 2).sum()

    x = normal(N, 4) * HUGE_AT_7[:, None]
    check(jax.grad(loss, (0, 2)), np.float32(1), bcsr(A), x, tolerance=1e-4)


def test_hidden_terms_cost_no_more_than_the_entries_do():
    full = sp.coo_array((np.ones(HUGE), (np.arange(HUGE), np.full(HUGE, 7))), (HUGE, HUGE))
    matrix = (abs(random_csr(HUGE, HUGE, HUGE)) + full).astype(np.float32)
    got = sparse_jit(lambda a, x: (a == 0) @ x)(bcsr(matrix), jnp.ones(HUGE).at[7].set(1e30))
    np.testing.assert_array_equal(got, HUGE - np.diff(matrix.indptr))


def test_zero_over_zero_marks_what_is_missing():
    a, b = pruned(40, 30), pruned(40, 30, seed=1)
    assert not is_sparse(check(lambda a, b: a / b, bcsr(a), bcoo(b)))
    check(lambda a: jnp.nanmean(a / (a != 0), 1), bcsr(a), max_dense_bytes=0)
    assert is_sparse(check(lambda a, b: jnp.where(b != 0, a / b, 0), bcsr(a), bcoo(b)))
    by_dense = sparse_jit(lambda a, d: (a / d, a / abs(a).sum(1, keepdims=True)))(bcsr(a), b)
    assert all(map(is_sparse, by_dense))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("dtype", "portable"),
    [("float32", "0"), ("float64", "0"), ("complex64", "0"), ("float64", "1")],
)
def test_long_sums_are_as_accurate_as_dense_ones(dtype, portable, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", portable)
    length, term = 1_000_003, np.array(0.7, dtype)
    dense = np.zeros((length, 4), dtype)
    dense[:, 1], dense[:200, 2], dense[:, 3], dense[5000, 3] = term, term, term, np.inf
    ones, is_complex = jnp.ones((length, 8), dtype), dtype == "complex64"

    def f(a, x):
        return a.sum(0), (a[:, :, None] * x[:, None]).sum(0)[:, 0]

    want = np.array([0, length, 200]) * np.longdouble(term.real)
    for got in jax.jit(sparse_jit(f))(asarray(dense), ones):
        np.testing.assert_allclose(got[:3], want, 8 * np.finfo(dtype).eps)
        assert got[3].real == np.inf or is_complex


def test_a_product_with_a_very_long_row():
    dense = np.full((2, 1_000_003), 0.7, np.float32)
    got = sparse_jit(jnp.matmul)(bcsr(np.pad(dense, ((0, 9), (0, 0)))), jnp.ones((1_000_003, 32)))
    np.testing.assert_allclose(got[:2], 0.7 * 1_000_003, 1e-5)


def test_a_covariance_stays_sparse_and_right_where_a_column_has_a_large_mean():
    data = pruned(4000, 50, density=0.05)
    data[:, 7] = 1e6 + np.arange(4000) % 3

    def covariance(a, mean):
        return (a - mean).T @ (a - mean)

    mean = data.mean(0, float).astype(np.float32)
    got = sparse_jit(covariance, max_dense_bytes=100_000)(bcsr(data), mean)
    assert_close(got, covariance(data.astype(float), mean), 1e-4)
