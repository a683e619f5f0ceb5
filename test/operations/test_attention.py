"""Masked scores, as in attention, computed in tiles."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_close, in_new_process, normal
from sparse_jit import sparse_jit
from sparse_jit.planning.costs import thresholds

LENGTH = 600  # which no tile divides
Q, K, V = (normal(2, LENGTH, 2, 8, seed=seed) for seed in range(3))
PLACES = np.arange(LENGTH)
DATA = {
    "owner": np.sort(np.random.default_rng(0).integers(0, 5, (2, LENGTH)), 1),
    "lengths": np.array([150, 470]),
    "mask": (PLACES[:, None] // 200 == PLACES // 140) & (PLACES[:, None] != 7),
    "table": normal(2 * LENGTH, 2),
}
DATA["added"] = np.where(DATA["mask"], normal(LENGTH, LENGTH), -1e9).astype("f4")
DATA["padding"] = np.float32(-1e9) * (DATA["lengths"][:, None, None, None] <= PLACES)


@pytest.fixture(autouse=True)
def small_arrays_too(monkeypatch):
    monkeypatch.setattr(thresholds, "LEAST_TILED", 1 << 18)


def distances():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def window():
    return abs(distances()) < 40


def is_within(data):
    return jnp.arange(LENGTH) < data["lengths"][:, None]


def by_hand(weights):
    def attention(q, k, v, data):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        return jnp.einsum("bhqk,bkhd->bqhd", weights(scores, data), v)

    return attention


def with_dropout(scores, data):
    kept = jax.random.bernoulli(jax.random.key(0), 0.7, scores.shape)
    return jnp.where(kept, jax.nn.softmax(jnp.where(window(), scores, -1e9)), 0)


def one_head(q, k, v, data):
    scores = jnp.where(jnp.tri(LENGTH, 520, dtype=bool), q[0, :, 0] @ k[0, :520, 0].T, -jnp.inf)
    return jax.nn.softmax(scores) @ v[0, :520, 0]


def turned(q, k, v, data):
    scores = jnp.where(data["mask"], k[0, :, 0] @ q[0, :, 0].T, -1e30)
    return v[0, :, 0].T @ jax.nn.softmax(scores, 0)


attend, softmax = jax.nn.dot_product_attention, jax.nn.softmax
SPELLINGS = {
    "window": lambda q, k, v, _: attend(q, k, v, is_causal=True, local_window_size=(50, 0)),
    "causal and grouped": lambda q, k, v, _: attend(q, k[:, :, :1], v[:, :, :1], is_causal=True),
    "documents": lambda q, k, v, d: attend(
        q, k, v, mask=(d["owner"][:, :, None] == d["owner"][:, None])[:, None]
    ),
    "lengths": lambda q, k, v, d: attend(
        q, k, v, query_seq_lengths=d["lengths"], key_value_seq_lengths=d["lengths"]
    ),
    "flax with rows that see nothing": lambda q, k, v, d: nn.dot_product_attention(
        q, k, v, mask=nn.make_attention_mask(is_within(d), is_within(d))
    ),
    "a mask that is passed in": by_hand(lambda s, d: softmax(s, where=d["mask"])),
    "one that is added": by_hand(lambda s, d: softmax(s + d["added"])),
    "a mild one on huge scores": by_hand(
        lambda s, d: softmax(s * jnp.where(PLACES % 99, 1, 90) + (window() - 1) * 1e3)
    ),
    "padding and a bias": by_hand(
        lambda s, d: softmax(s - abs(distances()) / 99 + (1.0 - is_within(d))[:, None, None] * -1e9)
    ),
    "two masks": by_hand(
        lambda s, d: softmax(
            jnp.where(distances() < 0, -1e9, jnp.where(is_within(d)[:, None, None], s, -1e9))
        )
    ),
    "a bias that is looked up": by_hand(
        lambda s, d: softmax(
            jnp.where(window(), 9 * jnp.tanh(s / 9) + d["table"][distances() + LENGTH].T.mT, -1e9)
        )
    ),
    "global tokens": by_hand(
        lambda s, d: softmax(jnp.where(window() | (jnp.arange(LENGTH) < 3), s, -jnp.inf))
    ),
    "scaled after its mask": by_hand(
        lambda s, d: softmax(jnp.where(is_within(d)[:, None, :, None] & window(), s, -1e9) / 8**0.5)
    ),
    "subtracted": by_hand(lambda s, d: softmax(s * d["mask"] - 1e4 * (1 - d["mask"]))),
    "keys that are padding": by_hand(lambda s, d: softmax(s + d["padding"])),
    "dropout": by_hand(with_dropout),
    "no softmax": by_hand(lambda s, d: jnp.exp(-s * s) * (distances() >= 0) / 9),
    "heads as a batch": by_hand(
        lambda s, d: softmax(jnp.where(window(), s.reshape(4, LENGTH, -1), -1e9)).reshape(s.shape)
    ),
    "one head": one_head,
    "turned": turned,
}  # fmt: skip


def with_gradient(f):
    def both(q, k, v, data):
        result, back = jax.vjp(lambda *x: f(*x, data), q, k, v)
        return result, back(jnp.cos(result))

    return both


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name):
    f = SPELLINGS[name]
    want = jax.jit(with_gradient(f))(Q, K, V, DATA)
    inside = sparse_jit(with_gradient(f))
    assert_close(inside(Q, K, V, DATA), want, 1e-4)
    plan = inside.lower(Q, K, V, DATA).as_text(stage="plan")
    assert "runs in tiles" in plan and f"f32[2,2,{LENGTH},{LENGTH}]" not in plan


@pytest.mark.parametrize("target", ["kernels", "portable"])
@pytest.mark.parametrize("name", ["window", "lengths"])
def test_under_grad_and_vmap(name, target, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", str(int(target == "portable")))
    f, both = SPELLINGS[name], np.stack([Q, V])
    ours, dense = (
        jax.jit(jax.vmap(with_gradient(x), (0, None, None, None))) for x in (sparse_jit(f), f)
    )
    assert_close(ours(both, K, V, DATA), dense(both, K, V, DATA), 1e-4)
    assert f"{LENGTH}x{LENGTH}xf32" not in ours.lower(both, K, V, DATA).as_text()


def test_a_row_that_sees_nothing_is_nan_as_in_the_dense_program():
    f = by_hand(lambda s, d: softmax(jnp.where(d["mask"], s, -jnp.inf)))
    got = sparse_jit(f)(Q, K, V, DATA)
    assert np.isnan(got[:, 7]).all()
    assert_close(got, f(Q, K, V, DATA))


def test_a_row_that_a_scaled_mask_hides_has_equal_weights():
    f = by_hand(lambda s, d: softmax((s + jnp.where(d["mask"], 0, -1e30)) / 8**0.5))
    assert_close(sparse_jit(f)(Q, K, V, DATA)[:, 7], V.mean(1), 1e-4)


def test_the_gradient_of_a_temperature():
    def loss(t, q):
        return jnp.sin(
            by_hand(lambda s, d: softmax(jnp.where(window(), s / t, -1e9)))(q, K, V, DATA)
        ).sum()

    ours = jax.jit(jax.grad(sparse_jit(loss)))
    assert_close(ours(2.0, Q), jax.grad(loss)(2.0, Q), 1e-3)
    assert f"{LENGTH}x{LENGTH}xf32" not in ours.lower(2.0, Q).as_text()


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_gradient_of_a_maximum_finds_it_again(axis):
    """Along the other side, the scores are needed whole."""

    def loss(q, k):
        scores = jnp.where(DATA["mask"], jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3, -1e9)
        return softmax(scores, axis).max(-1).sum() + scores.max(-1).clip(0).sum()

    for ours in (sparse_jit(jax.grad(loss)), jax.jit(jax.grad(sparse_jit(loss)))):
        assert_close(ours(Q, K), jax.grad(loss)(Q, K), 1e-4)


def test_halves():
    f, halves = SPELLINGS["window"], [jnp.asarray(x, jnp.bfloat16) for x in (Q, K, V)]
    got = sparse_jit(f)(*halves, DATA)
    assert got.dtype == jnp.bfloat16
    assert_close(got.astype("f4"), f(*(x.astype("f4") for x in halves), DATA), 2e-2)


def test_layers_that_share_a_mask_and_a_second_derivative():
    def loss(x):
        for _ in range(2):
            x = x + SPELLINGS["window"](x, x / 2, jnp.sin(x), DATA)
        return (x**2).mean()

    def curvature(x):
        return jax.jvp(jax.grad(loss), [x], [V])[1]

    assert_close(sparse_jit(curvature)(Q), jax.jit(curvature)(Q), 1e-4)


def test_a_narrow_band_is_listed():
    def f(q):
        return (
            softmax(jnp.where(abs(jnp.arange(3000)[:, None] - jnp.arange(3000)) < 2, q @ q.T, -1e9))
            @ q
        )

    report = str(sparse_jit(f).explain(normal(3000, 8)))
    assert "in tiles" not in report and "sampled" in report


@pytest.mark.parametrize("mask", ["local_window_size=(127, 0)", "mask=owner[:, None] == owner"])
def test_the_memory_of_a_gradient_is_linear_in_the_length(mask):
    grown = in_new_process(f"""
        q, owner = jnp.asarray(normal(1, 16384, 4, 64)), jnp.arange(16384) // 200
        attend = jax.nn.dot_product_attention
        f = sparse_jit(lambda q, owner: attend(q, q, q, is_causal=True, {mask}))
        before = megabytes("VmRSS")
        assert jnp.isfinite(jax.jit(jax.grad(lambda *x: f(*x).var()))(q, owner)).all()
        print(megabytes("VmHWM") - before)
    """)
    assert float(grown) < 700  # the scores alone take 4,300 MB
