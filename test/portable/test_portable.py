"""The lowering to plain XLA, as on a GPU and under `jax.export`."""

import functools
import pickle
import random
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from jax import lax
from jax.experimental.sparse import BCOO

import random_at_size
from helpers import (
    HUGE,
    assert_close,
    bcoo,
    bcsr,
    check,
    in_new_process,
    normal,
    pruned,
    random_csr,
)
from sparse_jit import SparseJitError, asarray, prepare, runtime, sparse_jit
from sparse_jit.backend.targets import cpu_devices
from sparse_jit.planning.costs import thresholds

A, B, X = pruned(60, 60, density=0.2), pruned(60, 60, seed=1, density=0.1), normal(60, 32)

PROGRAMS = {
    "products": lambda a, b, x: (a @ x, x.T @ b, a @ x[:, 0], a * (x @ x.T)),
    "reductions": lambda a, b, x: (a.sum(0), b.max(1), (a > 0).any(0), (1 + b).prod(1)),
    "merges": lambda a, b, x: (a + b.T, a * b, a[np.array([3, 3, -1])] @ x, a[2, 3]),
    "two sparse": lambda a, b, x: (a @ b, a * (a @ b), abs(a @ b).max(0)),
    "terms": lambda a, b, x: (
        (a[:, :, None] * jnp.tanh(x[:, None] - x)).sum(1),
        b * ((x[:, None] - x) ** 2).sum(2),
    ),
    "loops": lambda a, b, x: lax.scan(lambda x, w: (x @ w, 0), x.T, jnp.stack([a, b]))[0],
}


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_PORTABLE", "1")


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_kernel_in_many_chunks(name, portable, monkeypatch):
    monkeypatch.setattr(thresholds, "PORTABLE_CHUNK", 500)
    monkeypatch.setattr(thresholds, "REDUCTION_BLOCK", 7)
    arguments = bcsr(A), bcoo(B), X
    check(PROGRAMS[name], *arguments, tolerance=1e-4)
    ours = sparse_jit(PROGRAMS[name])
    assert "portable lowering" in ours.explain(*arguments)
    assert "sparse_jit_" not in ours.lower(*arguments).as_text()


def test_every_format(portable):
    formats = [asarray(A, name) for name in ("csc", "dcsr", "csf")]
    for w in (*formats, asarray(A, "bsr", block=(4, 4))):
        check(lambda w, x: w @ x, w, X)


def test_prepared_weights(portable):
    if not runtime.is_built() or not cpu_devices():
        pytest.skip("prepare needs the C++ runtime and JAX's CPU backend")
    for w in (prepare(A), prepare(normal(70, 60))):
        check(lambda w, x: w @ x, w, X)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed, portable, x64):
    checker = [random_at_size.check_algebra, random_at_size.check_any_operations][seed % 2]
    checker(random.Random(seed))


def test_memory_follows_the_entries(portable):
    a, x = bcsr(random_csr(10_000, 10_000, 1_000_000)), jnp.ones((10_000, 256))
    both = jax.jit(sparse_jit(lambda a, x: (a @ x, (a * (x @ x.T)).sum())))
    assert both.lower(a, x).compile().memory_analysis().temp_size_in_bytes < 1e6 * 256 * 4 / 8


@pytest.mark.parametrize("convert", [bcsr, bcoo])
def test_a_long_sum_is_accurate(convert, portable):
    column, x = (
        sp.csr_array(np.full((2_000_000, 2), [0.1, 0], "f4")),
        jnp.full((2_000_000, 2), 5e-7),
    )
    means = sparse_jit(lambda a, x: (a.mean(0), x[:, 0] @ a, (a.T @ x)[:, 1]))
    assert_close(means(convert(column), x), (np.array([0.1, 0]),) * 3, 1e-6)


def test_short_rows_in_a_wide_matrix(portable):
    a, x = random_csr(5000, 50_000, 60_000), normal(50_000, 3)
    assert_close(sparse_jit(jnp.matmul)(bcoo(a), x), a @ x)


