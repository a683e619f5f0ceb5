"""The examples, small, on the input that they generate."""

import jax
import numpy as np
import pytest

import clicks
import conjugate_gradients
import cp_decomposition
import finetune
import finite_elements
import gpt2
import graph_networks
import graphs
import mnist
import newton
import pagerank
import spectral_clustering
import transformer
import triangles
import vision_transformer
from helpers import assert_close


def test_conjugate_gradients():
    residual, steps = conjugate_gradients.main([])
    assert residual < 2e-8 and steps < 200


def test_pagerank():
    links, rank = graphs.adjacency().toarray(), np.full(2000, 1 / 2000)
    walk = np.where(links.sum(0) > 0, links / np.maximum(links.sum(0), 1), 1 / 2000)
    for _ in range(50):
        rank = 0.85 * walk @ rank + 0.15 / 2000
    assert_close(2000 * pagerank.main([]), 2000 * rank, 1e-4)


def test_triangles():
    links = graphs.adjacency()
    assert triangles.main([]) == (links @ links @ links).trace() / 6


def test_cp_decomposition():
    tensor, factors, fit = cp_decomposition.main([])
    dense = np.asarray(tensor.todense())
    error = np.linalg.norm(dense - np.einsum("ir,jr,kr->ijk", *factors)) / np.linalg.norm(dense)
    assert error < 0.05 and fit == pytest.approx(1 - error, abs=0.01)


@pytest.mark.parametrize("example, unknowns", [(finite_elements, 900), (newton, 20_000)])
def test_finite_elements(example, unknowns):
    slope, estimate = example.main(["--unknowns", str(unknowns)])
    assert slope == pytest.approx(estimate, rel=1e-4)


def test_spectral_clustering():
    labels, cut = spectral_clustering.main([])
    assert cut < 0.01 and (abs(np.bincount(labels) - 2000) < 100).all()


def test_finetune():
    before, after, losses = finetune.main(["--steps", "40"])
    assert jax.tree.structure(after) == jax.tree.structure(before)  # and so the patterns too
    assert losses[-1] < losses[0] / 2


def test_clicks():
    losses = clicks.main(["--features", "400000", "--steps", "60"])
    assert np.mean(losses[-10:]) < 0.9 * losses[0]


def test_transformer(caplog):
    sizes = "--width 32 --layers 1 --length 16 --steps 30 --regrow-every 10 --shards 2"
    with jax.log_compiles():
        losses, (sparse, restored) = transformer.main(sizes.split())
    assert [caplog.text.count(f"Compiling jit({name})") for name in ("train", "regrow")] == [1, 1]
    assert losses[-1] < 0.7 * losses[0] and sparse == pytest.approx(restored, rel=1e-4)


def test_mnist():
    assert mnist.main(["--epochs", "4"])["sparse"] > 0.9


@pytest.mark.parametrize("model", ["gcn", "gat"])
def test_graph_networks(model):
    assert graph_networks.main(["--model", model, "--epochs", "60"]) > 0.85


def test_vision_transformer():
    dense, sparse = vision_transformer.main(["--layers", "1"])
    assert_close(sparse, dense, 1e-4)


def test_gpt2():
    dense, sparse = gpt2.main(["--tiny", "--sparsity", "0.5", "--tokens", "6"])
    assert sparse == dense
