"""Weights that carry their layout, and the bitmap for half-pruned ones."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from helpers import assert_close, bcoo, check, in_new_process, normal, pruned
from sparse_jit import SparseArray, SparseJitError, asarray, prepare, sparse_jit
from sparse_jit_passes.support import machine

pytestmark = pytest.mark.usefixtures("checked")
USES = {
    "x @ W": lambda x, w: jax.nn.relu(x @ w + 1),
    "x @ W.T": lambda x, w: x @ w.T,
    "W @ x": lambda x, w: w @ x.T,
    "W.T @ x": lambda x, w: w.T @ x.T,
}
HAS_BITMAPS = machine.host().masks_loads
DENSITIES = pytest.mark.parametrize("density", [0.08, 0.6])


def plan_under_jit(function, *arguments):
    return jax.jit(sparse_jit(function)).lower(*arguments).as_text()


@DENSITIES
@pytest.mark.parametrize(("use", "batch"), list(zip(USES, (1, 40, 7, 3), strict=True)))
def test_products_read_the_leaves_with_any_batch(use, batch, density):
    dense = pruned(203, 150, density=density)
    w = prepare(bcoo(dense), use, batch=batch)
    assert w.format == ("bitmap" if density > 0.5 and HAS_BITMAPS else "groups")
    length = 203 if use in ("x @ W", "W.T @ x") else 150
    for shape in ((length,), (batch + 1, length)):
        x = normal(*shape)
        assert_close(jax.jit(sparse_jit(USES[use]))(x, w), USES[use](x, dense))
        text = plan_under_jit(USES[use], x, w)
        assert text.count("@sparse_jit_") == text.count("@sparse_jit_kernel") == 1


def test_panels():
    dense, x = pruned(1500, 300, density=0.15), normal(70, 1500)
    assert_close(sparse_jit(jnp.matmul)(x, prepare(dense, batch=70)), x @ dense)


@DENSITIES
def test_it_is_still_a_sparse_array(density):
    dense = pruned(70, 90, density=density)
    w = prepare(dense)
    assert isinstance(w, SparseArray) and w.shape == dense.shape
    rows, columns = map(np.asarray, w.coords)
    stored = rows < 70
    assert stored.sum() == np.count_nonzero(dense) and not np.asarray(w.data)[~stored].any()
    np.testing.assert_array_equal(np.asarray(w.data)[stored], dense[rows[stored], columns[stored]])
    for form in (w.todense(), w.to_scipy().toarray(), asarray(w).todense()):
        np.testing.assert_array_equal(form, dense)
    doubled, *_ = check(lambda w, y: (2 * w, w.max(0), w @ y, w[3:9]), w, normal(90))
    assert doubled.format == w.format


def test_half_pruned_weights_take_about_half_the_bytes():
    dense = pruned(256, 512, density=0.5)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(prepare(dense)))
    assert held <= (0.55 if HAS_BITMAPS else 0.8) * dense.nbytes


@DENSITIES
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, np.uint8])
def test_narrow_values_are_read_as_they_are(dtype, density):
    dense = abs(pruned(640, 500, density=density) * 20) * (1 if dtype == np.uint8 else -1)
    dense, x, scales = dense.astype(dtype), normal(2, 640), 2.0 ** np.round(normal(500))
    w = prepare(dense)

    def f(x, w, scales):
        return x @ (w.astype(np.float32) * scales if w.dtype.itemsize == 1 else w)

    assert_close(jax.jit(sparse_jit(f))(x, w, scales), jax.jit(f)(x, dense, scales))
    assert f"{w.nse}xf32" not in plan_under_jit(f, x, w, scales)


@DENSITIES
def test_scan_over_a_stack(density):
    dense = pruned(3, 64, 64, density=density) * np.array([1, 0, 1], "f4")[:, None, None]
    dense[2, :40] = 0
    stack, x = prepare(dense), normal(64)

    def network(layer, stack):
        return jax.lax.scan(lambda x, w: (jnp.cos(layer(x, w)),) * 2, x, stack)[1]

    want, inside = network(jnp.matmul, dense), lambda stack: network(jnp.matmul, stack)
    assert_close(network(sparse_jit(jnp.matmul), stack), want)
    assert_close(jax.jit(sparse_jit(inside))(stack), want)
    assert plan_under_jit(inside, stack).count("@sparse_jit_") == 1
    assert_close(jax.vmap(sparse_jit(jnp.matmul), (None, 0))(x, stack), x @ dense)


@DENSITIES
@pytest.mark.parametrize("static", [False, True])
def test_training_and_storing(density, static, tmp_path):
    dense, x = pruned(64, 48, density=density), normal(5, 64)
    model = prepare({"w": asarray(dense, static=static), "b": jnp.ones(48)}, batch=5)

    def loss(model, x):
        return jnp.tanh(x @ model["w"] + model["b"]).sum()

    want = jax.grad(loss, (0, 1))({"w": dense, "b": model["b"]}, x)
    got = jax.jit(jax.grad(sparse_jit(loss), (0, 1), allow_int=True))(model, x)
    assert_close(model["w"].with_data(got[0]["w"].data), want[0]["w"] * (dense != 0))
    assert_close(got[1], want[1])
    if static:
        optimizer = optax.adam(1e-2)
        stepped = optax.apply_updates(model, optimizer.update(got[0], optimizer.init(model))[0])
        assert sparse_jit(loss)(stepped, x) < sparse_jit(loss)(model, x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", model)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", jax.tree.map(jnp.zeros_like, model))
    for copy in (restored, pickle.loads(pickle.dumps(model))):
        assert copy["w"].format == model["w"].format
        assert_close(copy["w"], dense)


@DENSITIES
@pytest.mark.parametrize("batch", [1, 20])
def test_wrong_indices_stay_within_the_buffers(density, batch):
    data, *index = jax.tree.leaves(w := prepare(pruned(100, 300, density=density), batch=batch))
    f, rng = jax.jit(sparse_jit(jnp.matmul)), np.random.default_rng(0)
    for trial in range(200):
        spoiled = [np.array(buffer) for buffer in index]
        flat = spoiled[trial % len(index)].reshape(-1)
        flat[rng.integers(flat.size, size=3)] = rng.choice([-1, 0, 299, 5000, 2**31 - 1], 3)
        wrong = jax.tree.unflatten(jax.tree.structure(w), [data, *spoiled])
        assert np.asarray(f(normal(batch, 100), wrong)).shape == (batch, 300)  # a checked kernel
    with pytest.raises(SparseJitError, match="its ind"):
        f(normal(batch, 100), jax.tree.map(lambda x: x[:-1], w))


def test_a_direct_call_finds_the_bitmap_by_itself():
    w, x = asarray(pruned(1000, 1100, density=0.4)), normal(1000)
    check(jnp.matmul, x, w)
    assert ("bitmap" in str(sparse_jit(jnp.matmul).explain(x, w))) == HAS_BITMAPS


@pytest.mark.parametrize("isa", machine.supported_isas()[1:])
def test_a_pickle_runs_with_narrower_vectors(isa, tmp_path):
    dense = np.round(pruned(50, 70, density=0.6) * 9)
    (tmp_path / "w").write_bytes(pickle.dumps([prepare(dense.astype(x)) for x in ("f4", "i1")]))
    code = f"""
    import pickle
    for w, rows in zip(pickle.load(open({str(tmp_path / "w")!r}, "rb")), (1, 20)):
        check(jnp.matmul, normal(rows, 50), w)
    """
    assert in_new_process(code, os.environ | {machine.ISA_VARIABLE: isa}) == ""


@pytest.mark.parametrize(
    "dense",
    [np.zeros((9, 9), "f4"), pruned(1, 9), pruned(9, 9, dtype="c8"), pruned(3, 70_000)],
    ids=["empty", "one row", "complex", "wide"],
)
def test_odd_matrices(dense):
    check(jnp.matmul, prepare(dense, "W @ x"), normal(dense.shape[1]))


def test_mistakes():
    for mistake, words in (
        (lambda: prepare(np.eye(3), "left"), "use must be"),
        (lambda: prepare({"w": np.eye(3)}), "with asarray"),
        (lambda: jax.jit(prepare)(np.eye(3)), "outside the transform"),
    ):
        with pytest.raises(SparseJitError, match=words):
            mistake()
