"""A click model whose table is too large to sweep: each step touches the rows of its batch."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from sparse_jit import asarray, sparse_jit

FIELDS, RANK, BATCH = 20, 8, 512
OPTIMIZER = optax.adagrad(0.2, initial_accumulator_value=1e-4)


def logits(parameters, X):
    """A factorisation machine: a weight for each feature, and a product for each pair of them."""
    V = parameters["vectors"]
    pairs = ((X @ V) ** 2 - X**2 @ V**2).sum(1) / 2
    return parameters["bias"] + X @ parameters["weights"] + pairs


def loss(parameters, X, clicked):
    return optax.sigmoid_binary_cross_entropy(logits(parameters, X), clicked).mean()


# The whole step is inside, so that the update is seen to leave the other rows as they are.
# Donating the tables then lets it write its rows in place.
@jax.jit(donate_argnums=(0, 1))
@sparse_jit
def step(parameters, state, X, clicked):
    value, gradients = jax.value_and_grad(loss)(parameters, X, clicked)
    updates, state = OPTIMIZER.update(gradients, state, parameters)
    return optax.apply_updates(parameters, updates), state, value


def draw_batch(rng, features):
    """One value for each field, a few of them popular. Some make a click likelier, and some not."""
    values = (features // FIELDS * rng.random((BATCH, FIELDS)) ** 12).astype(np.int32)
    ids = values * FIELDS + np.arange(FIELDS)
    clicked = rng.logistic(size=BATCH) < np.sin(1.0 * ids).sum(1)
    buffers = np.ones(ids.size, np.float32), ids.ravel(), FIELDS * np.arange(BATCH + 1)
    return asarray(scipy.sparse.csr_array(buffers, (BATCH, features))), clicked.astype(np.float32)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=1000)
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    parameters = {
        "bias": jnp.float32(0),
        "weights": jnp.zeros(options.features),
        "vectors": jax.random.normal(jax.random.key(0), (options.features, RANK)) / 100,
    }
    state, losses, seconds = OPTIMIZER.init(parameters), [], []
    for number in range(options.steps):
        batch, start = draw_batch(rng, options.features), time.perf_counter()
        parameters, state, value = step(parameters, state, *batch)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
        if number % 100 == 0 or number == options.steps - 1:
            print(f"step {number}: loss {np.mean(losses[-20:]):.3f} on batches not seen before")
    print(f"A step takes {1e3 * np.median(seconds):.1f} ms, with {options.features:,} rows.")
    return losses


if __name__ == "__main__":
    main()