def test_a_product_that_outgrows_its_room(portable):
    a = random_csr(HUGE, 40, 2000)
    assert_close(sparse_jit(jnp.matmul, output_format="sparse")(bcsr(a), bcsr(a.T)), a @ a.T)
    short = jax.jit(sparse_jit(jnp.matmul, output_format="sparse", nse=9))
    with pytest.raises(Exception, match="more than the capacity of 9"):
        jax.block_until_ready(short(bcsr(A), bcsr(B)))


def test_a_program_for_a_gpu_holds_no_call_of_ours():
    traced = jax.jit(sparse_jit(PROGRAMS["products"])).trace(bcsr(A), bcoo(B), X)
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def matmuls_on_a_gpu(function):
    arguments = bcsr(pruned(400, 400, density=0.7)), normal(400, 128)
    exported = jax.export.export(jax.jit(sparse_jit(function)), platforms=["cuda"])(*arguments)
    return [line for line in exported.mlir_module().splitlines() if "hlo.dot_general" in line]


exact = functools.partial(jnp.matmul, precision="highest")
PRECISE = {
    "a full matrix": lambda a, x: exact(a, x),
    "a regrouped chain": lambda a, x: exact(a + exact(x[:, :2], x[:, :2].T), x),
    "a weight for each edge": lambda a, x: exact(
        jnp.sin(a[:, :, None] * (x[:, None, :8] - x[:, :8])), x[:8, :8]
    ).sum(1),
    "operands that are turned": lambda a, x: (a.sum(), exact(x.T, x.reshape(128, 400).T)),
    "JAX's sparse product": lambda a, x: bcoo(pruned(400, 400, density=0.7)) @ (x + a.sum()),
}


@pytest.mark.parametrize("name", PRECISE)
def test_a_gpu_keeps_the_precision_of_matmuls(name):
    with jax.default_matmul_precision(None):
        matmuls = matmuls_on_a_gpu(PRECISE[name])
    assert matmuls and all("HIGHEST" in line for line in matmuls)


def test_a_gpu_rounds_where_the_program_allows_it():
    with jax.default_matmul_precision(None):
        (default,) = matmuls_on_a_gpu(jnp.matmul)
    with jax.default_matmul_precision("highest"):
        (precise,) = matmuls_on_a_gpu(jnp.matmul)
    assert "HIGHEST" in precise and "HIGHEST" not in default


def test_a_huge_mask_is_added_to_finished_scores(portable):
    """The first rows see nothing, so their weights come from scores that the mask has rounded."""

    def mask(xp):
        offsets = xp.arange(2100)[:, None] - xp.arange(2100)
        return xp.where((offsets >= 6) & (offsets < 9), 0, -1e9)

    q = np.round(10 * normal(2100, 4))
    ours = jax.jit(sparse_jit(lambda q: jax.nn.softmax(q @ q.T + mask(jnp)) @ q))
    scores = q @ q.T + mask(np).astype("f4")
    assert_close(ours(q), scipy.special.softmax(scores, 1) @ q, 1e-3)
    # A CPU never fuses the mask into a matmul, so there we can check only what prevents that.
    text = ours.lower(q).as_text()
    matmuls, barriers = (
        len(re.findall(rf"{name} .*tensor<\d\d+x2100xf32>$", text, re.MULTILINE))
        for name in ("dot_general", "optimization_barrier")
    )
    assert barriers >= matmuls > 0


def test_each_platform_gets_its_own_branch():
    def scaled(a, x):
        ways = {"cpu": lambda: (2 * a, x + 1), "cuda": lambda: (a.T, jnp.tan(x))}
        a, x = lax.platform_dependent(**ways, default=lambda: (3 * a, x))
        return a @ x + jnp.diagonal(a)[:, None]

    function, arguments = jax.jit(sparse_jit(scaled, max_dense_bytes=9000)), (bcsr(B), X)
    for platforms in (["cpu"], ["cuda"], ["cpu", "cuda"]):
        exported = jax.export.export(function, platforms=platforms)(*arguments)
        assert ("tan " in exported.mlir_module()) == ("cuda" in platforms)
    assert_close((function(*arguments), exported.call(*arguments)), (scaled(B, X),) * 2)


