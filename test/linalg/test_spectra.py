"""A few eigenpairs and singular triplets, against LAPACK and against known spectra."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.numpy.linalg import eigh, eigvalsh, norm, svd

from helpers import assert_close, bcsr, normal
from matrices import check_gradients, check_values, mesh, never_dense, scattered
from sparse_jit import SparseJitError, asarray, sparse_jit
from sparse_jit.planning.costs import thresholds

pytestmark = pytest.mark.usefixtures("x64")
N = 150


def many_spellings(a):
    w, v = eigh(a)
    order = jnp.argsort(-w)
    values = w[:3], w[::-1][1], jnp.sqrt(abs(w))[-2:], w[np.array([0, -1])], jnp.diff(w)[0]
    values += w.min(), abs(w).max(), jnp.sort(-w)[:2], lax.top_k(w, 2), w[1:][:2]
    vectors = v[:, 1], v.T[-2:], v[:, order[:3]], (v * w)[5:9, :2], v[np.array([7, 3])][:, -1]
    return values, [abs(x) for x in vectors]


def test_many_spellings_share_one_search_at_each_end():
    a = scattered(N, N)
    check_values(many_spellings, a)
    assert "Lanczos" in never_dense(many_spellings, a).explain(a)


def lowest(a, b):
    w, v = eigh(a)
    return w[:2], abs(v[:, :3].conj().T @ b) ** 2, v[:, 1] * v[0, 1].conj()


def of_a_triangle(a, b):
    w, v = lax.linalg.eigh(a, lower=False, symmetrize_input=False)[::-1]
    return w[-1], abs(v[:, -2] @ b)


def truncated(a, b):
    u, s, vt = svd(a, full_matrices=False)
    return (u[:, :3] * s[:3]) @ (vt[:3] @ b)


def least(a, b):
    u, s, vt = svd(a, full_matrices=False)
    return s[-2:], u[:, -1] * (vt[-1] @ b)


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lowest, (N, N), "c16"),
        (of_a_triangle, (N, N), "f8"),
        (truncated, (N, 200), "c16"),
        (least, (200, N), "f8"),
        (lambda a, b: norm(a, 2) * b, (200, N), "f8"),
    ],
)
def test_gradients(function, shape, dtype):
    a = scattered(*shape, dtype)
    check_gradients(
        function, a + a.T if function is of_a_triangle else a, normal(shape[1], dtype=dtype)
    )


def test_only_one_triangle_is_read():
    check_values(lambda a: eigvalsh(a, "U", symmetrize_input=False)[:2], scattered(N, N, "c16"))


def test_a_second_derivative():
    a = asarray(scattered(N, N), static=True)

    def curvature(function, a):
        return jax.jit(jax.hessian(lambda t: function(a, t)))(jnp.array([0.3, 0.1]))

    def level(a, t):
        return sl.eigh(a + t[0] * a**2 + t[1] * jnp.diag(jnp.linspace(0, 1, N)))[0][0]

    assert_close(curvature(never_dense(level, a), a), curvature(level, a.todense()), 1e-9)


@pytest.mark.parametrize("target", ["kernels", "portable"])
def test_repeated_values(target, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", str(int(target == "portable")))

    def ends(a):
        w, v = eigh(a)
        return w[:7], v[:, :7]

    ours, links = jax.jit(sparse_jit(ends, max_dense_bytes=1 << 16)), sp.triu(mesh(6), 1)
    component = sp.diags_array(-(links + links.T).sum(1)) + links + links.T
    stored = mesh(6, 3) * 1e-300  # so that all have one pattern, and share one compiled program
    lows = sp.diags_array(np.r_[-1, -1, -1, np.zeros(213)])
    for a in (mesh(6, 3), sp.block_diag([component] * 6), sp.eye_array(216), lows, 0 * lows):
        a = sp.csr_array(a + stored)
        w, v = map(np.asarray, ours(bcsr(a)))
        assert_close(w, np.linalg.eigvalsh(a.toarray())[:7], 1e-13, scale=1)
        assert_close(v.T @ v, np.eye(7), 1e-13)
        assert_close(a @ v, v * w, 1e-13, scale=1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("f8", 1e-14)])
def test_both_crowded_ends_of_a_long_beam(dtype, tolerance):
    """Gershgorin's bound is far from the lower end, and products alone would never arrive."""
    line = mesh(20_000, 1)
    want = (2 - 2 * np.cos(np.pi * np.arange(1, 20_001) / 20_001)) ** 2 + 1
    beam = (line @ line + sp.eye_array(20_000)).astype(dtype)
    got = sparse_jit(lambda a: eigvalsh(a)[np.array([0, 1, -2, -1])])(beam)
    assert got.dtype == dtype
    assert_close(got, want[[0, 1, -2, -1]], tolerance)


