"""The parts that time one operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse

from sparse_jit import asarray

from . import contestants as c
from . import data, mkl
from .contestants import matmul
from .timing import Case, Setup


def _limits(matrix: Any, columns: int) -> dict[str, Any]:
    moved = 8 * matrix.nnz + 4 * matrix.shape[0] + 4 * columns * sum(matrix.shape)
    return {"entries": matrix.nnz, "flops": 2 * matrix.nnz * columns, "bytes": moved}


def _peers(a: Any, x: np.ndarray) -> dict[str, Setup]:
    def torch() -> Callable[[], Any]:
        matrix, dense = c.torch_csr(a), c.torch_module().tensor(x)
        return lambda: matrix @ dense

    return {
        "dense XLA": c.with_jax(matmul, c.dense, a, x),
        "JAX BCOO": c.jax_bcoo(matmul, a.nnz * x[0].size, a, x),
        "JAX BCSR": c.with_jax(matmul, c.bcsr, a, x),
        "SciPy": lambda: lambda: a @ x,
        "MKL": lambda: mkl.product(a, x),
        "torch": torch,
        "GraphBLAS": c.with_graphblas(lambda gb, a, x: gb.semiring.plus_times(a @ x), a, x),
    }


def matrix_vector() -> Iterator[Case]:
    for name, a in data.matrices(40_000).items():
        x = data.normal(a.shape[1])
        ours = c.our_cases(matmul, a, x) | {c.OURS_BCOO: c.ours(matmul, a, x, convert=c.bcoo)}
        yield Case(name, ours | _peers(a, x), a @ x, _limits(a, 1))


def vector_matrix() -> Iterator[Case]:
    for name, a in data.matrices(100_000).items():
        x = data.normal(a.shape[0])
        scipy = {"SciPy": lambda x=x, a=a: lambda: x @ a}
        yield Case(name, c.our_cases(matmul, x, a) | scipy, x @ a, _limits(a, 1))


def matrix_matrix() -> Iterator[Case]:
    for name, a in (data.pruned_layers() | data.graphs()).items():
        for columns in (16, 64, 256):
            x = data.normal(a.shape[1], columns)
            contestants = c.our_cases(matmul, a, x) | _peers(a, x)
            yield Case(
                f"{name} x {columns}",
                contestants,
                a @ x,
                _limits(a, columns) | {"columns": columns},
            )


def _from_left(name: str, a: Any, x: np.ndarray) -> Case:
    w = a.T.tocsr()

    def torch() -> Callable[[], Any]:
        matrix, dense = c.torch_csr(a), c.torch_module().tensor(x)
        return lambda: (matrix @ dense.T).T

    peers = {
        "dense XLA": c.with_jax(matmul, c.dense, x, w),
        "JAX BCSR": c.with_jax(lambda a, x: (a @ x.T).T, c.bcsr, a, x),
        "SciPy": lambda: lambda: x @ w,
        "MKL": lambda: mkl.product(a, x, from_left=True),
        "torch": torch,
    }
    return Case(name, c.our_cases(matmul, x, w) | peers, x @ w, _limits(a, len(x)))


def from_left() -> Iterator[Case]:
    for name, a in (data.pruned_layers() | data.graphs()).items():
        yield _from_left(name, a, data.normal(128, a.shape[1]))


def _masked(name: str, mask: Any) -> Case:
    u, v = data.normal(mask.shape[0], 64), data.normal(mask.shape[1], 64, seed=1)
    mask = scipy.sparse.csr_array((np.ones_like(mask.data), mask.indices, mask.indptr), mask.shape)
    rows, columns = mask.tocoo().coords

    def on_pattern(values: Any) -> Any:
        return scipy.sparse.csr_array((np.asarray(values), mask.indices, mask.indptr), mask.shape)

    def torch() -> Callable[[], Any]:
        module, pattern = c.torch_module(), c.torch_csr(mask)
        left, right = module.tensor(u), module.tensor(v).T

        def call() -> c.Lazily:
            result = module.sparse.sampled_addmm(pattern, left, right, beta=0)
            return c.Lazily(lambda: on_pattern(result.values()))

        return call

    def sampled(m: Any, u: Any, v: Any) -> Any:
        numbers = (((1,), (1,)), ((), ()))
        values = sparse.bcoo_dot_general_sampled(u, v, m.indices, dimension_numbers=numbers)
        return sparse.BCOO((m.data * values, m.indices), shape=m.shape)

    def masked(m: Any, u: Any, v: Any) -> Any:
        return m * (u @ v.T)

    contestants = c.our_cases(masked, mask, u, v)
    contestants[c.OURS_SHARING] = c.ours(masked, mask, u, v, convert=asarray)
    contestants |= {"torch": torch, "JAX BCOO": c.with_jax(sampled, c.bcoo, mask, u, v)}
    return Case(name, contestants, on_pattern((u[rows] * v[columns]).sum(1)), _limits(mask, 64))


def masked_product() -> Iterator[Case]:
    for name, mask in (data.pruned_layers() | data.graphs()).items():
        yield _masked(name, mask)


def _sorted(matrix: Any) -> Any:
    matrix = matrix.tocsr()
    matrix.sort_indices()
    return matrix


_PATTERN_OPERATIONS = {
    "A + B": (lambda a, b: a + b, lambda gb, a, b: a.ewise_add(b)),
    "A * B": (lambda a, b: a * b, lambda gb, a, b: a.ewise_mult(b)),
    "A @ B": (matmul, lambda gb, a, b: gb.semiring.plus_times(a @ b)),
    "A.T": (lambda a, b: a.T, lambda gb, a, b: a.T),
}


def _pattern_case(name: str, operation: str, a: Any, b: Any) -> Case:
    function, in_graphblas = _PATTERN_OPERATIONS[operation]
    contestants = c.our_cases(function, a, b, output_format="sparse")
    if operation == "A @ B":  # its static bound is too large, so it needs a capacity
        room = (abs(a) @ abs(b)).nnz
        for way, inside in ((c.UNDER_JIT, c.under_jit), (c.NEW_UNDER_JIT, c.new_under_jit)):
            contestants[way] = inside(function, a, b, output_format="sparse", nse=room)
    contestants |= {
        "SciPy": lambda: lambda: _sorted(function(a, b)),
        "MKL": lambda: mkl.pattern_operation(operation, a, b),
        "GraphBLAS": c.with_graphblas(in_graphblas, a, b),
    }
    return Case(f"{name}: {operation}", contestants, function(a, b), {"operation": operation})


def new_patterns() -> Iterator[Case]:
    for name, a in data.matrices(100_000).items():
        # B shares about half of A's entries; the rest are one column further on.
        rows, columns = a.tocoo().coords
        moved = (columns + (a.data > 0)) % a.shape[1]
        b = data.canonical(scipy.sparse.coo_array((a.data, (rows, moved)), a.shape))
        for operation in _PATTERN_OPERATIONS:
            other = _sorted(b.T) if operation == "A @ B" and a.shape[0] != a.shape[1] else b
            yield _pattern_case(name, operation, a, other)


def density_sweep() -> Iterator[Case]:
    def layer(x: Any, kernel: Any) -> Any:
        return nn.Dense(kernel.shape[1], use_bias=False).apply({"params": {"kernel": kernel}}, x)

    sweeps = [
        ("matmul", matmul, (0, 1e-3, 0.01, 0.1, 0.3, 0.5, 0.9)),
        ("nn.Dense", layer, (1e-5, 1e-4, 0.01, 1)),
    ]
    for m, k in ((8, 10000), (10000, 8)):
        for title, function, densities in sweeps:
            for density in densities:
                a, b = data.random(m, k, density), data.random(k, m, density, seed=1)
                contestants = {
                    c.OURS: c.ours(function, a, b),
                    c.OURS_BCOO: c.ours(function, a, b, convert=c.bcoo),
                    c.UNDER_JIT: c.under_jit(function, a, b),
                    "dense XLA": c.with_jax(function, c.dense, a, b),
                }
                facts = {"density": density, "sweep": f"{m} x {k}"}
                yield Case(
                    f"{title} {m} x {k} at {density:g}",
                    contestants,
                    a.toarray() @ b.toarray(),
                    facts,
                )


def tiny() -> Iterator[Case]:
    a, x = data.random(8, 8, 0.2), data.normal(8)
    contestants = {c.OURS: c.ours(matmul, a, x), c.OURS_BCOO: c.ours(matmul, a, x, convert=c.bcoo)}
    contestants[c.UNDER_JIT] = c.under_jit(matmul, a, x)
    yield Case("8 x 8", contestants | {"dense XLA": c.with_jax(matmul, c.dense, a, x)}, a @ x)


def scaling() -> Iterator[Case]:
    for rows in (100_000, 1_000_000):
        rng = np.random.default_rng(0)
        at = np.repeat(np.arange(rows), 10)
        a = data.canonical(
            scipy.sparse.coo_array(
                (np.ones(at.size), (at, (at + rng.integers(0, 2000, at.size)) % rows))
            )
        )
        x = data.normal(a.shape[1])
        peers = {
            name: setup
            for name, setup in _peers(a, x).items()
            if not name.startswith(("JAX", "dense"))
        }
        before = sum(array.nbytes for array in jax.live_arrays())
        call = c.ours(matmul, a, jnp.asarray(x))()
        call()
        facts = _limits(a, 1) | {
            "held_bytes": sum(array.nbytes for array in jax.live_arrays()) - before
        }
        del call
        ours = {c.OURS: c.ours(matmul, a, x), c.UNDER_JIT: c.under_jit(matmul, a, x)}
        yield Case(f"{rows:,} rows", ours | peers, a @ x, facts)
