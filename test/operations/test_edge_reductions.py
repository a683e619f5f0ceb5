"""Reductions of a term for each edge and feature, which one kernel computes without listing it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from jax import lax
from jax.experimental.sparse import BCOO

from helpers import HUGE, assert_close, bcoo, bcsr, check, normal, random_csr
from sparse_jit import sparse_jit

ROWS, COLUMNS, EDGES = 150, 140, 1000


def attention(a, x, y, weights):
    scores = jax.nn.leaky_relu(y[:, None] + x, 0.2) @ weights
    return jax.nn.softmax(jnp.where(a != 0, scores, -9e15)) @ x


def attention_with_heads(a, x, y, weights):
    x, y, weights = (each.reshape(*each.shape[:-1], 2, -1) for each in (x, y, weights))
    scores = jnp.einsum("ijhd,hd->ijh", jax.nn.leaky_relu(y[:, None] + x, 0.2), weights)
    shares = jax.nn.softmax(jnp.where(a[..., None] != 0, scores, -9e15), axis=1)
    return (shares[..., None] * x).sum(1)


PROGRAMS = {
    "weighted sum": lambda a, x, y, w: (a[..., None] * x).sum(1),
    "max pooling": lambda a, x, y, w: jnp.where(a[..., None] != 0, x, -9).max(1),
    "min-plus": lambda a, x, y, w: jnp.where(a[..., None] > 0, a[..., None] + x, 9).min(1),
    "edge convolution": lambda a, x, y, w: (a[..., None] * jax.nn.relu(y[:, None] + x)).max(0),
    "edge features": lambda a, x, y, w: (
        jnp.tanh(a)[..., None] * jax.nn.relu(x + a[..., None] * w)
    ).sum(1),
    "distances": lambda a, x, y, w: (a * ((y[:, None] - x) ** 2).sum(2)).sum(0),
    "distances inside": lambda a, x, y, w: (a[..., None] * abs(y[:, None] - x)).sum(2),
    "for each feature": lambda a, x, y, w: (a[..., None] * abs(y[:, None] - x)).sum((0, 1)),
    "differences": lambda a, x, y, w: (
        a[..., None] * (jnp.round(y)[:, None] - jnp.round(x)).astype(bool) * x
    ).sum(1),
    "gates": lambda a, x, y, w: (a[..., None] * jax.nn.sigmoid(y[:, None] + x) * x).sum(1),
    "crystal": lambda a, x, y, w: (
        abs(a)[..., None] * jax.nn.silu(y[:, None] + x) * jax.nn.softplus(y[:, None] - x)
    ).sum(1),
    "additive scores": lambda a, x, y, w: (a * (jnp.tanh(y[:, None] + x) @ w)).sum(1),
    "smooth messages": lambda a, x, y, w: (a[..., None] * jax.nn.gelu(y[:, None] + x)).sum(0),
    "radial basis": lambda a, x, y, w: jnp.where(
        a[..., None] != 0, jnp.exp(-((a[..., None] - w) ** 2)) * x, 0
    ).sum(1),
    "attention": attention,
    "attention with heads": attention_with_heads,
}


def graph(features=24, convert=bcsr):
    dense = normal(COLUMNS, features), normal(ROWS, features, seed=1), normal(features, seed=2)
    return convert(random_csr(ROWS, COLUMNS, EDGES)), *dense


def gradient(function):
    return jax.grad(lambda *arguments: jnp.sin(function(*arguments) / 50).sum(), (1, 2, 3))


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    def both(*arguments):
        return PROGRAMS[name](*arguments), gradient(PROGRAMS[name])(*arguments)

    arguments = graph()
    want = jax.jit(both)(arguments[0].todense(), *arguments[1:])
    assert_close(sparse_jit(both, output_format="dense")(*arguments), want, 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_entry_is_repeated_for_each_feature(name):
    arguments = graph(features=64)
    report = sparse_jit(PROGRAMS[name]).explain(*arguments)
    counts = [int(x.replace(",", "")) for x in re.findall(r"([\d,]+) entries", report)]
    assert max(counts, default=0) <= 2 * EDGES
    assert re.search(r"formats: csr .*, dense float32\[\d+,(32|64)\]", report)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("features", [19, 150])
def test_a_last_tile_with_operands_of_every_kind(features):
    def function(a, x, y, w):
        edges = a[..., None]
        return (edges * jnp.maximum(x * w, y[:, None] - jnp.sin(edges))).sum(1) + w

    check(function, *graph(features, bcoo))


def test_a_maximum_keeps_nan_and_ignores_what_no_edge_reaches():
    a, x, *_ = graph()
    x[3, 0], x[4, 1], x[5, 2] = np.nan, np.inf, -np.inf
    got = sparse_jit(lambda a, x: jnp.where(a[..., None] != 0, x, -jnp.inf).max(1))(a, x)
    np.testing.assert_array_equal(got, np.where(a.todense()[..., None] != 0, x, -np.inf).max(1))
    assert 0 < np.isnan(got).sum() < ROWS


@pytest.mark.parametrize("term", [lambda a, x, y: a * x + y, lambda a, x, y: (x + y) / 3])
def test_the_gradient_of_a_maximum_finds_a_term_that_compilers_round_differently(term):
    def pooled(a, x, y, w):
        return jnp.where(a[..., None] != 0, term(a[..., None], x, y[:, None]), -9).max(1)

    a, *dense = graph()
    got = gradient(sparse_jit(pooled))(a, *dense)
    with jax.disable_jit():
        assert_close(got, gradient(pooled)(a.todense(), *dense))


def test_pooling_over_a_huge_graph():
    matrix, x = random_csr(HUGE, HUGE, 600_000), normal(HUGE, 8)
    want = np.zeros_like(x)
    rows, columns = matrix.tocoo().coords
    np.maximum.at(want, rows, matrix.data[:, None] * x[columns])
    got = sparse_jit(lambda a, x: (a[..., None] * x).max(1))(bcsr(matrix), x)
    np.testing.assert_array_equal(got, want)


def test_the_gradient_in_the_edges():
    a, *dense = graph(convert=bcoo)

    def loss(function, data, densify):
        matrix = BCOO((data, a.indices), shape=a.shape)
        return jnp.sin(function(densify(matrix), *dense)).sum()

    function = PROGRAMS["edge features"]
    got = jax.grad(loss, 1)(sparse_jit(function), a.data, lambda x: x)
    assert_close(got, jax.grad(loss, 1)(function, a.data, BCOO.todense), 1e-4)


@pytest.mark.parametrize("masked", [-9e15, -np.inf])
def test_the_gradient_of_attention_builds_no_matrix_of_all_pairs(masked):
    def layer(a, x, y, w):
        scores = jax.nn.leaky_relu((y @ w)[:, None] + x @ w, 0.2)
        return jax.nn.softmax(jnp.where(a != 0, scores, masked)) @ x

    a, *dense = graph(features=4, convert=lambda x: x)
    if np.isfinite(masked):  # otherwise a row without edges has no softmax
        a = sp.diags_array(np.float32(np.arange(ROWS) % 9 > 0)) @ a
    a = bcsr(a)
    assert (np.diff(a.indptr) == 0).any() == np.isfinite(masked)
    assert "Made dense: none" in sparse_jit(gradient(layer)).explain(a, *dense)
    check(gradient(layer), a, *dense)


IN_NUMPY = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.logistic: scipy.special.expit,
    lax.tanh: np.tanh,
    lax.sqrt: np.sqrt,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}


@pytest.mark.parametrize("function", IN_NUMPY, ids=lambda function: function.__name__)
def test_a_function_is_right_to_its_last_places_over_the_whole_range(function):
    def one_for_each(a, x, y):
        return jnp.where(a[..., None] != 0, function(y[:, None] + x), 0).sum(1)

    sizes = np.geomspace(1e-37, 3e38, 10_000)
    special = [0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73]
    x = np.r_[sizes, -sizes, np.linspace(-110, 110, 8000), np.linspace(-2, 2, 3992), special]
    x = x.astype(np.float32).reshape(-1, 40)
    arguments, f = (bcsr(sp.eye_array(len(x))), x, np.zeros_like(x)), sparse_jit(one_for_each)
    assert re.search(r"formats: csr .*, dense float32\[800,40\]", f.explain(*arguments))
    with np.errstate(all="ignore"):
        want = IN_NUMPY[function](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(f(*arguments), want, rtol=4 * 2**-23, atol=2e-38)
