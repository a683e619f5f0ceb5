"""Sharded arrays under a plain `jit`: each device computes its own part."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from helpers import assert_close, bcoo, bcsr, densify, normal, pruned
from sparse_jit import asarray, prepare, sparse_jit

W = pruned(192, 192, density=0.1)
WEIGHTS = {
    "bcsr": lambda: bcsr(W),
    "bcoo": lambda: bcoo(W),
    "static": lambda: asarray(W, static=True),
    "blocks": lambda: asarray(W, "bsr", block=(8, 8), static=True),
    "groups": lambda: prepare(W, batch=8, static=True),
    "bitmap": lambda: prepare(pruned(192, 192, density=0.6)),
}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2,), ("d",), axis_types=(request.param,))


def with_gradient(f):
    def loss(data, w, x):
        w = jax.tree.unflatten(jax.tree.structure(w), [data, *jax.tree.leaves(w)[1:]])
        return jnp.sin(y := f(w, x)).sum(), y

    return jax.jit(lambda w, x: jax.grad(loss, (0, 2), has_aux=True)(jax.tree.leaves(w)[0], w, x))


def assert_divided(f, mesh, w, x, specs):
    with jax.set_mesh(mesh):
        dense = np.asarray(densify(w))
        given = [jax.device_put(*each) for each in zip((w, x), specs, strict=True)]
        compiled = with_gradient(sparse_jit(f)).lower(*given).compile()
        (data, slope), got = jax.device_get(results := compiled(*given))
        ours = jax.tree.unflatten(jax.tree.structure(w), [data, *jax.tree.leaves(w)[1:]])
        ours = np.asarray(densify(ours))
    (of_w, of_x), y = with_gradient(f)(dense, x)
    text = compiled.as_text()
    assert "sparse_jit_kernel" in text and not re.search("all-gather|all-to-all|-permute", text)
    assert not results[1].sharding.is_fully_replicated
    assert_close((got, slope, ours * (dense != 0)), (y, of_x, of_w * (dense != 0)), 1e-4)


@pytest.mark.parametrize("name", WEIGHTS)
def test_replicated_weights_and_a_sharded_batch(name, mesh):
    def layers(w, x):
        return jnp.cumsum(jnp.tanh(x @ w), -1) / 9 @ w.T

    shape = {"bcoo": (2, 192), "static": (4, 35, 192)}.get(name, (16, 192))
    with jax.set_mesh(mesh):
        w = WEIGHTS[name]()
    assert_divided(layers, mesh, w, normal(*shape), (P(), P("d")))


def test_double_precision(mesh, x64):
    w, x = bcsr(W.astype("f8")), normal(192, 6, dtype="f8")
    assert_divided(jnp.matmul, mesh, w, x, (P(), P(None, "d")))


@pytest.mark.parametrize("shape", [(4, 48), (4, 48, 5)])
def test_a_sharded_batch_of_sparse_arrays(shape, mesh):
    def products(a, x):
        return jnp.einsum("bij,bj...->bi...", a, x)

    a = asarray(pruned(4, 40, 48))
    assert_divided(products, mesh, a, normal(*shape), (P("d"), P("d")))


def test_a_direct_call_and_a_vmap(mesh):
    a, x = pruned(4, 40, 48), normal(4, 48)
    with jax.set_mesh(mesh):
        stack, y = jax.device_put((asarray(a), x), P("d"))
        direct = sparse_jit(lambda w, y: y @ w.T)(jax.device_put(asarray(a[0]), P()), y)
        mapped = jax.jit(jax.vmap(sparse_jit(jnp.matmul))).lower(stack, y).compile()
    assert not direct.sharding.is_fully_replicated and "all-gather" not in mapped.as_text()
    assert_close((direct, mapped(stack, y)), (x @ a[0].T, np.einsum("bij,bj->bi", a, x)))
