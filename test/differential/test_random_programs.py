"""Random programs against the dense program. SPARSE_JIT_PROGRAMS=5000 is the long mode."""

import contextlib
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from jax.experimental.sparse import BCOO, BCSR

from helpers import assert_close, bcoo, bcsr, densify, is_sparse, random_csr, with_data
from random_programs import DifferentiableProgram, Program, assert_same, dense_of
from random_terms import TermProgram
from sparse_jit import SparseArray, asarray, sparse_jit
from sparse_jit.errors import TooDenseError
from sparse_jit.planning.costs import thresholds

COUNT = int(os.environ.get("SPARSE_JIT_PROGRAMS", "24"))
SHARDS = 2
pytestmark = [
    pytest.mark.usefixtures("x64", "checked"),
    pytest.mark.parametrize("shard", range(SHARDS)),
]


@pytest.fixture(autouse=True)
def small_matrices_take_the_fast_paths_too(shard, monkeypatch):
    if shard:
        for name in ("LEAST_CHECKED", "LEAST_PART", "LEAST_SHARED_LOOP", "LEAST_REMEMBERED"):
            monkeypatch.setattr(thresholds, name, 1)
        for name, value in (
            ("ENTRIES_PER_PARTIAL_SUM", 0),
            ("SEARCHED_RATIO", 0),
            ("EVEN_LENGTH", 3),
            ("LEAST_COUNTED", 0),
            ("CHUNK", 8),
            ("LEAST_CHUNK_ROWS", 3),
        ):
            monkeypatch.setattr(thresholds, name, value)


def for_random_choices(check, count, shard):
    @hypothesis.seed(int(os.environ.get("SPARSE_JIT_SEED", "0")) * SHARDS + shard)
    @hypothesis.settings(
        max_examples=max(count // SHARDS, 1), deadline=None, database=None,
        phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(strategies.randoms(use_true_random=True))
    def run(choose):
        check(choose)
        if choose.random() < 0.01:
            jax.clear_caches()  # a process may map only so many compiled programs

    run()


def assert_canonical(array):
    flat = array.to_bcoo() if isinstance(array, BCSR) else array
    if isinstance(flat, BCOO):
        assert array.indices_sorted and array.unique_indices
        stored = [tuple(at) for at in np.asarray(flat.indices).tolist() if at[0] < flat.shape[0]]
        assert stored == sorted(set(stored))


def check_program(choose, **options):
    program = Program(choose)
    format = choose.choice([None, None, "dense", "sparse"])
    function = sparse_jit(program, output_format=format, **options)
    how = choose.choice(["direct", "repeated", "jit", "closed over"])
    for _ in range(2 * (how == "repeated")):
        function(*program.arguments)
    if how == "closed over":
        got = jax.jit(lambda: function(*program.arguments))()
    else:
        got = (jax.jit(function) if how == "jit" else function)(*program.arguments)
    assert_same(got, jax.jit(program)(*map(dense_of, program.arguments)), program)
    assert_canonical(got)


def by_jax(array):
    array = array.to_bcoo() if isinstance(array, SparseArray) else array
    if isinstance(array, BCOO) and array.n_sparse == array.ndim > 0 and array.size:
        # The gradient of JAX's todense fails under vmap, if the indices alone are batched.
        places = jnp.zeros(array.shape, array.dtype).at[tuple(array.indices.T)]
        return places.add(array.data, mode="drop")
    return array.todense() if is_sparse(array) else array


def total(f):
    return lambda x: (jnp.sin(jnp.arange(f(x).size).reshape(f(x).shape)) * f(x)).sum()


TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x * x + 1,))[1],
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum(0),
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x]))[1],
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() > 0, f, lambda y: -f(y), x),
}


def nested(function, names):
    for name in names:
        function = TRANSFORMS[name](function)
    return function


def check_transforms(choose):
    program = DifferentiableProgram(choose)
    inside = choose.choices(list(TRANSFORMS), k=choose.randint(0, 1))
    outside = choose.choices([*TRANSFORMS, "grad", "grad"], k=choose.randint(1, 2))
    first, *rest = program.arguments
    # JAX's own todense, which is the oracle here, cannot index an axis of length zero.
    hypothesis.assume(all(0 not in array.shape for array in program.arguments))

    def inner(a, *others):
        return nested(lambda x: program(x, *others).real.astype("float32"), inside)(a)

    dense_rest = [jnp.asarray(dense_of(array)) for array in rest]
    ours = sparse_jit(inner, output_format=choose.choice([None, "dense"]))
    got = nested(lambda data: by_jax(ours(with_data(first, data), *rest)), outside)
    want = nested(lambda data: inner(by_jax(with_data(first, data)), *dense_rest), outside)
    expected = jax.jit(want)(first.data)
    hypothesis.assume(np.isfinite(expected).all())  # 0 * inf may be 0
    hypothesis.note(f"{inside} inside, and {outside} outside")
    assert_same((jax.jit(got) if choose.random() < 0.7 else got)(first.data), expected, program)