def test_singular_values_of_a_wide_range_and_of_a_low_rank():
    ours = jax.jit(sparse_jit(lambda a: svd(a, compute_uv=False)[:5], max_dense_bytes=1 << 14))
    a = scattered(200, N)
    for scales in (1e-3 ** np.arange(N).clip(0, 9), np.arange(N) < 2, np.full(N, 1e-200)):
        scaled = sp.csr_array((a.data * scales[a.indices], a.indices, a.indptr), a.shape)
        assert_close(ours(bcsr(scaled)), np.linalg.svd(scaled.toarray())[1][:5], 1e-14)


def test_the_least_singular_values_of_an_ill_conditioned_matrix():
    ours = jax.jit(sparse_jit(lambda a: svd(a, compute_uv=False)[-3:], max_dense_bytes=1 << 14))
    for gaps in ([1e-9, 1, 1], [1e-3, 1e-8, 1e-12], [0, 0, 1], [0, 0, 0]):
        pairs = [[[1, 1], [1e-300, gap + 1e-300]] for gap in gaps]
        a = sp.csr_array(scattered(200, N) @ sp.block_diag([*pairs, sp.eye_array(N - 6)]))
        assert_close(ours(bcsr(a)), np.linalg.svd(a.toarray())[1][-3:], 1e-13, scale=1)


def test_principal_components_of_a_matrix_that_is_never_centred():
    check_values(lambda a: abs(svd(a - a.mean(0), full_matrices=False)[2][:2]), scattered(300, N))


def test_under_vmap_and_in_a_loop():
    def levels(a, fields):
        def level(field):
            return eigvalsh(a + field * a**2)[:2]

        return jax.vmap(level)(fields), lax.map(level, fields)

    check_values(levels, scattered(N, N), jnp.arange(3.0))


def test_no_answer_is_given_that_has_not_converged(monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", "1")
    monkeypatch.setattr(thresholds, "MOST_ITERATIONS", 30)
    ours, a = sparse_jit(lambda a: eigvalsh(a)[0]), mesh(3001, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="has not converged"):
        ours(a).block_until_ready()
    assert np.isnan(ours(a * np.nan))


def test_what_is_read_in_full_or_is_small_or_dense_stays_with_lapack():
    def both(a):
        w, v = eigh(a)
        return v[:, 0] @ v, w[:2]

    a = scattered(600, 600)
    for function, matrix in ((both, a), (lowest, scattered(N, N)), (lowest, a.toarray())):
        others = [np.ones(matrix.shape[0])] * (function is lowest)
        assert "Lanczos" not in sparse_jit(function).explain(matrix, *others)
    assert_close(sparse_jit(both)(a)[0], np.eye(600)[0], 1e-12)
    with pytest.raises(SparseJitError, match="few columns at either end"):
        sparse_jit(lambda a: eigvalsh(a).sum())(mesh(300))


def test_other_reads_are_passed_by():
    key = jax.random.key(0)

    def reads(a):
        w, v = eigh(a)
        jax.debug.callback(lambda _: None, w)
        return abs(v * v[:, 300:301])[:, :3], w[jax.random.bits(key) % 600]

    a = scattered(600, 600)
    assert_close(sparse_jit(reads)(a), reads(a.toarray()), 1e-9)


def test_the_gradient_for_a_large_dense_matrix_beside_a_sparse_one():
    a, dense, b = asarray(scattered(N, N)), normal(N, N, dtype="f8"), normal(N, dtype="f8")

    def loss(dense, a):
        return sum(x.sum() for x in lowest(dense, a @ b)) + truncated(dense, b)[0]

    got = jax.grad(never_dense(loss, a))(dense, a)
    assert_close(got, jax.grad(loss)(dense, a.todense()), 1e-9)
