"""A pruned model stays the same model through checkpoints and training steps."""

import dataclasses
import pathlib
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from helpers import assert_close, check, normal, pruned
from sparse_jit import SparseJitError, asarray, sparse_jit

W, X = pruned(16, 16), normal(8, 16)


@pytest.fixture
def checkpointer():
    with ocp.StandardCheckpointer() as opened:
        yield opened


def save(checkpointer, path, tree):
    checkpointer.save(path, tree)
    checkpointer.wait_until_finished()


def test_a_checkpoint_brings_its_pattern_or_refuses_another(checkpointer, tmp_path):
    def model(static, moving):
        return {"static": static, "moving": asarray(moving)}

    save(checkpointer, tmp_path / "1", model(asarray(W, static=True), W))
    restored = checkpointer.restore(tmp_path / "1", model(asarray(2 * W, static=True), W[::-1]))
    assert_close(restored, {"static": W, "moving": W})
    for other in (asarray(W[::-1], static=True), asarray(W.T, "csc", static=True)):
        with pytest.raises(ValueError, match="data_of_pattern"):
            checkpointer.restore(tmp_path / "1", model(other, W))


def test_the_changelogs_step_reads_a_checkpoint_without_fingerprints(checkpointer, tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class AsReleased:
        data: jax.Array

    def state(static, moving):
        parameters = {"static": static, "moving": asarray(moving), "bias": jnp.asarray(moving[0])}
        return {"parameters": parameters, "optimizer": optax.adam(1).init(parameters)}

    save(checkpointer, tmp_path / "1", state(AsReleased(asarray(W).data), W))
    changelog = (pathlib.Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    names = {"checkpointer": checkpointer, "path": tmp_path / "1"}
    names["template"] = state(asarray(2 * W, static=True), 2 * W)
    exec(re.search(r"```python\n(.*?)```", changelog, re.DOTALL)[1], names)
    assert_close(names["restored"]["parameters"], {"static": W, "moving": W, "bias": W[0]})


def loss(w):
    return jnp.tanh(X @ w).sum() + (w**2).sum()


def sgd(w):
    return w - 0.1 * jax.grad(loss)(w)


def adamw(w):
    optimizer = optax.apply_if_finite(optax.adamw(0.1), 3)
    return optax.apply_updates(w, optimizer.update(jax.grad(loss)(w), optimizer.init(w), w)[0])


STEPS = [sgd, adamw, jax.jit(sgd), lambda w: jax.lax.fori_loop(0, 3, lambda _, w: sgd(w), w)]


@pytest.mark.parametrize("step", STEPS)
def test_a_whole_step_is_refused_with_remedies_that_work(step):
    w = asarray(W, static=True)
    for call in (sparse_jit(step), jax.jit(sparse_jit(step))):
        with pytest.raises(SparseJitError, match=r"argument 0 has a static.*on the loss alone"):
            call(w)
    assert check(lambda w: jnp.where(w != 0, step(w), 0), w, tolerance=1e-4).nse == w.nse
    check(step, w, output_format="dense", tolerance=1e-4)


def test_other_dense_results_of_a_static_array_stay_allowed():
    def others(w):
        return w + X[0], w - w.mean(0), jax.jit(jax.grad(loss))(w), w + X.T @ X @ w

    check(others, asarray(W, static=True))
    assert np.count_nonzero(check(sgd, asarray(W))) == W.size


def test_what_a_release_pickled_opens(data_folder):
    files = sorted(data_folder.parent.glob("stored/*.pickle"))
    if not files:
        pytest.skip("no folder `stored` of earlier releases' pickles beside the data")
    for file in files:
        stored = pickle.loads(file.read_bytes())
        dense = np.array(stored["dense"], np.float32)
        for (format, _), array in stored["arrays"].items():
            assert type(array.format) is str and array.format == format
            assert_close(sparse_jit(jnp.matmul)(array, dense), dense @ dense)


def test_a_pickle_names_no_module_that_may_move():
    content = pickle.dumps(asarray(W, static=True), protocol=2)
    assert set(re.findall(rb"sparse_jit[\w.]*", content)) == {b"sparse_jit.arrays.sparse_array"}
