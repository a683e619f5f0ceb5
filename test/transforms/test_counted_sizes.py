"""Intermediates that get their size as the program runs, under an outer `jit` and in loops."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.experimental.sparse import BCOO

from helpers import (
    HUGE,
    assert_close,
    bcoo,
    bcsr,
    check,
    densify,
    in_new_process,
    normal,
    random_csr,
    with_data,
)
from sparse_jit import asarray, runtime, sparse_jit
from sparse_jit.planning.costs import thresholds

N = 1500
A, X, COLUMNS = random_csr(N, N, 6000), normal(N), np.arange(N - 1, 0, -3, "i4")
SMALL = {"max_dense_bytes": 1 << 20}  # so that no square is built


def square(a):
    return jnp.tanh(a @ a)


PROGRAMS = {
    "by rows": lambda a, x: abs(a @ a).max(1),
    "by columns": lambda a, x: square(a).sum(0),
    "total": lambda a, x: square(a).sum(),
    "product": lambda a, x: square(a) @ jnp.outer(x, x[:20]),
    "union": lambda a, x: abs(square(a) + square(a).T - a).sum(1),
    "intersection": lambda a, x: (square(a) * square(a.T)).sum(1),
    "chain": lambda a, x: square(square(a) * x).sum(1),
    "mask": lambda a, x: ((a @ a != 0) * jnp.sin(x[:, None] - x)).sum(1),
    "masked product": lambda a, x: (square(a) * (jnp.outer(x, x[:9]) @ jnp.outer(x[:9], x))).sum(0),
    "columns": lambda a, x: jnp.exp(a[:, COLUMNS]).sum(1),
    "rows": lambda a, x: jnp.sin(square(a)[COLUMNS]) @ x,
    "slices": lambda a, x: jnp.concatenate([square(a)[3:700], a[::2]]).max(0),
    "broadcast": lambda a, x: jnp.sin(square(a)[None] * x[:3, None, None]).sum((0, 2)),
    "lanes": lambda a, x: (square(a)[:, :, None] * jnp.cos(x[:, None] + x[:8])).max(1),
    "fill": lambda a, x: (square(a) - x) @ x,
    "order": lambda a, x: (lax.top_k(square(a), 3), square(a).argmax(1), jnp.median(a @ a, 1)),
    "prefix": lambda a, x: jnp.cumsum(square(a), 1)[:, 700],
    "segments": lambda a, x: jax.ops.segment_max(square(a), np.arange(N) // 2, N).sum(1),
    "scan": lambda a, x: lax.scan(lambda v, _: (square(a * v) @ x, v), x, length=3),
    "while": lambda a, x: lax.while_loop(
        lambda v: square(a * v).max() > 0.5, lambda v: v / 2 + square(a * v).max(1) / 9, x
    ),
    "cond": lambda a, x: lax.cond(x[0] > 0, lambda: square(a) @ x, lambda: square(a.T).max(1)),
    "a branch's result": lambda a, x: abs(lax.cond(x[0] > 0, square, lambda a: a.T, a)).max(1),
    "a carry": lambda a, x: lax.fori_loop(0, 2, lambda _, a: square(a) + a, a).sum(1),
    "a carry in a while": lambda a, x: lax.while_loop(
        lambda s: ((s[1] != 0).sum() < 50_000) & (s[0] < 4),
        lambda s: (s[0] + 1, jnp.tanh(s[1] @ a)),
        (0, a),
    )[1].max(0),
    "slices in a loop": lambda a, x: lax.map(
        lambda n: jnp.exp(lax.dynamic_slice_in_dim(square(a), n, 100)).sum(), jnp.arange(4) * 77
    ),
    "windows": lambda a, x: lax.reduce_window(square(a), 0.0, lax.add, (2, 2), (2, 2), "SAME").max(
        1
    ),
    "vmap": lambda a, x: jax.vmap(lambda s: square(s * a).max(1))(x[:3]),
}


@pytest.fixture(autouse=True)
def nothing_stays_held():
    runtime.forget_conversions()
    yield
    runtime.forget_conversions()
    assert runtime.held_bytes()[0] == 0


def is_counted(function, *arguments):
    """Memory for a counted array is asked for with the line that it comes from."""
    return 'where = "/' in function.lower(*arguments).as_text()


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_counted_and_right(name):
    ours, a = jax.jit(sparse_jit(PROGRAMS[name], **SMALL)), asarray(A)
    assert is_counted(ours, a, X)
    assert "require" not in ours.lower(a, X).as_text()
    other = asarray(
        sp.csr_array((A.data, np.sort(A.indices * 7 % N), A.indptr), A.shape), nse=a.nse
    )
    dense = jax.jit(PROGRAMS[name])
    for each in (a, a, other, with_data(a, -a.data)):
        assert_close(ours(each, X), dense(each.todense(), X), 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64", "complex64"])
def test_other_dtypes_with_duplicates(dtype):
    def f(a):
        picked = a[:, COLUMNS]
        return (picked + picked[::-1]).max(1) if dtype != "complex64" else abs(picked).max(1)

    a = bcoo(sp.coo_array((np.sign(A.data), (A.tocoo().row // 2, A.indices // 2)), A.shape))
    a = with_data(a, a.data.astype(dtype))
    assert_close(jax.jit(sparse_jit(f, **SMALL))(a), f(densify(a)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, x: (square(a * x) ** 2).sum(),
        lambda a, x: square(a * x).sum(),
        lambda a, x: jnp.sin(square(a * x) @ X).sum(),
        lambda a, x: jax.nn.softplus(a.T @ (a * x) @ a).sum(),
    ],
    ids=["zero in the gaps", "constant there", "thin there", "of three"],
)
def test_its_gradient(loss):
    a = asarray(A)
    ours = jax.jit(jax.grad(sparse_jit(loss, **SMALL), 1))
    assert is_counted(ours, a, X)
    assert_close(ours(a, X), jax.grad(loss, 1)(A.toarray(), X), 1e-4)


def test_no_entries_at_all():
    a = asarray(sp.csr_array((N, N), dtype="f4"), nse=6000)
    for name in ("union", "order", "product"):
        got = jax.jit(sparse_jit(PROGRAMS[name], **SMALL))(a, X)
        assert_close(got, PROGRAMS[name](jnp.zeros((N, N)), X))


def star(points):
    """Its product with its transpose is full among them."""
    coords = np.arange(points), np.zeros(points, int)
    return sp.csr_array((np.ones(points, "f4"), coords), shape=(HUGE, HUGE))


def test_there_is_no_hidden_capacity():
    points = 2500
    assert points**2 > thresholds.STATIC_CAPACITY
    got = jax.jit(sparse_jit(lambda a: jnp.tanh(a @ a.T).sum(1)))(bcsr(star(points)))
    assert_close(got, np.where(np.arange(HUGE) < points, points * np.tanh(1), 0))


def test_memory_follows_the_count():
    def cubed(a):
        return square(square(a)).sum(1)

    matrix = random_csr(HUGE, HUGE, 300_000)
    compiled = jax.jit(sparse_jit(cubed)).lower(a := asarray(matrix)).compile()
    runtime.held_bytes()
    got = compiled(a)
    for _ in range(2):
        matrix = (matrix @ matrix).tanh()
    assert_close(got, matrix.sum(1), 1e-4)
    assert runtime.held_bytes()[1] + compiled.memory_analysis().temp_size_in_bytes < 60 * matrix.nnz


def test_a_count_that_does_not_fit_is_an_error_and_the_process_goes_on():
    code = """
    from test_counted_sizes import star
    from sparse_jit import runtime
    f = jax.jit(sparse_jit(lambda a: jnp.tanh(a @ a.T).sum()))
    small, large = (asarray(star(points), nse=20_000) for points in (10, 20_000))
    f(small).block_until_ready()
    resource.setrlimit(resource.RLIMIT_AS, (int((megabytes("VmSize") + 1000) * 2**20), -1))
    try:
        f(large).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print(error)
    runtime.forget_conversions()
    print(runtime.held_bytes()[0], round(float(f(small))))
    """
    message, after = in_new_process(code).splitlines()
    assert "400000000 entries, more than fit in the memory" in message
    assert "<string>:" in message
    assert after == "0 76"


def test_a_failed_check_releases_what_was_held():
    def f(a):
        return square(a).sum(1), square(square(a))

    with pytest.raises(jax.errors.JaxRuntimeError, match="capacity of 9"):
        jax.block_until_ready(
            jax.jit(sparse_jit(f, output_format=("dense", "sparse"), nse=9))(bcsr(A))
        )


def test_two_calls_in_one_program_and_many_threads():
    inner, a = sparse_jit(PROGRAMS["chain"], **SMALL), asarray(A)
    outer = jax.jit(lambda a, x: inner(a, x) - 2 * inner(a, -x) + inner(a, x))
    dense = jax.jit(PROGRAMS["chain"])
    want = 2 * dense(A.toarray(), X) - 2 * dense(A.toarray(), -X)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: np.asarray(outer(a, X)), range(24)):
            assert_close(got, want, 1e-4, scale=10)


def test_what_needs_a_static_size_gets_one():
    """Along so long an axis, the entries must be numbered, and a kernel's shape is that number."""
    side, small = 10**9, A.tocoo()
    a = BCOO((small.data, np.stack(small.coords, 1) * 999), shape=(side, side))
    ours = jax.jit(sparse_jit(lambda a: abs(square(a) @ a).max()))
    assert not is_counted(ours, a)
    assert_close(ours(a), abs(square(A.toarray()) @ A.toarray()).max(), 1e-4)


