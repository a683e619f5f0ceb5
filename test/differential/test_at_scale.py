"""Whole programs on a matrix that cannot be made dense, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.experimental import sparse
from jax.experimental.sparse import BCOO

from helpers import HUGE as N
from helpers import assert_close, bcoo, bcsr, normal, random_csr, with_data
from sparse_jit import runtime, sparse_jit

A, B = random_csr(N, N, 2 * N), random_csr(N, N, 2 * N, seed=1)
B = B + A.multiply(np.arange(N) % 2).astype(np.float32).tocsr()
x, U, V = normal(N), normal(N, 8, seed=1), normal(N, 8, seed=2)
rows = np.random.default_rng(0).permutation(N)[: N // 2].astype(np.int32)
ROW, COLUMN = A.tocoo().coords
SCORES = (U[ROW] * V[COLUMN]).sum(1)


def on_pattern(values):
    return sp.csr_array((values, A.indices, A.indptr), shape=A.shape)


def attention(empty_rows):
    weights = on_pattern(np.exp(SCORES.astype(float)))
    totals = weights.sum(1)[:, None]
    return np.where(totals > 0, weights @ V / np.maximum(totals, 1e-300), empty_rows)


def zeroed(at):
    return sp.diags_array(1.0 * ~np.isin(np.arange(N), at))


# Each has the dense program of (a, b, x, U, V, rows), and SciPy's answer.
CASES = {
    "sum and product": (lambda a, b, *_: (a - 2 * b, a * b), lambda: (A - 2 * B, A * B)),
    "where and clip": (
        lambda a, b, *_: jnp.where(a > 0, jnp.clip(b, -1, 1), 0),
        lambda: B.minimum(1).maximum(-1) * (A > 0),
    ),
    "reductions": (
        lambda a, *_: (
            a.min(0),
            a.argmax(1),
            jnp.count_nonzero(a, 0),
            (a > 1).any(1),
            jnp.linalg.norm(a),
        ),
        lambda: (
            A.min(0).toarray(),
            A.argmax(1),
            (A != 0).sum(0),
            (A > 1).sum(1) > 0,
            sp.linalg.norm(A),
        ),
    ),
    "variance": (
        lambda a, *_: (N * a.var(1), jnp.exp(a).mean(), (a + 1).prod(0)[:50]),
        lambda: ((A * A).sum(1) - A.sum(1) ** 2 / N, 1.0, (A[:, :50].toarray() + 1).prod(0)),
    ),
    "products": (lambda a, b, *_: (a @ b.T, a.T @ b), lambda: (A @ B.T, A.T @ B)),
    "sums of a product": (
        lambda a, b, x, *_: ((a @ b).sum(0), abs(a @ b).max(1), (a @ b) @ x),
        lambda: ((A @ B).sum(0), abs(A @ B).max(1).toarray(), A @ (B @ x)),
    ),
    "masked products": (
        lambda a, b, x, u, v, _: (a * (u @ v.T), a * (a @ b), jnp.where(a != 0, a - u @ v.T, 0)),
        lambda: (on_pattern(A.data * SCORES), A * (A @ B), on_pattern(A.data - SCORES)),
    ),
    "scaling": (
        lambda a, b, x, u, *_: (x[:, None] * a * x) @ u,
        lambda: x[:, None] * (A @ (x[:, None] * U)),
    ),
    "attention": (
        lambda a, b, x, u, v, _: (
            jax.nn.softmax(u @ v.T, where=a != 0) @ v,
            jax.nn.softmax(jnp.where(a != 0, u @ v.T, -9e15)) @ v,
        ),
        lambda: (attention(0), attention(V.mean(0))),
    ),
    "diagonals": (
        lambda a, b, x, *_: (
            a + 2 * jnp.eye(N),
            a + jnp.diag(x),
            jnp.tril(a),
            jnp.trace(a),
            1 + jnp.diagonal(a, 1),
        ),
        lambda: (
            A + 2 * sp.eye_array(N),
            A + sp.diags_array(x),
            sp.tril(A),
            A.trace(),
            1 + A.diagonal(1),
        ),
    ),
    "structure": (
        lambda a, b, *_: (
            a.reshape(2 * N, -1),
            jnp.hstack([a, b]),
            a[5::3, ::-1],
            jnp.pad(a, 1)[1:-1, 1:-1],
        ),
        lambda: (A.reshape(2 * N, -1), sp.hstack([A, B]), A[5::3, ::-1], A),
    ),
    "indexing": (
        lambda a, b, x, u, v, r: (a[r], a[jnp.ix_(r, r)], jnp.take(a, r, 1), 1 + a[r, r], a[r] @ x),
        lambda: (A[rows], A[rows][:, rows], A[:, rows], 1 + A[rows, rows], A[rows] @ x),
    ),
    "updates": (
        lambda a, b, x, u, v, r: (
            a.at[r].set(0).at[:, r].set(0).at[r, r].set(1),
            a.at[r, r].add(1),
        ),
        lambda: (
            zeroed(rows) @ A @ zeroed(rows) + sp.eye_array(N) - zeroed(rows),
            A + sp.eye_array(N) - zeroed(rows),
        ),
    ),
    "control flow": (
        lambda a, b, x, *_: (
            lax.cond(x[0] > 99, lambda: a, lambda: 2 * b),
            lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + b), (0, a))[1],
            lax.scan(lambda h, m: (m @ h, None), x, jnp.stack([a, b]))[0],
        ),
        lambda: (2 * B, A + 2 * B, B @ (A @ x)),
    ),
}


@pytest.mark.parametrize(("convert", "under_jit"), [(bcsr, False), (bcoo, True)])
@pytest.mark.parametrize("name", CASES)
def test_without_densifying(name, convert, under_jit):
    function, oracle = CASES[name]
    want = oracle()
    formats = jax.tree.map(lambda result: "sparse" if sp.issparse(result) else None, want)
    ours = sparse_jit(function, output_format=formats, nse=8 * N if under_jit else None)
    assert_close(
        (jax.jit(ours) if under_jit else ours)(convert(A), convert(B), x, U, V, rows), want, 1e-4
    )


GRADIENTS = {
    "product": (lambda a: (U * (a @ V)).sum(), lambda: SCORES),
    "two products": (lambda a: (a @ a).sum(), lambda: A.sum(0)[ROW] + A.sum(1)[COLUMN]),
    "selected rows": (lambda a: (a[rows] @ x).sum(), lambda: np.isin(ROW, rows) * x[COLUMN]),
    "cleared rows": (
        lambda a: (a.at[rows].set(0) @ x).sum(),
        lambda: ~np.isin(ROW, rows) * x[COLUMN],
    ),
    "diagonal": (
        lambda a: jnp.diagonal(a).sum() + (a[1:] ** 2).sum(),
        lambda: (ROW == COLUMN) + 2 * A.data * (ROW > 0),
    ),
    "row maxima": (lambda a: a.max(1).sum(), lambda: A.data == A.max(1).toarray()[ROW]),
    "scan": (
        lambda a: lax.scan(lambda h, _: (a @ h, None), x, length=2)[0].sum(),
        lambda: (A @ x)[COLUMN] + A.sum(0)[ROW] * x[COLUMN],
    ),
    "cond": (
        lambda a: lax.cond(a.sum() > 1e9, jnp.sum, lambda a: x @ a @ x, a),
        lambda: x[ROW] * x[COLUMN],
    ),
    "checkpoint": (
        jax.checkpoint(lambda a: jnp.sin(a @ x).sum()),
        lambda: np.cos(A @ x)[ROW] * x[COLUMN],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_without_densifying(name):
    function, oracle = GRADIENTS[name]
    a = bcsr(A)
    got = jax.jit(jax.grad(lambda data: sparse_jit(function)(with_data(a, data))))(a.data)
    assert_close(got, oracle(), 1e-4)


def test_a_mask_spares_a_product_that_is_full():
    line = sp.coo_array((x, (np.arange(N), np.zeros(N, int))), shape=(N, N))
    got = sparse_jit(lambda m, a: m * (a @ a.T))(bcsr(A), bcoo(line))
    assert_close(got, on_pattern(A.data * x[ROW] * x[COLUMN]))


def test_tensor_contractions():
    rng = np.random.default_rng(0)
    index, values = rng.integers(0, N, (5000, 3), np.int32), normal(5000)
    tensor, (i, j, k) = BCOO((values, index), shape=(N, N, N)), index.T
    want = np.zeros((N, 8))
    np.add.at(want, i, values[:, None] * U[j] * V[k])
    assert_close(sparse_jit(lambda *xs: jnp.einsum("ijk,jr,kr->ir", *xs))(tensor, U, V), want)
    got = sparse_jit(jnp.dot, output_format="sparse")(tensor, x)
    assert_close(got, sp.csr_array((values * x[k], (i, j)), shape=(N, N)))


def test_a_billion_columns():
    index = jnp.array([[5, 999_999_999], [999_999_999, 7], [5, 7]])
    a = BCOO((jnp.array([2.0, 3.0, 4.0]), index), shape=(10**9, 10**9))
    square, total = sparse_jit(lambda a: (a @ a, (a + a.T).sum()), output_format="sparse")(a)
    assert (square.indices.tolist(), square.data.tolist(), total) == ([[5, 7]], [6.0], 18.0)


def test_sparse_objects_that_the_function_closes_over():
    a, b = bcoo(A), bcoo(B)
    got = sparse_jit(
        lambda x: (a @ x, x @ a, bcsr(A) @ x, (a @ b) @ x, sparse.todense(a).sum(0), a.T @ x)
    )(x)
    assert_close(got, (A @ x, x @ A, A @ x, A @ (B @ x), A.sum(0), x @ A), 1e-4)


def test_scratch_follows_the_operands_not_the_terms():
    a, block = bcoo(random_csr(N // 2, N // 2, 5 * N)), normal(N // 2, 64)
    compiled = jax.jit(sparse_jit(jnp.matmul)).lower(a, block).compile()
    runtime.arena_peak_bytes()
    compiled(a, block).block_until_ready()
    used = compiled.memory_analysis().temp_size_in_bytes + runtime.arena_peak_bytes()
    assert used < a.nse * block[0].nbytes / 4


def test_the_gradient_through_entries_that_are_overwritten():
    a, at = bcsr(A), (ROW[:1000], COLUMN[:1000])
    f = sparse_jit(lambda a, at: (a.at[at].set(1) @ x).sum())
    got = jax.jit(jax.grad(lambda data: f(with_data(a, data), at)))(a.data)
    assert_close(got, x[COLUMN] * (np.arange(A.nnz) >= 1000))


def test_a_few_rows_of_a_dense_product():
    f = sparse_jit(lambda a, u, v, r: ((u @ v.T)[r] @ a, (u @ v.T)[:2] @ a))
    assert_close(f(bcsr(A), U, V, rows[:3]), (U[rows[:3]] @ V.T @ A, U[:2] @ V.T @ A))


def test_distances_along_the_edges():
    f = sparse_jit(lambda a, u: a * abs(u[:, None] - u).max(-1) * ((u[:, None] - u) ** 2).sum(-1))
    steps = U[ROW] - U[COLUMN]
    assert_close(f(bcsr(A), U), on_pattern(A.data * abs(steps).max(1) * (steps**2).sum(1)))


def test_sums_along_the_axis_that_the_fill_varies_along():
    got = sparse_jit(lambda a, x: ((a - x).sum(1), ((a - x) ** 2).mean()))(bcsr(A), x / 100)
    shift = x.astype(float) / 100
    squares = (A * A).sum() - 2 * A.sum(0) @ shift + N * shift @ shift
    assert_close((got[0], 1e4 * got[1]), (A.sum(1) - shift.sum(), 1e4 * squares / N**2), 1e-4)


def test_a_fill_that_is_an_outer_product():
    got = sparse_jit(lambda a, u: (a - jnp.outer(u[:, 0], u[:, 1]) / N) @ x)(bcsr(A), U)
    assert_close(got, A @ x - U[:, 0] * (U[:, 1] @ x) / N)


def test_the_gradient_through_centred_columns():
    a, f = bcsr(A), sparse_jit(lambda a: (U * ((a - a.mean(0)) @ V)).sum())
    got = jax.grad(lambda data: f(with_data(a, data)))(a.data)
    assert_close(got, SCORES - V[COLUMN] @ U.mean(0))


def test_the_gradient_through_a_branch():
    a, f = (
        bcsr(A),
        sparse_jit(lambda a, p: lax.cond(p, lambda: (a @ x).sum(), lambda: (a * a).sum())),
    )
    slope = jax.jit(jax.grad(lambda data, p: f(with_data(a, data), p)))
    assert_close([slope(a.data, p) for p in (True, False)], [x[COLUMN], 2 * A.data])
