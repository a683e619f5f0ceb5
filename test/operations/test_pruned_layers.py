"""Pruned experts, filters and stacks of layers, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, normal, pruned
from sparse_jit import asarray, sparse_jit

EXPERTS = {
    "gathered": lambda w, x: jnp.einsum("td,tdf->tf", x, w[jnp.arange(300) % 3]),
    "ragged": lambda w, x: lax.ragged_dot(x, w, jnp.array([100, 0, 190])),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_experts(name):
    w, x = pruned(3, 120, 200, density=0.1), normal(300, 120)
    layer = sparse_jit(EXPERTS[name], max_dense_bytes=w.nbytes - 1)
    assert_close(layer(asarray(w), x), EXPERTS[name](jnp.asarray(w), x))
    assert_same_gradients(EXPERTS[name], asarray(w, static=True), x)


def assert_same_gradients(function, w, x, **options):
    def gradient(f):
        return jax.jit(jax.grad(lambda w, x: jnp.sin(f(w, x)).sum(), (0, 1)))

    of_w, of_x = gradient(function)(dense := w.todense(), x)
    assert_close(gradient(sparse_jit(function, **options))(w, x), (of_w * (dense != 0), of_x), 1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_of_a_sparse_filter(stride):
    convolve = functools.partial(lax.conv, window_strides=(stride, 1), padding="SAME")
    w = asarray(pruned(24, 32, 3, 3, density=0.04), "coo", static=True)
    assert_same_gradients(lambda w, x: convolve(x, w), w, normal(2, 32, 9, 8))


def test_the_gradient_of_uneven_layers_without_a_batch_axis():
    def network(w, x):
        return lax.scan(lambda x, layer: (jnp.tanh(x @ layer) + x, None), x, w)[0]

    w = pruned(4, 200, 200, density=0.05) * np.array([1, 0, 1, 1], "f4")[:, None, None]
    w[2:, 20:] = 0
    stack = asarray(w, "coo", static=True)
    assert_same_gradients(network, stack, normal(3, 200), max_dense_bytes=200**2)
