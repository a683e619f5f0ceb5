"""Arrays of a sparse argument's full size: listed, refused above the limit, and with a way out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import HUGE, assert_close, bcsr, check, normal, pruned, random_csr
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
