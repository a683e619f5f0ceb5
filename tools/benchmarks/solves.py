"""Direct solves in f64, beside SciPy's SuperLU with its best order, and other solvers."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import splu

from sparse_jit import sparse_jit
from sparse_jit.runtime import solves

from . import contestants as c
from . import data
from .timing import Case, Setup, Unavailable, waited

KNOWN, POSITIVE, NEW = "sparse_jit, new values", "sparse_jit, positive definite", c.NEW_PATTERN
_SUPERLU: list[dict[str, Any]] = [
    {"permc_spec": "COLAMD"},
    {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01, "options": {"SymmetricMode": True}},
]


def grid(side: int, rank: int) -> Any:
    line = scipy.sparse.diags_array([-1, 2.01, -1], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(functools.reduce(scipy.sparse.kronsum, [line] * rank))


def _with_stored_zeros(a: Any) -> Any:
    """Another pattern, so that forgetting it leaves the other contestants theirs."""
    listed, pair = a.tocoo(), [0, a.shape[0] // 2]
    coords = np.append(listed.row, pair), np.append(listed.col, pair[::-1])
    return scipy.sparse.csr_array((np.append(listed.data, [0, 0]), coords), a.shape)


def _ours(a: Any, b: Any, kind: str, is_new: bool = False) -> Setup:
    """Each call scales the matrix anew, so that no factors are found again."""

    def setup() -> Callable[[], Any]:
        solve = sparse_jit(lambda a, b, s: jax.scipy.linalg.solve(a * s, b * s, assume_a=kind))
        scales = (1 + n * 1e-9 for n in itertools.count())
        with jax.enable_x64(True):
            operands = c.bcsr(_with_stored_zeros(a) if is_new else a), jnp.asarray(b)

        def call() -> Any:
            if is_new:
                solves.release_factors([operands[0].indices.unsafe_buffer_pointer()])
            with jax.enable_x64(True):
                return np.asarray(solve(*operands, next(scales)))

        return call

    return setup


def superlu(a: Any, b: Any) -> Callable[[], Any]:
    def seconds(options: dict[str, Any]) -> float:
        start = time.perf_counter()
        splu(columns, **options)
        return time.perf_counter() - start

    columns, is_symmetric = a.tocsc(), (a != a.T).nnz == 0
    has_diagonal = np.count_nonzero(a.diagonal()) > 0.9 * a.shape[0]
    best = (
        _SUPERLU[1]
        if is_symmetric and has_diagonal
        else min(_SUPERLU[: 1 + has_diagonal], key=seconds)
    )
    return lambda: splu(columns, **best).solve(b)


def _pardiso(a: Any, b: Any) -> Callable[[], Any]:
    import pypardiso

    solver = pypardiso.PyPardisoSolver()  # making one searches the disk for MKL
    return lambda: solver.solve(a, b)


def _sparsax(a: Any, b: Any, is_positive: bool) -> Callable[[], Any]:
    # CHOLMOD starts four OpenMP threads whatever the cores, which get in its BLAS threads' way.
    with mock.patch.dict(os.environ, OMP_THREAD_LIMIT="1"):
        import sparsax

    if not is_positive:
        raise Unavailable("timed on positive definite matrices only")
    sparsax.set_num_cache_size(1)  # or each call keeps its factors, in fresh pages
    listed, scales = a.tocoo(), (1 + n * 1e-9 for n in itertools.count())
    solve = jax.jit(lambda i, j, x, b, s: sparsax.solve(i, j, x * s, b * s))
    with jax.enable_x64(True):
        operands = list(map(jnp.asarray, (*listed.coords, listed.data, b)))

    def call() -> Any:
        with jax.enable_x64(True):
            return np.asarray(solve(*operands, next(scales)))

    return call


def cases() -> Iterator[Case]:
    grids = [(150, 2), (400, 2), (1000, 2), (28, 3), (36, 3)]
    makers = {
        " x ".join([str(side)] * rank): functools.partial(grid, side, rank) for side, rank in grids
    }
    makers |= {x: functools.partial(data.named, x) for x in ("bcsstk16", "bayer10", "rajat01")}
    for name, make in makers.items():
        if (a := make()) is None:
            continue
        a, is_positive = a.astype(float), name not in ("bayer10", "rajat01")
        if name == "rajat01":  # a pattern alone
            a.data = np.random.default_rng(0).uniform(1, 2, a.nnz)
        x = data.normal(a.shape[0]).astype(float)
        b = a @ x
        contestants = {KNOWN: _ours(a, b, "gen"), NEW: _ours(a, b, "gen", is_new=True)}
        contestants |= {POSITIVE: _ours(a, b, "pos")} if is_positive else {}
        contestants["SciPy"] = functools.partial(superlu, a, b)
        contestants["pypardiso"] = functools.partial(_pardiso, a, b)
        contestants["sparsax"] = functools.partial(_sparsax, a, b, is_positive)
        # The answer of an ill-conditioned system is checked by its residual.
        checked = {k: functools.partial(_times, a, setup) for k, setup in contestants.items()}
        # After another's turn, a solver's first call spends much of its time on page faults.
        yield Case(name, checked, b, tolerance=1e-10, always_warms_up=True)


def _times(a: Any, setup: Setup) -> Callable[[], Any]:
    solve = setup()
    return lambda: c.Lazily(functools.partial(a.dot, solve()))


def jacobians() -> Iterator[Case]:
    """Of a flow along the edges of a mesh. asdex is told the function, and finds a colouring."""
    for side in (100, 316):
        edges = scipy.sparse.triu(grid(side, 2), 1).tocoo()
        (i, j), u = edges.coords, data.normal(side**2)

        def residual(u: Any, i: Any = i, j: Any = j) -> Any:
            flow = jnp.tanh(u[i] - u[j])
            return u.at[i].add(flow).at[j].add(-flow)

        def by_colouring(residual: Any = residual, u: Any = u) -> Callable[[], Any]:
            import asdex

            return waited(jax.jit(asdex.jacobian(residual, jnp.asarray(u))), jnp.asarray(u))

        edges.data = np.cosh(u[i] - u[j]) ** -2
        want = scipy.sparse.eye_array(side**2) + laplacian(edges + edges.T)
        ours = c.ours(jax.jacfwd(residual), u, output_format="sparse")
        yield Case(f"{side} x {side}", {c.OURS: ours, "asdex": by_colouring}, want.tocsr())
