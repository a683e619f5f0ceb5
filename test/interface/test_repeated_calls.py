"""Repeated calls skip the checks in Python. They must not be told from the others."""

import concurrent.futures
import os
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from helpers import (
    assert_close,
    bcoo,
    bcsr,
    counting_compiles,
    in_new_process,
    normal,
    random_csr,
    with_data,
)
from sparse_jit import SparseJitError, asarray, sparse_jit
from sparse_jit.frontend import shortcut

MATRIX = random_csr(60, 50, 4000)
CALLS = 40


@pytest.fixture
def taken(monkeypatch):
    """Tells how many calls have taken the shortcut."""
    results, make = [], shortcut.runtime.shortcut

    def counting(bound):
        def take(args, kwargs, inner=make(bound)):  # noqa: B008
            result = inner(args, kwargs)
            results.append(result is not shortcut.MISS)
            return result

        return take

    monkeypatch.setattr(shortcut.runtime, "shortcut", counting)
    return lambda: sum(results)


def ready(array):
    return jnp.asarray(array).block_until_ready()


def warmed(function, *arguments):
    f = sparse_jit(function)
    for _ in range(3):
        f(*arguments)
    return f


@pytest.mark.parametrize("form", [bcsr, bcoo, asarray, lambda a: asarray(a, static=True)])
@pytest.mark.parametrize(
    "function, shape",
    [(lambda a, x: a @ x, (50,)), (lambda a, x: a @ x, (50, 9)), (lambda a, x: x @ a, (1, 7, 60))],
)
def test_each_result_is_an_array_of_its_own(form, function, shape, taken):
    f, a, xs = sparse_jit(function), form(MATRIX), [normal(*shape, seed=n) for n in range(CALLS)]
    operands = list(map(ready, xs))
    results = [f(a, operands[0])]
    with counting_compiles() as compiles:
        results += [f(a, x) for x in operands[1:]]
    assert not compiles and taken() == CALLS - 2
    assert_close(results, [function(MATRIX.toarray(), x) for x in xs])
    assert {(y.sharding, y.committed, y.aval) for y in results} == {
        (results[0].sharding, False, results[0].aval)
    }


@pytest.mark.parametrize("form", [bcsr, bcoo])
def test_a_matrix_without_entries(form, taken):
    a, b = form(random_csr(6, 50, 0)), form(random_csr(50, 9, 0))
    for right in (b, ready(normal(50, 9))):
        f, before = warmed(jnp.matmul, a, right), taken()
        assert_close(f(a, right), np.zeros((6, 9), np.float32))
        assert taken() == before + 1


@pytest.mark.parametrize("form", [bcsr, asarray])
def test_values_that_change_and_then_stay(form, taken):
    a, x, f = form(MATRIX), ready(normal(50)), sparse_jit(jnp.matmul)
    arrays = [with_data(a, ready(MATRIX.data * n)) for n in range(2 * CALLS)]
    assert_close([f(each, x) for each in arrays], [n * (MATRIX @ x) for n in range(2 * CALLS)])
    assert taken() > CALLS
    with counting_compiles() as compiles:
        assert_close([f(arrays[3], x) for _ in range(600)][::20], [3 * (MATRIX @ x)] * 30)
    assert not compiles
    before = taken()
    assert_close(f(arrays[5], x), 5 * (MATRIX @ x))
    assert taken() == before  # it is back at the plan that converts the values
    arrays[3].data.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        f(arrays[3], x)


def test_one_operand_changes_and_then_the_other():
    a, b, x = bcsr(MATRIX), bcsr(MATRIX.T.tocsr()), ready(normal(50))
    f = sparse_jit(lambda a, b, x: b @ (a @ x))
    want = MATRIX.T @ (MATRIX @ x)
    for n in range(8 * CALLS):
        a = with_data(a, ready(MATRIX.data * n))
        if n > CALLS:
            b, want = with_data(b, -b.data), -want
        assert_close(f(a, b, x), n * want, 1e-4)


def test_new_values_that_need_no_conversion(taken):
    a, u, v = bcsr(MATRIX), ready(normal(60, 8)), ready(normal(50, 8, seed=1))
    arrays = [with_data(a, ready(MATRIX.data * n)) for n in range(5)]
    f = sparse_jit(lambda a, u, v: a * (u @ v.T))
    assert_close([f(each, u, v) for each in arrays], [n * MATRIX * (u @ v.T) for n in range(5)])
    assert taken() == 3


