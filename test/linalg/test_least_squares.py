"""Least squares by SVD and by QR, against the dense program and against known solutions."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
import scipy.sparse as sp
from jax.numpy.linalg import lstsq, pinv, qr
from jax.scipy.linalg import solve_triangular

from helpers import assert_close, bcsr, normal
from matrices import check_gradients, check_values, mesh, never_dense, scattered
from sparse_jit import sparse_jit

pytestmark = pytest.mark.usefixtures("x64")
TALL, WIDE = (130, 90), (90, 130)


def by_lineax(solver):
    return lambda a, b: lineax.linear_solve(lineax.MatrixLinearOperator(a), b, solver).value


def by_qr(a, b):
    q, r = qr(a)
    return solve_triangular(r, q.conj().T @ b)


def batches(a, b):
    sides, scales = jnp.stack([b, b * b]), jnp.arange(1, 3.0)
    mapped = jax.vmap(lambda b: lstsq(a, b)[0])(sides)
    return lstsq(a, sides.T, 1e-9)[:2], mapped, jax.vmap(lambda s: lstsq(a * s, b)[0])(scales)


PROGRAMS = {
    "lstsq": lambda a, b: lstsq(a, b)[0],
    "pinv": lambda a, b: (pinv(a) @ b, b[: a.shape[0]] @ pinv(a.T)),
    "batches": batches,
    "qr": by_qr,
    "lineax's QR": by_lineax(lineax.QR()),
    "lineax's SVD": by_lineax(lineax.SVD()),
}


@pytest.mark.parametrize(
    ("name", "shape"), [("batches", TALL), ("lineax's QR", WIDE), ("lineax's SVD", WIDE)]
)
def test_values(name, shape):
    check_values(PROGRAMS[name], scattered(*shape, "c16"), normal(shape[0], dtype="c16"))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("lstsq", TALL, "c16"),
        ("lstsq", WIDE, "f8"),
        ("pinv", TALL, "f8"),
        ("qr", TALL, "c16"),
        ("lineax's QR", TALL, "f8"),
    ],
)
def test_gradients(name, shape, dtype):
    check_gradients(PROGRAMS[name], scattered(*shape, dtype), normal(shape[0], dtype=dtype))


def test_accuracy_follows_the_condition_and_not_its_square(solver):
    base, x = scattered(*TALL), normal(TALL[1], dtype="f8")
    ours = jax.jit(never_dense(PROGRAMS["lstsq"], base))
    for gap in (1, 1e-3, 1e-5, 1e-8, 1e-11):
        # Each odd column is nearly the one before it, which no scaling mends.
        pair = sp.block_diag([[[1, 1], [0, gap]]] * (TALL[1] // 2))
        a = sp.csr_array(base @ pair)
        condition = np.linalg.cond(a.toarray())
        assert condition > 1 / gap
        assert_close(ours(bcsr(a), a @ x), x, 1e-15 * condition)


def test_a_matrix_without_full_rank_is_an_error_whose_remedy_works(solver):
    edges = sp.triu(mesh(30), 1).tocoo()
    rows = np.tile(np.arange(edges.nnz), 2)
    a = sp.csr_array((np.repeat([1.0, -1], edges.nnz), (rows, np.concatenate(edges.coords))))
    b, ours = normal(edges.nnz, dtype="f8"), never_dense(PROGRAMS["lstsq"], a)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"without full rank.*identity"):
        ours(a, b).block_until_ready()
    damped = sp.csr_array(sp.vstack([a, 1e-5 * sp.eye_array(900)]))
    assert_close(ours(damped, np.pad(b, (0, 900))), np.linalg.lstsq(a.toarray(), b)[0], 1e-4)


def test_without_full_rank_the_dense_program_answers_if_it_fits():
    def fits(a, b):
        q, _ = qr(a)
        return lstsq(a, b)[0], jnp.linalg.norm(q @ (q.T @ b)) <= jnp.linalg.norm(b)

    a, b = sp.csr_array(scattered(600, 500) * (np.arange(500) != 7)), normal(600, dtype="f8")
    assert_close(sparse_jit(fits)(a, b), (np.linalg.lstsq(a.toarray(), b)[0], True), 1e-10)


def test_a_dense_matrix_beside_a_sparse_one_keeps_the_derivative_of_its_truncation():
    def loss(dense, a):
        return jnp.sin(lstsq(dense, lstsq(a, np.ones(len(a)))[0], 0.3)[0]).sum()

    a, dense = scattered(*TALL), normal(90, 40, dtype="f8") * np.linspace(1, 0.05, 40)
    want = jax.jit(jax.grad(loss))(dense, a.toarray())
    assert_close(jax.jit(jax.grad(never_dense(loss, a)))(dense, bcsr(a)), want, 1e-9)


def test_a_cutoff_that_would_drop_a_value_is_not_ignored():
    a, b = scattered(*TALL, "f4"), normal(TALL[0])
    ours = never_dense(lambda a, b, rcond: lstsq(a, b, rcond)[0], a)
    limit = np.float32(1 / np.linalg.cond(a.toarray()))
    assert_close(ours(a, b, 0.9 * limit), np.linalg.lstsq(a.toarray(), b)[0], 1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="rcond"):
        ours(a, b, 1.1 * limit).block_until_ready()


def test_another_filter_is_not_taken_for_the_pseudo_inverse():
    def ridge(a, b):
        u, s, vt = jnp.linalg.svd(a, full_matrices=False)
        kept = jnp.where(s > 0.2 * s[0], s, 1)
        return vt.T @ (s / (s**2 + 1) * (u.T @ b)), vt.T @ (u.T @ b / kept), vt.T @ (u.T @ b)

    a, b = scattered(600, 500), normal(600, dtype="f8")
    assert_close(sparse_jit(ridge)(a, b), ridge(a.toarray(), b), 1e-10)


@pytest.mark.parametrize("method", [optimistix.GaussNewton, optimistix.LevenbergMarquardt])
def test_optimistix_at_size(method):
    def residuals(u, target):
        return u + u**3 - target - target**3, jnp.tanh(jnp.diff(u)) - jnp.tanh(jnp.diff(target))

    def fit(target):
        return optimistix.least_squares(residuals, method(1e-9, 1e-9), 0 * target, target).value

    target = np.sin(np.arange(100_000) / 7)
    assert_close(sparse_jit(fit)(target), target, 1e-8)
