"""Large dense tables, which a step reads and writes only in the rows that its batch picks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import assert_close, bcoo, bcsr, check, densify, normal, random_csr
from sparse_jit import asarray, sparse_jit

ROWS, WIDTH, BATCH = 300_000, 8, 64
X, IDS = random_csr(BATCH, ROWS, 600), np.random.default_rng(0).integers(0, 50, (BATCH, 5)) ** 3
PARAMETERS = {"V": normal(ROWS, WIDTH) / 4, "w": normal(ROWS, seed=1), "b": np.float32(0.5)}
LABELS = normal(BATCH, seed=2)


def machine(p, x):
    pairs = ((x @ p["V"]) ** 2 - x**2 @ p["V"] ** 2).sum(1) / 2
    return pairs + x @ p["w"] + p["b"]


MODELS = {
    "factorisation machine": (machine, lambda: asarray(X)),
    "of an unsorted batch": (machine, lambda: bcoo(X)),
    "normalised rows": (
        lambda p, x: jnp.tanh(x @ (p["V"] / jnp.linalg.norm(p["V"], axis=1, keepdims=True))).sum(1),
        lambda: bcsr(X),
    ),
    "transposed": (lambda p, x: jnp.sin(jnp.tanh(p["V"]).T @ x.T).sum(0), lambda: bcsr(X)),
    "looked up": (lambda p, ids: jnp.tanh(p["V"][ids].sum(1)).sum(1), lambda: IDS),
    "with biases, in halves": (
        lambda p, ids: (
            jnp.tanh(p["V"].astype("bfloat16")[ids].astype("f4")).sum((1, 2)) + p["w"][ids].sum(1)
        ),
        lambda: np.arange(IDS.size).reshape(IDS.shape) * 700,
    ),
    "summed over features": (lambda p, ids: jnp.tanh(p["V"][ids].sum((1, 2))), lambda: IDS),
    "a product that is summed": (lambda p, x: jnp.tanh((x @ p["V"]).sum(1)), lambda: bcsr(X)),
    "one-hot": (
        lambda p, ids: jnp.tanh(jax.nn.one_hot(ids[:, 0], ROWS) @ p["V"]).sum(1),
        lambda: IDS,
    ),
}
OPTIMISERS = {
    "sgd": optax.sgd(optax.linear_schedule(0.1, 0.01, 9)),
    "adagrad": optax.adagrad(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.1)),
    "adam": optax.adam(0.1, eps=1e-3),
}


def step_of(model, optimiser):
    def step(parameters, state, x):
        loss, slope = jax.value_and_grad(lambda p: ((model(p, x) - LABELS) ** 2).mean())(parameters)
        updates, state = optimiser.update(slope, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    return step


def sweeps(compiled):
    """The operations that write a whole table."""
    shapes = f"{ROWS},{WIDTH}|{WIDTH},{ROWS}|{ROWS * WIDTH}"
    whole = rf"= f32\[(?:{shapes})\]\S* (?!parameter|bitcast|get-tuple)"
    entry = compiled.as_text().partition("\nENTRY")[2]
    return [
        x[:150]
        for x in entry.splitlines()
        if re.search(whole, x) and "scatter" not in x.partition("=")[0]
    ]


@pytest.mark.parametrize(
    ("name", "optimiser"),
    [
        *((name, "adagrad") for name in MODELS),
        *((next(iter(MODELS)), x) for x in ("sgd", "clipped", "adam")),
        ("looked up", "sgd"),
    ],
)
def test_a_step(name, optimiser):
    (model, batch), chosen = MODELS[name], OPTIMISERS[optimiser]
    step, x = step_of(model, chosen), batch()
    start = PARAMETERS, chosen.init(PARAMETERS)
    want = jax.jit(step)(*start, densify(x))
    compiled = jax.jit(sparse_jit(step), donate_argnums=(0, 1)).lower(*start, x).compile()
    got = compiled(*jax.tree.map(jnp.array, start), x)
    assert_close(got, want)
    assert_close(got[0]["V"] - PARAMETERS["V"], want[0]["V"] - PARAMETERS["V"], 1e-3)
    assert bool(sweeps(compiled)) == (optimiser == "adam"), sweeps(compiled)
    assert_close(sparse_jit(step)(*start, x), want)


def test_a_lazy_adam_sweeps_nothing():
    def step(state, x):
        table, mean = state
        slope = jax.grad(lambda v: jnp.sin(x @ v).sum())(table)
        touched = (slope != 0).any(1, keepdims=True)
        mean = jnp.where(touched, 0.9 * mean + 0.1 * slope, mean)
        return jnp.where(touched, table - mean / (1 + abs(mean)), table), mean

    start, x = (PARAMETERS["V"], PARAMETERS["V"] ** 2), asarray(X)
    check(step, start, x)
    assert not sweeps(jax.jit(sparse_jit(step), donate_argnums=0).lower(start, x).compile())


@pytest.mark.parametrize("target", ["kernels", "portable"])
def test_the_gradient_is_dense_as_a_result(target, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", str(int(target == "portable")))
    slope = jax.grad(lambda x, p: (machine(p, x) ** 2).sum(), 1)
    assert isinstance(check(slope, bcsr(X), PARAMETERS, tolerance=1e-4)["V"], jax.Array)


def test_rows_that_a_counted_batch_picks():
    mixing = random_csr(BATCH, BATCH, 200)
    check(
        lambda m, x, v, g: (v - jnp.tanh(m @ x).T @ g, jnp.tanh(m @ x) @ jnp.sin(v)),
        bcsr(mixing), bcsr(X), PARAMETERS["V"], normal(BATCH, WIDTH),
    )  # fmt: skip
