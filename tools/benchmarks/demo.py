"""Multiply a matrix by a vector and by a block of columns, beside SciPy and JAX's sparse arrays."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import jax
import numpy as np
import scipy.sparse

from sparse_jit import SparseJitError
from sparse_jit.cli import matrix_market

from . import contestants as c
from . import data, timing

COLUMNS = 64
_LARGEST_BLOCK_BYTES = 4 << 30


def _load(path: str | None) -> Any:
    if path is None:
        return data.random(20_000, 20_000, 1e-3)
    matrix = matrix_market.read(path)
    if 8 * COLUMNS * max(matrix.shape) > _LARGEST_BLOCK_BYTES:
        raise SparseJitError(
            f"{path}: {COLUMNS} dense columns of {max(matrix.shape):,} are too many"
        )
    if not np.isfinite(matrix.data).all():
        raise SparseJitError(f"{path}: it holds inf or NaN, so no answer can be checked")
    dtype = np.dtype(np.complex64 if matrix.dtype.kind == "c" else np.float32)
    if abs(matrix.data).max(initial=0) > np.sqrt(np.finfo(dtype).max):
        jax.config.update("jax_enable_x64", True)
        dtype = np.promote_types(dtype, np.float64)
    return scipy.sparse.csr_array(matrix, dtype=dtype)


def _race(title: str, a: Any, x: np.ndarray) -> bool:
    """Whether our answer was right."""
    contestants = {
        c.OURS: c.ours(c.matmul, a, x),
        "SciPy": lambda: lambda: a @ x,
        "jax.experimental.sparse, BCSR": c.with_jax(c.matmul, c.bcsr, a, x),
        "jax.experimental.sparse, BCOO": c.jax_bcoo(c.matmul, a.nnz * x[:1].size, a, x),
    }
    exact = a.astype(np.promote_types(a.dtype, np.float64)) @ x
    found = timing.run(timing.Case(title, contestants, exact), turns=5)["contestants"]
    taken = found[c.OURS].get("seconds")
    print(f"\n{title}")
    for name, each in found.items():
        if "failed" in each:
            print(f"  {name:30} n/a: {each['failed']}")
        elif name == c.OURS:
            print(f"  {name:30} {1e6 * taken:10,.0f} us   correct; set up in {each['setup']:.2f} s")
        else:
            ratio = f"{each['seconds'] / taken:.2f}x our time" if taken else ""
            print(f"  {name:30} {1e6 * each['seconds']:10,.0f} us   {ratio}")
    return taken is not None


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tools/demo", description=__doc__)
    parser.add_argument("file", nargs="?", help="a Matrix Market file; by default, a random matrix")
    path = parser.parse_args(arguments).file
    try:
        a = _load(path)
    except SparseJitError as error:
        print(f"tools/demo: error: {error}", file=sys.stderr)
        return 1
    rows, columns = a.shape
    print(f"{path or 'A random matrix'}: {rows:,} x {columns:,}, {a.nnz:,} entries, {a.dtype}")
    operands = {"times a vector": (columns,), f"times {COLUMNS} columns": (columns, COLUMNS)}
    right = [_race(title, a, data.normal(*s).astype(a.dtype)) for title, s in operands.items()]
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
