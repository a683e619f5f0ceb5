"""Index buffers that are wrong in every way, through every kind of kernel, bounds-checked."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from helpers import assert_close, in_new_process, normal, pruned, random_csr, with_data
from sparse_jit import SparseJitError, asarray, sparse_jit
from sparse_jit.planning.kernels.arguments import Argument

pytestmark = pytest.mark.usefixtures("checked")

N, NSE = 70, 2100  # enough entries for every layout
LIES = {"shape": (N, N), "indices_sorted": True, "unique_indices": True}
EXTREMES = [-(2**31), -N - 1, -N, -1, N, NSE, NSE + 1, 2**31 - 1]


def every_kernel(a, x):
    products = a @ x[0], x[0] @ a, a @ x[:, :4], a @ x, x @ a, a @ a, a * (x @ x.T), a * (a @ a)
    return *products, abs(a @ a.T).max(1), a + a.T, a * a.T, a.sum(0), a.argmax(1), a[3:9]


def spoiled(index, rng, share):
    return np.where(rng.random(index.shape) < share, rng.choice(EXTREMES, index.shape), index)


def bad_bcoo(rng, share):
    index = spoiled(rng.integers(0, N, (NSE, 2)), rng, share)
    return BCOO((jnp.asarray(normal(NSE)), jnp.int32(index)), **LIES)


def bad_bcsr(rng, share):
    positions = np.sort(rng.integers(0, NSE, N + 1))
    positions = rng.permutation(positions) if share == 0.5 else spoiled(positions, rng, share)
    index = spoiled(rng.integers(0, N, NSE), rng, share), positions
    return BCSR((jnp.asarray(normal(NSE)), *map(jnp.int32, index)), **LIES)


@pytest.mark.parametrize("make", [bad_bcoo, bad_bcsr])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["direct", "jit"])
def test_they_mean_what_todense_says(make, transform):
    rng, x, dense = np.random.default_rng(0), normal(N, N), jax.jit(every_kernel)
    ours = transform(sparse_jit(every_kernel))
    for share in (0.1, 0.02, 0.5, 1, 0):
        a = make(rng, share)
        assert_close(ours(a, x), dense(a.todense(), x), 1e-4)


def blemished(matrix):
    """BCOO and BCSR arrays that are well formed, or would be but for one index."""
    (height, width), nse, data = matrix.shape, matrix.nnz, jnp.asarray(matrix.data)
    pairs = np.stack(matrix.tocoo().coords, -1)

    def changed(index, at, value):
        index = index.copy()
        index[at] = value
        return jnp.int32(index)

    places = 0, 1, 4095, 4096, nse // 2, nse - 1  # a task takes 4096 entries
    for at in places:
        for axis, extent in enumerate(matrix.shape):
            for value in (pairs[at, axis], 0, extent - 1, extent, -1, -(2**31), 2**31 - 1):
                yield BCOO((data, changed(pairs, (at, axis), value)), shape=matrix.shape)
        yield BCOO((data, changed(pairs, slice(at, None), matrix.shape)), shape=matrix.shape)
        for value in (0, width, -1):
            index = changed(matrix.indices, at, value), jnp.int32(matrix.indptr)
            yield BCSR((data, *index), shape=matrix.shape)
    for at in (0, height // 2, height):
        for value in (-1, 0, 1, nse - 1, nse + 1):
            index = jnp.int32(matrix.indices), changed(matrix.indptr, at, value)
            yield BCSR((data, *index), shape=matrix.shape)


@pytest.mark.parametrize("used_rows", [range(300), [3, 4, 200], range(10, 290, 7)])
def test_a_large_matrix_is_used_as_given_only_if_every_index_is_right(used_rows):
    def f(a, x, y):
        return a @ x[:, 0], y @ a, a @ x, a @ x[:, :3]

    rows, width = np.array(used_rows), 90_000 // len(used_rows)
    used = random_csr(len(rows), width, 45_000).tocoo()
    matrix = sp.csr_array((used.data, (rows[used.row], used.col)), (300, width))
    ours, dense, x, y = sparse_jit(f), jax.jit(f), normal(width, 9), normal(300)
    under_jit = jax.jit(ours)
    for n, a in enumerate(blemished(matrix)):
        if n == 0:
            assert "split_pairs" in under_jit.lower(a, x, y).as_text()
        assert_close(under_jit(a, x, y), dense(a.todense(), x, y), 1e-4)


def test_the_gradient_of_a_large_matrix_with_one_wrong_index():
    matrix, x = random_csr(300, 300, 50_000), normal(300, 9)

    def gradient(product, a):
        return jax.grad(lambda data: jnp.sin(product(with_data(a, data))).sum())(a.data)

    ours = jax.jit(functools.partial(gradient, sparse_jit(lambda a: a @ x / 9)))
    dense = jax.jit(functools.partial(gradient, lambda a: a.todense() @ x / 9))
    for a in blemished(matrix):
        assert_close(ours(a), dense(a), 1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_indices_of_any_integer_type(dtype, x64):
    most = np.iinfo(dtype).max
    index = np.array([[0, 1], [most, 0], [2, most // 2 + 2], [2, 0]], dtype)
    a = BCOO((jnp.arange(1.0, 5), jnp.asarray(index)), shape=(3, 2))
    assert sparse_jit(lambda a: a @ jnp.array([1, 10]))(a).tolist() == [10, 0, 4]


@pytest.mark.parametrize("format, block", [("csc", None), ("dcsr", None), ("bsr", (2, 2))])
def test_a_sparse_array_whose_leaves_were_replaced_stays_in_its_buffers(format, block):
    def f(a, x):
        return a @ x[0], a @ x, a * (x @ x.T), (a + a.T).sum()

    rng, good = np.random.default_rng(0), asarray(pruned(8, 8), format, block=block)
    ours, x = jax.jit(sparse_jit(f, output_format="dense")), normal(8, 8)
    for share in (0.1, 0.3, 1) * 5:
        bad = jax.tree.map(
            lambda b, s=share: b if b.dtype == np.float32 else spoiled(b, rng, s), good
        )
        assert all(np.isfinite(result).all() for result in ours(bad, x))


def test_replaced_leaves_reveal_no_memory_that_was_never_written():
    code = """
    from test_bad_indices import spoiled
    f = jax.jit(sparse_jit(lambda a, x: (a * (x @ x.T), a * (a @ a)), output_format="dense"))
    for options in ({"format": "csr"}, {"format": "bsr", "block": (2, 2)}):
        rng, good = np.random.default_rng(0), asarray(pruned(8, 8), **options)
        for share in (0.1, 0.3, 1) * 10:
            bad = jax.tree.map(lambda b: b if b is good.data else spoiled(b, rng, share), good)
            assert abs(np.array(f(bad, normal(8, 8)))).max() < 1e6
    """
    # So that fresh memory reads as 3e38.
    tunables = "glibc.malloc.perturb=128:glibc.malloc.tcache_count=0"
    in_new_process(code, os.environ | {"GLIBC_TUNABLES": tunables})


def test_the_checked_mode_catches_a_stray_access(monkeypatch):
    def unsafe(matrix, values, safe=Argument.sparse):
        return safe(dataclasses.replace(matrix, positions=matrix.positions + 5), values)

    monkeypatch.setattr(Argument, "sparse", unsafe)
    with pytest.raises(jax.errors.JaxRuntimeError, match="left its buffers"):
        sparse_jit(lambda a: a.sum(1))(asarray(pruned(8, 8))).block_until_ready()


@pytest.mark.parametrize("far, dtype", [(2**32 + 1, "i8"), (1 - 2**32, "i8"), (2**32 + 1, "u8")])
def test_a_coordinate_beyond_32_bits_is_padding(far, dtype):
    rows, columns = np.array([far, 2], dtype), np.array([1, 0], dtype)
    want, values = np.eye(3, k=-2), np.ones(2, np.float32)
    assert_close(asarray((values, (rows, columns)), shape=(3, 3)), want)
    traced = jax.jit(lambda c: asarray((values, (rows, c)), shape=(3, 3)).todense())
    assert_close(traced(columns), want)
    with pytest.raises(SparseJitError, match="Set jax_enable_x64"):
        asarray((values, (rows, columns)), "coo", shape=(2**33, 3))
