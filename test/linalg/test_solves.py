"""Direct solves, determinants and Jacobians, against the dense program and against SciPy."""

import gc

import diffrax
import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import lineax
import numpy as np
import optimistix
import pytest
import scipy.io
import scipy.sparse as sp
from jax import lax
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu, spsolve

from helpers import HUGE, assert_close, bcoo, bcsr, check, normal, random_csr, to_scipy
from matrices import mesh
from sparse_jit import SparseJitError, asarray, sparse_jit
from sparse_jit.runtime.solves import work_done

pytestmark = pytest.mark.usefixtures("x64")
SIDE, LARGE = 12, 320


def general(side=SIDE, dtype="f8", seed=0):
    line = sp.diags_array([-1, 3.0, -1], offsets=[-1, 0, 1], shape=(side, side))
    a, rng = sp.csr_array(sp.kronsum(line, line), dtype=dtype), np.random.default_rng(seed)
    a.data *= rng.uniform(0.8, 1.2, a.nnz)
    if a.dtype.kind == "c":
        a.data *= np.exp(0.3j * rng.random(a.nnz))
    return a


def positive(side=SIDE, dtype="f8"):
    a = general(side, dtype)
    return sp.csr_array(a + a.conj().T)


def several(b):
    return jnp.stack([b, b * b, 1 + b], 1)


def in_a_loop(a, b):
    factors = sl.lu_factor(a)
    return lax.fori_loop(0, 3, lambda _, x: sl.lu_solve(factors, x), b)


GENERAL = {
    "solve": jnp.linalg.solve,
    "sum": lambda a, b: sl.solve(a.T + jnp.diag(b) / 9, several(b)),
    "zero diagonal": lambda a, b: jnp.linalg.solve(a[::-1], b),
    "lu": lambda a, b: sl.lu_solve(sl.lu_factor(a), several(b), trans=2),
    "triangle": lambda a, b: sl.solve_triangular(a, b, lower=True, trans=2),
    "unit triangle": lambda a, b: sl.solve_triangular(a / 4, several(b), unit_diagonal=True),
    "slogdet": lambda a, b: jnp.multiply(*jnp.linalg.slogdet(a[::-1])) * b / 99,
    "vmap": lambda a, b: jax.vmap(lambda s: jnp.linalg.solve(a * s, b))(jnp.arange(1, 4.0)),
    "loop": in_a_loop,
}
POSITIVE = {
    "pos": lambda a, b: sl.solve(a, b, assume_a="pos"),
    "cholesky": lambda a, b: sl.cho_solve((jnp.linalg.cholesky(a), True), b),
    "cho_factor": lambda a, b: sl.cho_solve(sl.cho_factor(a + a.conj().T), several(b)),
    "log-determinant": lambda a, b: jnp.log(jnp.diag(jnp.linalg.cholesky(a))).sum() * b / 99,
}
PROGRAMS = GENERAL | POSITIVE


def gradient(function, b):
    return jax.grad(lambda a: jnp.sin(function(a, b).real).sum())


def operands(name, dtype):
    a = (positive if name in POSITIVE else general)(dtype=dtype)
    ours = sparse_jit(PROGRAMS[name], max_dense_bytes=a.shape[0] ** 2)
    return ours, asarray(a, static=True), jnp.asarray(a.toarray()), normal(SIDE**2, dtype=dtype)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    ours, a, dense, b = operands(name, "c16")
    assert_close(ours(a, b), jax.jit(PROGRAMS[name])(dense, b), 1e-11)
    want = jax.jit(gradient(PROGRAMS[name], b))(dense) * (dense != 0)
    assert_close(jax.jit(gradient(ours, b))(a), want, 1e-11)


@pytest.mark.parametrize("name", ["solve", "cholesky", "triangle"])
def test_second_derivatives(name):
    def along_itself(function, a):
        return jax.jit(lambda a: jax.jvp(gradient(function, b), (a,), (a,))[1])(a)

    ours, a, dense, b = operands(name, "f8")
    assert_close(along_itself(ours, a), along_itself(PROGRAMS[name], dense) * (dense != 0), 1e-11)


ONE_TRIANGLE = {
    "upper": lambda a, b: sl.cho_solve(sl.cho_factor(a), b),
    "lower": lambda a, b: sl.cho_solve(sl.cho_factor(a, lower=True), several(b)),
    "log-determinant": lambda a, b: jnp.log(jnp.diag(sl.cholesky(a)).real).sum() * b / 99,
}


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("name", ONE_TRIANGLE)
def test_the_gradient_of_a_factor_of_one_triangle(name, dtype):
    function, a = ONE_TRIANGLE[name], asarray(positive(dtype=dtype), static=True)
    b = normal(SIDE**2, dtype=dtype)
    want = jax.jit(gradient(function, b))(a.todense())[a.coords]
    assert_close(jax.jit(gradient(sparse_jit(function), b))(a).data, want, 1e-10)