def check_layouts(choose):
    """Products large enough for groups, panels, blocks, tiles and threads."""
    block = choose.choice(
        [None, None, None, (2, 3), (16, 16), (13, 4), (32, 8), (1, 4), (8, 1), (13, 1)]
    )
    rows, inner = (
        size * max(choose.randint(1, choose.choice([40, 1500, 1500])) // size, 1)
        for size in block or (1, 1)
    )
    columns = choose.choice([1, 2, choose.randint(3, 40), choose.randint(41, 300)])
    dtype = choose.choice(["float32", "float32", "float64", "int32", "int8", "complex64"])
    rng = np.random.default_rng(choose.randrange(2**32))
    density = choose.choice([0.01, 0.1, 0.5]) * rng.random((rows, 1)) ** choose.choice([0, 1, 8])
    w = (rng.integers(-3, 4, (rows, inner)) * (rng.random((rows, inner)) < density)).astype(dtype)
    x, y = (rng.integers(-3, 4, (n, columns)).astype(dtype) for n in (inner, rows))
    function = choose.choice(
        [
            lambda w, x, y: w @ x,
            lambda w, x, y: y @ w,
            lambda w, x, y: (w @ x).T,
            lambda w, x, y: w.T @ y.T,
            lambda w, x, y: w * (x @ y).T,
        ]
    )
    array = asarray(w, "bsr", block=block) if block else choose.choice([bcoo, bcsr, asarray])(w)
    ours = sparse_jit(function, output_format="dense")
    call, others = jax.jit(ours) if choose.random() < 0.3 else ours, jax.device_put((x, y.T))
    want = jax.jit(function)(w, *others)
    for _ in range(3):  # the last takes the shortcut
        np.testing.assert_array_equal(call(array, *others), want)  # small integers: exact


def check_stream(choose):
    """One function, on matrices of all sizes, orders and amounts of padding, some of them again."""
    function = choose.choice(
        [
            lambda a: a @ jnp.ones(90),
            lambda a: abs(a).max(1),
            lambda a: 2 * a,
            lambda a: a + a.T,
            lambda a: a[::2] @ a,
            lambda a: a * (a @ a),
        ]
    )
    ours, seen = sparse_jit(function, output_format=choose.choice([None, "sparse"])), []
    convert = choose.choice([bcoo, bcsr, lambda matrix: matrix, lambda matrix: matrix.tocoo()])
    padded = choose.choice([lambda a, _: a, lambda a, nse: asarray(a, "dcsr", nse=nse)])
    for seed in range(6):
        matrix = random_csr(90, 90, choose.choice([0, 3, 500, 501, 4096, 9000]), seed)
        seen.append(padded(convert(matrix), matrix.nnz + seed % 2) if seed % 3 else convert(matrix))
        for array in (seen[-1], choose.choice(seen), seen[0]):
            got = ours(array)
            assert_close(dense_of(got), jax.jit(function)(densify(array)), 1e-4)
            assert_canonical(got)


def check_terms(choose):
    program = TermProgram(choose)
    sparse, dense = program.arguments[:2], program.arguments[2:]
    how = choose.choice(["direct", "jit", "loop", "grad inside", "grad outside"])

    def gradient(function):
        def loss(*arguments):
            result = function(*arguments)
            return (result * (jnp.arange(result.size).reshape(result.shape) % 3 - 1)).sum()

        return lambda *arguments: jnp.concat(
            [x.ravel() for x in jax.grad(loss, (2, 3, 4))(*arguments)]
        )

    def looped(a, b, x, *others):
        return jax.lax.map(lambda each: program(a, b, each, *others), jnp.stack([x, -x]))

    inner = {"loop": looped, "grad inside": gradient(program)}.get(how, program)
    outer = {"jit": jax.jit, "grad outside": gradient}.get(how, lambda function: function)
    limit = choose.choice([{}, {"max_dense_bytes": 4 * max(x.nbytes for x in dense)}])
    with contextlib.suppress(*[TooDenseError] * bool(limit)):
        got = outer(sparse_jit(inner, output_format="dense", **limit))(*sparse, *dense)
        assert_same(got, jax.jit(outer(inner))(*map(dense_of, sparse), *dense), program)


def test_terms(shard, monkeypatch):
    monkeypatch.setattr(thresholds, "LEAST_FUSED", 1)
    for_random_choices(check_terms, COUNT // 2, shard)


def test_streams(shard):
    for_random_choices(check_stream, COUNT // 40, shard)


def test_layouts(shard):
    for_random_choices(check_layouts, COUNT // 4, shard)


def test_programs(shard):
    for_random_choices(check_program, COUNT, shard)


def test_programs_that_may_build_no_dense_array(shard):
    def check(choose):
        with contextlib.suppress(TooDenseError):  # it must be right, or else refused
            check_program(choose, max_dense_bytes=0)

    for_random_choices(check, COUNT // 4, shard)


def test_nested_transforms(shard):
    for_random_choices(check_transforms, COUNT // 3, shard)
