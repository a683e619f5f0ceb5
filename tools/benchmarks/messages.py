"""Message passing that is no matrix product, beside the same on lists of edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from . import contestants as c
from . import data
from .timing import Case

EDGE_LISTS = "JAX segment ops"
_FEATURES = 64


def _pooling(a: Any, x: Any) -> Any:
    return jnp.where(a[:, :, None] != 0, x, -jnp.inf).max(1)


def _pooling_by_edges(rows: Any, columns: Any, x: Any) -> Any:
    return jax.ops.segment_max(x[columns], rows, len(x), indices_are_sorted=True)


def _pooling_in_torch(t: Any, a: Any, rows: Any, columns: Any, x: Any) -> Any:
    return t.sparse.mm(a, x, "amax")


def _distances(a: Any, x: Any) -> Any:
    return (a * ((x[:, None] - x) ** 2).sum(2)).sum(1)


def _distances_by_edges(rows: Any, columns: Any, x: Any) -> Any:
    squares = ((x[rows] - x[columns]) ** 2).sum(1)
    return jax.ops.segment_sum(squares, rows, len(x), indices_are_sorted=True)


def _distances_in_torch(t: Any, a: Any, rows: Any, columns: Any, x: Any) -> Any:
    squares = (x.index_select(0, rows) - x.index_select(0, columns)).square().sum(1)
    return t.zeros(len(x)).index_add(0, rows, squares)


def _attention(a: Any, x: Any) -> Any:
    def loss(x: Any) -> Any:
        scores = jax.nn.leaky_relu(x[:, 0, None] + x[:, 1], 0.2)
        return ((jax.nn.softmax(jnp.where(a != 0, scores, -9e15)) @ x) ** 2).sum()

    return jax.grad(loss)(x)


def _attention_by_edges(rows: Any, columns: Any, x: Any) -> Any:
    def by_row(reduce: Any, values: Any) -> Any:
        return reduce(values, rows, len(x), indices_are_sorted=True)

    def loss(x: Any) -> Any:
        scores = jax.nn.leaky_relu(x[rows, 0] + x[columns, 1], 0.2)
        shares = jnp.exp(scores - by_row(jax.ops.segment_max, jax.lax.stop_gradient(scores))[rows])
        shares /= by_row(jax.ops.segment_sum, shares)[rows]
        return (by_row(jax.ops.segment_sum, shares[:, None] * x[columns]) ** 2).sum()

    return jax.grad(loss)(x)


def _attention_in_torch(t: Any, a: Any, rows: Any, columns: Any, x: Any) -> Any:
    x, blank = x.detach().requires_grad_(), t.zeros(len(x))
    scores = x[:, 0].index_select(0, rows) + x[:, 1].index_select(0, columns)
    scores = t.nn.functional.leaky_relu(scores, 0.2)
    highest = blank.scatter_reduce(0, rows, scores.detach(), "amax", include_self=False)
    shares = (scores - highest.index_select(0, rows)).exp()
    shares = shares / blank.index_add(0, rows, shares).index_select(0, rows)
    # As graph libraries do: the gradient in a sparse tensor's values is ten times slower.
    mixed = t.zeros_like(x).index_add(0, rows, shares[:, None] * x.index_select(0, columns))
    return t.autograd.grad(mixed.square().sum(), x)[0]


def _gated(a: Any, x: Any) -> Any:
    return (a[:, :, None] * jax.nn.sigmoid(x[:, None] - x) * x).sum(1)


def _gated_by_edges(rows: Any, columns: Any, x: Any) -> Any:
    messages = jax.nn.sigmoid(x[rows] - x[columns]) * x[columns]
    return jax.ops.segment_sum(messages, rows, len(x), indices_are_sorted=True)


def _gated_in_torch(t: Any, a: Any, rows: Any, columns: Any, x: Any) -> Any:
    sent = x.index_select(0, columns)
    return t.zeros_like(x).index_add(0, rows, (x.index_select(0, rows) - sent).sigmoid_() * sent)


PROGRAMS = {
    "max pooling": (_pooling, _pooling_by_edges, _pooling_in_torch),
    "distances": (_distances, _distances_by_edges, _distances_in_torch),
    "gates": (_gated, _gated_by_edges, _gated_in_torch),
    "attention's gradient": (_attention, _attention_by_edges, _attention_in_torch),
}


def _case(name: str, program: str, a: Any) -> Case:
    function, by_edges, in_torch = PROGRAMS[program]
    x, edges = data.normal(a.shape[0], _FEATURES), a.tocoo().coords

    def torch() -> Callable[[], Any]:
        t = c.torch_module()
        operands = c.torch_csr(a), *(t.tensor(each).long() for each in edges), t.tensor(x)
        return lambda: in_torch(t, *operands)

    contestants = c.our_cases(function, a, x)
    contestants |= {EDGE_LISTS: c.with_jax(by_edges, jnp.asarray, *edges, x), "torch": torch}
    expected = np.asarray(contestants[EDGE_LISTS]()())
    return Case(f"{name}: {program}", contestants, expected, {"program": program})


def message_passing() -> Iterator[Case]:
    for name, graph in data.graphs().items():
        a = data.canonical(graph + scipy.sparse.eye_array(graph.shape[0]))
        a.data[:] = 1
        for program in PROGRAMS:
            yield _case(name, program, a)
