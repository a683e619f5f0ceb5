"""Dynamic-sparse training of a digit classifier, beside its dense twin."""

import argparse
import itertools

import jax
import numpy as np
import optax

import regrowth
from sparse_jit import sparse_jit

SIZES = (784, 300, 100, 10)


def digits(path, rng):
    if path:
        with np.load(path) as file:
            images, labels = file["images"].reshape(-1, 784) / 255, file["labels"]
    else:
        labels = rng.integers(0, 10, 2000)
        images = (rng.random((10, 784)) < 0.2)[labels] ^ (rng.random((2000, 784)) < 0.3)
    order = rng.permutation(len(labels))  # a file may be sorted by label
    return images[order].astype(np.float32), labels[order].astype(np.int32)


def logits(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def loss(layers, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, images), labels).mean()


def train(name, layers, images, labels, epochs, rng):
    held_out, optimizer = len(labels) // 5, optax.adam(3e-3)

    @jax.jit
    def step(layers, state, *batch):
        values = regrowth.values_of(layers)
        gradients = jax.grad(lambda v: sparse_jit(loss)(regrowth.with_values(layers, v), *batch))(
            values
        )
        updates, state = optimizer.update(gradients, state)
        return regrowth.with_values(layers, optax.apply_updates(values, updates)), state

    @jax.jit
    def regrow(layers, state, *batch):
        gradients = sparse_jit(jax.grad(loss), output_format="dense")(layers, *batch)
        return regrowth.regrow(layers, gradients, state)

    state, predict = optimizer.init(regrowth.values_of(layers)), sparse_jit(logits)
    for epoch in range(1, epochs + 1):
        order = held_out + rng.permutation(len(labels) - held_out)
        for batch in order[: len(order) // 100 * 100].reshape(-1, 100):
            layers, state = step(layers, state, images[batch], labels[batch])
        accuracy = float((predict(layers, images[:held_out]).argmax(1) == labels[:held_out]).mean())
        print(f"{name}, epoch {epoch}: {accuracy:.1%} of the held-out digits")
        if epoch < 0.7 * epochs:
            layers, state = regrow(layers, state, images[order[:1000]], labels[order[:1000]])
    return accuracy


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", nargs="?", help="an .npz of images and labels; by default, noise")
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--epochs", type=int, default=20)
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    images, labels = digits(options.digits, rng)
    shapes = list(itertools.pairwise(SIZES))
    networks = {
        "sparse": [regrowth.random_layer(rng, shape, 1 - options.sparsity, 1) for shape in shapes],
        "dense": [rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes],
    }
    return {
        name: train(
            name,
            [(w, np.zeros(w.shape[1], np.float32)) for w in weights],
            images,
            labels,
            options.epochs,
            rng,
        )
        for name, weights in networks.items()
    }


if __name__ == "__main__":
    main()
