"""The arithmetic after a product, which its kernel takes over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax

from helpers import assert_close, bcoo, bcsr, check, normal, pruned, random_csr
from sparse_jit import asarray, sparse_jit

pytestmark = pytest.mark.usefixtures("checked")

W = sp.csr_array(pruned(12, 12))


def fused(function, *arguments):
    """The operations that each kernel has taken over."""
    lines = sparse_jit(function).explain(*arguments).splitlines()
    return [line.partition(", then ")[2] for line in lines if ", then " in line]


def layer(product, scale, bias, residual):
    return jax.nn.leaky_relu(product * scale + bias) - residual


def banded(height, offsets):
    return sp.diags_array(list(normal(len(offsets))), offsets=offsets, shape=(height, height))


@pytest.mark.parametrize(
    "matrix, columns, from_left",
    [
        (bcsr(random_csr(61, 50, 300)), 27, False),
        (bcsr(random_csr(61, 50, 300)), 75, True),
        (bcsr(random_csr(301, 200, 9000)), 11, False),
        (bcoo(pruned(203, 700)), 75, False),
        (bcoo(pruned(203, 700)), 27, True),
        (asarray(pruned(48, 40), "bsr", block=(4, 4)), 24, False),
        (bcsr(random_csr(301, 200, 9000)), 1, True),
    ],
    ids=["rows", "turned", "groups", "panels", "turned panels", "blocks", "one row"],
)
def test_with_a_matrix(matrix, columns, from_left):
    (height, k), order = matrix.shape, -1 if from_left else 1
    x, shape = normal(*(k, columns)[::order]), (height, columns)[::order]
    others = normal(shape[0], 1, seed=1), normal(shape[1], seed=2), normal(*shape, seed=3)

    def function(a, x, *others):
        return layer(x @ a.T if from_left else a @ x, *others)

    assert fused(function, matrix, x, *others) == ["mul, add, ge, mul, select_n, sub"]
    check(function, matrix, x, *others)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "matrix, dtype",
    [
        (random_csr(61, 50, 300), "float64"),
        (random_csr(3001, 2000, 9000), "float32"),
        (banded(5003, [-9, -1, 0, 1, 40]), "float32"),
        (sp.kron(sp.eye_array(301), pruned(1, 16, density=1), "csr"), "float64"),
    ],
    ids=["rows", "groups", "diagonals", "runs"],
)
def test_with_a_vector(matrix, dtype):
    a, (height, width) = bcsr(matrix.astype(dtype)), matrix.shape
    x, scale, b = (normal(*shape, dtype=dtype) for shape in ((width,), (), (height,)))

    def residual(a, x, scale, b):
        return abs(b - scale * (a @ x)) / 3

    assert fused(residual, a, x, scale, b) == ["mul, sub, abs, div"]
    assert_close(sparse_jit(residual)(a, x, scale, b), residual(matrix, x, scale, b))


@pytest.mark.parametrize(
    "function, taken",
    [
        (lambda y, b: (y + b, y), []),
        (lambda y, b: y - y.max(), []),
        (lambda y, b: jnp.tanh(y + b), []),
        (lambda y, b: y > b, []),
        (lambda y, b: y + jnp.sin(b + b[:, None]), []),
        (lambda y, b: y.T + b, []),
        (lambda y, b: y[:, None] + b[:, None], []),
        (lambda y, b: y.reshape(12, 3, 4) + b[:4], []),
        (lambda y, b: y.reshape(3, 4, 12) * b[:4, None] - b[:3, None, None], ["mul, sub"]),
        (lambda y, b: y.reshape(12, 3, 4) + b.reshape(3, 4), ["add"]),
        (lambda y, b: (z := y + b, jnp.clip(z, -1, 1)), ["add"]),
        (lambda y, b: jnp.where((y > 0) & (y < b), y * y, -0.0), ["gt, lt, and, mul, select_n"]),
    ],
)
def test_only_what_saves_a_pass_and_is_needed_nowhere_else(function, taken):
    def whole(a, x, b):
        return function(a @ x, b)

    arguments = bcsr(W), normal(12, 12), normal(12, seed=1)
    assert fused(whole, *arguments) == taken
    check(whole, *arguments)


def test_two_products_and_a_loop():
    def function(a, x):
        step = lambda _, x: jnp.minimum(a @ x + x @ a, 1)  # noqa: E731
        return lax.fori_loop(0, 3, step, x)

    assert fused(function, bcsr(W), normal(12, 12)) == ["add, min"]
    check(function, bcsr(W), normal(12, 12))


def test_a_relu_stays_outside_where_its_gradient_reads_the_sum():
    def loss(x, a, b):
        return (jax.nn.relu(a @ x + b) @ x.T).sum()

    arguments = normal(12, 5), bcsr(W), normal(5)
    assert fused(jax.grad(loss), *arguments) == []
    check(jax.grad(loss), *arguments)
    assert_close(
        jax.grad(sparse_jit(loss))(*arguments), jax.grad(loss)(arguments[0], W.toarray(), normal(5))
    )


@pytest.mark.parametrize("form", [bcsr, bcoo])
def test_a_pattern_that_is_checked_at_run_time(form):
    matrix, x, b = random_csr(900, 800, 40_000), normal(800, 20), normal(20)
    f = jax.jit(sparse_jit(lambda a, x, b: jax.nn.relu(a @ x + b)))
    assert "stablehlo.maximum" not in f.lower(form(matrix), x, b).as_text()
    assert_close(f(form(matrix), x, b), np.maximum(matrix @ x + b, 0))


def test_a_branch_with_effects_runs_once_and_in_its_turn():
    def function(a, x, p):
        count = jax.new_ref(jnp.float32(1))

        def writes():
            count[...] += 1
            return a @ (x * count[...])

        first = lax.cond(p, writes, lambda: a @ x)
        second = lax.cond(p, lambda: a @ (x * count[...]), lambda: a @ x)
        count[...] = jnp.float32(5)
        return first + 1, second + 1

    x = normal(12, 4)
    assert_close(sparse_jit(function)(bcsr(W), x, True), (2 * (W @ x) + 1,) * 2)


def test_signs_of_zeros_and_nans_are_the_dense_programs():
    a, x = bcsr(sp.eye_array(4, dtype="float32")), np.float32([[0, 1, np.nan, -np.inf]] * 9).T
    for zero in (0.0, -0.0):
        got = sparse_jit(lambda a, x, zero=zero: jnp.maximum(a @ x, -2) * zero)(a, x)
        want = np.maximum(x, -2) * np.float32(zero)
        np.testing.assert_array_equal(got, want)
        assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
