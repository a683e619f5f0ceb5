"""What this machine can do, and how long a first product takes on it."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import timeit
from typing import Any

import jax
import jax.numpy as jnp

from sparse_jit_passes.support import llvm, machine

from .contestants import THREADS
from .timing import waited

_FIRST_PRODUCT = """
import time, jax, numpy as np, scipy.sparse
from jax.experimental.sparse import BCSR
from sparse_jit import sparse_jit
a = scipy.sparse.random_array((2000, 2000), density=0.01, format="csr", rng=0)
a = BCSR.from_scipy_sparse(a)
x = jax.device_put(np.ones((2000, *{columns}), np.float32))
start = time.perf_counter()
sparse_jit(lambda a, x: a @ x)(a, x).block_until_ready()
print(time.perf_counter() - start)
"""


def limits() -> dict[str, float]:
    """Per second: the FLOPs of a large dense matmul, and the bytes that a large sum reads."""
    square, long = jnp.ones((2048, 2048)), jnp.ones(1 << 26)
    works = {
        "flops": (2 * 2048**3, jnp.matmul, square, square),
        "bytes": (long.nbytes, jnp.sum, long),
    }
    return {
        name: amount / min(timeit.repeat(waited(jax.jit(function), *operands), number=1, repeat=6))
        for name, (amount, function, *operands) in works.items()
    }


def cold_compile_seconds() -> dict[str, float]:
    """In a new process, so with the start of the worker, and with the first run."""
    return {
        name: float(
            subprocess.check_output([sys.executable, "-c", _FIRST_PRODUCT.format(columns=columns)])
        )
        for name, columns in (("a vector", ()), ("64 columns", (64,)))
    }


def description() -> dict[str, Any]:
    wanted = {"jax", "scipy", "mkl", "torch", "python-graphblas"}
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return {
        "cpu": llvm.host_name(),
        "isa": machine.host().isa,
        "device": jax.devices()[0].device_kind,
        "threads": THREADS,
        "versions": versions,
    }
