"""Sparse arguments of an outer `jit`, whose indices are new on every call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from helpers import assert_close, bcoo, bcsr, densify, normal, random_csr, with_data
from sparse_jit import asarray, sparse_jit

pytestmark = pytest.mark.usefixtures("checked")
W = random_csr(700, 500, 45_000)
FORMS = {"bcsr": bcsr, "bcoo": bcoo, "csr": asarray, "static": lambda x: asarray(x, static=True)}


def under_jit(function, *arguments, **options):
    got = jax.jit(sparse_jit(function, **options))(*arguments)
    assert_close(got, jax.jit(function)(*densify(arguments)), 1e-4)


def plan_of(function, *arguments):
    return jax.jit(sparse_jit(function)).lower(*arguments).as_text()


def spoiled(how):
    """As large as `W`, and legal, but not in order."""
    data, columns, positions = W.data, W.indices.copy(), W.indptr.copy()
    if how == "duplicates":
        columns[1::50] = columns[::50][: len(columns[1::50])]
    elif how == "out of range":
        columns[::97], columns[5::97] = 500, -3
    elif how == "positions fall":
        positions[[10, 300]] = positions[[300, 10]]
    elif how == "padding":
        positions = np.minimum(positions, 40_000)
    else:
        order = np.random.default_rng(0).permutation(W.nnz)
        return BCOO((data[order], np.stack(W.tocoo().coords, 1)[order]), shape=W.shape)
    return BCSR(jax.device_put((data, columns, positions)), shape=W.shape)


SPOILED = ["duplicates", "out of range", "positions fall", "padding", "shuffled"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 3, 16, 41, 130])
def test_a_layer(form, rows):
    def f(w, x, bias):
        return jax.nn.relu(x @ w + bias), w.T @ x.T

    under_jit(f, FORMS[form](W), normal(rows, 700), normal(500))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["int8", "float16", "float64", "complex64"])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_other_dtypes(dtype, rows):
    w = with_data(bcsr(W), jnp.sign(W.data).astype(dtype))
    under_jit(jnp.matmul, np.sign(normal(rows, 700)).astype(dtype), w)


def test_a_few_rows_need_no_sort():
    for rows in (1, 8):
        assert "sparse_jit_transpose" not in plan_of(jnp.matmul, normal(rows, 700), bcsr(W))
        assert plan_of(jnp.matmul, normal(rows, 700), bcoo(W)).count("@sparse_jit_") == 1
    assert "counting sort" in sparse_jit(jnp.matmul).explain(normal(300, 700), bcsr(W))


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("rows", [1, 20])
def test_pairs_that_wrap_repeat_or_are_out_of_range(rows):
    w = bcoo(W)
    odd = [[-1, -500], [700, 0], [0, 500], [-701, 3], [2**31 - 1, -(2**31)], [5, 5], [5, 5]]
    w.indices = w.indices.at[jnp.arange(7) * 999].set(jnp.array(odd))
    under_jit(jnp.matmul, normal(rows, 700), w)


@pytest.mark.parametrize("form", [bcsr, bcoo, asarray])
def test_a_diagonal_is_not_merged_and_still_cancels_exactly(form):
    def f(a, x):
        return (a - 2.0**30 * jnp.eye(700)) @ x, x.T @ (jnp.diag(a.max(1)) - a)

    a = random_csr(700, 700, 40_000).tolil()
    a.setdiag(2.0**30)
    under_jit(f, form(a.tocsr()), normal(700, 2))
    assert str(sparse_jit(f).explain(form(a.tocsr()), normal(700, 2))).count("split-diagonal")


def test_unrolled_updates_become_one():
    def f(a, x):
        for n in range(40):
            a = a.at[n % 7, 3 * n % 5].set(x[n])
        halfway = a.sum(0)
        for n in range(20):
            a = a.at[n // 2].add(n * x[:500])
        return halfway, a.at[0, 0].set(0).at[1, 3].set(0), a.at[900, 1].set(7).at[2, 1].set(8)

    under_jit(f, bcsr(W), normal(700))
    assert plan_of(f, asarray(W), normal(700)).count("@sparse_jit_kernel") < 20


@pytest.mark.parametrize("how", SPOILED)
def test_indices_that_are_not_in_order(how):
    def f(a, b, x, rows):
        products = x[0] @ a, x[:8] @ a, x @ a, a[rows] @ x.T[:500], x[:, :6] @ a[rows]
        return products, abs(a).sum(0), a.T, a * b, a + b

    rows = np.array([0, 10, 699, 300, 10, -1])
    under_jit(f, spoiled(how), bcsr(W), normal(100, 700), rows)


@pytest.mark.parametrize("form", [bcsr, bcoo])
def test_indices_that_are_in_order(form):
    other = form(random_csr(700, 500, 45_000, seed=1))
    under_jit(lambda a, b: (abs(a).sum(0), a.T, a * b, a + b), form(W), other)
    assert "is_canonical" in plan_of(abs, form(W))
    assert "is_canonical" not in plan_of(jnp.sum, form(W))


def test_a_tall_matrix_is_summed_in_parts():
    tall = sp.csr_array(np.full((2_000_000, 2), 0.1, np.float32))
    got = jax.jit(sparse_jit(jnp.matmul))(jnp.ones(2_000_000), bcsr(tall))
    np.testing.assert_allclose(got, 200_000, rtol=1e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "direct"])
def test_a_mini_batch(form, wrap):
    def loss(w, x, rows):
        return (jnp.tanh(x[rows] @ w) ** 2).sum()

    gradient = wrap(jax.grad(sparse_jit(loss)))
    x, w = FORMS[form](W), normal(500, 3) / 10
    for rows in (np.arange(90) * 7, np.full(90, 5), np.arange(90) - 40):
        assert_close(gradient(w, x, rows), jax.grad(loss)(w, jnp.asarray(W.toarray()), rows), 1e-4)


def test_a_mini_batch_reads_only_its_rows():
    text = plan_of(lambda x, rows, w: x[rows] @ w, bcsr(W), np.arange(9), normal(500))
    assert "select_rows" in text
    assert "tidy" not in text


def test_rows_that_are_dropped_or_used_in_a_loop():
    def f(a, rows, x):
        batch = jnp.take(a, rows, 0, fill_value=0)
        return jax.lax.fori_loop(0, 3, lambda _, x: batch.T @ (batch @ x) / 99, x)

    under_jit(f, bcsr(W), np.arange(0, 900, 3), normal(500))


def test_single_elements_in_a_loop_are_searched_for():
    def gauss_seidel(a, b):
        diagonal = jnp.diag(a)

        def step(i, x):
            return x.at[i].add((b[i] - a[i] @ x) / (diagonal[i] + a[i, i] + a[i, 3]))

        return jax.lax.fori_loop(0, len(b), step, jnp.zeros_like(b))

    a = asarray(random_csr(600, 600, 5000) + 20 * sp.eye_array(600, dtype="f4"))
    under_jit(gauss_seidel, a, normal(600))
    plan = sparse_jit(gauss_seidel).lower(a, normal(600)).as_text(stage="plan")
    loop = plan.partition("// once for each call")[2]
    assert "name=search" in loop
    assert "name=compress" not in loop


def test_a_function_of_an_awkward_number_of_entries():
    a = asarray(random_csr(2000, 2000, 70_001))
    under_jit(lambda a: (jax.nn.gelu(a), jnp.exp(a).sum(0)), a)


def test_selected_duplicates_need_room_only_in_the_portable_lowering(monkeypatch):
    x = BCOO((jnp.ones(3000), jnp.zeros((3000, 2), "int32")), shape=(9, 4))
    arguments = x, np.zeros(5, "int32"), normal(4)

    def f(x, rows, w):
        return x[rows] @ w

    under_jit(f, *arguments)
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", "1")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"15000 entries.*nse="):
        jax.jit(sparse_jit(f))(*arguments).block_until_ready()
    under_jit(f, *arguments, nse=15_000)
    assert_close(sparse_jit(f)(*arguments), f(*densify(arguments)), 1e-4)


@pytest.mark.parametrize("operation", [jnp.add, jnp.subtract, jnp.multiply])
@pytest.mark.parametrize("form", [bcsr, bcoo, asarray])
def test_a_result_of_two_matrices_takes_its_values_in_the_merge(operation, form):
    a, b = form(random_csr(90, 70, 900)), form(random_csr(70, 90, 2000, seed=1))
    ours = sparse_jit(lambda a, b: operation(a, b.T))
    shapes = jax.eval_shape(lambda: (a, b))
    assert "->entries>" in ours.lower(*shapes).as_text(stage="plan")
    got = jax.jit(ours)(a, b)
    assert_close(got, operation(densify(a), densify(b).T))
    count = abs(operation(abs(densify(a)), 1e3 * abs(densify(b)).T) != 0).sum()
    assert not got.data[count:].any()
