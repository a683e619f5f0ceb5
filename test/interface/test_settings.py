"""JAX's own settings and types, which we follow as `jax.jit` does."""

import contextlib
import copy
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from helpers import assert_close, bcoo, bcsr, densify, in_new_process, normal, pruned, random_csr
from sparse_jit import asarray, sparse_jit

W = pruned(16, 16)
SCALE = jax.make_user_context(1.0)


def explicit_mesh():
    return jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))


SETTINGS = {
    "none": contextlib.nullcontext,
    "random numbers": lambda: jax.threefry_partitionable(False),
    "the user's": lambda: SCALE(3.0),
    "promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "ranks": lambda: jax.numpy_rank_promotion("raise"),
    "precision": lambda: jax.default_matmul_precision("highest"),
    "x64": lambda: jax.enable_x64(True),
    "mesh": lambda: jax.set_mesh(explicit_mesh()),
    "device": lambda: jax.default_device(jax.devices()[1]),
    "nans": lambda: jax.debug_nans(True),
    "logs": lambda: jax.explain_cache_misses(False),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_traced_again_exactly_when_jit_is(name):
    def history(transform, w):
        traces, key = [], jax.random.key(0)

        @transform
        def f(w, key):
            traces.append(name)
            return SCALE.value * w @ jax.random.normal(key, (16,), np.float32)

        for setting in (SETTINGS["none"], SETTINGS[name]) * 2:
            with setting():
                yield [np.asarray(f(w, key)) for _ in range(4)][-1], len(traces)

    assert_close(list(history(sparse_jit, bcsr(W))), list(history(jax.jit, jnp.asarray(W))))


def test_clearing_the_caches_forgets_the_trace():
    code = """
    scale, w = [1.0], bcsr(np.eye(3, dtype=np.float32))
    f = sparse_jit(lambda w: w.sum() * scale[0])
    before, scale[0] = [f(w) for _ in range(4)][-1], 2.0
    stale = f(w)
    jax.clear_caches()
    print(before, stale, f(w))
    """
    assert in_new_process(code) == "3.0 3.0 6.0\n"


def test_a_model_that_holds_its_function_is_copied_and_freed():
    class Model:
        def __init__(self):
            self.scale, self.run = 2, sparse_jit(self.product)

        def product(self, w):
            return self.scale * w.sum()

    model, w = Model(), asarray(W, static=True)
    assert_close([model.run(w) for _ in range(3)][-1], 2 * W.sum())
    twin, w = copy.deepcopy((model, w))
    twin.scale = 3
    assert_close((twin.run(w), model.run(w)), (3 * W.sum(), 2 * W.sum()))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("setting", ["jax_check_tracer_leaks True", "jax_transfer_guard disallow"])
def test_checks_that_are_on_for_the_whole_process(setting):
    name, value = setting.split()
    code = f"""
    matrices, x = [random_csr(90, 90, nse) for nse in (500, 510, 5000)], jnp.ones(90)
    arrays, f = list(map(bcsr, matrices)), sparse_jit(lambda a, x: (jnp.exp(a) @ x, a + a.T))
    jax.config.update({name!r}, {value if value == "True" else repr(value)})
    got = [f(a, x) for a in arrays * 4] + [jax.jit(f)(arrays[0], x)]
    static = asarray(matrices[0], static=True)
    got.append(jax.jit(lambda x: f(static, x))(x))
    slope = jax.jit(jax.grad(lambda a, x: f(a, x)[0].sum()))(static, x)
    jax.config.update("jax_transfer_guard", "allow")
    for each, m in zip(got, matrices * 4 + matrices[:1] * 2, strict=True):
        assert_close(each, (np.exp(m.toarray()).sum(1), m + m.T))
    assert_close(slope.data, np.exp(static.data))
    """
    in_new_process(code)


def test_the_checks_still_catch_the_users_own_mistakes():
    w, leaked = bcsr(W), []
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to-dev"):
        sparse_jit(jnp.matmul)(w, normal(16))
    with jax.checking_leaks(), pytest.raises(Exception, match="Leaked"):
        sparse_jit(lambda w: leaked.append(w))(w)


def in_each_shard(w, x):
    return jax.shard_map(lambda w, x: x @ w, in_specs=(P(), P("d")), out_specs=P("d"))(w, x)


SHARDED = {
    "product": lambda w, x: jnp.tanh(x @ w),
    "shard_map inside": in_each_shard,
    "a loop inside": lambda w, x: jax.lax.fori_loop(0, 2, lambda _, x: x @ w, x),
    "resharded": lambda w, x: jax.reshard(jnp.sort(jax.reshard(x, P()) @ w, 0), P("d")),
    "looked up": lambda w, x: w.at[x.argmax(1)].get(out_sharding=P("d")) @ w,
    "looked up densely": lambda w, x: jnp.eye(16).at[x.argmax(1)].get(out_sharding=P("d")) @ w,
    "like its operand": lambda w, x: (x @ w).astype(np.float16) + jnp.ones_like(x),
}


@pytest.mark.parametrize("name", SHARDED)
def test_explicit_shardings_pass_through(name):
    def uses(f, w, x):
        scanned = jax.jit(lambda w, x: jax.lax.scan(lambda x, _: (f(w, x), None), x, length=2)[0])
        return f(w, x), scanned(w, x), jax.jit(jax.grad(lambda x: f(w, x).sum()))(x)

    w, dense = bcoo(W), jnp.asarray(W)
    with jax.set_mesh(explicit_mesh()):
        x = jax.device_put(normal(8, 16), P("d"))
        got, want = uses(sparse_jit(SHARDED[name]), w, x), uses(jax.jit(SHARDED[name]), dense, x)
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, want))
    assert_close(got, want, 1e-3)


def test_sharded_batches_of_sparse_arrays_and_of_vectors():
    def f(a, x):
        return 2 * a, jnp.einsum("bij,bj->bi", a, x)

    stack, x, w = asarray(np.stack([W, W.T])), normal(2, 16), asarray(W, static=True)
    with jax.set_mesh(explicit_mesh()):
        a, y = jax.device_put((stack, x), P("d"))
        got, mapped = sparse_jit(f)(a, y), jax.vmap(sparse_jit(jnp.matmul), (None, 0))(w, y)
        slope = jax.jit(jax.grad(lambda w: sparse_jit(jnp.matmul)(y, w).sum()))(w)
    assert jax.typeof(got[0].data) == jax.typeof(a.data)
    assert jax.typeof(got[1]) == jax.typeof(mapped) == jax.typeof(y)
    assert_close(jax.device_get((got, mapped)), (f(densify(stack), x), x @ W.T))
    assert_close(slope.data, x.sum(0)[np.asarray(w.coords[0])])


def test_each_donated_buffer_is_written_in_place():
    def f(w, cache, x):
        return {name: rows.at[3].set(x @ w) for name, rows in cache.items()}

    step, w, x = sparse_jit(f, donate_argnums=1), bcsr(random_csr(64, 64, 400)), jnp.ones(64)
    cache = {name: jnp.zeros((5000, 64)) for name in "abcd"}
    places = [rows.unsafe_buffer_pointer() for rows in cache.values()]
    for _ in range(5):
        cache = jax.block_until_ready(step(w, cache, x))
        assert [rows.unsafe_buffer_pointer() for rows in cache.values()] == places
