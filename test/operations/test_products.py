"""Matrix products, in every format, layout and dtype."""

import dataclasses
import operator
import re
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.experimental.sparse import BCOO, BCSR

from helpers import (
    assert_close,
    bcoo,
    bcsr,
    check,
    counting_compiles,
    densify,
    in_new_process,
    normal,
    pruned,
    random_csr,
    with_data,
)
from sparse_jit import asarray, sparse_jit
from sparse_jit.execution.runner import Runner
from sparse_jit.planning.costs import thresholds
from sparse_jit_passes.support import machine


def test_dot_of_a_vector_with_itself():
    index = jnp.array([0, 2, 4, 20, 500, 999])[:, None]
    x = BCOO((jnp.arange(1.0, 7.0), index), shape=(1000,))
    assert sparse_jit(lambda x: jnp.dot(x, x))(x) == 91.0


@pytest.mark.parametrize("convert", [bcoo, bcsr])
@pytest.mark.parametrize("shape", [(8, 10000), (10000, 8)])
def test_two_sparse_operands_at_every_density(convert, shape):
    matmul = sparse_jit(jnp.matmul)
    for density in np.arange(10) / 10:
        a, b = pruned(*shape, density=density), pruned(*shape[::-1], density=density, seed=1)
        got = matmul(convert(a), convert(b))
        assert isinstance(got, jax.Array)
        assert_close(np.asarray(got)[::50], a[::50] @ b)


@pytest.mark.parametrize("density", [1e-5, 1e-3, 0.1, 1])
def test_flax_dense_with_sparse_parameters_and_input(density):
    kernel, bias = pruned(10000, 8, density=density), pruned(8, density=density)
    parameters = {"params": {"kernel": bcoo(kernel), "bias": bcoo(bias)}}
    got = check(nn.Dense(8).apply, parameters, bcoo(pruned(8, 10000, density=density, seed=1)))
    assert isinstance(got, jax.Array)


def test_flax_attention_with_3d_kernels():
    block, x = nn.MultiHeadDotProductAttention(num_heads=4, qkv_features=32), normal(2, 9, 24)
    parameters = jax.tree.map(
        lambda w: bcoo(pruned(*w.shape) / 4) if w.ndim == 3 else w, block.init(jax.random.key(0), x)
    )
    check(block.apply, parameters, x, max_dense_bytes=0)


@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((5, 7, 3), (3, 7, 4), (((1, 2), (1, 0)), ((), ()))),
        ((2, 5, 7), (7, 2, 17), (((2,), (0,)), ((0,), (1,)))),
        ((3, 4), (4, 3), (((), ()), ((0, 1), (1, 0)))),
        ((3,), (2, 5), (((), ()), ((), ()))),
    ],
)
@pytest.mark.parametrize("sparse", ["left", "right", "both"])
def test_dot_general(left, right, numbers, sparse):
    a, b = pruned(*left), pruned(*right, seed=1)
    a, b = a if sparse == "right" else bcoo(a), b if sparse == "left" else bcoo(b)
    assert isinstance(check(lambda a, b: lax.dot_general(a, b, numbers), a, b), jax.Array)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("columns", [1, 7, 19, 64, 197])
@pytest.mark.parametrize("format", ["csr", "bsr"])
def test_tiles_panels_and_threads(columns, format):
    w = pruned(416, 700, density=0.25) * (np.arange(416) % 50 > 2)[:, None]
    array = asarray(w, format, block=(16, 14) if format == "bsr" else None)
    x, y = normal(700, columns), normal(columns, 416)
    check(lambda w, x, y: (w @ x, y @ w, x.T @ w.T, w * (x @ y).T), array, x, y)


