"""Index buffers that are wrong in every way, through every family of kernels, bounds-checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR

from helpers import assert_close, normal, pruned
from sparse_jit import asarray, sparse_jit
from sparse_jit.planning import kernels

pytestmark = pytest.mark.usefixtures("checked")

N, NSE = 70, 2100  # enough entries for every layout
LIES = {"shape": (N, N), "indices_sorted": True, "unique_indices": True}
EXTREMES = [-(2**31), -N - 1, -N, -1, N, NSE, NSE + 1, 2**31 - 1]


def every_family(a, x):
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
    rng, x, dense = np.random.default_rng(0), normal(N, N), jax.jit(every_family)
    ours = transform(sparse_jit(every_family))
    for share in (0.1, 0.02, 0.5, 1, 0):
        a = make(rng, share)
        assert_close(ours(a, x), dense(a.todense(), x), 1e-4)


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


def test_the_checked_mode_catches_a_stray_access(monkeypatch):
    def unsafe(matrix, values):
        return kernels.Argument(
            kernels.Operand(matrix.shape, values.dtype, kernels.CSR),
            (matrix.positions + 5, matrix.coordinates, values),
        )

    monkeypatch.setattr(kernels.Argument, "sparse", unsafe)
    with pytest.raises(jax.errors.JaxRuntimeError, match="left its buffers"):
        sparse_jit(lambda a: a.sum(1))(asarray(pruned(8, 8))).block_until_ready()
