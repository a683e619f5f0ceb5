"""The exponential of a matrix as an operator, against SciPy and the dense program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.scipy.linalg import expm
from scipy.sparse.linalg import expm_multiply

from helpers import assert_close, normal
from matrices import check_gradients, check_values, mesh, scattered
from sparse_jit import asarray, sparse_jit

pytestmark = pytest.mark.usefixtures("x64")
N = 80


def in_a_loop(a, v):
    step = expm(-a / 4)
    return lax.scan(lambda x, _: (step @ x, x[0]), v, length=3)


def algebra(a, v):
    one, other = expm(a / 2), expm(-a.T)
    return (jnp.eye(N) - 0.5 * one.conj().T @ a @ other) @ v


def lines(a, v):
    kernel = expm(-a)
    return kernel[3], kernel[:, np.array([5, 1])], kernel.sum(0), kernel @ (v + 1j)


def times(a, v):
    return jax.vmap(lambda t: expm(-t * a) @ v)(jnp.array([0, 0.5, 7]))


@pytest.mark.parametrize(("function", "dtype"), [(algebra, "c16"), (lines, "f8"), (times, "f8")])
def test_values(function, dtype):
    check_values(function, scattered(N, N, dtype), normal(N, dtype=dtype), tolerance=1e-9)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda a, v: jnp.stack([v, v * v]) @ expm(a), "c16"), (in_a_loop, "f8")],
)
def test_gradients(function, dtype):
    check_gradients(function, scattered(N, N, dtype), normal(N, dtype=dtype) / 9, tolerance=1e-8)


def test_both_modes_agree_with_differences_over_many_steps():
    a, v = asarray(mesh(60), static=True), normal(3600, dtype="c16")
    ours, change = sparse_jit(lambda a: (expm(-17j * a) @ v)[1800].real), normal(a.nse, dtype="f8")
    loss = jax.jit(lambda data: ours(a.with_data(data)))
    want = (loss(a.data + 1e-6 * change) - loss(a.data - 1e-6 * change)) / 2e-6
    assert_close(jax.grad(loss)(a.data) @ change, want, 1e-6)
    assert_close(jax.jvp(loss, [a.data], [change])[1], want, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-12)])
@pytest.mark.parametrize("target", ["kernels", "portable"])
def test_a_graph_with_a_hub(dtype, tolerance, target, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", str(int(target == "portable")))
    spokes = sp.csr_array(
        (np.full(999, 0.1), (np.zeros(999, int), np.arange(1, 1000))), (40_000,) * 2
    )
    a, v = spokes + spokes.T - mesh(200), normal(40_000, dtype=dtype)
    got = sparse_jit(lambda a, v: expm(a) @ v)(a.astype(dtype), v)
    assert got.dtype == dtype
    assert_close(got, expm_multiply(a, v.astype("f8")), tolerance)


def test_a_huge_norm_is_refused_at_once_and_a_nan_spreads():
    ours, v = sparse_jit(lambda a, v: expm(-a) @ v), np.ones(900)
    assert np.isnan(ours(mesh(30) * np.nan, v)).all()
    assert_close(ours(mesh(30) * 0, v), v, 1e-15)
    with pytest.raises(jax.errors.JaxRuntimeError, match="implicit steps"):
        ours(mesh(30) * 1e9, v).block_until_ready()


def test_a_function_that_only_resembles_it():
    a = scattered(600, 600)
    ours = sparse_jit(lambda a: expm(a, upper_triangular=True) @ jnp.ones(600))
    assert "Taylor" not in ours.explain(a)
    assert "Taylor" in sparse_jit(lambda a: expm(a) @ jnp.ones(600)).explain(a)


def test_an_iterative_solve_with_it():
    def solved(a, v):
        kernel = expm(-(a + a.T) / 9)
        return jax.scipy.sparse.linalg.cg(lambda x: kernel @ x, v, tol=1e-12)[0]

    a, v = scattered(520, 520), normal(520, dtype="f8")
    slope = jax.jit(jax.grad(sparse_jit(lambda v, a: solved(a, v).sum())))(v, asarray(a))
    assert_close(slope, expm_multiply((a + a.T) / 9, np.ones(520)), 1e-9)
