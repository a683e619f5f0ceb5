"""Programs whose sparsity the function makes, beside the best that one writes by hand in JAX."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax, nn
from scipy.sparse import csgraph

from sparse_jit import asarray

from . import contestants as c
from . import data
from .timing import Case

BY_HAND = "by hand"
_WINDOW, _FEATURES = 64, 64


def _gradient(function: Any) -> Any:
    return jax.grad(lambda *operands: jnp.sin(function(*operands)).sum())


def _window(x: Any) -> Any:
    i = jnp.arange(len(x))
    return nn.softmax(jnp.where(abs(i[:, None] - i) < _WINDOW, x @ x.T, -jnp.inf)) @ x


def _window_in_blocks(x: Any) -> Any:
    blocks = jnp.pad(x, ((_WINDOW, _WINDOW), (0, 0))).reshape(-1, _WINDOW, _FEATURES)
    near = jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], 1)
    i = jnp.arange(len(x)).reshape(-1, _WINDOW, 1)
    j = i[:, :1] + jnp.arange(-_WINDOW, 2 * _WINDOW)
    is_seen = (abs(i - j) < _WINDOW) & (j >= 0) & (j < len(x))
    return (nn.softmax(jnp.where(is_seen, blocks[1:-1] @ near.mT, -jnp.inf)) @ near).reshape(
        x.shape
    )


def _network(h: Any, w: Any, a: Any) -> Any:
    return (a[:, :, None] * (nn.relu((h[:, None] - h) @ w[0]) @ w[1])).sum(1)


def _network_by_edges(h: Any, w: Any, rows: Any, columns: Any, a: Any) -> Any:
    messages = a[:, None] * (nn.relu((h[rows] - h[columns]) @ w[0]) @ w[1])
    return jax.ops.segment_sum(messages, rows, len(h), indices_are_sorted=True)


def _gine(h: Any, w: Any, a: Any) -> Any:
    return jnp.where(a[:, :, None] != 0, nn.relu(h + a[:, :, None] * w[0, 0]), 0).sum(1) @ w[1]


def _gine_by_edges(h: Any, w: Any, rows: Any, columns: Any, a: Any) -> Any:
    messages = nn.relu(h[columns] + a[:, None] * w[0, 0])
    return jax.ops.segment_sum(messages, rows, len(h), indices_are_sorted=True) @ w[1]


def _experts(x: Any, w: Any, experts: Any) -> Any:
    return jnp.einsum("td,tdf->tf", x, w[experts])


def _experts_by_sorting(x: Any, w: Any, experts: Any) -> Any:
    """With equal shares, which is the best case for it."""
    order = jnp.argsort(experts)
    return (x[order].reshape(len(w), -1, x.shape[1]) @ w).reshape(len(x), -1)[jnp.argsort(order)]


def _shortest_paths(a: Any) -> Any:
    def relax(state: Any) -> Any:
        return jnp.minimum(state[0], jnp.where(a != 0, a + state[0], jnp.inf).min(1)), state[0]

    start = jnp.full(len(a), jnp.inf).at[0].set(0)
    found = lax.while_loop(lambda state: (state[0] != state[1]).any(), relax, relax([start]))[0]
    return jnp.nan_to_num(found, posinf=-1)


def cases() -> Iterator[Case]:
    a, w = data.random(20_000, 20_000, 5e-4), data.normal(2, _FEATURES, _FEATURES) / 8
    h, edges = data.normal(20_000, _FEATURES), (*a.tocoo().coords, a.data)
    x, experts = data.normal(16_384, _FEATURES) / 3, np.arange(256) * 5 % 8
    weights = data.random(8 * 512, 1024, 0.1).toarray().reshape(8, 512, 1024) / 8
    tokens = data.normal(256, 512)
    programs = {
        "windowed attention": (_window, [x], _window_in_blocks, [x]),
        "an edge network": (_network, [h, w, a], _network_by_edges, [h, w, *edges]),
        "a GINE layer": (_gine, [h, w, a], _gine_by_edges, [h, w, *edges]),
        "pruned experts": (
            _experts, [tokens, asarray(weights), experts],
            _experts_by_sorting, [tokens, weights, experts],
        ),
    }  # fmt: skip
    for name, (ours, operands, theirs, their_operands) in programs.items():
        for title, wrap in ((name, lambda f: f), (f"the gradient of {name}", _gradient)):
            contestants = {
                c.OURS: c.ours(wrap(ours), *operands),
                c.UNDER_JIT: c.under_jit(wrap(ours), *operands),
                BY_HAND: c.with_jax(wrap(theirs), jnp.asarray, *their_operands),
            }
            yield Case(title, contestants, np.asarray(contestants[BY_HAND]()()))
    line = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(200, 200), dtype="f4")
    for name, graph in (
        ("a random graph", abs(a + a.T)),
        ("a grid", scipy.sparse.kronsum(line, line, "csr")),
    ):

        def dijkstra(graph: Any = graph) -> Any:
            return np.nan_to_num(csgraph.dijkstra(graph, indices=0), posinf=-1)

        contestants = {c.OURS: c.ours(_shortest_paths, graph), "SciPy": lambda f=dijkstra: f}
        yield Case(f"shortest paths in {name}", contestants, dijkstra())


NAMES = [
    *(
        f"{part}{name}"
        for name in ("windowed attention", "an edge network", "a GINE layer", "pruned experts")
        for part in ("", "the gradient of ")
    ),
    *(f"shortest paths in {name}" for name in ("a random graph", "a grid")),
]