@pytest.mark.usefixtures("checked", "x64")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("density", [0.01, 0.25])
def test_a_last_tile_that_is_narrower_than_the_others(dtype, density):
    # Eleven vectors, the last in part: too many for one tile, and a prime.
    columns = 10 * machine.host().lanes(np.dtype(dtype).itemsize) + 1
    w, x = np.sign(pruned(130, 900, density=density)), np.round(normal(900, columns))
    w, x, bias = w.astype(dtype), x.astype(dtype), np.arange(columns, dtype=dtype)

    def f(w, x, turned):
        return w @ x + bias, turned @ w.T

    got = sparse_jit(f)(asarray(w), x, x.T.copy())
    jax.tree.map(np.testing.assert_array_equal, got, f(w, x, x.T))


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_long_dense_operand_is_turned_a_cache_line_at_a_time(rows, comes_back):
    k = machine.host().level_2 // 16 + 3
    a, x, bias = random_csr(5001, k, 60_000), normal(rows, k), normal(5001)
    layer = sparse_jit(lambda a, x: x @ a.T + bias)
    assert_close((layer if comes_back else jax.jit(layer))(bcsr(a), x), x @ a.T + bias)
    text = layer.lower(bcsr(a), x).as_text(stage="stablehlo")
    widths = re.findall(r"sparse_jit.width = (\d+)", text)
    assert 0 < 4 * max(map(int, widths)) <= machine.CACHE_LINE


@pytest.mark.usefixtures("checked")
def test_many_short_rows_go_through_all_tiles_together():
    matrix, x = random_csr(1101, 900, 4000), normal(900, 300)
    check(jnp.matmul, bcsr(matrix), x)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("columns", [90, 200, 500])
def test_dense_rows_from_afar_in_long_pieces(columns):
    k = 8 * machine.host().level_2 // (4 * columns)
    matrix, x = random_csr(301, k, 3000), normal(k, columns)
    assert_close(sparse_jit(jnp.matmul)(bcsr(matrix), x), matrix @ x)


@pytest.fixture
def usual_caches(monkeypatch):
    usual = dataclasses.replace(machine.host(), level_1=32 << 10, level_2=1 << 20)
    monkeypatch.setattr(machine, "host", lambda: usual)


def is_in_panels(function, matrix, x):
    product = sparse_jit(function)
    assert_close(product(bcsr(matrix), x), function(matrix, x))
    return "panels" in str(product.explain(bcsr(matrix), x))


@pytest.mark.usefixtures("usual_caches")
@pytest.mark.parametrize("turned", [False, True])
def test_a_band_needs_no_panels_where_as_many_scattered_entries_do(turned):
    def function(a, x):
        return (a.T if turned else a) @ x

    band = sp.diags_array(list(normal(65)), offsets=range(-32, 33), shape=(4096, 4096)).tocsr()
    x = normal(4096, 128)
    assert not is_in_panels(function, band, x)
    assert is_in_panels(function, random_csr(4096, 4096, band.nnz), x)


@pytest.mark.usefixtures("usual_caches")
@pytest.mark.parametrize("columns, in_panels", [(8, False), (24, True), (32, True)])
def test_long_rows_get_panels_for_more_than_a_cache_line_of_columns(columns, in_panels):
    matrix, x = random_csr(200, 3000, 60_000), normal(3000, columns)
    assert is_in_panels(operator.matmul, matrix, x) == in_panels


@pytest.mark.usefixtures("usual_caches")
@pytest.mark.parametrize("entries, in_panels", [(8000, False), (200_000, True)])
def test_a_transposed_operand_gets_panels_once_each_has_enough_of_a_row(entries, in_panels):
    matrix, x = random_csr(100, 20_000, entries), normal(32, 20_000)
    assert is_in_panels(lambda a, x: x @ a.T, matrix, x) == in_panels


