"""Inputs and comparisons that the tests share."""

import contextlib
import importlib
import pathlib
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from sparse_jit import SparseArray, sparse_jit

HUGE = 200_000  # a float32 square of this side takes 160 GB


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def pruned(*shape, density=0.3, seed=0, dtype=np.float32):
    keep = np.random.default_rng(seed + 1000).random(shape) < density
    return normal(*shape, seed=seed, dtype=dtype) * keep


def random_csr(rows, columns, entries, seed=0):
    rng = np.random.default_rng(seed)
    coords = rng.integers(0, rows, entries), rng.integers(0, columns, entries)
    return sp.coo_array((normal(entries, seed=seed), coords), shape=(rows, columns)).tocsr()


def bcsr(matrix):
    matrix = sp.csr_array(matrix)
    index = (jnp.asarray(x, np.int32) for x in (matrix.indices, matrix.indptr))
    return BCSR((jnp.asarray(matrix.data), *index), shape=matrix.shape)


def bcoo(array):
    """Of any rank, in a shuffled order."""
    array = sp.coo_array(array)
    order = np.random.default_rng(0).permutation(array.nnz)
    index = jnp.asarray(np.stack(array.coords, -1)[order], np.int32)
    return BCOO((jnp.asarray(array.data[order]), index), shape=array.shape)


def with_data(array, data):
    return jax.tree.unflatten(jax.tree.structure(array), [data, *jax.tree.leaves(array)[1:]])


def is_sparse(x):
    return isinstance(x, (BCOO, BCSR, SparseArray))


def densify(tree):
    def one(x):
        x = x.to_bcoo() if isinstance(x, SparseArray) else x
        if is_sparse(x) and x.dtype == bool:  # JAX's todense cannot add these up
            return with_data(x, x.data.astype(int)).todense() != 0
        return x.todense() if is_sparse(x) else x.toarray() if sp.issparse(x) else x

    return jax.tree.map(one, tree, is_leaf=is_sparse)


def to_scipy(matrix):
    flat = matrix if isinstance(matrix, BCOO) else matrix.to_bcoo()
    index = np.asarray(flat.indices)
    keep = (index < flat.shape).all(1)
    return sp.csr_array((np.asarray(flat.data)[keep], tuple(index[keep].T)), shape=flat.shape)


def assert_close(got, want, tolerance=1e-5, scale=None):
    """Relative to each array's largest element. Where terms cancel, give their `scale`."""

    def widened(numbers):
        return numbers.astype(complex if numbers.dtype.kind == "c" else float)

    def size_of(numbers):
        return scale or float(np.abs(widened(numbers[np.isfinite(numbers)])).max(initial=0))

    def one(got, want):
        if sp.issparse(want):
            assert got.shape == want.shape
            got, want = to_scipy(got), sp.csr_array(want, copy=True)
            size = size_of(want.data)
            for each in (got, want):  # so that equal infinities cancel
                far = 7 * size or 1
                each.data = np.nan_to_num(each.data, nan=2 * far, posinf=far, neginf=-far)
            assert abs((got - want).data).max(initial=0) <= tolerance * size
            return
        got, want = np.asarray(densify(got)), np.asarray(want)
        assert got.shape == want.shape
        np.testing.assert_allclose(
            widened(got), widened(want), tolerance, tolerance * size_of(want)
        )

    jax.tree.map(one, got, want, is_leaf=is_sparse)


def check(function, *arguments, tolerance=1e-5, scale=None, **options):
    """Against the dense program, called directly and under `jit`. Returns the direct result."""
    want, ours = jax.jit(function)(*densify(arguments)), sparse_jit(function, **options)
    for got in (jax.jit(ours)(*arguments), ours(*arguments)):
        assert_close(got, want, tolerance, scale)
        assert [x.dtype for x in jax.tree.leaves(got, is_sparse)] == [
            x.dtype for x in jax.tree.leaves(want)
        ]
    return got


def nnx_or_skip():
    """It reads private names of JAX, so it may lag behind a new release."""
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        pytest.skip(f"flax.nnx itself does not import with jax {jax.__version__}: {error}")


@contextlib.contextmanager
def counting_compiles():
    """Yields a list that gets an item each time that XLA compiles."""
    events = []

    def listen(name, duration, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


PRELUDE = f"""
import os, resource, sys
sys.path[:0] = {[str(x) for x in pathlib.Path(__file__).parents[1].iterdir() if x.is_dir()]!r}
import jax, jax.numpy as jnp, numpy as np
from helpers import *
from sparse_jit import SparseJitError, asarray, sparse_jit

def megabytes(field):
    return int(next(x for x in open("/proc/self/status") if x.startswith(field)).split()[1]) / 1024
"""


def in_new_process(code, env=None, timeout=240):
    """What the code prints."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
