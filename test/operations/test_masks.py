"""Masks that mark what is missing, and masks that are added to scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, bcsr, check, is_sparse, normal, pruned
from sparse_jit import sparse_jit

N = 2100  # the structure that a function makes counts from 2,048 on
PLACES = np.random.default_rng(0).integers(0, N, N, np.int32)


def offsets(n):
    return jnp.arange(n)[:, None] - jnp.arange(n)


MADE = {
    "a band": lambda: abs(offsets(N)) < 4,
    "the identity": lambda: jnp.eye(N),
    "one hot": lambda: jax.nn.one_hot(PLACES, N),
    "a scatter": lambda: jnp.zeros((N, N)).at[np.arange(N), PLACES].set(1),
}


@pytest.mark.parametrize("name", MADE)
def test_zero_over_a_made_zero_is_missing(name):
    check(lambda x: jnp.nanmean(x * MADE[name]() / MADE[name](), 1), 3 + normal(N, N))


def test_zero_over_zero_among_other_sources():
    def f(a, x):
        band, square = abs(offsets(N)) < 4, a @ a
        quotients = a / band, x * band / jnp.tri(N, dtype=bool), square / (square != 0)
        return [jnp.isnan(each).sum(1) for each in quotients]

    check(f, bcsr(pruned(N, N, density=0.002)), normal(N, N), tolerance=0)


def test_a_sparse_array_over_a_product_of_sparse_ones_stays_sparse():
    assert is_sparse(sparse_jit(lambda a: a / (a @ a))(bcsr(pruned(300, 300, density=0.01))))


def attention(scores, q):
    return jax.nn.softmax(scores) @ q


READERS = {
    "softmax": attention,
    "its gradient": lambda s, q: jax.grad(lambda q: jnp.sin(attention(s, q)).sum())(q),
    "a scaled one": lambda s, q: attention(s / 2, q),
    "log softmax": lambda s, q: jax.nn.log_softmax(s)[:6],
    "argmax": lambda s, q: s.argmax(1),
    "argmin": lambda s, q: s.argmin(1),
    "top k": lambda s, q: lax.top_k(s, 5)[1],
    "in a loop": lambda s, q: lax.fori_loop(0, 2, lambda n, q: attention(s * (n + 1), q), q),
}


def whole_numbers(n, scale):
    """So that the scores are exact, however they are summed."""
    return np.round(scale * normal(n, 4))


@pytest.mark.parametrize("name", READERS)
def test_an_added_mask_with_a_row_without_entries(name):
    def f(a, q):
        return READERS[name](q @ q.T + jnp.where(a != 0, 0, -1e9), q)

    a = pruned(N, N, density=0.005)
    a[:3] = 0
    assert "-> sampled" in sparse_jit(f).explain(bcsr(a), whole_numbers(N, 10))
    check(f, bcsr(a), whole_numbers(N, 10), tolerance=1e-3)


@pytest.mark.parametrize("target", ["kernels", "portable", "exported"])
@pytest.mark.parametrize("scale, first", [(10, 6), (30_000, -2)], ids=["empty rows", "huge scores"])
def test_a_made_mask_on_each_target(target, scale, first, monkeypatch):
    def f(q):
        keep = (offsets(N) >= first) & (offsets(N) < 9)
        return attention(q @ q.T + jnp.where(keep, 0, -1e9), q)

    monkeypatch.setenv("SPARSE_JIT_PORTABLE", str(int(target == "portable")))
    q, ours = whole_numbers(N, scale), jax.jit(sparse_jit(f))
    got = jax.export.export(ours)(q).call(q) if target == "exported" else ours(q)
    assert_close(got, jax.jit(f)(q), 1e-3)


def test_where_the_scores_do_not_fit():
    def added(q, first):
        keep = (offsets(len(q)) >= first) & (offsets(len(q)) < 9)
        return attention(q @ q.T + jnp.where(keep, 0, -1e9), q)

    def windows(q, first):
        padded = np.pad(q, ((8, 0), (0, 0)))
        near = np.stack([padded[8 - k :][: len(q)] for k in range(first, 9)], 1)
        return np.einsum("nk,nkd->nd", jax.nn.softmax(np.einsum("nd,nkd->nk", q, near)), near)

    ours, large = sparse_jit(added, static_argnums=1), whole_numbers(100_000, 100)
    got = ours(large, 6)
    assert_close(got[8:], windows(large, 6)[8:])
    assert_close(got[:6], attention(large[:6] @ large.T - np.float32(1e9), large))
    small = whole_numbers(100_000, 1) / 2  # rounding loses these, so no row is computed in full
    assert_close(ours(small, 6)[:6], np.tile(small.mean(0), (6, 1)), 1e-3)


MASKS = {
    "added": lambda keep, s, bias: s + bias + jnp.where(keep, 0, -1e4),
    "before the bias": lambda keep, s, bias: s + (1 - keep) * -1e4 + bias,
    "subtracted": lambda keep, s, bias: s + bias - 1e9 * ~keep,
    "scaled": lambda keep, s, bias: (s + jnp.where(keep, 0, -1e4)) / 4,
    "reshaped": lambda keep, s, bias: (s[None] + jnp.where(keep, 0, -1e4)).reshape(2, -1, len(s)),
    "the lowest": lambda keep, s, bias: s + bias + jnp.where(keep, 0, np.finfo("f4").min),
    "a logarithm": lambda keep, s, bias: s + bias + jnp.log(keep + jnp.eye(len(s))),
}


@pytest.mark.parametrize("scale", [1, 100], ids=["hidden", "above the mask"])
@pytest.mark.parametrize("name", MASKS)
def test_any_mask_with_its_gradient(name, scale):
    def f(a, q, bias, v):
        def attended(bias, v):
            return jax.nn.softmax(MASKS[name](a != 0, q @ q.T, bias)) @ v

        result, pull_back = jax.vjp(attended, bias, v)
        return (
            result,
            pull_back(jnp.cos(result))[1],
            jax.nn.logsumexp(MASKS[name](a != 0, q @ q.T, bias), -1),
        )

    a = pruned(300, 300, density=0.02)
    a[5] = a[200] = 0
    arguments = bcsr(a), whole_numbers(300, scale), np.round(normal(300)), normal(300, 2)
    check(f, *arguments, tolerance=1e-4, max_dense_bytes=300**2)
