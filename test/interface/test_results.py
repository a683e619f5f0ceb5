"""The contract's rules for the format, the pattern and the capacity of a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR

from helpers import HUGE, assert_close, bcoo, bcsr, check, is_sparse, normal, pruned, random_csr
from sparse_jit import SparseArray, SparseJitError, asarray, sparse_jit

A, B, D = pruned(6, 6), pruned(6, 6, seed=1), normal(6, 6)


def with_indices(array, indices):
    buffers = (array.data, indices, *jax.tree.leaves(array)[2:])
    return type(array)(buffers, shape=array.shape)


def test_which_results_are_sparse():
    def sparse(a, b, d):
        moved = a.T, a.reshape(4, 9), a[1:], a[::-1], jnp.pad(a, 1), jnp.tril(a), a.at[0].set(0)
        return abs(a), a * d, a / d, a + b, jnp.where(a > 0, d, 0), jnp.vstack([a, b]), *moved

    def dense(a, b, d):
        return a.sum(0), a @ b, a @ d, jnp.exp(a), a + d, a[0, 0], jnp.pad(a, 1, constant_values=1)

    assert all(map(is_sparse, check(sparse, bcoo(A), bcsr(B), D)))
    assert not any(map(is_sparse, check(dense, bcoo(A), bcsr(B), D)))


def test_the_class_of_a_sparse_result():
    double, add = sparse_jit(lambda a: 2 * a), sparse_jit(jnp.add)
    assert isinstance(double(asarray(A, "csc")), SparseArray)
    assert isinstance(add(bcsr(A), asarray(B)), BCSR)
    assert isinstance(add(bcsr(A), bcoo(B)), BCOO)
    assert isinstance(sparse_jit(lambda a: a[0])(bcsr(A)), BCOO)


def test_formats_and_capacities_result_by_result():
    def f(a, d):
        return {"one": abs(a), "more": (a @ a, jnp.maximum(d, 0), a.sum())}

    formats, nse = {"one": "dense", "more": "sparse"}, {"one": None, "more": (40, 30, None)}
    got = check(f, bcoo(A), D, output_format=formats, nse=nse)
    assert not is_sparse(got["one"]) and not is_sparse(got["more"][2])
    assert [x.nse for x in got["more"][:2]] == [40, 30]


def test_a_direct_result_has_exactly_its_entries():
    got = sparse_jit(lambda a, b: (a + b, a * b, a - a, a.at[0].set(0)))(bcoo(A), bcsr(B))
    counts = [np.count_nonzero(x) for x in (abs(A) + abs(B), A * B, A, A)]
    assert [x.nse for x in got[:3]] == counts[:3]  # what cancels stays stored
    assert got[3].nse <= counts[3]
    assert all(x.indices_sorted and x.unique_indices for x in got)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.int64])
def test_a_merge_keeps_every_bit_of_its_values_and_fills(dtype):
    def f(a, b):
        return jnp.maximum(a - 1, b - 2) + 1

    odd = [np.inf, np.nan, np.pi] if np.dtype(dtype).kind == "f" else [np.iinfo(dtype).max, -7, 3]
    a, b = ((9 * x).astype(dtype) for x in (A, B))
    a[0, :3] = b[-1, -3:] = odd
    with jax.enable_x64(True):
        got = sparse_jit(f)(*(BCSR.fromdense(x) for x in (a, b)))
        np.testing.assert_array_equal(got.todense(), f(a, b), strict=True)


@pytest.mark.parametrize("spare", [0, 5])
@pytest.mark.parametrize("f", [lambda a, b: a + b, lambda a, b: a * b], ids=["sum", "product"])
def test_the_padding_of_a_large_result_is_zero(f, spare):
    a = random_csr(1001, 900, 30_001)
    b = a[:, :450].tocsr()
    b.resize(a.shape)
    b += random_csr(1001, 900, 9_000, seed=1)
    want, capacity = f(a, b), a.nnz + b.nnz + spare
    got = jax.jit(sparse_jit(f, nse=capacity if spare else None))(bcsr(a), bcsr(b))
    assert got.nse > want.nnz
    np.testing.assert_array_equal(got.indptr, want.indptr)
    for own, expected in ((got.indices, want.indices), (got.data, want.data)):
        np.testing.assert_array_equal(own, np.pad(expected, (0, got.nse - want.nnz)))


@pytest.mark.parametrize("container", [BCOO, BCSR])
def test_new_patterns_of_one_size_that_are_full_then_padded_then_out_of_order(container):
    def f(a):
        return 2 * a, a.T, a * a[::-1]

    ours, size = sparse_jit(f), np.count_nonzero(A)
    fewer = A * (np.arange(6) > 0)
    arrays = [container.fromdense(x, nse=size) for x in (A, A.T, A[::-1], fewer, A.T, fewer.T)]
    arrays.append(with_indices(arrays[0], arrays[0].indices[::-1]))
    for array in arrays:
        got, dense = ours(array), np.asarray(array.todense())
        assert_close(got, f(dense))
        assert [x.nse for x in got] == [np.count_nonzero(x) for x in f(dense)]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_too_small_a_capacity_names_the_count(transform):
    f, count = sparse_jit(jnp.add, nse=3), np.count_nonzero(abs(A) + abs(B))
    with pytest.raises(
        (SparseJitError, jax.errors.JaxRuntimeError), match=f"{count} entries.*nse="
    ):
        jax.block_until_ready(transform(f)(bcoo(A), bcoo(B)))
    assert_close(sparse_jit(jnp.add, nse=count)(bcoo(A), bcoo(B)), A + B)


def test_a_capacity_holds_for_the_result_and_not_for_the_steps_to_it():
    rows, columns = np.arange(5), np.array([1, 3])
    nse = np.count_nonzero(A[np.ix_(rows, columns)])
    check(lambda a, r, c: a[jnp.ix_(r, c)], bcsr(A), rows, columns, nse=nse)


def test_without_a_modest_bound_a_static_result_asks_for_nse():
    a = bcsr(random_csr(HUGE, HUGE, HUGE))
    with pytest.raises(SparseJitError, match="Pass nse="):
        jax.jit(sparse_jit(jnp.matmul, output_format="sparse"))(a, a)


def test_a_count_past_int32_is_refused():
    line = bcoo(np.ones(50_000, np.float32))
    with pytest.raises(SparseJitError, match="the most is 2,147,483,646"):
        sparse_jit(jnp.outer, output_format="sparse")(line, line)


def test_what_has_no_sparse_form_runs_dense():
    check(lambda a: (jnp.linalg.inv(a + 9 * jnp.eye(6)), jnp.fft.fft(a), jnp.sort(a)), bcsr(A))