@pytest.mark.parametrize("subscripts", ["nk,khd->nhd", "nk,hdk->nhd", "nk,dkh->nhd"])
def test_converting_a_layer_gives_xla_no_loops_to_compile(subscripts):
    shape = [{"k": 900, "h": 5, "d": 30}[label] for label in subscripts[3:6]]
    w, x = pruned(*shape, density=0.2), normal(70, 900)
    layer = sparse_jit(lambda x, w: jnp.einsum(subscripts, x, w))
    with mock.patch.object(Runner, "compile", autospec=True) as compile:
        layer.lower(x, array := BCOO.fromdense(w)).compile()
    runner = compile.call_args.args[0]
    conversions = runner.patterns.jitted.lower(*runner.patterns.pick(runner.pool_avals))
    assert "stack_panels" in conversions.as_text()
    assert " fusion(" not in conversions.compile().as_text()
    assert_close(layer(x, array), np.einsum(subscripts, x, w))


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("m, k, kernels", [(4, 20_000, 1), (256, 256, 0)])
def test_a_nearly_full_product_goes_to_xla_unless_it_is_thin(m, k, kernels, both):
    a, b = pruned(m, k, density=0.9), pruned(k, m, density=0.9, seed=1)
    arguments = bcoo(a), bcoo(b) if both else b
    compiled = sparse_jit(jnp.matmul).lower(*arguments).compile()
    assert compiled.as_text().count('"sparse_jit_kernel"') == kernels
    assert_close(compiled(*arguments), a.astype(float) @ b)


def test_a_result_beyond_the_caches():
    a, x = random_csr(22_001, 22_000, 50_000), normal(22_000, 128)
    lowered = sparse_jit(jnp.matmul).lower(array := bcsr(a), x)
    assert "nontemporal" in lowered.as_text(stage="llvm")
    assert_close(lowered.compile()(array, x), a @ x)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("rank", [3, 8, 20, 64, 72, 131])
def test_a_masked_product_of_any_rank(rank):
    mask, u, v = random_csr(300, 2000, 9000), normal(300, rank), normal(2000, rank, seed=1)
    check(lambda m, u, v: m * (u @ v.T), bcsr(mask), u, v)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("form", [bcoo, lambda mask: asarray(mask, nse=mask.nnz + 900)])
def test_a_masked_product_in_panels(form):
    lengths = np.arange(70)[:, None] ** 2 / 70**2
    mask = sp.csr_array(pruned(70, 1500, density=0.3 * lengths))
    arguments = form(mask), normal(70, 136), normal(1500, 136, seed=1)
    check(lambda m, u, v: m * (u @ v.T), *arguments)
    assert "panels, rows" in str(sparse_jit(lambda m, u, v: m * (u @ v.T)).explain(*arguments))


@pytest.mark.usefixtures("checked", "x64")
@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_a_masked_product_on_rows_of_every_length(dtype):
    mask = sp.csr_array(np.tri(13, 400, -1) * np.arange(1, 401) % 5).astype(dtype)
    u, v = (np.sign(normal(n, 64, seed=n)).astype(dtype) for n in mask.shape)
    check(lambda m, u, v: m * (u @ v.T), bcsr(mask), u, v)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x, w: jnp.einsum("hqk,khd->qhd", jnp.stack([w, -w]), (a @ x).reshape(-1, 2, 8)),
        lambda a, x, w: jax.grad(lambda v: jnp.sin(a @ (w[:, :40] @ v)).sum())(x[:40] / 9),
    ],
    ids=["attention", "gradient"],
)
def test_a_dense_product_is_turned_the_way_that_xla_is_fastest(function):
    arguments = bcsr(pruned(500, 500, density=0.02)), normal(500, 16), normal(500, 500, seed=1)
    check(function, *arguments, tolerance=1e-4)
    assert "optimization_barrier" in sparse_jit(function).lower(*arguments).as_text()


@pytest.mark.parametrize("columns", [1, 8, 64])
def test_an_infinity_reaches_only_the_rows_that_store_its_column(columns):
    """In groups. A fuller matrix becomes a bitmap, which multiplies zeros as dense code does."""
    w, x = sp.csr_array(pruned(203, 700, density=0.2)), normal(700, columns)
    x[0] = np.inf
    assert_close(sparse_jit(jnp.matmul)(bcsr(w), x), w @ x)


