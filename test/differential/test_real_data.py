"""Real matrices against SciPy. SPARSE_JIT_MATRICES='*' takes every one, not just a few."""

import os

import jax
import numpy as np
import scipy.io
import scipy.sparse as sp

import conjugate_gradients
import graph_networks
import mnist
from helpers import assert_close, bcoo, bcsr, normal
from sparse_jit import sparse_jit

SOME = "young1c* Franz6* adder_dcop* suitesparse_a04*"


def operations(a, x, y, with_square):
    results = {"A @ x": a @ x, "A.T @ x": a.T @ y, "sum": abs(a).sum(0), "A * A": a * a}
    results |= {"A + A.T": a + a.T} if a.shape[0] == a.shape[1] else {}
    return results | ({"A @ A.T": a @ a.T} if with_square else {})


def matrices(folder):
    for pattern in os.environ.get("SPARSE_JIT_MATRICES", SOME).split():
        for file in sorted(folder.glob(f"*/{pattern}")):
            if ".mtx" in file.name:
                yield file.name, sp.coo_array(scipy.io.mmread(file, spmatrix=False))
            elif file.parent.name == "graphs":
                yield file.name, sp.coo_array(graph_networks.load(file)[0])


def test_matrices_in_their_own_dtype(data_folder, x64):
    seen = 0
    for seen, (name, matrix) in enumerate(matrices(data_folder), 1):
        x, y = ((4 * normal(n)).astype(matrix.dtype) for n in matrix.shape[::-1])
        terms = (np.bincount(matrix.col).astype(float) ** 2).sum()
        with_square = min(terms, matrix.shape[0] ** 2) <= 5e7
        want = operations(matrix.tocsr(), x, y, with_square)
        formats = {key: "sparse" if sp.issparse(value) else "dense" for key, value in want.items()}
        f = sparse_jit(operations, output_format=formats, static_argnums=3)
        got = f((bcoo, bcsr)[seen % 2](matrix), x, y, with_square)
        print(name)
        assert_close(got, want, 1e-5 if matrix.dtype == np.float32 else 1e-12)
        assert all(got[key].dtype == want[key].dtype for key in want)
        jax.clear_caches()
    assert seen


def test_cg_on_a_stiffness_matrix(data_folder):
    residual, steps = conjugate_gradients.main([str(data_folder / "matrices/bcsstk16.mtx.gz")])
    assert residual < 2e-8 and 150 < steps < 250


def test_gcn_on_cora(data_folder):
    assert graph_networks.main([str(data_folder / "graphs/cora.npz")]) >= 0.79


def test_sparse_mnist_keeps_up_with_its_dense_twin(data_folder):
    accuracy = mnist.main([str(data_folder / "mnist_5k.npz")])
    assert accuracy["sparse"] > accuracy["dense"] - 0.02 > 0.9