@pytest.mark.parametrize("derivative", ["jacfwd", "jacrev", "hessian"])
def test_derivatives_of_gathered_elements(derivative):
    """Their sums merge the same few patterns again and again."""
    corners = np.arange(30_000)[:, None] + np.arange(3)

    def element(points):
        edges = points[1:] - points[0]
        return jnp.cross(*edges) / (1 + jnp.linalg.norm(edges @ edges.T))

    def assembled(x):
        return jax.vmap(element)(x.reshape(-1, 3)[corners]).ravel()

    x = normal(3 * (corners.max() + 1))
    if derivative == "hessian":
        whole = jax.hessian(lambda x: assembled(x).sum())
        blocks = jax.vmap(jax.hessian(lambda p: element(p).sum()))(x.reshape(-1, 3)[corners])
        rows = (3 * corners[:, :, None] + np.arange(3)).reshape(-1, 9, 1)
    else:
        whole = getattr(jax, derivative)(assembled)
        blocks = jax.vmap(jax.jacfwd(element))(x.reshape(-1, 3)[corners])
        rows = np.arange(corners.size).reshape(-1, 3, 1)
    columns = (3 * corners[:, :, None] + np.arange(3)).reshape(-1, 1, 9)
    coords = tuple(each.ravel() for each in np.broadcast_arrays(rows, columns))
    want = abs(sp.csr_array((np.ravel(blocks), coords))).sum(0)
    assert_close(jax.jit(sparse_jit(lambda x: abs(whole(x)).sum(0)))(x), want, 1e-4)


