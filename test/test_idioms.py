"""Textbook formulas with a square in them that would fit in memory, and must not be built."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_close, bcsr, check, normal, random_csr, with_data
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
