"""The graph for an example: from a Matrix Market file, or made up."""

import numpy as np
import scipy.io
import scipy.sparse


def adjacency(path=None, nodes=2000):
    """A symmetric matrix of ones, without loops."""
    if path:
        edges = scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False))
    else:
        rng = np.random.default_rng(0)
        ends = (nodes * rng.random((2, 8 * nodes)) ** 2).astype(int)  # some nodes are popular
        edges = scipy.sparse.coo_array((np.ones(8 * nodes), ends), shape=(nodes, nodes))
    upper = scipy.sparse.triu(abs(edges) + abs(edges.T), 1) != 0
    return scipy.sparse.csr_array(upper + upper.T, dtype=np.float32)