@pytest.mark.parametrize("shape", [(5003, 4001), (70, 70001)])
def test_matrix_vector_with_uneven_rows(shape):
    a = random_csr(*shape, 40000).tolil()
    a[3, ::2], a[10:40] = 1, 0
    x, y = normal(shape[1]), normal(shape[0])
    function = sparse_jit(lambda a, x, y: (a @ x, y @ a))
    for convert in (bcsr, bcoo):
        for call in (function, jax.jit(function)):
            assert_close(call(convert(a), x, y), (a @ x, y @ a), 1e-4)


@pytest.mark.usefixtures("checked", "x64")
@pytest.mark.parametrize(
    "dtype, shape",
    [("float32", (90,)), ("complex64", (90,)), ("int8", (90, 3)), ("float64", (90, 7))],
)
def test_long_rows_of_every_length_under_jit(dtype, shape):
    a = sp.csr_array(np.tri(90, k=-1) * np.sign(normal(90, 90))).astype(dtype)
    x = np.sign(normal(*shape, seed=1)).astype(dtype)
    assert_close(jax.jit(sparse_jit(jnp.matmul))(bcsr(a), x), a @ x)


def _with_neighbours(kind, height, width):
    """With entries in the corners, where runs reach beyond the vector."""
    rows, columns = np.indices((height, width))
    if kind == "down diagonals":
        stored = np.isin(columns - rows, [1 - height, -40, -3, 0, 1, 9, 17, 77, width - 1])
    else:
        stored = np.isin((columns - 29 * rows) % width, range(11))
    return sp.csr_array(np.where(stored, normal(height, width), 0))


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    "kind, shape, form, dtype",
    [
        ("down diagonals", (1203, 1190), bcsr, "float32"),
        ("down diagonals", (504, 701), lambda a: bcsr(a).to_bcoo(), "float64"),
        ("along rows", (1203, 333), lambda a: asarray(a, "csc", nse=a.nnz + 7), "float32"),
        ("along rows", (301, 1001), lambda a: asarray(a, static=True), "float64"),
    ],
)
def test_matrix_vector_by_runs(kind, shape, form, dtype):
    with jax.enable_x64(dtype == "float64"):
        a = _with_neighbours(kind, *shape).astype(dtype)
        a.data[1::50] = 0
        x, y = (normal(n).astype(dtype) for n in shape[::-1])
        f, array = sparse_jit(lambda a, x, y: (a @ x, y @ a)), form(a)
        assert (kind in f.explain(array, x, y)) == machine.host().masks_loads
        assert_close(f(array, x, y), (a @ x, y @ a))
        x[[0, a.indices[51], -1]] = np.inf  # a stored zero meets one, and no gap does
        assert_close(f(array, x, y)[0], a @ x)
        assert np.isnan(a @ x).any()


def test_runs_serve_a_loop_and_a_closure_but_not_values_that_change():
    a, x = _with_neighbours("down diagonals", 600, 600) / 3, normal(600)
    array = bcsr(a)

    def power(a, x):
        positive = abs(a)
        return lax.fori_loop(0, 3, lambda _, x: positive @ x, x)

    assert ("runs of" in sparse_jit(power).explain(array, x)) == machine.host().masks_loads
    check(power, array, x)
    assert_close(jax.jit(lambda x: sparse_jit(jnp.matmul)(array, x))(x), a @ x)
    with_values = jax.jit(lambda data: sparse_jit(jnp.matmul)(with_data(array, data), x))
    text = with_values.lower(array.data).as_text()
    assert "find_runs" not in text and "sparse_jit_take" not in text  # no value is moved
    assert_close(with_values(2 * array.data), 2 * a @ x)
    assert "runs of" not in sparse_jit(lambda a, x: jnp.sin(a * x) @ x).explain(array, x)


def test_runs_make_no_difference_to_a_plan_that_has_no_use_for_them():
    def with_runs(length):
        columns = np.arange(12) // length * 20 + np.arange(12) % length
        return sp.csr_array((normal(3600), np.tile(columns, 300), np.arange(301) * 12), (300, 300))

    f, x = sparse_jit(jnp.matmul), jnp.asarray(normal(300, 8))
    counts = []
    for matrix in map(with_runs, (3, 4, 6)):
        a = bcsr(matrix)
        with counting_compiles() as compiles:
            assert_close([f(a, x) for _ in range(4)], [matrix @ x] * 4)
        counts.append(len(compiles))
    assert counts[0] and not counts[-1]


