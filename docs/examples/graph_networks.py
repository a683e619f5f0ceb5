"""A graph convolutional network and a graph attention network, written as dense matrix code."""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from sparse_jit import asarray, sparse_jit


def with_loops(adjacency):
    return adjacency + jnp.eye(len(adjacency))


def by_row_sum(features):
    return features / jnp.maximum(features.sum(1, keepdims=True), 1)


class GCN(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, adjacency, features, train):
        adjacency = with_loops(adjacency)
        scale = adjacency.sum(1) ** -0.5
        smooth = scale[:, None] * adjacency * scale
        hidden = nn.relu(smooth @ nn.Dense(32)(by_row_sum(features)))
        return smooth @ nn.Dense(self.classes)(nn.Dropout(0.6)(hidden, deterministic=not train))


class Attention(nn.Module):
    heads: int
    features: int

    @nn.compact
    def __call__(self, adjacency, x):
        values = nn.DenseGeneral((self.heads, self.features), use_bias=False)(x).swapaxes(0, 1)
        weights = self.param("scores", nn.initializers.normal(0.3), (2, self.heads, self.features))
        asking, answering = jnp.einsum("shf,hnf->shn", weights, values)
        scores = nn.leaky_relu(asking[:, :, None] + answering[:, None, :], 0.2)
        mixed = jax.nn.softmax(jnp.where(adjacency != 0, scores, -9e15)) @ values
        return mixed.swapaxes(0, 1).reshape(len(x), -1)


class GAT(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, adjacency, features, train):
        adjacency = with_loops(adjacency)
        hidden = nn.elu(Attention(4, 8)(adjacency, by_row_sum(features)))
        return Attention(1, self.classes)(
            adjacency, nn.Dropout(0.6)(hidden, deterministic=not train)
        )


def load(path):
    """The adjacency, the features, the labels, and the nodes to train and to test on."""
    if path:
        with np.load(path) as file:
            matrices = (
                scipy.sparse.csr_array(
                    tuple(file[f"{name}_{part}"] for part in ("data", "indices", "indptr")),
                    file[f"{name}_shape"],
                )
                for name in ("adj", "feat")
            )
            return *matrices, file["labels"], file["train_idx"], file["test_idx"]
    rng = np.random.default_rng(0)
    labels, topics = rng.integers(0, 4, 400), np.arange(100) % 4
    edges = np.triu(rng.random((400, 400)) < np.where(labels[:, None] == labels, 0.05, 0.003), 1)
    words = rng.random((400, 100)) < np.where(labels[:, None] == topics, 0.1, 0.04)
    return np.float32(edges | edges.T), np.float32(words), labels, np.arange(80), np.arange(80, 400)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "graph", nargs="?", help="an .npz such as Cora's; by default, a random graph"
    )
    parser.add_argument("--model", default="gcn", choices=["gcn", "gat"])
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args(arguments)
    adjacency, features, labels, train_nodes, test_nodes = load(options.graph)
    graph = asarray(adjacency), asarray(features)
    model = {"gcn": GCN, "gat": GAT}[options.model](int(labels.max()) + 1)
    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01))
    apply = sparse_jit(model.apply, static_argnames="train")

    def loss(parameters, key):
        logits = apply(parameters, *graph, train=True, rngs=key)[train_nodes]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[train_nodes]).mean()

    @jax.jit
    def step(parameters, state, epoch):
        value, gradients = jax.value_and_grad(loss)(parameters, jax.random.key(epoch))
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    parameters = sparse_jit(model.init, static_argnames="train")(
        jax.random.key(0), *graph, train=False
    )
    state = optimizer.init(parameters)
    for epoch in range(1, options.epochs + 1):
        parameters, state, value = step(parameters, state, epoch)
        if epoch % 25 == 0:
            print(f"epoch {epoch}: loss {value:.3f}")
    predicted = apply(parameters, *graph, train=False).argmax(1)
    accuracy = float((predicted[test_nodes] == labels[test_nodes]).mean())
    print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
