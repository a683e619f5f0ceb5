"""Prune and regrow: swap a layer's weakest blocks for those with the largest dense gradient.

The number of blocks stays, so nothing compiles again.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sparse_jit import SparseArray, asarray


def is_sparse(x):
    return isinstance(x, SparseArray)


def values_of(parameters):
    """What the optimiser sees: one number for each stored entry."""
    return jax.tree.map(lambda p: p.data if is_sparse(p) else p, parameters, is_leaf=is_sparse)


def with_values(parameters, values):
    def one(parameter, value):
        return parameter.with_data(value) if is_sparse(parameter) else value

    return jax.tree.map(one, parameters, values, is_leaf=is_sparse)


def dense_of(parameters):
    return jax.tree.map(lambda p: p.todense() if is_sparse(p) else p, parameters, is_leaf=is_sparse)


def _ones_at(places, shape, block):
    """A BSR array of ones, at the blocks with these row-major numbers."""
    grid = (
        jnp.zeros(shape[0] * shape[1] // block**2).at[places].set(1).reshape(shape[0] // block, -1)
    )
    return asarray(
        jnp.kron(grid, jnp.ones((block, block))), "bsr", block=(block, block), nse=len(places)
    )


def random_layer(rng, shape, density, block):
    blocks = shape[0] * shape[1] // block**2
    places = rng.choice(blocks, max(round(density * blocks), 1), replace=False)
    layer = _ones_at(places, shape, block)
    scale = (density * shape[0]) ** -0.5
    return layer.with_data(scale * rng.standard_normal(layer.data.shape, np.float32))


def _regrow_layer(layer, gradient, moments, share):
    block, columns = layer.data.shape[1], layer.shape[1] // layer.data.shape[1]
    old = layer.coords[0] * columns + layer.coords[1]
    swaps = min(int(share * layer.nse), gradient.size // block**2 - layer.nse)
    kept = jax.lax.top_k(abs(layer.data).sum((1, 2)), layer.nse - swaps)[1]
    promise = abs(gradient).reshape(-1, block, columns, block).sum((1, 3)).ravel()
    places = jnp.concatenate([old[kept], jax.lax.top_k(promise.at[old].set(-1), swaps)[1]])

    def moved(values):  # new blocks start at zero
        return jnp.pad(values[kept], ((0, swaps), (0, 0), (0, 0)))[jnp.argsort(places)]

    return _ones_at(places, layer.shape, block).with_data(moved(layer.data)), *map(moved, moments)


def regrow(parameters, dense_gradients, state, share=0.2):
    """`state` is that of `optax.adam`, over `values_of(parameters)`."""
    layers, tree = jax.tree.flatten(parameters, is_sparse)
    adam, *others = state
    rows = zip(layers, *map(tree.flatten_up_to, (dense_gradients, adam.mu, adam.nu)), strict=True)
    changed = [_regrow_layer(p, g, m, share) if is_sparse(p) else (p, *m) for p, g, *m in rows]
    parameters, mu, nu = (tree.unflatten(column) for column in zip(*changed, strict=True))
    return parameters, (adam._replace(mu=mu, nu=nu), *others)
