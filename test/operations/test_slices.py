"""Parts of a sparse array: the layers of a stack, and the batches of a data set."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO

from helpers import (
    HUGE,
    assert_close,
    bcoo,
    bcsr,
    check,
    densify,
    normal,
    pruned,
    random_csr,
    with_data,
)
from sparse_jit import sparse_jit

SIDE = 320


def stack(densities=(0.1, 0.2, 0.15)):
    return np.stack([pruned(SIDE, SIDE, density=x, seed=n) / 8 for n, x in enumerate(densities)])


def scanned(w, x):
    return lax.scan(lambda h, layer: (jnp.tanh(h @ layer), None), x, w)[0]


def counted(w, x):
    return lax.fori_loop(0, len(w), lambda n, h: jnp.tanh(w[n] @ h.T).T, x)


def unrolled(w, x):
    for n in range(len(w)):
        x = jnp.tanh(x @ w[n].T)
    return x


def largest_array(compiled):
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def loop_bodies(function, *arguments):
    """The names of the custom calls that run on every turn."""
    text = sparse_jit(function).lower(*arguments).compile().as_text()
    return set(re.findall(r'custom_call_target="sparse_jit_(\w+)".*op_name="[^"]*while/body', text))


@pytest.mark.parametrize(
    "function, rows", [(scanned, 1), (scanned, 70), (counted, 8), (counted, 70), (unrolled, 70)]
)
def test_layers_of_unequal_density_are_converted_before_the_loop(function, rows):
    w, x = bcoo(stack((0.01, 0.4, 0, 0.1))), normal(rows, SIDE)
    check(function, w, x)
    assert loop_bodies(function, w, x) == (set() if function is unrolled else {"kernel"})
    assert "Made dense: none" in sparse_jit(function).explain(w, x)


def test_batch_axes_with_duplicates_and_padding():
    at = np.random.default_rng(0).integers(0, SIDE + 5, (3, 4000, 2), np.int32)
    w = BCOO((jnp.asarray(normal(3, 4000) / 4), jnp.asarray(at)), shape=(3, SIDE, SIDE))
    check(scanned, w, normal(20, SIDE))


@pytest.mark.parametrize("axis", range(3))
def test_a_layer_along_any_axis_at_any_index(axis):
    def picked(w, x, n):
        return x @ lax.dynamic_index_in_dim(w, n, axis, keepdims=False)

    dense, x = np.moveaxis(stack(), 0, axis).copy(), normal(5, SIDE)
    w, f = bcoo(dense), sparse_jit(picked)
    for n in (0, 2, 1, -1, 99, -99):
        assert_close(f(w, x, n), picked(dense, x, n))


def test_an_infinity_stays_in_its_layer():
    dense = stack()
    dense[1][dense[1] != 0] = np.inf
    check(lambda w, x: (x @ w[0], x @ w[2]), bcoo(dense), normal(4, SIDE))


def test_new_values_reach_every_layer():
    w, x, f = bcoo(stack()), jnp.asarray(normal(1, SIDE)), sparse_jit(scanned)
    dense = jax.jit(lambda w: scanned(w.todense(), x))
    for _ in range(40):  # until they have a plan of their own
        w = with_data(w, jnp.roll(w.data, 1))
        assert_close(f(w, x), dense(w))


def test_quantized_layers_are_converted_before_the_loop():
    def quantized(w, scales, x):
        def layer(h, each):
            return jnp.tanh(h @ (each[0].astype(h.dtype) * each[1])), None

        return lax.scan(layer, x, (w, scales))[0]

    arguments = bcoo((stack() * 200).astype(np.int8)), normal(3, SIDE) / 200, normal(4, SIDE)
    check(quantized, *arguments)
    assert loop_bodies(quantized, *arguments) == {"kernel"}


def test_a_layer_is_reshaped_and_split_before_the_loop():
    def gated(w, x):
        def layer(h, heads):
            value, gate = jnp.split(heads.reshape(SIDE, SIDE), 2, 1)
            return jnp.tile((h @ value) * jnp.tanh(h @ gate[::-1]), 2), None

        return lax.scan(layer, x, w)[0]

    arguments = bcoo(stack().reshape(3, SIDE, 8, -1)), normal(20, SIDE)
    check(gated, *arguments)
    assert loop_bodies(gated, *arguments) == {"kernel"}


def recurrent(w, x):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w),) * 2, x, length=4)[1]


def twice_nested(w, x):
    return lax.scan(lambda h, _: (recurrent(w, h)[-1], None), x, length=2)[0]


@pytest.mark.parametrize("function", [scanned, recurrent, twice_nested])
def test_a_loop_keeps_a_gradient_at_the_stored_entries_alone(function):
    def loss(w, x):
        return (function(w, x) ** 2).sum()

    def masked_gradients(w, x):
        of_w, of_x = jax.grad(loss, (0, 1))(w, x)
        return of_w * (w != 0), of_x

    w = BCOO.fromdense(stack(), n_batch=1) if function is scanned else bcoo(stack()[0])
    x = normal(6, SIDE)
    want = masked_gradients(densify(w), x)
    inside = sparse_jit(masked_gradients).lower(w, x).compile()
    assert_close(inside(w, x), want, 1e-4)
    outside = jax.jit(jax.grad(sparse_jit(loss), (0, 1), allow_int=True)).lower(w, x).compile()
    of_w, of_x = outside(w, x)
    assert_close((with_data(w, of_w.data), of_x), want, 1e-4)
    for compiled in (inside, outside):
        assert largest_array(compiled) < SIDE**2


def test_a_gradient_that_is_also_read_whole():
    def both(w, x):
        gradient = jax.grad(lambda w: recurrent(w, x).sum())(w)
        return gradient * (w != 0), gradient * (w.T != 0), gradient.max()

    check(both, bcoo(stack()[0]), normal(6, SIDE), tolerance=1e-4)


def test_a_batch_of_rows_costs_its_own_entries():
    def epoch(data, w):
        def step(n, w):
            batch = lax.dynamic_slice_in_dim(data, 90 * n, 100)  # the last start is clamped
            return w - 0.01 * batch.T @ jnp.tanh(batch @ w)

        return lax.fori_loop(0, 35, step, w)

    data, w = bcsr(random_csr(3000, 400, 60_000)), normal(400, 3)
    check(epoch, data, w)
    (counted,) = set(
        re.findall(r"([\d,]+) entries to CSR 100 x", sparse_jit(epoch).explain(data, w))
    )
    assert int(counted.replace(",", "")) < data.nse / 10


def test_a_full_batch_after_an_even_pattern_loses_nothing():
    f = sparse_jit(lambda a, n: lax.dynamic_slice_in_dim(a, n, 50) * 2)
    even = np.tile(np.arange(400) < 20, (1000, 1)).astype(np.float32)
    skewed = np.zeros_like(even)
    skewed[500:550] = 1
    for dense in (even, skewed):
        a = bcsr(dense)
        for _ in range(4):
            assert_close(f(a, 500), 2 * dense[500:550])


@pytest.mark.parametrize("axis", [0, 1])
def test_the_parts_of_a_split_are_not_taken_for_dense(axis):
    def projections(w, x):
        return [x @ part for part in jnp.split(w, 3, axis)]

    w = bcoo(np.concatenate(stack((0.25,) * 3), axis))
    check(projections, w, x := normal(64, SIDE))
    assert "Made dense: none" in sparse_jit(projections).explain(w, x)


def test_a_slice_of_what_is_too_large_to_list_is_sampled():
    mask, line = random_csr(HUGE // 2, HUGE, 5000), pruned(HUGE, density=0.3)
    f = sparse_jit(lambda mask, s: mask * jnp.outer(s, s)[: HUGE // 2])
    want = mask.multiply(line[: HUGE // 2, None]).multiply(line)
    for each in (f, jax.jit(f)):
        assert_close(each(bcsr(mask), bcoo(line)), want)


def test_one_loop_gives_a_sampled_result_here_and_a_sparse_one_there():
    decay = jax.jit(lambda c: lax.scan(lambda c, _: (c / 2, None), c, length=3)[0])
    a = bcoo(stack()[0])
    got = check(lambda a, u: (decay(jnp.outer(u, u)) * a, decay(a)), a, normal(SIDE))
    assert [type(x) for x in got] == [BCOO, BCOO]