def test_a_sparse_result_has_its_own_indices(taken):
    a, u, v = bcsr(MATRIX), ready(normal(60, 8)), ready(normal(50, 8, seed=1))
    f = warmed(lambda a, u, v: a * (u @ v.T), a, u, v)
    first, second = f(a, u, v), f(a, u, v)
    jax.tree.map(lambda buffer: buffer.delete(), first)
    assert_close([second, f(a, u, v)], [MATRIX.toarray() * (u @ v.T)] * 2)
    assert taken() == 4
    assert jax.tree.structure(second) == jax.tree.structure(sparse_jit(f.__wrapped__)(a, u, v))


def test_a_tiny_list_of_entries_in_order(taken):
    matrix, x = random_csr(8, 9, 20), ready(normal(9))
    a = bcsr(matrix).to_bcoo()
    assert_close(warmed(jnp.matmul, a, x)(a, x), matrix @ x)
    assert taken() == 2


def test_two_shapes_in_turn(taken):
    f, a, xs = sparse_jit(jnp.matmul), bcsr(MATRIX), [ready(normal(50)), ready(normal(50, 3))]
    for x in xs * 10:
        assert_close(f(a, x), MATRIX @ x)
    assert taken() == 16


def test_structures_of_arguments_in_turn(taken):
    f, x = sparse_jit(lambda a, x: a @ jax.tree.leaves(x)[-1]), ready(normal(50))
    a, b, wrong = bcsr(MATRIX), bcoo(MATRIX), ready(normal(50, seed=1))
    calls = [lambda: f(a, x), lambda: f(b, x), lambda: f(a, x=x), lambda: f(a, [x])]
    for call in calls * 8:
        assert_close(call(), MATRIX @ x)
    before = taken()
    for call in calls:
        call()
    assert taken() == before + len(calls)
    for other in ([wrong, x], {"x": x}, (x,), [np.asarray(x)]):
        assert_close(f(a, other), MATRIX @ x)
    for bad, error in ((lambda: f(a), TypeError), (lambda: f(a, []), IndexError)):
        with pytest.raises(error):
            bad()


@pytest.mark.parametrize("static", [False, True])
def test_a_result_on_the_pattern_of_an_argument(static, taken):
    a, u, v = asarray(MATRIX, static=static), ready(normal(60, 8)), ready(normal(50, 8, seed=1))
    assert_close(warmed(lambda u, v, a: a * (u @ v.T), u, v, a)(u, v, a), MATRIX * (u @ v.T))
    assert taken() == 2

    def several(u, a, b):
        return {"b": -b, "sum": a + b, "dense": u, "a": [2 * a, 3 * a]}

    other = random_csr(60, 50, 3000, seed=1)
    b = asarray(other, "coo", static=static)
    got = warmed(several, u, a, b)(u, a, b)
    assert_close(got, several(u, MATRIX.toarray(), other.toarray()))
    assert jax.tree.structure((got["a"][1], got["b"])) == jax.tree.structure((a, b))


def test_a_call_keeps_no_reference():
    a, x = asarray(MATRIX), ready(normal(50))
    f = warmed(lambda a, x: (-a, a @ x), a, x)
    g, objects = warmed(jnp.matmul, a, x), [a, x, *jax.tree.leaves(a)]
    counts = list(map(sys.getrefcount, objects))
    results = [weakref.ref(y) for _ in range(CALLS) for y in (*f(a, x), g(a, x))]
    assert list(map(sys.getrefcount, objects)) == counts
    assert not any(result() is not None for result in results)


def test_a_compiled_function(taken):
    a, x = bcoo(MATRIX), ready(normal(50))
    compiled = sparse_jit(jnp.matmul).lower(a, x).compile()
    for _ in range(5):
        assert_close(compiled(a, x), MATRIX @ x)
    assert taken() == 3
    with pytest.raises(SparseJitError, match="other arguments"):
        compiled(a, jnp.ones((50, 2)))
    with pytest.raises(SparseJitError, match="cannot be transformed"):
        jax.jit(lambda x: compiled(a, x))(x)


def test_denormals_go_as_they_do_under_xla(taken):
    f, a, x = sparse_jit(jnp.matmul), bcsr(MATRIX), ready(np.full(50, 1e-39, np.float32))
    first, _, last = (np.asarray(f(a, x)).tobytes() for _ in range(3))
    assert first == last and taken()
    assert np.float32(1e-39) * np.float32(2) > 0


