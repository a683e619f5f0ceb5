"""Matrices for the tests of linear algebra, and a comparison with the dense program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from helpers import assert_close
from sparse_jit import asarray, sparse_jit


def mesh(side, rank=2, diagonal=2.0):
    line = sp.diags_array([-1, diagonal, -1], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(functools.reduce(sp.kronsum, [line] * rank))


def scattered(rows, columns, dtype="f8", seed=0):
    """Of full rank, and with no two singular values alike."""
    rng = np.random.default_rng(seed)
    a = sp.random_array((rows, columns), density=3 / min(rows, columns), rng=rng)
    a = sp.csr_array(a + 2 * sp.eye_array(rows, columns), dtype=dtype)
    if a.dtype.kind == "c":
        a.data *= np.exp(1j * rng.random(a.nnz))
    return a


def never_dense(function, matrix):
    return sparse_jit(function, max_dense_bytes=matrix.shape[0] * matrix.shape[1])


def loss_of(function):
    def loss(*arguments):
        return sum(
            jnp.sin(x.real + x.imag / 2).sum() for x in jax.tree.leaves(function(*arguments))
        )

    return loss


def check_values(function, matrix, *others, tolerance=1e-11):
    want = jax.jit(function)(matrix.toarray(), *others)
    assert_close(jax.jit(never_dense(function, matrix))(asarray(matrix), *others), want, tolerance)


def check_gradients(function, matrix, *others, tolerance=1e-9):
    """With the value, in one program. They are taken at the entries, and in all other arguments."""
    a, every = asarray(matrix, static=True), tuple(range(1 + len(others)))
    loss = loss_of(function)
    value, (whole, *rest) = jax.jit(jax.value_and_grad(loss, every))(a.todense(), *others)
    got = jax.jit(jax.value_and_grad(never_dense(loss, matrix), every))(a, *others)
    assert_close((got[0], got[1][0].data, *got[1][1:]), (value, whole[a.coords], *rest), tolerance)
