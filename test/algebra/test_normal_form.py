"""The normal form, and the orders that are chosen for it."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import random_spellings
from helpers import HUGE, assert_close, bcsr, check, normal, pruned, random_csr
from sparse_jit import SparseJitError, sparse_jit
from sparse_jit.planning.algebra.forms import Form

COUNT = int(os.environ.get("SPARSE_JIT_PROGRAMS", len(random_spellings.FORMULAS)))
FIRST = int(os.environ.get("SPARSE_JIT_SEED", 0)) * COUNT
# Each row sums to one, so powers stay in range.
WALK = abs(random_csr(HUGE, HUGE, 3 * HUGE)) + sp.eye_array(HUGE, dtype="f4")
WALK = (sp.diags_array(1 / WALK.sum(1)) @ WALK).tocsr()


@pytest.mark.parametrize("seed", [*range(FIRST, FIRST + COUNT), 2107, 2305])
def test_random_spellings(seed):
    random_spellings.check_a_spelling(seed)


def kernels_of(function, *arguments):
    return sparse_jit(function).explain(*arguments).count("loop order")


@pytest.mark.parametrize("exponent", [17, 100])
def test_a_power_costs_its_exponent(exponent):
    def f(a, x):
        return jnp.linalg.matrix_power(a, exponent) @ x

    x = normal(HUGE)
    assert kernels_of(f, bcsr(WALK), x) == exponent
    want = functools.reduce(lambda x, _: WALK @ x, range(exponent), x.astype(float))
    assert_close(sparse_jit(f)(bcsr(WALK), x), want, 1e-4)


def test_a_recurrence_shares_its_products():
    def chebyshev(a, start):
        before, now = start, a @ start
        for _ in range(29):
            before, now = now, 2 * a @ now - before
        return now

    def f(a, x):
        return chebyshev(a / 2, jnp.eye(HUGE)) @ x

    x = normal(HUGE)
    assert kernels_of(f, bcsr(WALK), x) == 30
    assert_close(sparse_jit(f)(bcsr(WALK), x), chebyshev(WALK / 2, x.astype(float)), 1e-4)


def test_a_power_that_is_the_result_keeps_its_squarings():
    def f(a):
        return jnp.linalg.matrix_power(a, 8)

    assert "Orders" not in sparse_jit(f).explain(bcsr(random_csr(5000, 5000, 4000)))


@pytest.mark.parametrize("eye", [np.eye(2, dtype="f4"), None], ids=["NumPy's", "JAX's"])
def test_a_kronecker_product_of_small_factors(eye):
    spins, flip = 18, np.float32([[1, 2], [3, 4]])

    def f(kron, eye, psi):
        each = ([flip if k == n else eye for k in range(spins)] for n in (0, 7, 17))
        return sum(functools.reduce(kron, factors) for factors in each) @ psi

    psi = normal(2**spins)
    got = sparse_jit(lambda psi: f(jnp.kron, jnp.eye(2) if eye is None else eye, psi))(psi)
    assert_close(got, f(functools.partial(sp.kron, format="csr"), np.eye(2), psi))


READS = {
    "a row": lambda m: m[7],
    "some columns": lambda m: m[:, 5:8],
    "its diagonal": lambda m: m.diagonal(),
    "its sums": lambda m: m.sum(0),
}


@pytest.mark.parametrize("name", READS)
def test_what_is_read_of_a_chain(name):
    def f(a, u):
        return READS[name](a @ (u @ u.T + a) @ a.T)

    check(f, bcsr(pruned(400, 400, density=0.005)), normal(400, 2), max_dense_bytes=400**2)


def test_one_row_of_a_high_power():
    got = sparse_jit(lambda a, n: jnp.linalg.matrix_power(a, 12)[n])(bcsr(WALK), 7)
    start = np.eye(1, HUGE, 7)[0]
    assert_close(got, functools.reduce(lambda x, _: x @ WALK, range(12), start), 1e-4)


INVERSES = {
    "from both sides": lambda inverse, x: x.T @ inverse @ inverse.T @ x,
    "a column": lambda inverse, x: inverse[:, 3],
    "its diagonal": lambda inverse, x: jnp.diag(inverse),
    "its sums": lambda inverse, x: inverse.sum(0),
}


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("name", INVERSES)
def test_an_inverse_is_an_operator(name, dtype):
    a = pruned(400, 400, density=0.005, dtype=dtype) * (1j if dtype == "c8" else 1) + 9 * np.eye(
        400, dtype=dtype
    )
    x = normal(400, 2, dtype=dtype)
    check(lambda a, x: INVERSES[name](jnp.linalg.inv(a), x), bcsr(a), x, max_dense_bytes=400**2)


def test_the_gradient_of_an_inverse_in_its_matrix():
    def loss(a, x):
        return ((jnp.linalg.inv(a) @ x) ** 2).sum()

    a, x = bcsr(pruned(400, 400, density=0.005) + 9 * np.eye(400, dtype="f4")), normal(400)
    got = jax.grad(sparse_jit(loss, max_dense_bytes=400**2), allow_int=True)(a, x).data
    assert_close(got, jax.grad(loss)(a.todense(), x)[np.nonzero(a.todense())], 1e-4)


def test_integers_wrap_as_they_do_in_the_written_order():
    def f(a, u):
        return (a @ a * 100 - u @ u.T) @ u, ((a - u @ u.T) ** 2).sum(1, np.int8)

    a, u = (9 * pruned(300, 300, density=0.02)).astype("i1"), (50 * normal(300, 2)).astype("i1")
    check(f, bcsr(a), u, tolerance=0, max_dense_bytes=300**2 // 2)


def test_what_is_written_twice_is_computed_once():
    def f(a, x):
        return jnp.tanh(a @ x) * jnp.sin(a @ x)

    assert kernels_of(f, bcsr(pruned(50, 50)), normal(50)) == 1


def test_explain_gives_the_order_and_what_is_in_the_way():
    a, u = bcsr(WALK), normal(HUGE, 2)
    chain = sparse_jit(lambda a, u: a @ a.T @ u).explain(a, u)
    assert (
        "y[i,j] = sum[k,l] x0[i,k] * x0[l,k] * x1[l,j] as (x0 (x1 x0)); regrouped: about" in chain
    )
    kernel = sparse_jit(lambda a, u: jnp.sin(a - u @ u.T).sum())
    assert ": sin gives no polynomial in thin factors" in kernel.explain(a, u)
    with pytest.raises(SparseJitError, match="max_dense_bytes"):
        kernel(a, u)


@pytest.mark.parametrize(
    "labels, extents, shape, fault",
    [
        ((0,), {0: 3, 1: 2}, (3,), "summed over nothing"),
        ((0, 0), {0: 3}, (3, 3), "repeats a label"),
        ((0,), {0: 1}, (1,), "length one"),
    ],
)
def test_the_verifier(labels, extents, shape, fault):
    with pytest.raises(AssertionError, match=fault):
        Form((), labels, extents, shape).verify()


def test_a_power_of_a_fuller_matrix_is_not_built_either():
    def f(a, x):
        return jnp.linalg.matrix_power(a, 40) @ x

    assert kernels_of(f, bcsr(pruned(1000, 1000, density=0.1)), normal(1000)) == 40


@pytest.mark.parametrize("limit", [2**30, 400**2])
def test_squared_distances_are_not_lost_to_their_offset(limit):
    def at_entries(a, x):
        return (a * ((x[:, None] - x) ** 2).sum(2)).sum(1)

    def in_gaps(a, x):
        return jnp.where(a != 0, 0, (x[:, None] - x) ** 2).sum(1)

    a, x = bcsr(pruned(400, 400, density=0.01)), 1000 + normal(400, 8)
    check(at_entries, a, x, max_dense_bytes=limit)
    check(in_gaps, a, x[:, 0], max_dense_bytes=limit)


MIXED = {
    "scaled": lambda a, z, r: 2 * z,
    "scaled by columns": lambda a, z, r: z * r,
    "divided": lambda a, z, r: z / 3,
    "added": lambda a, z, r: 1 + z,
    "subtracted": lambda a, z, r: z - a,
    "subtracted from": lambda a, z, r: a - z,
}


@pytest.mark.parametrize("name", MIXED)
def test_a_complex_product_beside_a_real_operand(name):
    def f(a, u, r):
        return MIXED[name](a, u @ u.T, r) @ r + a @ r

    u = (normal(600, 3) + 1j * normal(600, 3, seed=1)).astype("c8")
    check(f, bcsr(random_csr(600, 600, 3000)), u, normal(600), max_dense_bytes=600**2)