def test_an_operand_that_came_before_is_deleted_or_its_place_is_taken(taken):
    a, x = bcsr(MATRIX), ready(normal(50))
    f = warmed(jnp.matmul, a, x)
    for n in range(3 * CALLS):  # a new array may get the address of the last
        assert_close(f(a, ready(normal(50, seed=n))), MATRIX @ normal(50, seed=n))
    assert_close(f(a, x), MATRIX @ x)
    assert taken() == 3 * CALLS + 2
    x.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        f(a, x)


def test_an_operand_in_another_layout_or_deleted():
    a, x = bcsr(MATRIX), jax.device_put(normal(50, 9), jax.devices()[0])
    f = warmed(jnp.matmul, a, x)
    by_columns = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    assert_close(f(a, by_columns.block_until_ready()), MATRIX @ x)
    x.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        f(a, x)


@pytest.mark.parametrize("shape", [(50,), (50, 2)])
def test_an_operand_that_failed_passes_its_error_on(shape):
    a, square = bcsr(MATRIX), sparse_jit(lambda a: a @ a, output_format="sparse", nse=600)
    f = warmed(jnp.matmul, a, ready(normal(*shape)))
    overflow = jax.jit(lambda a: jnp.resize(jnp.sin(square(a).data), shape))
    failed = overflow(bcsr(random_csr(900, 900, 30_000)))
    for wait in (failed.block_until_ready, lambda: f(a, failed).block_until_ready()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="capacity of 600"):
            wait()


def test_while_jax_traces_or_evaluates_eagerly():
    f, a, x = sparse_jit(jnp.matmul), bcsr(MATRIX[:41]), ready(normal(50))
    with jax.ensure_compile_time_eval():
        assert_close([f(a, x) for _ in range(CALLS)], [MATRIX[:41] @ x] * CALLS)
    lowered = []
    jax.eval_shape(lambda x: lowered.append(sparse_jit(jnp.matmul).lower(a, x)), x)
    assert "llvm.func @kernel" in lowered[0].as_text(stage="llvm")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["int8", "int64", "float64", "complex64"])
def test_other_dtypes(dtype, taken):
    matrix, x = (3 * MATRIX).astype(dtype), ready((3 * normal(50)).astype(dtype))
    a = bcsr(matrix)
    got = warmed(jnp.matmul, a, x)(a, x)
    assert got.dtype == dtype and taken() == 2
    assert_close(got, matrix @ np.asarray(x))


@pytest.mark.parametrize("setting, bad", [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_an_invalid_value_is_traced_to_its_line_if_that_is_asked_for(setting, bad):
    a, x = bcsr(abs(MATRIX)), ready(np.full(50, bad, np.float32))
    f = warmed(lambda a, x: a @ x, a, x)
    for each in (f, jax.jit(f)):
        with setting(True), pytest.raises(FloatingPointError, match=rf"\({bad}\).*test_repeated"):
            each(a, x)


def test_threads_never_get_the_same_result():
    a, xs = bcsr(MATRIX), [ready(normal(50, seed=n)) for n in range(8)]
    f = warmed(jnp.matmul, a, xs[0])
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: np.stack([f(a, x) for _ in range(2000)]), xs))
    assert_close(results, [np.tile(MATRIX @ x, (2000, 1)) for x in xs])


def test_results_go_where_xla_would_put_them_and_survive_a_purge():
    code = """
    matrix, (first, second) = random_csr(900, 900, 30_000), jax.devices()
    f, a, x = sparse_jit(jnp.matmul), bcsr(matrix), jnp.ones(900)
    def check(x):
        for y in [f(a, x) for _ in range(200)][::20]:
            assert (y.devices(), y.committed) == ((-x).devices(), x.committed)
            assert_close(y, matrix.sum(1))
    for each in (x, jax.device_put(x, second), jax.device_put(x, first), x):
        check(each)
    with jax.default_device(second):
        check(x)
    for array in jax.live_arrays():
        if not any(array is kept for kept in jax.tree.leaves((a, x))):
            array.delete()
    scribbles = [np.full(size, -1, np.int8) for size in (400, 4000, 200_000, 400_000) * 20]
    for _ in range(100):  # its conversions are gone, but not their memory
        try:
            assert_close(f(a, x), matrix.sum(1))
        except RuntimeError as error:
            assert "deleted" in str(error)
    print("ok")
    """
    assert in_new_process(code, os.environ | {"JAX_NUM_CPU_DEVICES": "2"}) == "ok\n"
