"""Conversions that the runtime finds again under an outer `jit`, by the content of the indices."""

import gc
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

from helpers import assert_close, bcoo, bcsr, densify, in_new_process, normal, random_csr, with_data
from sparse_jit import asarray, runtime, sparse_jit

W, X = random_csr(700, 500, 45_000), normal(64, 700)


def layer(x, w):
    return jax.nn.relu(x @ w)


def held():
    return runtime.held_bytes()[0]


def allocates(function, *arguments):
    """Whether a call holds more than what is remembered, as any conversion does."""
    before = held()
    jax.block_until_ready(function(*arguments))
    return runtime.held_bytes()[1] > before


@pytest.fixture(autouse=True)
def nothing_is_remembered_yet():
    runtime.forget_conversions()


@pytest.mark.parametrize("form", [bcoo, bcsr, asarray])
def test_equal_weights_are_converted_once(form):
    ours = jax.jit(sparse_jit(layer))
    assert allocates(ours, X, form(W))
    assert not allocates(ours, -X, form(W))
    assert_close(ours(X, form(W)), layer(X, W.toarray()), 1e-4)


@pytest.mark.parametrize("place", [0, 1, 12_345, W.nnz - 1])
def test_one_changed_index_or_value_is_seen(place):
    ours, w = jax.jit(sparse_jit(layer)), bcoo(W)
    moved = BCOO(
        (w.data, w.indices.at[place, 1].set((w.indices[place, 1] + 1) % 500)), shape=W.shape
    )
    changed = with_data(w, w.data.at[place].add(5))
    for each in (w, w, moved, moved, moved, w, changed, changed, changed, w):
        assert_close(ours(X, each), layer(X, densify(each)), 1e-5)


def test_a_buffer_that_is_changed_in_place():
    ours, w = jax.jit(sparse_jit(layer)), bcoo(W)
    rolled = jax.jit(lambda w: jax.tree.map(lambda x: x.at[7].set(x[8]), w), donate_argnums=0)
    for _ in range(2):
        for _ in range(3):
            assert_close(ours(X, w), layer(X, densify(w)), 1e-5)
        w = rolled(w)


@pytest.mark.parametrize("form", [bcoo, bcsr, asarray])
def test_remembered_indices_in_a_result_a_loop_and_a_branch(form):
    def f(a, x):
        def step(x, _):
            return jax.lax.cond(x[0, 0] > 0, lambda: x @ a @ a.T, lambda: -x @ a @ a.T) / 99, ()

        return a.T, a + a[::-1], jax.lax.scan(step, x, length=2)[0]

    ours = jax.jit(sparse_jit(f))
    for _ in range(2):
        assert_close(ours(form(W), X), f(W.toarray(), X), 1e-4)
    assert held()


def test_values_of_four_bits():
    def f(x, w):
        return x @ w.astype("f4"), w.T.astype("f4").max(1)

    w = with_data(bcoo(W), (abs(bcoo(W).data) * 2).astype("int4"))
    want = f(X, densify(with_data(w, w.data.astype("f4"))))
    for _ in range(2):
        assert_close(jax.jit(sparse_jit(f))(X, w), want, 1e-4)


def test_indices_from_a_callback_or_a_draw_are_compared():
    a, batches = asarray(random_csr(3000, 3000, 30_000)), []

    def next_batch():
        batches.append(np.random.default_rng(len(batches)).permutation(3000)[:900].astype("i4"))
        return batches[-1]

    def picked(a, columns):
        return abs(a[:, columns]).max(1)

    like = jax.ShapeDtypeStruct((900,), "i4")
    ours = jax.jit(sparse_jit(lambda a: picked(a, jax.pure_callback(next_batch, like))))
    for calls in (1, 2, 3):
        got = ours(a).block_until_ready()
        assert len(batches) == calls
        assert_close(got, picked(a.todense(), batches[-1]))

    def drawn(a):
        return picked(a, jax.random.permutation(jax.random.key(1), 3000)[:900])

    ours = jax.jit(sparse_jit(drawn))
    for setting in (True, False):
        with jax.threefry_partitionable(setting):
            assert_close(ours(a), drawn(a.todense()))


def test_programs_that_differ_in_a_constant_share_nothing():
    a = asarray(random_csr(3000, 3000, 30_000))
    for start in range(3):
        columns = np.arange(start, 3000, 3)
        ours = jax.jit(sparse_jit(lambda a, columns=columns: abs(a[:, columns]).max(1)))
        assert_close(ours(a), abs(a.todense()[:, columns]).max(1))
        assert held()


@pytest.mark.parametrize("around", [jax.jit, lambda f: f], ids=["jit", "direct"])
def test_indices_in_a_dense_argument(around):
    a, ours = (
        asarray(random_csr(3000, 3000, 30_000)),
        around(sparse_jit(lambda a, n: abs(a[:, n]).max(1))),
    )
    for start in (0, 0, 1, 1, 1, 0):
        columns = jnp.arange(start, 3000, 3)
        assert_close(ours(a, columns), abs(a.todense()[:, columns]).max(1))
    assert held()


def test_streams_of_new_patterns_and_new_values_take_no_more_memory():
    ours, w = jax.jit(sparse_jit(layer)), bcoo(W)
    ours(X, w).block_until_ready()
    first = held()
    for step in range(1, 9):
        ours(X, with_data(w, w.data * (1 + step))).block_until_ready()
        ours(X, BCOO((w.data, (w.indices + step) % 500), shape=W.shape)).block_until_ready()
    assert 0 < held() <= first


def test_it_goes_with_the_function_and_with_clear_cache():
    inner = sparse_jit(lambda x, w: x @ w)
    jax.jit(inner)(X, bcsr(W)).block_until_ready()
    assert held()
    inner.clear_cache()
    assert not held()
    jax.jit(inner)(X, bcsr(W)).block_until_ready()
    assert held()
    del inner
    jax.clear_caches()
    gc.collect()
    assert not held()


def test_the_limit_holds():
    code = """
    from test_remembered_conversions import *
    ours, w = jax.jit(sparse_jit(layer)), bcoo(W)
    sizes = []
    for step in np.arange(24) // 4:
        moved = BCOO((w.data, (w.indices + step) % 500), shape=W.shape)
        assert_close(ours(X, moved), layer(X, densify(moved)), 1e-4)
        sizes.append(held())
    print(0 < max(sizes) <= 2_000_000)
    """
    assert in_new_process(code, os.environ | {"SPARSE_JIT_REMEMBERED_BYTES": "2000000"}) == "True\n"


def test_its_name_is_the_same_in_every_process():
    code = """
    from test_remembered_conversions import *
    ours = sparse_jit(lambda x, w: x @ jnp.tanh(w @ w.T), max_dense_bytes=0)
    text = jax.jit(ours).lower(X, bcoo(W)).as_text()
    print(*(line.partition("work = ")[2][:17] for line in text.splitlines() if "work = " in line))
    """
    one, other = (in_new_process(code, os.environ | {"PYTHONHASHSEED": x}) for x in "12")
    assert one.strip()
    assert one == other


def test_a_product_in_a_loop_runs_once_beside_its_epilogue():
    def smoothed(a, x):
        return lax.while_loop(lambda y: y.sum() < 9e9, lambda y: abs(a.T @ y) / 2 + 1e9, x)

    a, x = bcoo(random_csr(3000, 3000, 40_000)), normal(3000)
    text = jax.jit(sparse_jit(smoothed)).lower(a, x).as_text()
    assert "sparse_jit_recall" in text
    assert len(re.findall(r"custom_call @sparse_jit_.*\bkey = ", text)) == 1
