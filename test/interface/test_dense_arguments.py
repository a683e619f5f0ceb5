"""With no sparse argument, whatever `jax.jit` runs is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, normal
from sparse_jit import sparse_jit

N = 2100


def same_label(labels, x):
    hot = jax.nn.one_hot(labels, 2000)
    return jnp.tanh(hot @ hot.T * x).sum(1)


def in_a_loop(labels, x):
    return lax.fori_loop(0, 2, lambda n, x: same_label(labels + n, x) / N, x)


def taken(places, x):
    return jnp.nan_to_num(jnp.take(jnp.diag(x), places, 0), nan=1) @ x


def solved(labels, x):
    return jnp.linalg.solve(jnp.diag(3 + abs(x)) + jnp.eye(N, k=1), x)


def growing(labels, x):
    step = jnp.eye(N, k=1) * x
    return lax.fori_loop(0, 3, lambda _, power: power + power @ step, jnp.eye(N)).sum(1)


def exported(function):
    return lambda *arguments: jax.export.export(jax.jit(function))(*arguments).call(*arguments)


def gradient(function):
    return jax.jit(jax.grad(lambda *arguments: jnp.sin(function(*arguments)).sum(), 1))


ALL_ONE, PAST_THE_END = np.zeros(N, "i4"), np.arange(1, N + 1, dtype="i4")
CASES = {
    same_label: ALL_ONE, in_a_loop: ALL_ONE, taken: PAST_THE_END, solved: ALL_ONE, growing: ALL_ONE,
}  # fmt: skip


@pytest.mark.parametrize(
    "around", [lambda f: f, jax.jit, exported], ids=["direct", "jit", "export"]
)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_runs(function, around):
    arguments = CASES[function], normal(N)
    assert_close(around(sparse_jit(function))(*arguments), jax.jit(function)(*arguments), 1e-4)


@pytest.mark.parametrize("function", [same_label, taken, solved], ids=lambda x: x.__name__)
def test_its_gradient_runs(function):
    arguments = CASES[function], normal(N) / 30
    want = gradient(function)(*arguments)
    assert_close(exported(gradient(sparse_jit(function)))(*arguments), want, 1e-3)


def test_the_sparse_plan_serves_while_its_check_passes():
    arguments, ours = (np.arange(N, dtype="i4") % 2000, normal(N)), sparse_jit(same_label)
    assert "threads = " in jax.jit(ours).lower(*arguments).as_text()  # of a kernel
    assert_close(jax.jit(ours)(*arguments), jax.jit(same_label)(*arguments), 1e-4)


def test_an_effect_happens_once():
    def f(places, x):
        jax.debug.callback(seen.append, x[0])
        return taken(places, x)

    seen = []
    assert_close(sparse_jit(f)(PAST_THE_END, normal(N)), taken(PAST_THE_END, normal(N)), 1e-4)
    jax.effects_barrier()
    assert len(seen) == 1


def test_a_low_limit_refuses_nothing():
    def f(x):
        return jnp.sort(jnp.diag(x) @ jnp.diag(x), None)[-3:] + jnp.fft.rfft(jnp.diag(x))[0, :3]

    assert_close(sparse_jit(f, max_dense_bytes=0)(normal(N)), jax.jit(f)(normal(N)))
