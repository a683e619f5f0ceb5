"""Check an installed sparse-jit. `tools/check-install` and cibuildwheel run this as a program.

It reaches each compiled part: a kernel, its gradient, and a solve that METIS orders.
"""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LaplacianNd

from sparse_jit import asarray, sparse_jit


def main():
    files = {file.name for file in importlib.metadata.files("sparse-jit")}
    required = {"LICENSE", "NOTICE", "MPL-2.0.txt", "COLAMD.txt", "SuperLU.txt", "py.typed"}
    assert required <= files, f"the installation lacks {required - files}"

    matrix = sp.csr_array(-LaplacianNd((20, 20, 20), dtype=np.float32).tosparse())
    matrix = matrix + sp.eye_array(8000, dtype=np.float32)
    x = np.random.default_rng(0).standard_normal(8000, np.float32)
    sparse = asarray(matrix)

    energy = sparse_jit(lambda a, x: x @ (a @ x) / 2)
    np.testing.assert_allclose(jax.jit(jax.grad(energy, 1))(sparse, x), matrix @ x, atol=1e-4)
    np.testing.assert_allclose(sparse_jit(jnp.linalg.solve)(sparse, matrix @ x), x, atol=1e-4)


if __name__ == "__main__":
    main()