def test_that_gradient_is_sparse_and_agrees_with_differences_at_size():
    a, b = asarray(positive(LARGE), static=True), normal(LARGE**2, dtype="f8")
    loss = jax.jit(lambda x: sparse_jit(ONE_TRIANGLE["upper"])(a.with_data(x), b) @ b)
    step = 1e-5 * normal(a.nse, dtype="f8")
    change = (loss(a.data + step) - loss(a.data - step)) / 2
    assert_close(jax.grad(loss)(a.data) @ step, change, 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_single_precision(dtype):
    check(jnp.linalg.solve, bcoo(general(dtype=dtype)), normal(SIDE**2, dtype=dtype))


def by_rows(solve, factor, count):
    def program(a, b):
        factors = factor(a + a.T)
        return jax.vmap(lambda v: solve(factors, v))(jnp.outer(jnp.arange(count) + 1, b) ** 2 / 99)

    return program


def with_a_function_of_the_users(a, b):
    @jax.jit
    def diagonal(factor):
        return jnp.diag(factor) ** 2

    return jnp.log(diagonal(jnp.linalg.cholesky(a))).sum()


def in_moved_axes(a, b):
    stack = a * (1 + jnp.arange(6.0).reshape(2, 3, 1, 1))
    turned = jnp.linalg.cholesky(stack).transpose(1, 0, 2, 3)
    cube = jnp.moveaxis(a * (1 + b**2)[:, None, None], 0, 2)
    mapped = jax.vmap(lambda a: jnp.linalg.slogdet(a)[1], 2)(cube)
    return jnp.log(jnp.diagonal(turned, 0, -2, -1)).sum(-1) * mapped[3] / 99


LOOK_ALIKE = {
    "few rows": by_rows(sl.lu_solve, sl.lu_factor, 3),
    "as many rows": by_rows(sl.cho_solve, sl.cho_factor, 36),
    "a name": with_a_function_of_the_users,
    "moved axes": in_moved_axes,
}


@pytest.mark.parametrize("name", LOOK_ALIKE)
def test_what_only_looks_like_a_plain_solve(name):
    function, a, b = LOOK_ALIKE[name], asarray(positive(6), static=True), normal(36, dtype="f8")
    ours = sparse_jit(function, max_dense_bytes=36**2 if name == "few rows" else 2**30)
    assert_close(ours(a, b), function(dense := a.todense(), b), 1e-11)
    got = jax.jvp(lambda a: ours(a, b), (a,), (a,))
    assert_close(got, jax.jvp(lambda a: function(a, b), (dense,), (dense,)), 1e-11)


def test_a_stored_zero_without_its_mirror_image():
    listed = positive().tocoo()
    coords = np.append(listed.row, [0, 5, 99]), np.append(listed.col, [26, 7, 3])
    a = asarray((np.append(listed.data, [0, 0, 0]), coords), shape=listed.shape, static=True)
    slope = jax.grad(sparse_jit(lambda a: jnp.linalg.slogdet(a)[1]))(a)
    assert_close(slope.data, np.linalg.inv(listed.toarray()).T[a.coords], 1e-13)


def test_factors_that_a_branch_in_a_loop_replaces():
    def chord(a, b):
        def turn(n, state):
            factors, x = state
            factors = lax.cond(n % 2, lambda: sl.lu_factor(a + jnp.diag(x**2)), lambda: factors)
            return factors, sl.lu_solve(factors, x)

        return lax.fori_loop(0, 5, turn, (sl.lu_factor(a), b))[1]

    check(chord, bcsr(general()), normal(SIDE**2, dtype="f8"), max_dense_bytes=SIDE**4)


def test_lu_factors_that_are_read_have_the_dense_values_or_are_refused():
    check(lambda a: sl.lu_factor(a[::-1]), bcsr(positive()))
    with pytest.raises(SparseJitError, match="reordered matrix"):
        sparse_jit(lambda a: sl.lu_factor(a)[0].sum())(bcsr(positive(LARGE)))


@pytest.mark.parametrize(("side", "dtype"), [(SIDE, "c16"), (70, "f4")])
def test_a_cholesky_factor_that_is_read_has_the_dense_values(side, dtype):
    """The wider one has so much fill that it is factored in supernodes."""

    def samples(a, z):
        low, scales = jnp.linalg.cholesky(a), jnp.arange(1, 3, dtype=z.real.dtype)
        mapped = jax.vmap(lambda s: z @ jnp.linalg.cholesky(a * s))(scales[: 1 + (side == SIDE)])
        return low @ z, sl.solve_triangular(low.T, z), jnp.diag(low), sl.cholesky(a) @ z, mapped

    a, z = (
        positive(side, dtype)[: 40 * side, : 40 * side],
        normal(side * min(side, 40), dtype=dtype),
    )
    a = (
        a
        if side == SIDE
        else sp.csr_array(
            a + sp.eye_array(len(z), k=150) / 9 + sp.eye_array(len(z), k=-150) / 9, dtype=dtype
        )
    )
    check(
        samples, bcsr(a), z, max_dense_bytes=len(z) ** 2, tolerance=1e-5 if dtype == "f4" else 1e-12
    )


def test_a_factor_that_is_read_may_fail_or_have_too_much_fill():
    sample = sparse_jit(lambda a, z: jnp.linalg.cholesky(a) @ z)
    assert np.isnan(sample(-positive(30), np.ones(900))).all()
    first = sp.csr_array(
        (np.full(HUGE, 1e-6), (np.arange(HUGE), np.zeros(HUGE, int))), (HUGE, HUGE)
    )
    arrow = sp.csr_array(first + first.T + sp.eye_array(HUGE))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Reorder its rows and columns"):
        sample(arrow, np.ones(HUGE)).block_until_ready()
    order = reverse_cuthill_mckee(arrow)
    assert_close(sample(arrow[order][:, order], np.ones(HUGE))[:9], np.ones(9), 1e-5)


@pytest.mark.parametrize("spelling", ["slogdet", "cholesky"])
def test_the_curvature_of_a_log_determinant_in_a_few_parameters(spelling):
    def log_determinant(a, t):
        q = jnp.exp(t[0]) * a + t[1] ** 2 * jnp.eye(len(a))
        if spelling == "slogdet":
            return jnp.linalg.slogdet(q)[1]
        return 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(q))).sum()

    line = 2 - 2 * np.cos(np.pi * np.arange(1, 151) / 151)
    values, t = (line[:, None] + line).ravel(), jnp.array([0.3, 0.1])
    want = jax.hessian(lambda t: jnp.log(jnp.exp(t[0]) * values + t[1] ** 2).sum())(t)
    ours, a = sparse_jit(log_determinant), asarray(mesh(150))
    twice = jax.hessian if spelling == "slogdet" else lambda f, n: jax.jacrev(jax.grad(f, n), n)
    assert_close(jax.jit(twice(ours, 1))(a, t), want, 1e-11)