def test_without_jaxs_cpu_backend(portable):
    """As under `JAX_PLATFORMS=cuda`. A CPU under another name stands in for the GPU."""
    in_new_process("""
    import pytest
    from jaxlib.xla_client import make_cpu_client
    from sparse_jit import prepare

    jax.extend.backend.register_backend_factory("other", make_cpu_client)
    jax.config.update("jax_platforms", "other")
    w, x = pruned(40, 40), normal(40, 3)
    check(jax.grad(lambda w, x: jnp.sin(w @ x).sum(), 1), asarray(w), x)
    with pytest.raises(SparseJitError, match="JAX_PLATFORMS leaves out. Use asarray"):
        prepare(w)
    short = jax.jit(sparse_jit(jnp.matmul, output_format="sparse", nse=9))
    with pytest.raises(Exception, match="more than the capacity of 9"):
        jax.block_until_ready(short(bcsr(w), bcsr(w)))
    """)


ELSEWHERE = """
import pickle, sys
import jax
blob, arguments = pickle.load(sys.stdin.buffer)
function = jax.export.deserialize(blob).call
results = jax.value_and_grad(function, (0, 1))(*arguments)
assert "sparse_jit" not in sys.modules
pickle.dump(jax.device_get(results), sys.stdout.buffer)
"""


def test_an_export_runs_without_us():
    pytest.importorskip("flatbuffers", reason="JAX needs it to serialise an export")

    def model(w, b, x):
        return jnp.tanh(x.T @ (w + b)).sum() + (w @ b).max()

    w, b = asarray(A, static=True), bcoo(B)
    function = jax.jit(lambda data, x: sparse_jit(model)(w.with_data(data), b, x))
    function(w.data, X)  # its kernels must not get into the export
    blob = jax.export.export(function, platforms=["cpu", "cuda"])(w.data, X).serialize(vjp_order=1)
    given = pickle.dumps((blob, (np.asarray(w.data), X)))
    got = pickle.loads(subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=given))
    value, (of_w, of_x) = jax.value_and_grad(model, (0, 2))(jnp.asarray(A), B, X)
    assert_close(got, (value, (of_w[w.coords], of_x)), 1e-4)


def test_an_export_that_fails_its_check_gives_nan():
    def exported(nse):
        square = sparse_jit(lambda a: a @ a, output_format="sparse", nse=nse)
        return jax.export.export(jax.jit(square))(bcsr(B)).call(bcsr(B))

    count = np.count_nonzero(B @ B)
    assert_close(exported(count), B @ B)
    assert np.isnan(exported(count - 1).data).all()


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_an_export_that_could_not_show_a_failure_is_refused(dtype):
    def exported(function):
        ours = sparse_jit(function, output_format=("sparse", None), nse=9)
        return jax.export.export(jax.jit(ours))(bcsr(B)).call(bcsr(B))

    with pytest.raises(SparseJitError, match=r"test_portable.py:\d+.*results as floats"):
        exported(lambda a: ((a @ a).astype(dtype), a.sum()))
    square, apart = exported(lambda a: (a @ a, a.sum(1).astype(dtype)))
    assert np.isnan(square.data).all()
    np.testing.assert_array_equal(apart, B.sum(1).astype(dtype))


def test_what_cannot_be_exported_says_why():
    w = asarray(A + 9 * np.eye(60), static=True)
    with pytest.raises(SparseJitError, match=r"test_portable.py:\d+: solve is a direct solve"):
        jax.export.export(jax.jit(sparse_jit(lambda x: jnp.linalg.solve(w.todense(), x))))(X)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 60"), "f4")
    for function in (lambda x: sparse_jit(jnp.matmul)(x, w), sparse_jit(lambda x: x @ w)):
        with pytest.raises(SparseJitError, match=r"cannot be symbolic.*once for each shape"):
            jax.export.export(jax.jit(function))(rows)
    assert_close(jax.export.export(jax.jit(sparse_jit(jnp.sin)))(rows).call(A), np.sin(A))


def test_a_carry_that_outgrows_any_static_room(portable):
    tall = BCOO((jnp.ones(1), jnp.zeros((1, 2), int)), shape=(10**5, 10**5))
    grow = sparse_jit(lambda a: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + c[::-1], a))
    with pytest.raises(SparseJitError, match="a carry whose pattern grows needs a static size"):
        jax.jit(grow)(tall)
