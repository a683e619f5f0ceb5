"""Sparse results whose gaps are checked to be zero as the program runs."""

import jax
import numpy as np
import pytest

from helpers import assert_close, bcsr, pruned
from sparse_jit import sparse_jit

SIDE = 160  # A square of this side is large enough to be kept lazy.
A = pruned(SIDE, SIDE, density=0.02)
ROWS, BEYOND = np.array([5, 0, 5, 9]), np.array([3, SIDE + 7])


def test_a_sparse_result_whose_fill_is_known_only_at_run_time():
    shifted = sparse_jit(lambda a, s: a + s, output_format="sparse", max_dense_bytes=SIDE**2)
    assert_close(shifted(bcsr(A), 0.0), A)
    with pytest.raises(Exception, match="is not zero where nothing is stored"):
        jax.block_until_ready(shifted(bcsr(A), 1.0))


def test_a_fill_value_for_rows_out_of_range():
    rows = sparse_jit(lambda a, at: a.at[at].get(mode="fill"), output_format="sparse")
    assert_close(rows(bcsr(A), ROWS), A[ROWS])
    with pytest.raises(Exception, match="has an index out of range"):
        jax.block_until_ready(rows(bcsr(A), BEYOND))