@pytest.mark.parametrize("kind", ["positive", "general", "pivoted"])
def test_the_inverse_at_the_entries_in_large_blocks(kind):
    a = sp.csr_array(mesh(12, 3, 2.1) @ mesh(12, 3), dtype=complex)
    if kind != "positive":
        a.data *= 1 + 0.1j * normal(a.nnz)
    a = asarray(a[::-1] if kind == "pivoted" else a, static=True)
    slope = jax.grad(sparse_jit(lambda a: jnp.linalg.slogdet(a)[1]))(a)
    assert_close(slope.data, np.linalg.inv(a.todense()).T[a.coords], 1e-11)


def test_many_sets_of_values_at_once():
    a, b, scales = general(), normal(SIDE**2, dtype="f8"), normal(300, dtype="f8")
    solve = jax.vmap(lambda a, s: jnp.linalg.solve(a + s * a.T / 9, b), (None, 0))
    check(solve, bcsr(a), scales, tolerance=1e-11, max_dense_bytes=1 << 20)


def test_only_a_zero_pivot_or_a_failed_cholesky_is_not_finite(solver):
    def everything(a, b):
        return jnp.linalg.solve(a, b), POSITIVE["pos"](a, b), tuple(jnp.linalg.slogdet(a))

    good, b, ours = positive(), jnp.ones(SIDE**2), sparse_jit(everything)
    twins = sp.csr_array(sp.block_diag([good[2:, 2:], np.ones((2, 2))]))
    for singular in (good * (np.arange(SIDE**2) != 5), twins, 0 * good):
        x, y, determinant = ours(bcsr(singular), b)
        assert np.isnan(x).all() and np.isnan(y).all() and determinant == (0, -np.inf)
    x, y, _ = ours(bcsr(-good), b)
    assert_close(x, spsolve(-good, np.asarray(b)))
    assert np.isnan(y).all()
    good[9, 9] = np.inf  # a penalty that pins one unknown
    assert_close(ours(bcsr(good), b)[0], jnp.linalg.solve(good.toarray(), b), 1e-12)
    good.data[7] = np.nan
    assert np.isnan(ours(bcsr(good), b)[0]).any()


@pytest.mark.parametrize("shift", [0, 1e-11])
def test_inverse_iteration_finds_the_null_vector_of_a_laplacian(shift, solver):
    links = abs(positive(150))
    a = sp.diags_array(links.sum(1) + shift) - links
    for units in (1, np.linspace(1, 2, 150**2)):
        x = sparse_jit(jnp.linalg.solve)(bcsr(a * units), jnp.ones(150**2)) * units
        assert_close(x / x[0], np.ones(150**2), 1e-7)


