"""Linear algebra in f64 under `jit`: fast factors, eigenpairs, least squares and exponentials."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.scipy.linalg import expm
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import eigsh, expm_multiply, splu, svds

from sparse_jit import asarray, sparse_jit
from sparse_jit.runtime.solves.pardiso import VARIABLE

from . import data, mkl
from .solves import grid, superlu
from .timing import Case, Setup

BY_PARDISO, BY_EIGEN = "sparse_jit, with the extra", "sparse_jit, without it"
VALUE = "our value alone"
_SCALES = (1 + n * 1e-14 for n in itertools.count())


def _ours(
    function: Callable[..., Any], a: Any, *others: Any, solver: str, slope: bool = False
) -> Setup:
    """Each call scales the matrix anew, so that no factors are found again."""

    def setup() -> Callable[[], Any]:
        scaled = sparse_jit(lambda s, a, *others: function(a * s, *others))
        with jax.enable_x64(True), mock.patch.dict(os.environ, {VARIABLE: solver}):
            operands = asarray(a), *map(jnp.asarray, others)
            whole = jax.jit(jax.grad(scaled) if slope else scaled)
            compiled = whole.lower(1.0, *operands).compile()

        def call() -> Any:
            with jax.enable_x64(True):
                return np.asarray(compiled(next(_SCALES), *operands))

        return call

    return setup


def _both(function: Callable[..., Any], *operands: Any) -> dict[str, Setup]:
    solvers = {BY_PARDISO: "", BY_EIGEN: "eigen"}
    return {name: _ours(function, *operands, solver=x) for name, x in solvers.items()}


def _optimal_control(side: int) -> Any:
    """Its unknowns are the state of a mesh, the sources that steer it, and the multipliers."""
    mesh, eye = grid(side, 2), sp.eye_array(side**2)
    return sp.block_array([[eye, None, mesh], [None, 0.01 * eye, -eye], [mesh, -eye, None]]).tocsr()


def _flow(side: int) -> Any:
    """Its unknowns are two velocities and a pressure at each point."""
    eye, slope = sp.eye_array(side), sp.eye_array(side) - sp.eye_array(side, k=1)
    divergence = sp.hstack([sp.kron(eye, slope), sp.kron(slope, eye)])
    viscous = sp.block_diag([grid(side, 2)] * 2)
    return sp.block_array([[viscous, divergence.T], [divergence, None]]).tocsr()


def _by_qdldl(a: Any, b: Any, scales: Any) -> Callable[[], Any]:
    import qdldl

    upper = sp.triu(a, format="csc")
    solver, each = qdldl.Solver(upper, upper=True), [upper * scale for scale in scales]
    return lambda: np.stack([solver.update(x, upper=True) or solver.solve(b) for x in each])


def factors() -> Iterator[Case]:
    systems = {
        "a mesh of 30³, positive definite": (lambda: grid(30, 3), mkl.POSITIVE),
        "a mesh of 500²": (lambda: grid(500, 2), mkl.POSITIVE),
        "optimal control, 120,000 unknowns": (lambda: _optimal_control(200), mkl.INDEFINITE),
        "Stokes flow, 120,000 unknowns": (lambda: _flow(200), mkl.INDEFINITE),
    }
    for name, (make, kind) in systems.items():
        a = make()
        x = data.normal(a.shape[0]).astype(float)
        said = "pos" if "positive" in name else "gen"
        contestants = _both(functools.partial(jax.scipy.linalg.solve, assume_a=said), a, a @ x)
        contestants["PARDISO"] = functools.partial(mkl.pardiso, a, a @ x, kind)
        contestants["SciPy"] = functools.partial(superlu, a, a @ x)
        yield Case(name, contestants, x, tolerance=1e-6, always_warms_up=True)
    a = grid(34, 2) if (bus := data.named("1138_bus")) is None else bus.astype(float)
    b, scales = np.ones(a.shape[0]), np.linspace(1, 2, 1000)
    contestants = _both(
        lambda a, b, s: jax.vmap(lambda s: jnp.linalg.solve(a * s, b))(s), a, b, scales
    )
    contestants["QDLDL"] = functools.partial(_by_qdldl, a, b, scales)
    want = splu(a.tocsc()).solve(b) / scales[:, None]
    yield Case("1,000 sets of values on a small pattern", contestants, want, tolerance=1e-6)


def _against_scipy(name: str, ours: Any, peer: Any, a: Any, *others: Any) -> Case:
    contestants = _both(ours, a, *others) | {"SciPy": lambda: functools.partial(peer, a, *others)}
    return Case(name, contestants, peer(a, *others), tolerance=1e-8)


def _ratings(users: int, items: int, each: int) -> Any:
    rng = np.random.default_rng(0)
    picked = (items * rng.random(users * each) ** 3).astype(int)
    return sp.csr_array(
        (np.ones(len(picked)), (np.repeat(np.arange(users), each), picked)), (users, items)
    )


def spectra() -> Iterator[Case]:
    rng, mesh = np.random.default_rng(0), grid(300, 2)
    yield _against_scipy(
        "the 8 lowest modes of a mesh of 300²", lambda a: jnp.linalg.eigvalsh(a)[:8],
        lambda a: np.sort(eigsh(a.tocsc(), 8, sigma=0.02)[0]),
        sp.csr_array(mesh + sp.diags_array(rng.random(90_000) / 1e3)),
    )  # fmt: skip
    if (roads := data.named("usroads")) is not None:
        yield _against_scipy(
            "the 6 lowest of a road map's Laplacian", lambda a: jnp.linalg.eigvalsh(a)[:6] + 1e-3,
            lambda a: np.sort(eigsh(a.tocsc(), 6, sigma=-1e-7)[0]) + 1e-3,
            sp.csr_array(laplacian(roads.astype(float))),
        )  # fmt: skip
    if (authors := data.named("ca-CondMat")) is not None:
        yield _against_scipy(
            "the 10 highest of a social graph", lambda a: jnp.linalg.eigvalsh(a)[-10:],
            lambda a: np.sort(eigsh(a, 10, which="LA")[0]), authors.astype(float),
        )  # fmt: skip
    yield _against_scipy(
        "the 10 largest singular values of 1.2M ratings",
        lambda a: jnp.linalg.svd(a, full_matrices=False)[1][:10],
        lambda a: np.sort(svds(a, 10)[1])[::-1], _ratings(60_000, 40_000, 20),
    )  # fmt: skip
    half = grid(250, 2)
    yield _against_scipy(
        "least squares, 125,000 x 62,500", lambda a, b: jnp.linalg.lstsq(a, b)[0],
        lambda a, b: splu((a.T @ a).tocsc(), "MMD_AT_PLUS_A").solve(a.T @ b),
        sp.csr_array(sp.vstack([sp.triu(half), sp.tril(half) / 2])), rng.standard_normal(125_000),
    )  # fmt: skip
    for name, time in (("a wave", 3j), ("heat", 20)):
        yield _against_scipy(
            f"`expm(A) @ v` for {name} on a mesh of 300²", lambda a, v, t=time: expm(-t * a) @ v,
            lambda a, v, t=time: expm_multiply(-t * a, v), mesh, time * rng.standard_normal(90_000),
        )  # fmt: skip
    for name, a in (("300²", mesh), ("300², squared", mesh @ mesh), ("28³", grid(28, 3))):

        def log_determinant(a: Any) -> Any:
            return jnp.linalg.slogdet(a)[1]

        def alone(a: Any = a) -> Callable[[], Any]:
            value = _ours(log_determinant, a, solver="")()
            return lambda: 0 * value() + a.shape[0]

        contestants = {BY_EIGEN: _ours(log_determinant, a, solver="", slope=True), VALUE: alone}
        yield Case(
            f"the gradient of a log-determinant, {name}", contestants, np.float64(a.shape[0])
        )
