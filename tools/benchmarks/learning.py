"""Learning at the cost of what a batch touches: tables, vectors at entries, and attention."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax, nn

from sparse_jit import asarray, runtime, sparse_jit

from . import contestants as c
from . import data
from .structure import BY_HAND
from .timing import Case, Setup, waited

DENSE, FLEX = "dense XLA", "FlexAttention"
_BATCH, _FIELDS, _RANK, _BATCHES = 1024, 40, 16, 8
_LENGTH, _WINDOW, _HEADS = 2048, 128, (4, 64)
_MACHINES = {
    "a factorisation machine's step by SGD, 1M rows": (1 << 20, False),
    "the same with 10M rows": (10 << 20, False),
    "the same by Adagrad, 1M rows": (1 << 20, True),
}
NAMES = {
    "tables": [*_MACHINES, "dense weights under a sparse mask of 10%"],
    "vectors": [
        "the gradient of a layer with features on its edges",
        "the gradient of a network on 16,000 of 96³ voxels",
        "the same among 512³",
    ],
    "attention": [
        f"{part}attention {mask}"
        for mask in ("in a window of 128", "within packed documents", "to all earlier tokens")
        for part in ("", "the gradient of ")
    ],
}


def _squared_error(sums: Any, squares: Any) -> Any:
    return (((sums**2 - squares).sum(1) / 2 - 1) ** 2).mean()


def _step(state: Any, x: Any) -> Any:
    table, *history = state
    slope = jax.grad(lambda v: _squared_error(x @ v, x**2 @ v**2))(table)
    if not history:
        return [table - slope]
    squares = history[0] + slope**2
    return [table - slope * lax.rsqrt(squares), squares]


def _step_by_hand(state: Any, ids: Any) -> Any:
    table, *history = state
    slope = jax.grad(lambda e: _squared_error(e.sum(1), (e**2).sum(1)))(table[ids])
    if not history:
        return [table.at[ids].add(-slope)]
    rows, places = jnp.unique(ids, size=ids.size, fill_value=len(table), return_inverse=True)
    slope = jnp.zeros((ids.size, _RANK)).at[places].add(slope)
    squares = history[0].at[rows].add(slope**2)
    return [table.at[rows].add(-slope * lax.rsqrt(squares[rows])), squares]


def _training(step: Any, start: Any, batches: list[Any], watched: Any, within: Any = None) -> Setup:
    """Each call takes the next batch, and donates the state. The first gives what it changed."""

    def setup() -> Callable[[], Any]:
        state, turns = start(), itertools.count()
        before = np.asarray(state[0][watched])

        def advance() -> Any:
            nonlocal state
            turn = next(turns)
            with (within or contextlib.nullcontext)():
                state = jax.block_until_ready(step(state, batches[turn % len(batches)]))
            return None if turn else np.asarray(state[0][watched]) - before

        return advance

    return setup


def _machine(name: str, rows: int, has_history: bool) -> Case:
    shape, rng = (_BATCHES, _BATCH, _FIELDS), np.random.default_rng(0)
    ids = (rng.integers(0, rows // _FIELDS, shape) * _FIELDS + np.arange(_FIELDS)).astype("i4")
    ones, positions = np.ones(ids[0].size, "f4"), _FIELDS * np.arange(_BATCH + 1)
    matrices = [
        asarray(scipy.sparse.csr_array((ones, x.ravel(), positions), (_BATCH, rows))) for x in ids
    ]

    def start() -> Any:
        table = jax.random.normal(jax.random.key(0), (rows, _RANK)) / 8
        return [table, jnp.full_like(table, 0.1)] if has_history else [table]

    ours = functools.partial(_training, start=start, batches=matrices, watched=ids[0, 0])
    inside = jax.jit(sparse_jit(_step), donate_argnums=0)
    by_hand = jax.jit(_step_by_hand, donate_argnums=0)
    contestants = {
        c.OURS: ours(sparse_jit(_step, donate_argnums=0)),
        c.UNDER_JIT: ours(inside),
        c.NEW_UNDER_JIT: ours(inside, within=runtime.without_recall),
        BY_HAND: _training(by_hand, start, list(map(jnp.asarray, ids)), ids[0, 0]),
    }
    return Case(name, contestants, contestants[BY_HAND]()())


def _case(name: str, function: Any, operands: list[Any], peers: dict[str, Setup]) -> Case:
    contestants = {
        c.OURS: c.ours(function, *operands, convert=asarray),
        c.UNDER_JIT: c.under_jit(function, *operands, convert=asarray),
        c.NEW_UNDER_JIT: c.new_under_jit(function, *operands, convert=asarray),
    }
    return Case(name, contestants | peers, np.asarray(next(iter(peers.values()))()()))


def tables() -> Iterator[Case]:
    for name, facts in _MACHINES.items():
        yield _machine(name, *facts)

    def layer(x: Any, w: Any, mask: Any) -> Any:
        return x @ (w * mask)

    operands = [data.normal(128, 2048), data.normal(2048, 2048), data.random(2048, 2048, 0.1) != 0]
    yield _case(
        NAMES["tables"][-1], layer, operands, {DENSE: c.with_jax(layer, c.dense, *operands)}
    )


def _edges(name: str) -> Case:
    a = data.random(23_000, 23_000, 3.5e-4)
    (rows, columns), features = a.tocoo().coords, data.normal(a.nnz, 16)
    w, x = data.normal(16, 64) / 4, data.normal(23_000, 64)

    def layer(w: Any, x: Any, a: Any, e: Any) -> Any:
        return jnp.sin((a[:, :, None] * nn.relu(x + e @ w)).sum(1)).sum()

    def by_edges(w: Any, x: Any, a: Any, e: Any, rows: Any, columns: Any) -> Any:
        messages = a[:, None] * nn.relu(x[columns] + e @ w)
        return jnp.sin(jax.ops.segment_sum(messages, rows, len(x), indices_are_sorted=True)).sum()

    def gradient(loss: Any) -> Any:
        return lambda *operands: jnp.concatenate(jax.grad(loss, (0, 1))(*operands))

    e = asarray((features, (rows, columns)), shape=(*a.shape, 16))
    peer = c.with_jax(gradient(by_edges), None, w, x, a.data, features, rows, columns)
    return _case(name, gradient(layer), [w, x, a, e], {BY_HAND: peer})


def _voxels(name: str, side: int) -> Case:
    """A sphere's surface, of the same size in any grid."""
    rays = data.normal(30_000, 3)
    points = np.unique(
        (48 + 38 * rays / np.linalg.norm(rays, axis=1)[:, None]).astype("i4"), axis=0
    )
    features, filters = data.normal(len(points), 16), data.normal(2, 3, 3, 3, 16, 16) / 10

    def network(filters: Any, grid: Any) -> Any:
        is_occupied, axes = (grid != 0).any(-1, keepdims=True), ("NDHWC", "DHWIO", "NDHWC")
        for w in filters:
            y = lax.conv_general_dilated(grid[None], w, [1] * 3, "SAME", dimension_numbers=axes)
            grid = jnp.where(is_occupied, nn.relu(y[0]), 0)
        return (grid**2).sum()

    def by_gathers(filters: Any, features: Any, neighbours: Any) -> Any:
        for w in filters:
            patches = jnp.pad(features, ((0, 1), (0, 0)))[neighbours].reshape(len(features), -1)
            features = nn.relu(patches @ w.reshape(-1, 16))
        return (features**2).sum()

    numbers = np.full((96,) * 3, len(points), "i4")
    numbers[tuple(points.T)] = np.arange(len(points))
    near = points.T[:, :, None] + np.indices((3, 3, 3)).reshape(3, 1, -1) - 1
    grid = asarray((features, tuple(points.T)), "coo", shape=(side, side, side, 16))
    peer = c.with_jax(jax.grad(by_gathers), None, filters, features, numbers[tuple(near)])
    return _case(name, jax.grad(network), [filters, grid], {BY_HAND: peer})


