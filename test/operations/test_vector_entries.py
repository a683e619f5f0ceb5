"""Entries that hold a vector: features on edges, and the occupied sites of a grid."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

from helpers import HUGE, assert_close, bcsr, check, densify, normal, random_csr, with_data
from sparse_jit import SparseArray, SparseJitError, asarray, sparse_jit

N, FEATURES = 150, 8


def with_vectors(shape, count, seed=0):
    """Unsorted, with duplicates and padding."""
    coords = np.random.default_rng(seed).integers(0, shape[:-1], (count, len(shape) - 1))
    coords[1], coords[2] = coords[0], shape[:-1]
    return BCOO(
        (jnp.asarray(normal(count, shape[-1], seed=seed)), jnp.asarray(coords)), shape=shape
    )


E = with_vectors((N, N, FEATURES), 400)
VALUES, COORDS = np.asarray(E.data), tuple(np.asarray(E.indices).T)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "csf"])
def test_asarray_takes_vectors(format, static):
    array = asarray((VALUES, COORDS), format, shape=E.shape, static=static)
    want = E.todense()
    entries = (want != 0).any(-1).sum()
    assert array.shape == E.shape and array.data.shape == (entries, FEATURES)
    assert array.nnz == entries * FEATURES
    np.testing.assert_allclose(want[array.coords], array.data, atol=1e-6)
    restored = flax.serialization.from_bytes(array, flax.serialization.to_bytes(array))
    for each in (array, pickle.loads(pickle.dumps(array)), restored, array.to_bcoo()):
        assert_close(each.todense(), want)
    assert_close(array.to_scipy().toarray(), want)
    doubled = check(lambda e: 2 * jnp.tanh(e), array)
    assert isinstance(doubled, SparseArray) and doubled.data.shape == array.data.shape


def test_asarray_is_told_the_dense_axes():
    for source in (E, E.todense()):
        array = jax.jit(lambda x: asarray(x, n_dense=1, nse=500))(source)
        assert array.data.shape == (500, FEATURES)
        assert_close(array.todense(), E.todense())
    with pytest.raises(SparseJitError, match="its axis comes last"):
        asarray((VALUES, COORDS), shape=(N, N, FEATURES + 1))
    with pytest.raises(SparseJitError, match="cannot be vectors"):
        asarray((VALUES, COORDS), "bsr", block=(2, 2), shape=E.shape)


LAYERS = {
    "with an adjacency": lambda e, a, x, w: (a[:, :, None] * jax.nn.relu(x[None] + e @ w)).sum(1),
    "by itself": lambda e, a, x, w: (jnp.tanh(e @ w) * x[:, None]).sum(0),
    "masked": lambda e, a, x, w: jnp.where((e != 0).any(-1, keepdims=True), e @ w + 1, 0).max(1),
    "turned": lambda e, a, x, w: jnp.einsum("ijf,fg,jg->ig", e + e.transpose(1, 0, 2), w, x),
    "scores": lambda e, a, x, w: jnp.sin(e @ w[:, 0]) @ x,
}


def loss_of(layer):
    return lambda e, a, x, w: jnp.sin(layer(e, a, x, w)).sum()


def graph(nodes):
    edges = with_vectors((nodes, nodes, FEATURES), 400)
    rows, columns = np.asarray(edges.indices[3:300]).T
    others = random_csr(nodes, nodes, 50).tolil()
    others[rows, columns] = 2
    return edges, bcsr(others), normal(nodes, 6), normal(FEATURES, 6)


@pytest.mark.parametrize("name", LAYERS)
def test_features_on_edges(name):
    loss, (e, *rest) = loss_of(LAYERS[name]), graph(N)
    check(jax.value_and_grad(loss, (2, 3)), e, *rest, tolerance=1e-4)

    def of_data(f, prepared):
        return jax.jit(jax.grad(lambda data, *x: f(prepared(with_data(e, data)), *x), (0, 2, 3)))

    got = of_data(sparse_jit(loss), lambda e: e)(e.data, *rest)
    assert_close(got, of_data(loss, densify)(e.data, *densify(rest)), 1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_features_on_the_edges_of_a_huge_graph(name):
    (e, *rest), loss = graph(HUGE), sparse_jit(loss_of(LAYERS[name]), max_dense_bytes=1 << 24)
    slope = jax.jit(jax.grad(lambda data, *x: loss(with_data(e, data), *x), (0, 2, 3)))
    of_edges, *others = slope(e.data, *rest)
    assert of_edges.any() and all(np.isfinite(x).all() for x in (of_edges, *others))


def convolved(x, w, strides=1, padding="SAME", **options):
    numbers = "NDHWC", "DHWIO", "NDHWC"
    padding = [(1, 2)] * 3 if options.get("lhs_dilation") else padding
    return lax.conv_general_dilated(
        x, w, [strides] * 3, padding, dimension_numbers=numbers, **options
    )


def at_own_sites(w, v, **options):
    occupied = (v != 0).any(-1, keepdims=True)
    for _ in range(2):
        v = jnp.where(occupied, jnp.tanh(convolved(v, w, **options) + 0.1), 0)
    return v


def channels_first(w, v):
    v = jnp.moveaxis(v, -1, 1)
    return lax.conv(v, w.transpose(4, 3, 0, 1, 2), (1, 1, 1), "SAME") * (v[:, :1] != 0)


NETWORKS = {
    "at its own sites": at_own_sites,
    "dilated": lambda w, v: at_own_sites(w, v, rhs_dilation=(1, 2, 3)),
    "in groups": lambda w, v: at_own_sites(w[:, :, :, :2], v, feature_group_count=2),
    "growing": lambda w, v: convolved(jnp.tanh(convolved(v, w, padding="VALID")), w[:2], 2),
    "upsampling": lambda w, v: convolved(v, w, lhs_dilation=(2, 1, 2)),
    "channels first": channels_first,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_sparse_grid(name):
    def loss(w, v):
        return (NETWORKS[name](w, v) ** 2).sum()

    w, v = normal(3, 3, 3, 4, 4) / 4, with_vectors((2, 14, 15, 16, 4), 60)
    check(jax.value_and_grad(loss), w, v, tolerance=1e-4)
    want = jax.grad(lambda w, data: loss(w, with_data(v, data).todense()), (0, 1))(w, v.data)
    ours = sparse_jit(loss, max_dense_bytes=1 << 24)
    slope = jax.jit(jax.grad(lambda w, data, v: ours(w, with_data(v, data)), (0, 1)))
    assert_close(slope(w, v.data, v), want, 1e-4)
    huge = with_vectors((2, 512, 512, 512, 4), 60)
    assert all(np.isfinite(x).all() and x.any() for x in slope(w, huge.data, huge))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_grid_whose_reached_sites_are_counted(groups):
    def loss(w, v):
        grown = jnp.tanh(convolved(v, w, feature_group_count=groups))
        return (convolved(grown, w[:2], 2, feature_group_count=groups) ** 2).sum()

    w, v = normal(3, 3, 3, 4 // groups, 4) / 4, with_vectors((1, 90, 90, 90, 4), 700)
    slope = jax.jit(jax.grad(sparse_jit(loss)))
    assert "sparse_jit_allocate" in slope.lower(w, v).as_text()
    assert_close(slope(w, v), jax.grad(loss)(w, v.todense()), 1e-4)
