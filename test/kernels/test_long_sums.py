"""A sum of a million terms is accurate in every kernel, and in the portable lowering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

from helpers import bcoo, bcsr, densify
from sparse_jit import asarray, prepare, sparse_jit

TERMS, TERM = 1_000_000, np.float32(0.1)
WANT, TOLERANCE = TERMS * float(TERM), 5e-4  # one running total errs by 1e-2


def with_a_full_row(height, dtype="f4"):
    columns = np.arange(TERMS)
    coords = np.r_[0 * columns, 1 + columns % (height - 1)], np.r_[columns, columns]
    return sp.csr_array((np.full(2 * TERMS, TERM, dtype), coords), (height, TERMS))


# The sparse matrix, and the shape of the dense operand's rows.
LAYOUTS = {
    "columns of a tall matrix": (lambda: asarray(with_a_full_row(TERMS), "csc"), ()),
    "no order": (lambda: bcoo(with_a_full_row(9)), ()),
    "fibers": (lambda: asarray(with_a_full_row(9), "dcsr"), ()),
    "complex columns": (lambda: bcsr(with_a_full_row(9, "c8")), (3,)),
    "blocks": (lambda: asarray(with_a_full_row(4), "bsr", block=(2, 2)), (4,)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_product_with_a_dense_operand(name):
    make, columns = LAYOUTS[name]
    a = make()
    got = jax.jit(sparse_jit(jnp.matmul))(a, jnp.ones((TERMS, *columns), a.dtype))
    np.testing.assert_allclose(got[0], WANT, TOLERANCE)


@pytest.mark.parametrize("convert, columns", [(asarray, ()), (asarray, (4,)), (prepare, ())])
def test_a_row_of_very_many_pieces(convert, columns):
    """A direct call cuts the row into pieces, whose sums make a long sum again."""
    terms = 12 * TERMS
    a = sp.csr_array((np.full(terms, TERM), np.arange(terms), [0, terms]))
    got = sparse_jit(jnp.matmul)(convert(a), jnp.ones((terms, *columns)))
    np.testing.assert_allclose(got, 12 * WANT, TOLERANCE)


@pytest.mark.parametrize("portable, dtype", [("0", "f4"), ("0", "c8"), ("1", "f4")])
def test_a_product_of_two_sparse_arrays(portable, dtype, monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", portable)
    a = with_a_full_row(300, dtype)
    arguments = bcsr(a), bcsr((a != 0).astype(dtype).T), bcsr(np.eye(300, dtype=dtype))
    for function, options in (
        (lambda a, b, mask: a @ b, {}),
        (lambda a, b, mask: a @ b, {"output_format": "sparse"}),
        (lambda a, b, mask: mask * (a @ b), {}),
    ):
        got = densify(sparse_jit(function, **options)(*arguments))
        np.testing.assert_allclose(got[0, 0], WANT, TOLERANCE)
        np.testing.assert_allclose(got[1, 1], a[[1]].nnz * float(TERM), TOLERANCE)


def test_a_few_entries_of_a_product_with_many_terms():
    """Whole rows would take far more terms, so each entry is an inner product."""
    a, mask = with_a_full_row(300), sp.coo_array(([np.float32(1)], ([0], [0])), (300, 300))
    b = sp.hstack([np.ones((TERMS, 16), "f4"), sp.csr_array((TERMS, 284), dtype="f4")])
    got = sparse_jit(lambda a, b, mask: (mask * (a @ b)).sum())(bcsr(a), bcsr(b), bcsr(mask))
    np.testing.assert_allclose(got, WANT, TOLERANCE)


@pytest.mark.parametrize("dtype, block", [("c8", None), ("f4", (2, 2))])
def test_a_dense_product_at_a_mask(dtype, block):
    mask = asarray(np.eye(16, dtype=dtype), "bsr" if block else "csr", block=block)
    u, v = jnp.full((16, TERMS), TERM, dtype), jnp.ones((16, TERMS), dtype)
    got = sparse_jit(lambda mask, u, v: (mask * (u @ v.T))[0, 0])(mask, u, v)
    np.testing.assert_allclose(got, WANT, TOLERANCE)