def vectors() -> Iterator[Case]:
    edges, small, large = NAMES["vectors"]
    yield _edges(edges)
    yield _voxels(small, 96)
    yield _voxels(large, 512)


def _window(qkv: Any, _: Any) -> Any:
    return nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(_WINDOW - 1, 0))


def _window_in_blocks(qkv: Any, _: Any) -> Any:
    q, *others = qkv.reshape(3, 2, -1, _WINDOW, *_HEADS)
    k, v = (jnp.concatenate([jnp.roll(x, 1, 1), x], 2) for x in others)
    i = jnp.arange(_LENGTH).reshape(-1, 1, _WINDOW, 1)
    j = i[:, :, :1] + jnp.arange(-_WINDOW, _WINDOW)
    scores = jnp.einsum("bnqhd,bnkhd->bnhqk", q, k) / np.sqrt(np.float32(_HEADS[1]))
    weights = nn.softmax(jnp.where((j >= 0) & (j <= i) & (i - j < _WINDOW), scores, -1e30))
    return jnp.einsum("bnhqk,bnkhd->bnqhd", weights, v).reshape(qkv.shape[1:])


def _documents(qkv: Any, owner: Any) -> Any:
    is_same = owner[:, None, :, None] == owner[:, None, None]
    return nn.dot_product_attention(*qkv, mask=is_same, is_causal=True)


def _causal(qkv: Any, _: Any) -> Any:
    return nn.dot_product_attention(*qkv, is_causal=True)


def _flex(qkv: Any, owner: Any, is_seen: Callable[..., Any]) -> Setup:
    """Compiled, with its block mask made beforehand. On the CPU it has no backward pass."""

    def setup() -> Callable[[], Any]:
        import torch
        from torch.nn.attention import flex_attention as flex

        torch.set_num_threads(c.THREADS)
        q, k, v = torch.from_numpy(qkv).transpose(2, 3).contiguous()
        owners, attend = torch.from_numpy(owner), torch.compile(flex.flex_attention, dynamic=False)
        blocks = flex.create_block_mask(
            lambda b, _, i, j: (j <= i) & is_seen(owners, b, i, j), 2, None, _LENGTH, _LENGTH, "cpu"
        )
        return waited(lambda: attend(q, k, v, block_mask=blocks).transpose(1, 2))

    return setup


def attention() -> Iterator[Case]:
    qkv, names = data.normal(3, 2, _LENGTH, *_HEADS), iter(NAMES["attention"])
    owner = np.sort(np.random.default_rng(0).integers(0, 16, (2, _LENGTH), np.int32), 1)

    def gradient(function: Any) -> Any:
        return jax.grad(lambda *operands: (function(*operands) ** 2).sum())

    masks: list[tuple[Any, str, Any, Any]] = [
        (_window, BY_HAND, _window_in_blocks, lambda owners, b, i, j: i - j < _WINDOW),
        (_documents, DENSE, _documents, lambda owners, b, i, j: owners[b, i] == owners[b, j]),
        (_causal, DENSE, _causal, lambda owners, b, i, j: j >= 0),
    ]
    for function, peer, theirs, is_seen in masks:
        peers = {peer: c.with_jax(theirs, None, qkv, owner), FLEX: _flex(qkv, owner, is_seen)}
        yield _case(next(names), function, [qkv, owner], peers)
        peers = {peer: c.with_jax(gradient(theirs), None, qkv, owner)}
        yield _case(next(names), gradient(function), [qkv, owner], peers)