def test_too_much_fill_is_refused_with_its_size(solver):
    a = random_csr(150_000, 150_000, 600_000) + 9 * sp.eye_array(150_000)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"more than \d+.\d+ GB.*gmres"):
        sparse_jit(jnp.linalg.solve)(bcsr(a), jnp.ones(150_000)).block_until_ready()


def work_of(call):
    before = work_done()
    jax.block_until_ready(call())
    return tuple(np.subtract(work_done(), before))


def test_work_is_done_once_and_freed_with_the_matrix(solver):
    matrix, b, solve = general(23), jnp.ones(23**2), sparse_jit(in_a_loop)
    a = asarray(matrix)
    assert work_of(lambda: solve(a, b)) == (1, 1)
    assert work_of(lambda: solve(a, 2 * b)) == (0, 0)
    a = asarray(matrix)  # the same again, but the first is gone
    gc.collect()
    assert work_of(lambda: solve(a, b)) == (1, 1)
    assert work_of(lambda: jax.grad(lambda x: solve(a.with_data(x), b).sum())(2 * a.data)) == (0, 1)


@pytest.mark.parametrize("name", ["bcsstk16", "bayer10", "rajat01"])
def test_residuals_on_real_matrices(name, data_folder, solver):
    a = sp.csr_array(scipy.io.mmread(next(data_folder.glob(f"*/{name}.mtx*"))), dtype=float)
    if name == "rajat01":  # a pattern alone
        a.data = np.random.default_rng(0).uniform(1, 2, a.nnz)
    b = a @ normal(a.shape[0])
    ours, theirs = sparse_jit(jnp.linalg.solve)(a, b), splu(a.tocsc()).solve(b)
    assert np.linalg.norm(a @ np.asarray(ours) - b) <= 10 * np.linalg.norm(a @ theirs - b)


def residual(u, i, j):
    flow = jnp.tanh(u[i] - u[j])
    return (u + u**3 - 1).at[i].add(flow).at[j].add(-flow).at[0].add(u.mean())


def energy(u, i, j):
    return jnp.cos(u[i] * u[j]).sum() + u[0] * (u**2).sum()


DERIVATIVES = {
    "jacfwd": (jax.jacfwd(residual), residual),
    "jacrev": (jax.jacrev(residual), residual),
    "hessian": (jax.hessian(energy), jax.grad(energy)),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_over_edges_with_a_full_row(name):
    derivative, function = DERIVATIVES[name]
    edges, u, v = general(LARGE).tocoo().coords, *normal(2, LARGE**2, dtype="f8")
    matrix = to_scipy(sparse_jit(derivative, output_format="sparse")(u, *edges))
    assert_close(matrix @ v, jax.jvp(lambda u: function(u, *edges), (u,), (v,))[1], 1e-11)


def by_lineax(a, b):
    return lineax.linear_solve(lineax.MatrixLinearOperator(a), b).value


def by_optimistix(a, b):
    return optimistix.root_find(lambda x, _: a @ x - b, optimistix.Newton(1e-9, 1e-9), b).value


def by_diffrax(solver):
    def decay(a, b):
        term = diffrax.ODETerm(lambda t, y, _: -a @ y)
        return diffrax.diffeqsolve(term, solver, 0, 0.02, 0.01, b, max_steps=2).ys[0]

    return decay


_NEWTON = diffrax.VeryChord(1e-9, 1e-9)
LIBRARIES = {
    "lineax": by_lineax,
    "optimistix": by_optimistix,
    "Tsit5": by_diffrax(diffrax.Tsit5()),
    "Kvaerno3": by_diffrax(diffrax.Kvaerno3(root_finder=_NEWTON)),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries_run_unchanged(name):
    a, b = general(LARGE), normal(LARGE**2, dtype="f8")
    got = sparse_jit(LIBRARIES[name])(bcsr(a), b)
    is_ode = name in ("Tsit5", "Kvaerno3")
    want = sp.linalg.expm_multiply(-0.02 * a, b) if is_ode else spsolve(a, b)
    assert_close(got, want, 1e-5 if is_ode else 1e-9)


@pytest.mark.parametrize("name", ["lineax", "Tsit5"])
def test_gradients_through_libraries(name):
    a, b = general(), normal(SIDE**2, dtype="f8")
    ours, dense = sparse_jit(LIBRARIES[name], max_dense_bytes=SIDE**4), jnp.asarray(a.toarray())
    want = jax.jit(gradient(LIBRARIES[name], b))(dense) * (dense != 0)
    assert_close(jax.jit(gradient(ours, b))(asarray(a, static=True)), want, 1e-10)
