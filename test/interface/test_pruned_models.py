"""A pruned model stays the same model through checkpoints and training steps."""

import dataclasses
import pathlib
import pickle
import re

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from helpers import assert_close, check, normal, pruned
from sparse_jit import SparseJitError, asarray, prepare, sparse_jit

W, X = pruned(16, 16), normal(8, 16)
PREPARED = ("groups", "bitmap")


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


SAVED_AND_OTHER = [
    (lambda w: asarray(w), lambda w: asarray(w, "csc")),
    (lambda w: asarray(w), lambda w: asarray(np.pad(w, ((0, 0), (0, 3))))),
    (lambda w: asarray(w, "coo"), lambda w: asarray(np.pad(w, ((0, 3), (0, 0))), "coo")),
    (lambda w: asarray(w, "bsr", block=(2, 4)), lambda w: asarray(w, "bsr", block=(2, 2))),
    (lambda w: prepare(w), lambda w: prepare(np.pad(w, ((0, 3), (0, 0))))),
]


@pytest.mark.parametrize("make, other", SAVED_AND_OTHER)
def test_a_checkpoint_refuses_another_format_or_shape(make, other, checkpointer, tmp_path):
    save(checkpointer, tmp_path / "1", {"w": make(W)})
    assert_close(checkpointer.restore(tmp_path / "1", {"w": make(2 * W)}), {"w": W})
    with pytest.raises(ValueError, match="indices_0_of"):
        checkpointer.restore(tmp_path / "1", {"w": other(W)})
    saved = flax.serialization.to_bytes(make(W))
    assert_close(flax.serialization.from_bytes(make(2 * W), saved), W)
    with pytest.raises(SparseJitError, match="another pattern, format or shape"):
        flax.serialization.from_bytes(other(W), saved)


def in_version_2(array):
    data, *index = jax.tree.leaves_with_path(array)
    return {data[0][0].name: data[1]} | {f"indices_{n}": x for n, (_, x) in enumerate(index)}


def by_the_changelog(checkpointer, path, template):
    changelog = (pathlib.Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    names = {"checkpointer": checkpointer, "path": path, "template": template}
    exec(re.search(r"```python\n(.*?)```", changelog, re.DOTALL)[1], names)
    return names["restored"]


def test_a_checkpoint_that_names_no_format_opens(checkpointer, tmp_path):
    def model(w):
        return [asarray(w, "csc"), asarray(w, static=True), prepare(w), asarray(np.stack([w, w]))]

    save(checkpointer, tmp_path / "1", older := list(map(in_version_2, model(W))))
    want = [W, W, W, np.stack([W, W])]
    assert_close(by_the_changelog(checkpointer, tmp_path / "1", model(2 * W)), want)
    saved = flax.serialization.to_bytes(older)
    assert_close(flax.serialization.from_bytes(model(2 * W), saved), want)
    saved = flax.serialization.to_bytes(in_version_2(asarray(W)))
    for other in (W[:, :-1], W[:-1]):  # its buffers show that it is neither
        with pytest.raises(SparseJitError, match="another pattern, format or shape"):
            flax.serialization.from_bytes(asarray(other), saved)


def test_the_changelogs_step_reads_a_checkpoint_without_fingerprints(checkpointer, tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class AsReleased:
        data: jax.Array

    def state(static, moving):
        parameters = {"static": static, "moving": asarray(moving), "bias": jnp.asarray(moving[0])}
        return {"parameters": parameters, "optimizer": optax.adam(1).init(parameters)}

    save(checkpointer, tmp_path / "1", state(AsReleased(asarray(W).data), W))
    template = state(asarray(2 * W, static=True), 2 * W)
    restored = by_the_changelog(checkpointer, tmp_path / "1", template)
    assert_close(restored["parameters"], {"static": W, "moving": W, "bias": W[0]})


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


def test_what_a_release_serialized_with_flax_opens(data_folder):
    files = sorted(data_folder.parent.glob("stored/*.msgpack"))
    if not files:
        pytest.skip("no folder `stored` of earlier releases' checkpoints beside the data")
    for file in files:
        stored = pickle.loads(file.with_suffix(".pickle").read_bytes())
        arrays = {key: x for key, x in stored["arrays"].items() if x.format not in PREPARED}
        template = {key: x.with_data(0 * x.data) for key, x in arrays.items()}
        restored = flax.serialization.from_bytes(template, file.read_bytes())
        assert_close(restored, dict.fromkeys(arrays, np.array(stored["dense"], np.float32)))


def test_a_pickle_names_no_module_that_may_move():
    content = pickle.dumps(asarray(W, static=True), protocol=2)
    assert set(re.findall(rb"sparse_jit[\w.]*", content)) == {b"sparse_jit.arrays.sparse_array"}
