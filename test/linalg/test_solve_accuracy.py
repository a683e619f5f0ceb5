"""Direct solves are backward stable, whatever the matrix's structure and units."""

import os

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from jax import lax

import random_solves
from helpers import HUGE, assert_close, bcsr, check, normal, random_csr
from random_solves import backward_error
from sparse_jit import asarray, sparse_jit

pytestmark = pytest.mark.usefixtures("x64", "solver")
SYSTEMS = int(os.environ.get("SPARSE_JIT_PROGRAMS", 240))
FIRST = int(os.environ.get("SPARSE_JIT_SEED", 0)) * SYSTEMS


def test_random_systems():
    for seed in range(FIRST, FIRST + SYSTEMS):
        random_solves.check_a_system(seed)


def periodic(n, weights):
    return sp.csr_array(sum(x * np.roll(np.eye(n), k, 1) for k, x in weights.items()))


def shooting(steps):
    """Wright's boundary value problem, on which partial pivoting in the given order fails."""
    step = sl.expm(0.3 * np.array([[-1 / 6, 1], [1, -1 / 6]]))
    onward = sp.kron(sp.eye_array(steps, k=-1), np.asarray(step))
    return sp.csr_array(sp.eye_array(2 * steps) - onward + sp.eye_array(2 * steps, k=2 * steps - 2))


GROWING = {
    "two diagonals": lambda: periodic(1000, {0: 1, 1: 1.1}),
    "to overflow": lambda: periodic(1000, {0: 1, 1: 30}),
    "five diagonals": lambda: periodic(1000, {-2: -0.9, -1: -0.9, 0: 1, 2: 0.1}),
    "shooting": lambda: shooting(500),
}


@pytest.mark.parametrize("name", GROWING)
def test_matrices_whose_entries_grow_as_they_are_eliminated(name):
    matrix, ones = GROWING[name](), np.ones(1000)
    assert np.linalg.cond(matrix.toarray()) < 1e4
    random_solves.check_against_qr(matrix, ones, ones, normal(1000, dtype="f8"))


def test_single_precision_with_growth():
    matrix, b = GROWING["two diagonals"]().astype("f4"), normal(1000)
    want = np.linalg.solve(matrix.toarray().astype("f8"), b)
    assert_close(sparse_jit(jnp.linalg.solve)(bcsr(matrix), b), want, 1e-6)


@pytest.mark.parametrize("name", ["bips98_606", "adder_dcop_05", "nnc1374", "hangGlider_2"])
def test_real_matrices(name, data_folder):
    a = sp.csr_array(
        scipy.io.mmread(next(data_folder.glob(f"*/{name}.mtx*")), spmatrix=False), dtype=float
    )
    for matrix in (a, a.T):
        for b in (normal(a.shape[0], dtype="f8"), matrix @ np.ones(a.shape[0])):
            x = np.asarray(sparse_jit(jnp.linalg.solve)(matrix, b))
            assert backward_error(matrix, x, b) < 1e-13


@pytest.mark.parametrize("offset", [1, -1])
def test_the_determinant_of_a_triangle_of_wide_range(offset):
    def slogdet(d):
        return tuple(jnp.linalg.slogdet(jnp.diag(d) + jnp.eye(len(d), k=offset, dtype=d.dtype)))

    d = 10 ** (5 * normal(3000)) * np.sign(normal(3000, seed=1))
    want = np.sign(d).prod(), np.log(abs(d), dtype="f8").sum()
    assert_close(sparse_jit(slogdet)(d), want, 1e-6)


def test_a_shuffled_triangle_has_no_fill():
    triangle = sp.tril(random_csr(HUGE, HUGE, 8 * HUGE), -1) / 9 + sp.eye_array(HUGE)
    shuffled = sp.csr_array(triangle)[np.random.default_rng(0).permutation(HUGE)]
    x = normal(HUGE, dtype="f8")
    assert_close(sparse_jit(jnp.linalg.solve)(bcsr(shuffled), shuffled @ x), x, 1e-12)


@pytest.mark.parametrize(("dtype", "large"), [("f4", 1e20), ("f8", 1e200)])
@pytest.mark.parametrize("lower", [True, False])
def test_a_triangular_row_of_wide_range(dtype, large, lower):
    t, b = np.eye(144, dtype=dtype), normal(144, dtype=dtype) / large**0.5
    t[-1, -2:] = large, 1 / large
    t, b = (t, b) if lower else (t[::-1, ::-1], b[::-1])
    check(lambda a, b: sl.solve_triangular(a, b, lower=lower), asarray(t), b)


def test_a_triangle_with_a_missing_pivot_is_finite_before_it():
    t = sp.csr_array(np.eye(144) * (np.arange(144) != 99) + np.eye(144, k=-1) / 2)
    x = sparse_jit(lambda a, b: sl.solve_triangular(a, b, lower=True))(bcsr(t), jnp.ones(144))
    assert_close(x[:99], np.linalg.solve(t[:99, :99].toarray(), np.ones(99)), 1e-14)
    assert not np.isfinite(x[99:]).any()


def test_rayleigh_quotient_iteration():
    def eigenvalue(a, x):
        def step(_, x):
            y = jnp.linalg.solve(a - (x @ a @ x) * jnp.eye(400), x)
            return y / jnp.linalg.norm(y)

        x = lax.fori_loop(0, 8, step, x / jnp.linalg.norm(x))
        return x @ a @ x

    line = random_solves.line(20)
    a = sp.kronsum(line, line) + sp.diags_array(np.random.default_rng(0).random(400))
    check(eigenvalue, bcsr(a), np.ones(400), tolerance=1e-12)


def test_a_right_side_that_is_not_finite_spoils_no_other():
    a, b = GROWING["two diagonals"](), normal(1000, 3, dtype="f8")
    b[5, 1] = np.nan
    x = jax.device_get(sparse_jit(jnp.linalg.solve)(bcsr(a), b))
    assert np.isnan(x[:, 1]).all()
    assert_close(x[:, ::2], np.linalg.solve(a.toarray(), b[:, ::2]), 1e-12)
