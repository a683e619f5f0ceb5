"""Programs with large sparse intermediates, beside SciPy or the best that one writes in JAX."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from sparse_jit import asarray, runtime, sparse_jit

from . import contestants as c
from . import data
from .structure import BY_HAND
from .timing import Case, Setup

# The function, its operands, and the peer with its name.
Program = tuple[Callable[..., Any], list[Any], str, Setup]


def _mesh(side: int, rank: int) -> Any:
    line = scipy.sparse.diags_array([1.0, 2.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(functools.reduce(scipy.sparse.kronsum, [line] * rank), dtype="f4")


def _by_scipy(function: Callable[..., Any], *operands: Any) -> tuple[str, Setup]:
    return "SciPy", lambda: functools.partial(function, *operands)


def _markov_clustering() -> Program:
    def spread(a: Any) -> Any:
        for _ in range(3):
            a = (a @ a) ** 2
            a = a / a.sum(1)[:, None]
        return (a**2).sum(1)

    a = _mesh(200, 2)
    return spread, [a], *_by_scipy(spread, a)


def _coarse_operators() -> Program:
    def coarsest(a: Any, *prolongations: Any) -> Any:
        for p in prolongations:
            a = p.T @ a @ p
        return abs(a).max(1)

    operands = [_mesh(64, 3)]
    for side in (32, 16, 8):
        line = scipy.sparse.diags_array([0.5, 1, 0.5], offsets=[-1, 0, 1], shape=(2 * side,) * 2)
        line = line.tocsc()[:, 1::2]
        cube = functools.reduce(scipy.sparse.kron, [line] * 3)
        operands.append(scipy.sparse.csr_array(cube, dtype="f4"))
    return coarsest, operands, *_by_scipy(lambda *x: coarsest(*x).toarray(), *operands)


def _standardised_columns() -> Program:
    def scores(x: Any, columns: Any, w: Any) -> Any:
        return jax.nn.standardize(x[:, columns], 0, algorithm="stable") @ w

    def by_moments(x: Any, columns: Any, w: Any) -> Any:
        picked = x[:, columns]
        mean = picked.mean(0)
        w = w / np.sqrt((picked**2).mean(0) - mean**2 + 1e-5)[:, None]
        return picked @ w - mean @ w

    columns = np.random.default_rng(0).choice(25_000, 2000, replace=False)
    operands = [abs(data.random(30_000, 25_000, 0.01)), columns, data.normal(2000, 50)]
    return scores, operands, *_by_scipy(by_moments, *operands)


def _nearest_items() -> Program:
    def by_rows(r: Any) -> Any:
        gram, best = (r.T @ r).tocsr(), np.zeros((r.shape[1], 20), np.float32)
        for kept, row in zip(best, np.split(gram.data, gram.indptr[1:-1]), strict=True):
            top = -np.sort(-row if len(row) <= 20 else np.partition(-row, 20)[:20])
            kept[: len(top)] = top
        return best

    r = abs(data.random(40_000, 30_000, 5e-4))
    return lambda r: jax.lax.top_k(r.T @ r, 20)[0], [r], *_by_scipy(by_rows, r)


def _constrained_energy() -> Program:
    stiffness = _mesh(300, 2).tocoo()
    (rows, columns), size = stiffness.coords, stiffness.shape[0]
    free = np.flatnonzero(np.arange(size) % 300)

    def energy(values: Any, u: Any) -> Any:
        k = jnp.zeros((size, size)).at[rows, columns].add(values)
        return jnp.sin(k[jnp.ix_(free, free)] @ u).sum()

    def by_edges(values: Any, u: Any) -> Any:
        forces = values * jnp.zeros(size).at[free].set(u)[columns]
        return jnp.sin(jnp.zeros(size).at[rows].add(forces)[free]).sum()

    operands = [stiffness.data, data.normal(len(free))]
    return jax.grad(energy), operands, BY_HAND, c.with_jax(jax.grad(by_edges), None, *operands)


def _triangle_jacobian() -> Program:
    """The diagonal of the normal equations, for the unit normals of a strip of triangles."""
    corners = np.arange(60_000)[:, None] + np.arange(3)

    def normal(points: Any) -> Any:
        across = jnp.cross(points[1] - points[0], points[2] - points[0])
        return across / (1 + jnp.linalg.norm(across))

    def diagonal(x: Any) -> Any:
        jacobian = jax.jacfwd(lambda x: jax.vmap(normal)(x.reshape(-1, 3)[corners]).ravel())(x)
        return (jacobian**2).sum(0)

    def by_blocks(x: Any) -> Any:
        blocks = jax.vmap(jax.jacfwd(normal))(x.reshape(-1, 3)[corners])
        return jnp.zeros_like(x).reshape(-1, 3).at[corners].add((blocks**2).sum(1)).ravel()

    x = data.normal(3 * (corners.max() + 1))
    return diagonal, [x], BY_HAND, c.with_jax(by_blocks, None, x)


PROGRAMS = {
    "three rounds of squaring and normalising": _markov_clustering,
    "`P.T @ A @ P` over three levels": _coarse_operators,
    "standardising `X[:, columns]`, then a product": _standardised_columns,
    "the 20 best of each row of `R.T @ R`": _nearest_items,
    "the gradient through `K[jnp.ix_(free, free)]`": _constrained_energy,
    "the Jacobian of 60,000 triangles' normals": _triangle_jacobian,
}


def _first_call(function: Callable[..., Any], operands: list[Any]) -> dict[str, float]:
    """Under `jit`: its seconds with compiling, and the most bytes of XLA's and the runtime's."""
    arguments, start = c.converted(asarray, operands), time.perf_counter()
    runtime.forget_conversions()
    runtime.held_bytes()
    compiled = jax.jit(sparse_jit(function)).lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    peak = compiled.memory_analysis().temp_size_in_bytes + runtime.held_bytes()[1]
    return {"first_seconds": time.perf_counter() - start, "peak_bytes": peak}


def cases() -> Iterator[Case]:
    for name, make in PROGRAMS.items():
        function, operands, peer, setup = make()
        facts = _first_call(function, operands)
        contestants = {
            c.OURS: c.ours(function, *operands, convert=asarray),
            c.UNDER_JIT: c.under_jit(function, *operands, convert=asarray),
            c.NEW_UNDER_JIT: c.new_under_jit(function, *operands, convert=asarray),
            peer: setup,
        }
        yield Case(name, contestants, np.asarray(setup()()), facts, always_warms_up=True)
