"""Each library's form of a SciPy matrix, and our ways of calling."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from sparse_jit import runtime, sparse_jit
from sparse_jit.execution import vector_width

from .timing import Setup, Unavailable, waited

OURS, NEW_VALUES, NEW_PATTERN = "sparse_jit", "sparse_jit, new values", "sparse_jit, new pattern"
UNDER_JIT, NEW_UNDER_JIT = "sparse_jit, under jit", "sparse_jit, under jit, new pattern"
OURS_BCOO, OURS_SHARING = "sparse_jit, BCOO", "sparse_jit, SparseArray"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_LARGEST_DENSE = 1 << 25  # elements
_FACTS = {"indices_sorted": True, "unique_indices": True}


def matmul(a: Any, b: Any) -> Any:
    return a @ b


def bcsr(matrix: Any) -> BCSR:
    index = (jnp.asarray(x, np.int32) for x in (matrix.indices, matrix.indptr))
    return BCSR((jnp.asarray(matrix.data), *index), shape=matrix.shape, **_FACTS)


def bcoo(matrix: Any) -> BCOO:
    index = jnp.asarray(np.stack(matrix.tocoo().coords, -1), np.int32)
    return BCOO((jnp.asarray(matrix.data), index), shape=matrix.shape, **_FACTS)


def dense(matrix: Any) -> jax.Array:
    if np.prod(matrix.shape, dtype=float) > _LARGEST_DENSE:
        raise Unavailable("too large to be dense")
    return jnp.asarray(matrix.toarray())


def converted(convert: Callable[[Any], Any], operands: Sequence[Any]) -> list[Any]:
    return [
        convert(x) if scipy.sparse.issparse(x) else jax.tree.map(jnp.asarray, x) for x in operands
    ]


def jit(function: Callable[..., Any]) -> Any:
    """With vectors as wide as a direct call of ours asks XLA for."""
    return jax.jit(function, compiler_options=vector_width.compiler_options())


def with_jax(function: Callable[..., Any], convert: Callable[[Any], Any], *operands: Any) -> Setup:
    return lambda: waited(jit(function), *converted(convert, operands))


def jax_bcoo(function: Callable[..., Any], terms: int, *operands: Any) -> Setup:
    def refuse() -> Any:
        raise Unavailable("its temporary of entries x columns is too large")

    return with_jax(function, bcoo, *operands) if terms < 1 << 26 else refuse


def ours(
    function: Callable[..., Any],
    *operands: Any,
    convert: Any = bcsr,
    fresh: int = 0,
    **options: Any,
) -> Setup:
    """The first `fresh` buffers of each sparse operand are other arrays on each call."""

    def setup() -> Callable[[], Any]:
        compiled, arguments = sparse_jit(function, **options), converted(convert, operands)
        if not fresh:
            return waited(compiled, *arguments)

        def renewed(array: Any) -> Any:
            buffers, tree = jax.tree.flatten(array)
            is_sparse = isinstance(array, (BCOO, BCSR))
            return tree.unflatten(
                [_alias(x) if is_sparse and n < fresh else x for n, x in enumerate(buffers)]
            )

        # More of them than the library watches for repeats, and none is copied while timing.
        variants = [list(map(renewed, arguments)) for _ in range(40)]
        for each in (arguments, *variants * (fresh == 1)):  # until new values have their plan
            jax.block_until_ready(compiled(*each))
        stream = itertools.cycle(variants)
        return waited(lambda: compiled(*next(stream)))

    return setup


def under_jit(
    function: Callable[..., Any], *operands: Any, convert: Any = bcsr, **options: Any
) -> Setup:
    """With the sparse operands as arguments of an outer `jit`, which has XLA's usual options."""
    return lambda: waited(jax.jit(sparse_jit(function, **options)), *converted(convert, operands))


def new_under_jit(function: Callable[..., Any], *operands: Any, **options: Any) -> Setup:
    """With nothing remembered, as for other indices on each call. The others lose nothing by it."""

    def setup() -> Callable[[], Any]:
        call = under_jit(function, *operands, **options)()

        def forgetful() -> Any:
            with runtime.without_recall():
                return call()

        return forgetful

    return setup


def _alias(array: jax.Array) -> jax.Array:
    """Another array object, and so unknown to any cache, on the same memory."""
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])


def our_cases(function: Callable[..., Any], *operands: Any, **options: Any) -> dict[str, Setup]:
    cases = {OURS: 0, NEW_VALUES: 1, NEW_PATTERN: 3}
    direct = {name: ours(function, *operands, fresh=n, **options) for name, n in cases.items()}
    inside = {UNDER_JIT: under_jit, NEW_UNDER_JIT: new_under_jit}
    return direct | {name: make(function, *operands, **options) for name, make in inside.items()}


def torch_module() -> Any:
    import torch

    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(THREADS)
    return torch


def torch_csr(matrix: Any) -> Any:
    torch = torch_module()
    buffers = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data
    return torch.sparse_csr_tensor(*map(torch.tensor, buffers), matrix.shape)


@dataclasses.dataclass
class Lazily:
    """An answer that is converted for checking only, outside the timing."""

    to_comparable: Callable[[], Any]


def graphblas_module() -> Any:
    import graphblas

    graphblas.ss.config["nthreads"] = THREADS
    return graphblas


def with_graphblas(function: Callable[..., Any], *operands: Any) -> Setup:
    def setup() -> Callable[[], Any]:
        gb = graphblas_module()
        arguments = [
            gb.io.from_scipy_sparse(x)
            if scipy.sparse.issparse(x)
            else (gb.Vector if x.ndim == 1 else gb.Matrix).from_dense(x)
            for x in operands
        ]
        is_dense = not all(map(scipy.sparse.issparse, operands))

        def call() -> Lazily:
            result = function(gb, *arguments).new()
            result.wait()  # this also sorts it
            return Lazily(lambda: result.to_dense(0) if is_dense else gb.io.to_scipy_sparse(result))

        return call

    return setup
