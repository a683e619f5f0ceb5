"""Fine-tune a pruned flax model on its fixed pattern, with unchanged optax code."""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax

from sparse_jit import asarray, sparse_jit


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(4)(x)


def prune(weights, sparsity):
    if weights.ndim < 2:
        return weights
    is_large = abs(weights) > np.quantile(abs(weights), sparsity)
    return asarray(weights * is_large, static=True)


def train(name, apply, parameters, inputs, labels, steps):
    """The same for dense and for sparse parameters."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))

    def loss(parameters):
        return optax.softmax_cross_entropy_with_integer_labels(
            apply(parameters, inputs), labels
        ).mean()

    @jax.jit
    def step(parameters, state):
        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    state, losses = optimizer.init(parameters), []
    for number in range(steps):
        parameters, state, value = step(parameters, state)
        losses.append(float(value))
        if number % 25 == 0 or number == steps - 1:
            print(f"{name}, step {number}: loss {value:.4f}")
    return parameters, losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparsity", type=float, default=0.85)
    parser.add_argument("--steps", type=int, default=100)
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    inputs = rng.standard_normal((512, 32), np.float32)
    labels, model = (inputs @ rng.standard_normal((32, 4))).argmax(1), Classifier()
    parameters = model.init(jax.random.key(0), inputs)
    parameters, _ = train("dense", model.apply, parameters, inputs, labels, options.steps)
    parameters = jax.tree.map(lambda weights: prune(weights, options.sparsity), parameters)
    return parameters, *train(
        "pruned", sparse_jit(model.apply), parameters, inputs, labels, options.steps
    )


if __name__ == "__main__":
    main()
