"""Solves and determinants in many spellings, and programs that only look like them."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.scipy import stats

from helpers import assert_close, check, normal, pruned
from sparse_jit import asarray, sparse_jit

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 120
cholesky, solve = jnp.linalg.cholesky, jnp.linalg.solve


def numbers(count, dtype, seed=0):
    real, imaginary = normal(2, count, seed=seed, dtype="f8")
    return real + 1j * imaginary if dtype == "c16" else real


def banded(dtype):
    """It is Hermitian and positive definite."""
    bands = [numbers(SIZE - k, dtype, k) / 3 for k in (1, 7)]
    below = sp.diags_array(bands, offsets=[-1, -7])
    return asarray(sp.csr_array(below + below.conj().T + 5 * sp.eye_array(SIZE)), static=True)


def whiten(a, b):
    return sl.solve_triangular(cholesky(a), b, lower=True)


def several(b):
    return jnp.stack([b, b * b, 1 + b], 1)


def log_diagonal(a):
    return jnp.log(jnp.diag(cholesky(a)).real)


def by_lu(a, b):
    factors = sl.lu_factor(a[::-1])
    return jnp.log(abs(jnp.diag(factors[0]))).sum() + b @ sl.lu_solve(factors, b, trans=1)


def in_a_scan(a, b):
    def turn(x, shift):
        shifted = a + shift * jnp.eye(SIZE)
        both = solve(shifted, x) + sl.cho_solve((cholesky(shifted), True), x)
        return both, jnp.linalg.slogdet(shifted)[1] + (abs(whiten(shifted, x)) ** 2).sum()

    return sum(x.sum() for x in lax.scan(turn, b, jnp.arange(3.0)))


def as_a_carry(a, b):
    def turn(_, state):
        return state[0], sl.cho_solve((state[0], False), state[1])

    return lax.fori_loop(0, 3, turn, (cholesky(a, upper=True), b))[1]


def in_a_branch(a, b):
    factor = cholesky(a)
    return lax.cond(b[0].real > 9, lambda: b, lambda: sl.cho_solve((factor, True), b))


@jax.custom_jvp
def with_a_rule(a, b):
    return sl.lu_solve(sl.lu_factor(a), b)


@with_a_rule.defjvp
def _(primals, tangents):
    factors = sl.lu_factor(primals[0])
    x = sl.lu_solve(factors, primals[1])
    return x, 2 * sl.lu_solve(factors, tangents[1] - tangents[0] @ x)


ANY_DTYPE = {
    "two substitutions": lambda a, b: sl.solve_triangular(
        (low := cholesky(a)).conj().T, 2 * sl.solve_triangular(low, b, lower=True)
    ),
    "two solves": lambda a, b: solve((low := cholesky(a)).conj().T, solve(low, b)),
    "two conjugate solves": lambda a, b: solve((low := cholesky(a)).T, solve(low.conj(), b)),
    "norm": lambda a, b: jnp.linalg.norm(whiten(a, b)),
    "vdot": lambda a, b: jnp.vdot(z := whiten(a, b), z),
    "variances": lambda a, b: (abs(whiten(a, several(b))) ** 2).sum(0),
    "covariances": lambda a, b: (z := whiten(a, several(b))).conj().T @ z[:, :2],
    "inverse factor": lambda a, b: (abs(jnp.linalg.inv(cholesky(a)) @ b) ** 2.0).mean(),
    "scaled logarithm": lambda a, b: (b - jnp.log(3 * jnp.diag(cholesky(a)).real ** 2) / 2).sum(),
    "product": lambda a, b: jnp.log2(jnp.prod(cholesky(a / 5)[np.diag_indices(SIZE)].real)),
    "LU": by_lu,
    "slogdet": lambda a, b: jnp.multiply(*jnp.linalg.slogdet(a[::-1] / 5 + jnp.diag(b))),
    "constant factor": lambda a, b: sl.cho_solve((lax.stop_gradient(cholesky(a)), True), a @ b),
    "checkpoint": jax.checkpoint(lambda a, b: sl.cho_solve((cholesky(a), True), b)),
    "custom rule": with_a_rule,
    "scan": in_a_scan,
    "carry": as_a_carry,
    "branch": in_a_branch,
}
REAL = {
    "whitened": lambda a, b: 2 * log_diagonal(a).sum() + (whiten(a, b) ** 2).sum(),
    "one sum": lambda a, b: (stats.norm.logpdf(whiten(a, b)) - log_diagonal(a)).sum(),
    "logpdf": lambda a, b: stats.multivariate_normal.logpdf(b, 1 - b, a),
    "many samples": lambda a, b: stats.multivariate_normal.logpdf(several(b).T, b / 2, a),
    "mapped": lambda a, b: jax.vmap(lambda y: (z := whiten(a, y)) @ z, 1)(several(b)),
}
SPELLINGS = ANY_DTYPE | REAL
CASES = [(name, "f8") for name in SPELLINGS] + [(name, "c16") for name in ANY_DTYPE]


def with_gradients(function):
    def loss(a, b):
        return jnp.sin((result := function(a, b)).real + result.imag).sum(), result

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def assert_agrees(function, dtype, **options):
    a, b = banded(dtype), numbers(SIZE, dtype) / 3
    ours = sparse_jit(function, **options)
    (of_a, of_b), want = with_gradients(function)(a.todense(), b)
    assert_close(ours(a, b), want, 1e-10)
    (got_a, got_b), got = with_gradients(ours)(a, b)
    assert_close((got, got_a.data, got_b), (want, of_a[a.coords], of_b), 1e-10)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_spelling_and_its_gradients_stay_sparse(name, dtype):
    assert_agrees(SPELLINGS[name], dtype, max_dense_bytes=SIZE**2)


@pytest.mark.parametrize("name", ["two solves", "covariances", "LU", "det", "logpdf", "carry"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_batch_of_matrices(name, count, is_inside):
    def mapped(function):
        return lambda a, b: jax.vmap(lambda s: function(a, b, s))(jnp.arange(count) / 9 + 1)

    def member(a, b, scale):
        return jnp.linalg.det(a * scale / 5) if name == "det" else SPELLINGS[name](a * scale, b)

    a, b, options = banded("f8"), normal(SIZE, dtype="f8"), {"max_dense_bytes": SIZE**2}
    ours = (
        sparse_jit(mapped(member), **options)
        if is_inside
        else mapped(sparse_jit(member, **options))
    )
    assert_close(ours(a, b), jax.jit(mapped(member))(a.todense(), b), 1e-10)


def with_other_factors(a, b):
    return whiten(a, b) @ whiten(a + jnp.diag(abs(b)), b)


# Each of these depends on the order of the factors.
LOOK_ALIKE = {
    "weighted squares": lambda a, b: (b * abs(whiten(a, b)) ** 2).sum(),
    "squares across": lambda a, b: (abs(whiten(a, several(b))) ** 2).sum(1),
    "some squares": lambda a, b: (abs(whiten(a, b)[1:]) ** 2).sum(),
    "shifted squares": lambda a, b: (abs(whiten(a, b) + 1) ** 2).sum(),
    "unconjugated": lambda a, b: (z := whiten(a, b)) @ z + (z * z).sum(),
    "other powers": lambda a, b: (abs(z := whiten(a, b)) + abs(z) ** 3).sum(),
    "backward": lambda a, b: jnp.linalg.norm(sl.solve_triangular(cholesky(a).T, b)),
    "twice forward": lambda a, b: solve(low := cholesky(a), solve(low, b)),
    "other factors": with_other_factors,
    "weighted logarithms": lambda a, b: (b * log_diagonal(a)).sum(),
    "largest logarithm": lambda a, b: log_diagonal(a).max() + (log_diagonal(a) ** 2).sum(),
    "shifted diagonal": lambda a, b: jnp.log(1 + jnp.diag(cholesky(a))).sum(),
    "a leading block": lambda a, b: jnp.log(cholesky(a)[np.diag_indices(9)]).sum(),
    "off the diagonal": lambda a, b: jnp.log(abs(jnp.diag(cholesky(a), -1))).sum(),
    "signed pivots": lambda a, b: jnp.prod(jnp.diag(sl.lu_factor(a[::-1] / 5)[0])),
    "narrower triangle": lambda a, b: sl.cho_solve((jnp.triu(cholesky(a), -1), True), b),
}


@pytest.mark.parametrize("name", LOOK_ALIKE)
def test_what_depends_on_the_order_has_the_dense_value(name):
    assert_agrees(LOOK_ALIKE[name], "c16")


@pytest.mark.parametrize("name", ["two conjugate solves", "covariances", "LU", "slogdet", "scan"])
def test_a_dense_matrix_beside_a_sparse_one(name):
    def both(a, b):
        dense = jnp.outer(b, b.conj()) / 9 + 5 * jnp.eye(SIZE)
        return ANY_DTYPE[name](dense, solve(a, b))

    assert_agrees(both, "c16")


def test_a_cholesky_factor_that_a_branch_in_a_loop_replaces():
    def chord(a, b):
        def turn(state):
            n, factor, x = state
            factor = lax.cond(n % 2, lambda: cholesky(a + jnp.diag(x**2)), lambda: factor)
            return n + 1, factor, sl.cho_solve((factor, True), x)

        return lax.while_loop(lambda state: state[0] < 5, turn, (0, cholesky(a), b))[2]

    a, b = banded("f8"), normal(SIZE, dtype="f8")
    assert_close(sparse_jit(chord, max_dense_bytes=SIZE**2)(a, b), chord(a.todense(), b), 1e-11)


def test_a_rule_around_slogdet_is_kept():
    wrapped = jax.custom_jvp(lambda a: jnp.linalg.slogdet(a)[1])
    wrapped.defjvps(lambda change, _, a: (a * change).sum())
    a = banded("f8")
    assert_close(jax.grad(sparse_jit(wrapped, max_dense_bytes=SIZE**2))(a).data, a.data)


def test_a_determinant_by_a_failed_cholesky_is_nan():
    assert np.isnan(sparse_jit(lambda a: log_diagonal(-a).sum())(banded("f8")))


def test_a_solve_from_the_pivots_and_a_transposed_one():
    matrix, features = pruned(160, 160, density=0.02), normal(160, 4)
    a = matrix + 9 * np.eye(160, dtype="f4")

    def f(a, x):
        factors, pivots, _ = lax.linalg.lu(a)
        rows = x[lax.linalg.lu_pivots_to_permutation(pivots, 160)]
        halfway = sl.solve_triangular(factors, rows, lower=True, unit_diagonal=True)
        return sl.solve_triangular(factors, halfway), sl.lu_solve((factors, pivots), x, trans=1)

    check(f, asarray(a), features, max_dense_bytes=160**2)
