"""Real matrices from a folder, or generated ones where there is none."""

from __future__ import annotations

import functools
import os
import pathlib
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

FOLDER = pathlib.Path(
    os.environ.get("SPARSE_JIT_DATA", pathlib.Path(__file__).parents[3] / "shared" / "data")
)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def canonical(matrix: Any) -> Any:
    """CSR with float32 values of one scale: the pattern is what matters to the speed."""
    matrix = scipy.sparse.csr_array(matrix)
    matrix.sum_duplicates()
    index = (x.astype(np.int32) for x in (matrix.indices, matrix.indptr))
    return scipy.sparse.csr_array((normal(matrix.nnz), *index), matrix.shape)


def random(rows: int, columns: int, density: float, seed: int = 0) -> Any:
    return canonical(scipy.sparse.random_array((rows, columns), density=density, rng=seed))


def skewed(nodes: int, edges: int) -> Any:
    """A graph whose degrees follow a power law, so that a few rows and columns are very long."""
    ends = (np.random.default_rng(0).random((2, edges)) ** 3 * nodes).astype(np.int32)
    return canonical(scipy.sparse.coo_array((np.ones(edges), tuple(ends)), (nodes, nodes)))


@functools.cache
def _folder(name: str) -> dict[str, Any]:
    files = sorted(FOLDER.glob(f"{name}/*.mtx.gz"))
    return {
        file.name.removesuffix(".mtx.gz"): canonical(scipy.io.mmread(file, spmatrix=False))
        for file in files
    }


def matrices(least_entries: int) -> dict[str, Any]:
    found = _folder("matrices") | _folder("more") or {"random": random(20000, 20000, 5e-4)}
    return {name: matrix for name, matrix in found.items() if matrix.nnz > least_entries}


def pruned_layers() -> dict[str, Any]:
    return _folder("dlmc") or {"random layer": random(2048, 512, 0.1)}


def graphs() -> dict[str, Any]:
    found = {}
    for file in sorted(FOLDER.glob("graphs/*.npz")):
        with np.load(file) as arrays:
            buffers = tuple(arrays[f"adj_{part}"] for part in ("data", "indices", "indptr"))
            found[file.stem] = canonical(scipy.sparse.csr_array(buffers, arrays["adj_shape"]))
    networks = ("astro-ph", "ca-CondMat", "PGPgiantcompo", "wiki-Vote")
    found |= {name: matrix for name, matrix in _folder("matrices").items() if name in networks}
    return found or {"random graph": random(5000, 5000, 2e-3)}


def named(name: str) -> Any:
    """Return the matrix with its real values, or None if its file is missing."""
    file = FOLDER / "matrices" / f"{name}.mtx.gz"
    return (
        scipy.sparse.csr_array(scipy.io.mmread(file, spmatrix=False), dtype=np.float32)
        if file.exists()
        else None
    )


def digits() -> np.ndarray:
    if not (file := FOLDER / "mnist_5k.npz").exists():
        return abs(random(5000, 784, 0.19).toarray())
    with np.load(file) as arrays:
        return np.float32(arrays["images"].reshape(-1, 784) / 255)
