"""Networks on the edges of a graph, written with a square of feature vectors."""

import jax.numpy as jnp
import pytest

from helpers import bcsr, check, normal, pruned

SIDE = 160  # A square of this side is large enough to be kept lazy.
A, X = pruned(SIDE, SIDE, density=0.02), normal(SIDE, 4)


def on_edges(a, x):
    return (a != 0)[:, :, None] * (x[:, None] - x)


ON_EDGES = {
    "a network": lambda a, x: jnp.sin(jnp.sin(on_edges(a, x)) @ x[:4]).sum(1),
    "features side by side": lambda a, x: (
        jnp.concatenate([jnp.sin(on_edges(a, x)), on_edges(a, 2 * x)], 2) @ x[:8]
    ).sum(1),
    "heads": lambda a, x: jnp.sin(on_edges(a, x).reshape(SIDE, SIDE, 2, 2)).sum(3).max(1),
    "some features": lambda a, x: jnp.sin(jnp.tile(on_edges(a, x), 2)[..., 1:7]).sum(1),
    "a sum of vectors": lambda a, x: jnp.einsum("ijf,fg->ig", jnp.sin(on_edges(a, x)), x[:4]),
    "the vectors themselves": lambda a, x: (jnp.sin(on_edges(a, x)) @ x[:4])[::-1].sum(0),
}


@pytest.mark.parametrize("name", ON_EDGES)
def test_a_vector_for_each_edge(name):
    check(ON_EDGES[name], bcsr(A), X, tolerance=1e-4, max_dense_bytes=SIDE**2)
