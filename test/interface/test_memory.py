"""Arrays of a sparse argument's full size: listed, refused above the limit, and with a way out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

from helpers import (
    HUGE,
    assert_close,
    bcoo,
    bcsr,
    check,
    in_new_process,
    normal,
    pruned,
    random_csr,
)
from sparse_jit import SparseJitError, sparse_jit

FULL_SIZE = {
    "all pairs": lambda a, h: a @ jax.nn.relu((h[:, None] - h[None]) @ h[:4]).max(1),
    "in a loop": lambda a, h: (
        a @ jax.lax.fori_loop(0, 5, lambda _, u: jnp.diag(u[1:], 1) @ u, h[:, 0])
    ),
    "in a branch": lambda a, h: (
        jax.lax.cond(h[0, 0] > 0, lambda: jnp.sort(h @ h.T)[0], lambda: h[:, 0]) @ a
    ),
    "flattened": lambda a, h: jnp.sort((h @ h.T).ravel())[0] * a.sum(),
    "beside it": lambda a, h: jnp.tanh(h @ h.T) @ h + a @ h,
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_it_is_listed_and_refused_above_the_limit(name):
    function, a, h = FULL_SIZE[name], bcsr(pruned(200, 200, density=0.01)), normal(200, 4)
    listed = sparse_jit(function).explain(a, h).partition("Made dense:\n")[2]
    assert "test_memory.py" in listed and "float32[" in listed
    check(function, a, h, tolerance=1e-4)
    limited = sparse_jit(function, max_dense_bytes=100_000)
    assert "more than max_dense_bytes" in limited.explain(a, h)
    for call in (limited, jax.jit(limited)):
        with pytest.raises(SparseJitError, match=r"test_memory.py:\d+.*raise max_dense_bytes"):
            call(a, h)


def test_activations_whose_size_merely_divides_are_no_concern():
    def f(w, tokens, table):
        return jnp.sort(table[tokens] @ w).sum()

    arguments = bcsr(pruned(8, 8)), np.arange(4096) % 5, normal(5, 8)
    check(f, *arguments, max_dense_bytes=1000, tolerance=1e-4)


def test_a_dropout_mask_is_drawn_at_the_entries_at_any_size():
    def dropped(a, key):
        return a * jax.random.bernoulli(key, 0.5, a.shape)

    key = jax.random.key(0)
    check(dropped, bcsr(pruned(60, 50)), key, max_dense_bytes=0)
    kept = sparse_jit(dropped)(bcsr(random_csr(HUGE, HUGE, 10_000)), key).data != 0
    assert 0.45 < kept.mean() < 0.55


# The message, what gives it, and the same after its remedy.
REFUSALS = {
    "no sparse form": (
        r"\d: rfft needs.*Apply it to a slice",
        sparse_jit(lambda a: jnp.fft.rfft(a).sum(1)),
        sparse_jit(lambda a: jnp.fft.rfft(a[:2], axis=0)),
    ),
    "a fill that varies": (
        r"\d: max needs.*Put a constant there",
        sparse_jit(lambda a: (a - a.mean(0)).max(1)),
        sparse_jit(lambda a: jnp.where(a != 0, a - a.mean(0), 0).max(1)),
    ),
    "a result without zeros": (
        "the result needs.*Its zeros were lost",
        sparse_jit(lambda a: a @ a + 1),
        sparse_jit(lambda a: jnp.where(a != 0, a @ a + 1, 0)),
    ),
    "a result of zeros": (
        "the result needs.*160 GB.*output_format='sparse'",
        sparse_jit(jnp.imag),
        sparse_jit(jnp.imag, output_format="sparse"),
    ),
    "a flat argmax": (
        "argmax looks at 40,000,000,000 positions.*jax_enable_x64",
        sparse_jit(lambda a: a.argmax()),
        sparse_jit(lambda a: a.argmax(0)),
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_function_and_a_remedy_that_works(name):
    (message, refused, mended), a = REFUSALS[name], bcsr(random_csr(HUGE, HUGE, 1000))
    for call in (refused, jax.jit(refused)):
        with pytest.raises(SparseJitError, match=message) as raised:
            call(a)
        assert "Split" not in str(raised.value) and len(str(raised.value)) < 500
    assert jax.block_until_ready(mended(a)).shape[-1] == HUGE


def test_the_limit_that_a_refusal_names_is_enough():
    a = pruned(60, 50)
    with pytest.raises(SparseJitError, match="raise max_dense_bytes to 12000"):
        sparse_jit(lambda a: jnp.fft.rfft(a)[0], max_dense_bytes=100)(bcsr(a))
    got = sparse_jit(lambda a: jnp.fft.rfft(a)[0], max_dense_bytes=12000)(bcsr(a))
    assert_close(got, np.fft.rfft(a[0]))


@pytest.mark.parametrize("function", [jax.scipy.linalg.expm, jnp.linalg.inv, jnp.fft.fft2])
def test_no_slice_is_suggested_for_what_mixes_all_elements(function):
    with pytest.raises(SparseJitError, match="raise max_dense_bytes") as raised:
        sparse_jit(lambda a: abs(function(a)).sum())(bcsr(random_csr(HUGE, HUGE, 1000)))
    assert "slice" not in str(raised.value)


def edge_features(a, e, x, w):
    return (a[:, :, None] * jax.nn.relu(x[None] + e @ w)).sum(1)


def test_lists_of_entries_count_against_the_limit():
    a = bcoo(random_csr(9000, 9000, 70_000))
    e = BCOO((normal(a.nse, 16), a.indices), shape=(*a.shape, 16))
    # Each feature is an entry of its own, and integers have no kernel that would join them again.
    a, e = a.astype("i4"), e.update_layout(n_dense=0).astype("i4")
    arguments = a, e, np.ones((9000, 64), "i4"), np.ones((16, 64), "i4")
    assert "lists of entries take" in sparse_jit(edge_features).explain(*arguments)
    for lower in (lambda f: f.lower, lambda f: jax.jit(f).lower):
        with pytest.raises(SparseJitError, match=r"test_memory.py:\d+.*lists of entries") as raised:
            lower(sparse_jit(edge_features))(*arguments)
    enough = int(re.search(r"raise max_dense_bytes to (\d+)", str(raised.value))[1])
    assert jax.jit(sparse_jit(edge_features, max_dense_bytes=enough)).lower(*arguments)


def test_padding_counts_against_the_limit(monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", "1")  # kernels have no padding

    def cubed(a):
        square = jnp.tanh(a @ a)
        return jnp.tanh(square @ square).sum(1)

    with pytest.raises(SparseJitError, match="lists of entries take"):
        jax.jit(sparse_jit(cubed)).lower(bcsr(random_csr(HUGE, HUGE, 300_000)))


def test_the_gradient_of_attention_in_a_window_costs_the_window():
    @sparse_jit
    def loss(q, k, v):
        return (jax.nn.dot_product_attention(q, k, v, local_window_size=(31, 0)) ** 2).sum()

    x = jax.ShapeDtypeStruct((1, 16_384, 2, 16), "f4")
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16_384**2


def test_a_plan_beyond_the_machine_is_refused():
    in_new_process("""
    import pytest

    def beside(a, x):
        return a.sum() + jnp.tanh(x @ x.T) @ x

    def all_dense(x):
        return jnp.linalg.qr(jnp.diag(x[:, 0]) + x @ x.T)[1].sum()

    a, x = bcsr(pruned(9, 9)), normal(50_000, 2)
    limit = int(megabytes("VmSize") + 4000) << 20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for function, arguments in ((beside, (a, x)), (all_dense, (x,))):
        ours = sparse_jit(function, max_dense_bytes=1 << 40)
        assert jax.eval_shape(ours, *arguments).dtype == x.dtype
        for call in (ours, jax.jit(ours)):
            with pytest.raises(SparseJitError, match=r"<string>:\\d+: .*50000,50000.*ulimit allow"):
                call(*arguments)
    """)


def test_what_xla_fuses_away_does_not_count_against_the_machine():
    def f(a, x):
        return a.sum() + abs(x[:, None] - x).max(1)

    assert sparse_jit(f).lower(bcsr(pruned(9, 9)), jax.ShapeDtypeStruct((10**6,), "f4"))
