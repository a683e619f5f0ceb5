"""Textbook formulas with a square in them that would fit in memory, and must not be built."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

from helpers import assert_close, bcoo, bcsr, check, normal, pruned, random_csr, with_data
from sparse_jit import sparse_jit

SIDE = 601


def degrees(a):
    return abs(a).sum(1) + 1


def normalized_laplacian(a, x):
    scale = jnp.diag(degrees(a) ** -0.5)
    return (jnp.eye(SIDE) - scale @ a @ scale) @ x


def masked_attention(a, x):
    heads, mask = x.reshape(SIDE, 2, -1), (a + jnp.eye(SIDE) != 0)[None, None]
    return jax.nn.dot_product_attention(heads, heads, heads, mask=mask)


FORMULAS = {
    "normal equations": lambda a, x: a.T @ a @ x,
    "normalized Laplacian": normalized_laplacian,
    "scaled columns": lambda a, x: (
        x.T @ (a @ (2 * jnp.eye(SIDE)).T) + (jnp.diag(jnp.diag(a)) @ a)[0]
    ),
    "Jacobi": lambda a, x: (a - jnp.diag(jnp.diag(a))) @ x,
    "modularity": lambda a, x: (a - jnp.outer(degrees(a), degrees(a)) / degrees(a).sum()) @ x,
    "covariance": lambda a, x: (a - a.mean(0)).T @ (a - a.mean(0)) @ x,
    "masked attention": masked_attention,
    "polynomial": lambda a, x: (a + a @ a / 2 - a @ a @ a / 6) @ x,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_value_and_the_gradient_cost_what_is_stored(name):
    def both(a, x):
        value, pull_back = jax.vjp(lambda x: FORMULAS[name](a, x), x)
        return value, pull_back(jnp.cos(value / 9))

    a, x = random_csr(SIDE, SIDE, 6000), normal(SIDE, 4)
    compiled = sparse_jit(both).lower(array := bcsr(a), x).compile()
    assert_close(compiled(array, x), jax.jit(both)(a.toarray(), x), 1e-4)
    shapes = re.findall(r"\w\[([\d,]+)\]", compiled.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < SIDE**2 / 4
    assert not re.search(rf"{SIDE**2:,} entries", sparse_jit(both).explain(array, x))


@pytest.mark.parametrize("shape, offset", [((SIDE, SIDE), 1), ((SIDE + 1, SIDE), 0)])
def test_only_the_main_diagonal_of_a_square_is_a_scaling(shape, offset):
    check(lambda a: jnp.eye(*shape, offset) @ a, bcsr(random_csr(SIDE, 50, 900)))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, d, u: ((a == 0) * d).sum(1),
        lambda a, d, u: (jnp.where(a != 0, 0, u[:, :1]) * d).sum(1),
        lambda a, d, u: jnp.where(a != 0, 0, u @ u.T) @ d[:, :4].clip(-1, 1),
    ],
)
def test_large_elements_that_a_mask_leaves_out_spoil_no_sum(function):
    a, u = np.eye(SIDE, dtype=np.float32), 1e-3 * normal(SIDE, 32)
    u[range(32), range(32)] = 1e3  # so the largest elements of `u @ u.T` are on its diagonal
    check(function, bcsr(a), normal(SIDE, SIDE) + 1e9 * a, u)


def test_a_reordered_chain_does_not_overflow_a_narrow_dtype():
    a = bcsr(random_csr(SIDE, SIDE, 6000))
    a = with_data(a, jnp.full(a.nse, 100, jnp.float16))
    small, large = (jnp.full(SIDE, x, jnp.float16) for x in (2**-7, 256))
    got = check(lambda a, u, v: (u[:, None] * v) @ a, a, small, large, tolerance=1e-3)
    assert np.isfinite(got).all()


def test_a_low_rank_update_of_a_pruned_weight_is_trained_without_the_square():
    def gradients(w, x, u, v):
        return jax.grad(lambda u, v: jnp.tanh(x @ (w + 0.5 * (u @ v)).T).sum(), (0, 1))(u, v)

    w = pruned(SIDE, SIDE, density=0.2) / 10
    rest = normal(9, SIDE), normal(SIDE, 4) / 10, normal(4, SIDE) / 10
    compiled = sparse_jit(gradients).lower(array := bcsr(w), *rest).compile()
    assert_close(compiled(array, *rest), gradients(w, *rest), 1e-4)
    assert f"[{SIDE},{SIDE}]" not in compiled.as_text()


SCALED = {
    "rows": lambda a, rows, columns, x: (a / rows[:, None]) @ x,
    "columns": lambda a, rows, columns, x: (a / columns) @ x,
    "both, transposed": lambda a, rows, columns, x: x.T @ (1 / rows[:, None] * a / columns * 3).T,
}


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_leaves_the_product_and_empty_lines_absorb_it(name):
    def widened(a, *rest):
        return SCALED[name](a.astype(np.float32), *rest)

    a = (9 * pruned(SIDE, SIDE, density=0.05)).astype(np.int8)
    a[3], a[:, 7] = 0, 0
    sums, x = [abs(a).sum(axis, dtype=np.float32) for axis in (1, 0)], normal(SIDE, 2)
    want = SCALED[name](a, *(each + (each == 0) for each in sums), x)
    compiled = sparse_jit(widened).lower(array := bcoo(a), *sums, x).compile()
    assert_close(compiled(array, *sums, x), want)
    assert not re.search(rf"f32\[{array.nse}\]\S* (multiply|divide)", compiled.as_text())


def test_duplicates_add_up_before_a_cast():
    at = jnp.asarray([[0, 1], [0, 1], [2, 0]])
    a = BCOO((jnp.asarray([100, 100, 5], jnp.int8), at), shape=(3, 2))
    assert_close(check(lambda a: a.astype(float) @ jnp.ones(2), a), np.array([-56, 0, 5]))


@pytest.mark.parametrize("entries, elements", [(1e36, 1e3), (1e-32, 1e-8)])
def test_a_scale_brings_entries_into_range_before_they_are_multiplied(entries, elements):
    def averages(a, x):
        return (a / a.sum(1, keepdims=True)) @ x / elements

    a = bcsr(entries * abs(pruned(SIDE, SIDE, density=0.05)))
    check(averages, a, elements * normal(SIDE, 2))