def test_finding_a_nan_releases_what_was_held():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(sparse_jit(lambda a: jnp.log(square(a) - 3).sum(1), **SMALL))(asarray(A))


BY_ROWS = {
    "top_k": lambda a, x: lax.top_k(a.T @ a, 4),
    "cosines": lambda a, x: lax.top_k(
        jnp.where(jnp.eye(N, dtype=bool), 0, a @ a.T / (2 + x * x)[:, None] / (2 + x * x)), 3
    ),
    "of columns": lambda a, x: lax.top_k((a @ a).T + a, 2),
    "reductions": lambda a, x: (square(a).sum(0), (a @ a * x).max(1), (a @ a).argmin(1)),
    "gradient": jax.grad(lambda a, x: (lax.top_k((a * x).T @ a, 2)[0] ** 2).sum(), 1),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_large_product_is_taken_in_blocks_of_rows(name, monkeypatch):
    monkeypatch.setattr(thresholds, "ROW_BLOCK", 3500)  # which does not divide the rows
    monkeypatch.setattr(thresholds, "LEAST_RANKED_IN_BLOCKS", 10_000)
    monkeypatch.setattr(thresholds, "LEAST_REDUCED_IN_BLOCKS", 10_000)
    check(BY_ROWS[name], asarray(A), X, **SMALL)
    assert "scan" in sparse_jit(BY_ROWS[name], **SMALL).lower(asarray(A), X).as_text(stage="plan")


def test_the_best_of_each_row_never_store_the_product():
    grown = in_new_process("""
        R = asarray(random_csr(20_000, 100_000, 1_200_000))  # the product has 72 million entries
        best = jax.jit(sparse_jit(lambda R: jax.lax.top_k(R.T @ R, 5)[0])).lower(R).compile()
        before = megabytes("VmRSS")
        assert best(R).min() >= 0
        print(megabytes("VmHWM") - before)
    """)
    assert float(grown) < 250  # its entries alone would take 576 MB


def on_two_devices(f, way):
    mesh = jax.make_mesh((2, 1), ("d", "e"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    whole = {"mesh": mesh, "in_specs": jax.P(), "out_specs": jax.P()}
    ours, a = sparse_jit(f, **SMALL), asarray(A)
    if way == "a mesh is set":
        with jax.set_mesh(mesh):
            return ours(A, X)
    if way == "replicated":
        return ours(*jax.device_put((a, X), jax.NamedSharding(mesh, jax.P())))
    if way == "a shard_map beside it":
        beside = jax.shard_map(lambda x: x + 0, **whole)
        return sparse_jit(lambda a, x: f(a, beside(x)), **SMALL)(a, X)
    if way == "in a shard_map":
        return jax.jit(jax.shard_map(ours, **whole))(a, X)
    if way == "in a shard_map over another axis":
        return jax.jit(jax.shard_map(ours, axis_names={"e"}, **whole))(a, X)
    return jax.pmap(ours, in_axes=(None, 0))(a, np.stack([X, X]))[1]


@pytest.mark.parametrize(
    "way",
    [
        "a mesh is set",
        "replicated",
        "a shard_map beside it",
        "in a shard_map",
        "in a shard_map over another axis",
        "pmap",
    ],
)
def test_on_several_devices(way):
    def f(a, x):
        return abs((a * x) @ a).max(1) + (a * (x > 0))[jnp.argsort(x)].max(1)

    assert_close(on_two_devices(f, way), f(A.toarray(), X), 1e-4)
