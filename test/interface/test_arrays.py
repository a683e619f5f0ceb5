"""`asarray` and `SparseArray`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

from helpers import assert_close, bcoo, bcsr, check, counting_compiles, normal, pruned, random_csr
from sparse_jit import SparseJitError, asarray, sparse_jit

W = pruned(8, 12)
FORMATS = [(name, None) for name in ("coo", "csr", "csc", "dcsr", "csf")] + [("bsr", (2, 4))]
every_format = pytest.mark.parametrize("format, block", FORMATS)


@pytest.mark.parametrize("static", [False, True])
def test_too_small_an_nse_fails_at_once(static):
    with pytest.raises(
        jax.errors.JaxRuntimeError, match="900 entries, more than the capacity of 2"
    ):
        asarray(jnp.eye(900), nse=2, static=static)


@every_format
def test_there_and_back(format, block):
    a = asarray(W, format, block=block, nse=50)
    assert (a.shape, a.dtype, a.format, a.nse) == (W.shape, W.dtype, format, 50)
    assert a.data.shape == (50, *(block or ()))
    for dense in (a.todense(), a.to_bcoo().todense(), a.to_scipy().toarray()):
        np.testing.assert_array_equal(dense, W)
    assert_close(a.with_data(2 * a.data), 2 * W)


@pytest.mark.parametrize("block", [(1, 4), (4, 1), (1, 1), (8, 2), (2, 12)])
def test_blocks_as_thin_or_as_long_as_can_be(block):
    a, x = asarray(W, "bsr", block=block), normal(12, 8)
    check(lambda w, x: (w @ x, x @ w, w @ x[:, 0], w * (x.T @ x @ x.T)), a, x)


@pytest.mark.parametrize("convert", [bcoo, bcsr, sp.csc_matrix, sp.lil_array, asarray])
def test_sources(convert):
    a, want = asarray(convert(W)), sp.csr_array(W)
    assert_close((a.data, a.coords), (want.data, want.tocoo().coords))


@every_format
def test_an_axis_of_length_zero(format, block):
    assert asarray(np.zeros((0, 4)), format, block=block).to_scipy().shape == (0, 4)


def test_triplets_add_up_and_differentiate():
    coords = np.array([2, 0, 2, 1]), np.array([1, 3, 1, 0])

    def data(values):
        return asarray((values, coords), shape=(3, 4), nse=3).data

    assert_close(jax.jit(data)(jnp.array([1.0, 2, 3, 4])), np.array([2, 4, 4]))
    assert_close(
        jax.jacrev(data)(jnp.ones(4)), np.array([[0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0]])
    )


@pytest.mark.parametrize(
    "format, block, levels",
    [
        ("coo", None, "d0 : compressed(nonunique), d1 : singleton"),
        ("csr", None, "d0 : dense, d1 : compressed"),
        ("csc", None, "d1 : dense, d0 : compressed"),
        ("dcsr", None, "d0 : compressed, d1 : compressed"),
        ("csf", None, "d0 : compressed, d1 : compressed"),
        ("bsr", (2, 4), "d0 floordiv 2 : dense, d1 floordiv 4 : compressed"),
    ],
)
def test_each_format_has_its_own_encoding(format, block, levels):
    a, f = asarray(W, format, block=block), sparse_jit(jnp.matmul)
    assert levels in f.lower(a, normal(12)).as_text(stage="annotated")
    assert_close(f(a, normal(12)), W @ normal(12))


@every_format
def test_static_patterns_train(format, block):
    a, x = asarray(W, format, block=block, static=True), normal(5, 8)
    assert len(jax.tree.leaves(a)) == 1

    def loss(w, x):
        return jnp.sin(x @ w).sum()

    got, want = jax.jit(jax.grad(sparse_jit(loss), (0, 1)))(a, x), jax.grad(loss, (0, 1))(W, x)
    assert_close(got, (want[0] * a.with_data(jnp.ones_like(a.data)).todense(), want[1]))


@pytest.mark.parametrize("format, block", [FORMATS[0], FORMATS[1], FORMATS[-1]])
def test_vmap_and_scan_slice_a_batch(format, block):
    stack, f = pruned(3, 8, 12), sparse_jit(lambda w: w @ normal(12))
    a = jax.vmap(lambda w: asarray(w, format, block=block, nse=45))(stack)
    assert a.shape == stack.shape
    assert_close((jax.vmap(f)(a), jax.lax.map(f, a)), (stack @ normal(12),) * 2)


@pytest.mark.parametrize("convert", [bcoo, lambda matrix: matrix])
def test_mini_batches_compile_a_handful_of_times(convert):
    f, weights = sparse_jit(lambda x, w: jnp.tanh(x @ w)), jnp.asarray(normal(300, 4))
    counts = np.random.default_rng(0).integers(1, 15_000, 200)
    batches = [random_csr(200, 300, count, seed=count) for count in counts]
    arguments = list(map(convert, batches))
    with counting_compiles() as compiles:
        results = [f(batch, weights) for batch in arguments]
    assert 1 <= len(compiles) <= 5
    assert_close(results, [np.tanh(batch @ np.asarray(weights)) for batch in batches], 1e-4)


def test_under_jit_a_new_pattern_does_not_recompile():
    f, x = jax.jit(sparse_jit(jnp.matmul)), normal(12)
    first, second = bcsr(W), bcsr(W[::-1])
    f(first, x)
    with counting_compiles() as compiles:
        got = f(second, x)
    assert not compiles
    assert_close(got, W[::-1] @ x)


def test_numpy_indices_are_padded_as_the_program_sees_them():
    for rows in ([0, 1, 2, 2, 4], [0, 5], [3, 3, 1]):  # int64, where JAX has int32
        a = asarray((np.ones(len(rows)), (rows, [1] * len(rows))), shape=(6, 7))
        assert a.coords[0].tolist() == sorted(set(rows))


@pytest.mark.parametrize("options", [{}, {"format": "coo"}, {"format": "bsr", "block": (2, 4)}])
def test_layers_of_unequal_nse_stack_for_scan(options):
    layers = [pruned(16, 16, density=density) for density in (0.1, 0.5, 0.02)]
    stack, x = (
        asarray([asarray(layers[0]), bcoo(layers[1]), bcsr(layers[2])], **options),
        normal(16),
    )
    layer = sparse_jit(lambda x, w: (jnp.tanh(x @ w) + x, None))
    assert_close(stack.todense(), np.stack(layers))
    assert_close(jax.lax.scan(layer, x, stack)[0], jax.lax.scan(layer, x, np.stack(layers))[0])
    with pytest.raises(SparseJitError, match="one shape"):
        asarray([stack, bcsr(layers[0])])


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_step_that_prunes_and_regrows_stands_in_a_cond(format):
    w, scores = asarray(pruned(20, 30), format), normal(20, 30, seed=1)

    def regrow(w, scores):
        kept = jnp.where(abs(w) > 0.5, w, 0)
        return jnp.where((w == 0) & (scores > 2), 0.01, kept)

    step = sparse_jit(regrow, output_format="sparse", nse=w.nse)
    for is_time in (True, False):
        got = jax.lax.cond(is_time, step, lambda w, _: w, w, scores)
        assert_close(got, regrow(w.todense(), scores) if is_time else w.todense())
    assert step(w, scores).format == format
    assert not isinstance(step(asarray(w, format, nse=w.nse + 1), scores), type(w))


def test_a_gradient_whose_indices_were_leaves_names_the_remedy():
    w = asarray(pruned(20, 30))
    slope = jax.grad(sparse_jit(lambda w: (w**2).sum()), allow_int=True)(w)
    assert_close(w.with_data(slope.data), 2 * w.todense())
    assert "nse=" in repr(slope)
    with pytest.raises(SparseJitError, match=r"with_data\(gradient.data\), or make W with static"):
        slope.todense()
