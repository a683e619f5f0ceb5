"""What is kept between calls, and when it goes."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

from helpers import assert_close, bcoo, bcsr, in_new_process, normal, pruned, random_csr
from sparse_jit import asarray, sparse_jit

W, X = pruned(6, 6), normal(6, 6)


def test_memory_is_flat():
    code = """
    matrix, x = random_csr(300, 300, 3000), jnp.ones(300)
    f, a = sparse_jit(jnp.matmul), bcsr(matrix)
    buffers, tree = jax.tree.flatten(jax.tree.map(np.array, a))

    def same():
        f(a, x).block_until_ready()

    def fresh():
        f(tree.unflatten(jax.device_put(buffers, may_alias=False)), x).block_until_ready()

    for call, count in ((same, 100_000), (fresh, 10_000)):
        for _ in range(500):
            call()
        before = megabytes("VmRSS")
        for _ in range(count):
            call()
        print(megabytes("VmRSS") - before)
    """
    assert [float(growth) < 3 for growth in in_new_process(code).split()] == [True, True]


def held():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_conversions_go_with_their_arrays():
    f, x, matrix = sparse_jit(jnp.matmul), jnp.ones(2000), random_csr(2000, 2000, 100_000)
    before, a = held(), bcoo(matrix)
    given = held()
    for _ in range(3):
        f(a, x)
    assert held() > given + 4 * matrix.nnz
    del a
    assert held() <= before + 1000


@pytest.mark.parametrize("static", [False, True])
def test_a_pattern_whose_values_kept_changing_goes_too(static):
    f, x, matrix = sparse_jit(jnp.matmul), jnp.ones(2000), random_csr(2000, 2000, 100_000)
    before, a = held(), asarray(matrix, static=static)
    for n in range(40):
        assert_close(f(a.with_data(n * a.data), x), n * matrix.sum(1))
    del a
    assert held() <= before + 1000


@pytest.mark.parametrize("format", [sp.csr_array, sp.coo_matrix])
def test_a_scipy_matrix_changed_in_place(format):
    f, matrix = sparse_jit(jnp.matmul), format(W)
    for _ in range(4):
        assert_close(f(matrix, X), matrix @ X)
        matrix.data *= 2
        (matrix.indices if matrix.format == "csr" else matrix.col)[0] ^= 1


def test_arguments_are_not_modified():
    a = bcoo(W)
    before = jax.tree.map(np.array, a)
    sparse_jit(lambda a: abs(a) + a.T)(a)
    jax.tree.map(np.testing.assert_array_equal, a, before)


def test_a_donated_array_is_deleted():
    f, a = sparse_jit(lambda a, x: x + a @ x, donate_argnums=1), bcsr(W)
    for _ in range(3):
        x = jnp.array(X)
        assert_close(f(a, x), X + W @ X)
        assert x.is_deleted()


@pytest.mark.parametrize("buffer", ["data", "indices"])
def test_a_deleted_array_raises_even_if_its_conversion_is_kept(buffer):
    f, a, x = sparse_jit(jnp.matmul), bcoo(W), jnp.asarray(X)
    for _ in range(3):
        f(a, x)
    getattr(a, buffer).delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        f(a, x)