@pytest.mark.usefixtures("checked", "x64")
@pytest.mark.parametrize("form, dtype", [(bcsr, "float32"), (bcoo, "complex128"), (bcsr, "int32")])
def test_matrix_vector_in_bands(form, dtype):
    height, width = 90_001, 200_003
    rows, rng = np.repeat(np.arange(height - 9000), 4), np.random.default_rng(0)
    columns = (2 * rows + rng.integers(-40_000, 40_000, rows.size)) % width
    a = sp.coo_array((normal(rows.size), (rows, columns)), (height, width)).tolil()
    a[7, ::3], a[-1, [0, 65_535, 65_536, -1]] = 1, 2
    a, x = (3 * a.tocsr()).astype(dtype), (3 * normal(width)).astype(dtype)
    f, array = sparse_jit(jnp.matmul), form(a)
    with mock.patch.object(thresholds, "LEAST_IN_BAND", 0):  # which depends on the number of cores
        assert "bands of 16-bit columns" in f.explain(array, x)
        assert_close(f(array, x), a @ x)
    if dtype == "float32":
        x[[0, 65_536, -1]] = np.inf
        assert_close(f(array, x), a @ x)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("form", [bcsr, bcoo])
def test_rows_that_share_columns_are_taken_together(form):
    height, rng = 24_000, np.random.default_rng(0)
    cliques = sp.kron(sp.eye_array(height // 6), np.ones((6, 6)), "csr").astype(np.float32)
    a = cliques[rng.permutation(height)][:-5] + random_csr(height - 5, height, 3000)
    a.data[:], x, b = normal(a.nnz), normal(height, 256), normal(height - 5, 1)
    f, array = sparse_jit(lambda a, x, b: a @ x - b), form(a)
    assert "rows ordered by the columns that they share" in f.explain(array, x, b)
    assert_close(f(array, x, b), a @ x - b)
    assert_close(f(with_data(array, -array.data), x, b), -a @ x - b)


@pytest.mark.usefixtures("checked")
def test_dense_rows_from_beyond_the_caches_are_fetched_ahead():
    a, u, v = random_csr(300, 40_000, 2000), normal(300, 64), normal(40_000, 64, seed=1)
    for function in (lambda a, u, v: a @ v, lambda a, u, v: a * (u @ v.T)):
        lowered = sparse_jit(function).lower(array := bcsr(a), u, v)
        assert "prefetch" in lowered.as_text(stage="llvm")
        assert_close(lowered.compile()(array, u, v), function(a.toarray(), u, v))


def test_matrix_vector_beyond_the_caches():
    a, x = random_csr(100_000, 70_000, 2_200_000), normal(70_000)
    lowered = sparse_jit(jnp.matmul).lower(array := bcsr(a), x)
    assert "prefetch" in lowered.as_text(stage="llvm")
    assert_close(lowered.compile()(array, x), a @ x)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float64", "complex64"]
)
def test_dtypes(dtype):
    a, x = (jnp.asarray(abs(4 * v).round()).astype(dtype) for v in (pruned(9, 11), normal(11, 5)))
    sparse = BCOO.fromdense(a, index_dtype=np.int64)
    check(lambda a, x: (a @ x, a.T @ a, a @ x[:, 0]), sparse, x, tolerance=1e-12)


def test_narrow_floats_accumulate_in_float32():
    ones = BCSR.fromdense(jnp.ones((2, 4096), jnp.bfloat16))
    assert_close(sparse_jit(jnp.matmul)(ones, jnp.ones(4096, jnp.bfloat16)), np.full(2, 4096.0))


def test_operations_around_a_product():
    a, x = bcoo(pruned(13, 7)), normal(13)
    check(lambda a, x: jnp.tanh(2 * jnp.sin(a).T @ x).sum() + abs(a).sum(), a, x, max_dense_bytes=0)


def test_a_fill_that_is_not_zero():
    a = pruned(6, 5)
    a[2] = 1
    functions = [jnp.exp, lambda a: a - a.mean(0), lambda a: jnp.where(a != 0, a, -9e15)[2:3]]
    check(lambda a, x: [f(a) @ x for f in functions], bcsr(a), normal(5, 3), max_dense_bytes=0)


@pytest.mark.parametrize("sparse", ["image", "filter"])
@pytest.mark.parametrize(
    "options",
    [
        {"window_strides": (2, 1), "padding": "SAME"},
        {
            "window_strides": (1, 1),
            "padding": [(1, 0), (-1, 2)],
            "lhs_dilation": (2, 1),
            "rhs_dilation": (1, 2),
        },
        {"window_strides": (1, 1), "padding": "VALID", "feature_group_count": 2},
        {"window_strides": (1, 1), "padding": "VALID", "batch_group_count": 2},
    ],
)
def test_convolution(sparse, options):
    image, filter = pruned(2, 7, 8, 4), pruned(3, 2, 4 // options.get("feature_group_count", 1), 6)
    arguments = (bcoo(image), filter) if sparse == "image" else (image, bcoo(filter))

    def convolve(image, filter):
        return lax.conv_general_dilated(
            image, filter, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
        )

    check(convolve, *arguments, max_dense_bytes=0)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    "layout, image, filter, options",
    [
        ("NHWC HWIO", (2, 14, 14, 6), (3, 3, 6, 5), {"padding": "SAME"}),  # lines of 512
        ("NCHW OIHW", (3, 6, 13, 19), (4, 3, 2, 3), {"feature_group_count": 2}),
        ("NCHW OIHW", (1, 3, 21, 9), (1, 3, 1, 2), {"rhs_dilation": (1, 3)}),
        ("NWC WIO", (2, 70, 5), (4, 5, 7), {"padding": [(3, -2)], "lhs_dilation": (2,)}),
        ("NDHWC DHWIO", (1, 6, 7, 8, 3), (2, 3, 2, 3, 4), {"padding": "SAME"}),
    ],
)
def test_a_filter_slides_over_the_image_in_place(layout, image, filter, options):
    def convolve(image, filter):
        own, strides = layout.split(), (1,) * (image.ndim - 2)
        settings = {"padding": "VALID", "dimension_numbers": (*own, own[0])} | options
        return lax.conv_general_dilated(image, filter, strides, **settings)

    arguments = normal(*image), bcoo(pruned(*filter, density=0.5))
    check(convolve, *arguments)
    assert "overlapping" in sparse_jit(convolve).lower(*arguments).as_text(stage="stablehlo")


@pytest.mark.parametrize("stride", [1, 2])
def test_a_filter_of_one_tap_with_the_channels_last(stride):
    def convolve(image, filter):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(image, filter, (stride, 1), "SAME", None, None, numbers)

    check(convolve, normal(2, 5, 7, 20), bcoo(pruned(1, 1, 20, 9)))


def test_scipy_arguments_in_a_pytree():
    a = random_csr(6, 5, 12)
    arguments = {"csr": a, "csc": a.tocsc(), "coo": a.tocoo(), "lil": a.tolil()}
    got = sparse_jit(lambda arrays, x: {k: m @ x for k, m in arrays.items()})(arguments, normal(5))
    assert_close(got, dict.fromkeys(arguments, densify(a) @ normal(5)))


def test_a_million_rows_in_under_a_gigabyte():
    peak = in_new_process("""
        a, x = random_csr(10**6, 10**6, 5 * 10**6), normal(10**6)
        np.testing.assert_allclose(sparse_jit(jnp.matmul)(bcsr(a), x), a @ x, atol=1e-4)
        print(megabytes("VmHWM"))
    """)
    assert float(peak) < 1000
