"""Structure that the function makes, vectors at entries, order, scatters and windows.

Each program is compared with the dense one where that can run, and planned where it cannot.
"""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax, nn

from helpers import HUGE, assert_close, bcsr, check, normal, pruned, random_csr
from sparse_jit import asarray, sparse_jit


def mlp(e, x):
    return nn.relu(e @ x[:8] + x[8]) @ x[9:17]


def band(n, width=5):
    return abs(jnp.arange(n)[:, None] - jnp.arange(n)) < width


def messages(o):
    return mlp(o.x[:, None] - o.x[None], o.x)


def blank(o):
    return jnp.zeros((o.n, o.n))


def scores(o):
    return o.x @ o.x.T


def masked(o, low):
    return jnp.where(o.a + jnp.eye(o.n) != 0, 0, low)


def dropped(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), x / 0.9, 0)


def largest(o):
    values, places = lax.top_k(o.x, 2)
    return blank(o).at[jnp.arange(o.n)[:, None], 7 * places].set(values)


def pooled(x, start, combine, stride):
    return lax.reduce_window(x, start, combine, (3, 3), (stride, stride), "SAME")


def same_block(n):
    return jnp.arange(n)[:, None] // 8 == jnp.arange(n) // 8


# `a` and `b` are sparse squares, `s` is `a * v`, `v` is a vector, `i` indices, and `x` features.
MADE = {
    "assembly": lambda o: blank(o).at[o.i, o.i[::-1]].add(o.v) @ o.x,
    "diagonals": lambda o: (jnp.diag(o.v) + jnp.diag(o.v[1:], 1) - jnp.eye(o.n, k=-3)) @ o.x,
    "blocks": lambda o: jnp.block([[jnp.diag(o.v), blank(o)], [blank(o), jnp.eye(o.n)]]).sum(0),
    "band": lambda o: nn.softmax(jnp.where(band(o.n), scores(o), -jnp.inf)) @ o.x,
    "causal window": lambda o: jnp.triu(jnp.tril(scores(o)), -2) @ o.x,
    "block mask": lambda o: nn.softmax(scores(o), where=same_block(o.n)) @ o.x,
    "added band": lambda o: nn.softmax(scores(o) / 3 + (1 - band(o.n)) * -1e9) @ o.x,
    "one hot": lambda o: nn.one_hot(o.i, o.n).T @ o.x,
    "top k mask": lambda o: largest(o) @ o.x,
    "kron": lambda o: jnp.kron(o.x[:8], jnp.eye(o.n // 8)) @ o.x,
}
WITH_SPARSE = {
    "edge network": lambda o: (o.a[:, :, None] * messages(o)).sum(1),
    "edge einsum": lambda o: jnp.einsum("ij,ijf->jf", o.a, nn.glu(messages(o))),
    "edge maximum": lambda o: jnp.where(o.a[:, :, None] != 0, messages(o), -9.0).max(1),
    "edge scores": lambda o: (o.a * (messages(o) @ o.x[3])) @ o.x,
    "gine": lambda o: (o.a[:, :, None] * nn.relu(o.x + o.a[:, :, None] * o.x[0])).sum(1),
    "top k": lambda o: lax.top_k(o.a * abs(o.v), 3),
    "sort": lambda o: (jnp.sort(o.s, 0)[-2:], jnp.argsort(o.a)[:, 2:5]),
    "median": lambda o: jnp.quantile(o.s, jnp.array([0.5, 0.99999]), 1),
    "nanmedian": lambda o: jnp.nanmedian(jnp.where(masked(o, 1) == 0, o.s, jnp.nan), 1),
    "cumsum": lambda o: jnp.cumsum(o.s, 1)[:, -3],
    "histogram": lambda o: jnp.histogram(o.a, 4, weights=o.s)[0],
    "segment max": lambda o: jax.ops.segment_max(o.s, o.i // 2, o.n).max(1).clip(-9),
    "at": lambda o: o.s.at[o.i, o.i].max(o.v).at[3].multiply(2, unique_indices=True) @ o.x,
    "max pool": lambda o: pooled(o.s, -jnp.inf, lax.max, 2).sum(1),
    "sum pool": lambda o: pooled(o.s, 0.0, lax.add, 1) @ o.x,
    "select": lambda o: jnp.select([o.a > 1, o.a < 0], [o.s, -o.a]) @ o.x,
    "piecewise": lambda o: jnp.piecewise(o.s, [o.a > 0], [jnp.sin, jnp.tanh]) @ o.x,
    "choose": lambda o: jnp.choose((o.a > 0).astype(int), [o.s, o.b], mode="clip") @ o.x,
    "interp": lambda o: jnp.interp(o.s, jnp.array([-1.0, 0.25, 1]), o.x[0, :3]) @ o.x,
    "polyval": lambda o: jnp.polyval(o.v[:4], o.s) @ o.x,
    "isin": lambda o: (jnp.isin(o.a, jnp.arange(3)) * jnp.digitize(o.a, o.v[:3].sort())).sum(1),
    "added mask": lambda o: nn.softmax(scores(o) + masked(o, -jnp.inf)) @ o.x,
    "dropout": lambda o: dropped(nn.softmax(scores(o) + masked(o, -1e9))) @ o.x,
    "diag": lambda o: ((jnp.diag(o.v) @ o.a @ jnp.diag(o.v)) ** 2).sum() / o.n,
    "residual": lambda o: jnp.linalg.norm(o.a - o.x[:, :2] @ o.x[:, 2:4].T) / o.n,
    "min plus": lambda o: (jnp.where(o.a != 0, o.a, jnp.inf) + o.v).min(1).clip(max=9),
}  # fmt: skip
PROGRAMS = MADE | WITH_SPARSE


def arguments(n, name):
    a = random_csr(n, n, 4 * n)
    a.data = np.round(4 * a.data) / 2 + 0.0  # with ties, and stored zeros
    indices = np.random.default_rng(0).integers(0, n, n, np.int32)
    return normal(n), normal(n, 8) / 2, indices, *[bcsr(a), bcsr(a.T)] * (name in WITH_SPARSE)


def with_gradient(name):
    def program(v, x, i, a=0, b=0):
        return PROGRAMS[name](SimpleNamespace(n=len(v), v=v, x=x, i=i, a=a, b=b, s=a * v))

    def loss(*operands):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(program(*operands)))

    return lambda *operands: (program(*operands), jax.grad(loss, (0, 1))(*operands))


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_the_dense_program(name):
    *operands, anchor = *arguments(128, name), asarray(np.eye(128))  # so that it is planned
    function = with_gradient(name)
    got = sparse_jit(lambda _, *x: function(*x), max_dense_bytes=128**2 - 1)(anchor, *operands)
    dense = (x.todense() if hasattr(x, "todense") else x for x in operands)
    assert_close(got, jax.jit(function)(*dense), 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_square_is_planned(name):
    report = str(sparse_jit(with_gradient(name)).explain(*arguments(102_400, name)))
    assert not re.search(r"\d [MGT]B\)", report.partition("Made dense")[2])


def test_a_matrix_is_assembled_in_a_loop():
    def solve(v, rows):
        def add(k, matrix):
            return matrix.at[rows, (rows + k) % HUGE].add(v)

        matrix = lax.fori_loop(0, 3, add, jnp.zeros((HUGE, HUGE)))
        return lax.fori_loop(0, 2, lambda _, x: matrix @ x, v)

    v, rows = normal(HUGE), np.arange(HUGE)
    matrix = sum(sp.csr_array((v, (rows, (rows + k) % HUGE))) for k in range(3))
    assert_close(sparse_jit(solve)(v, rows), matrix @ (matrix @ v))


def test_dense_code_stays_with_xla():
    def causal(x):
        return nn.softmax(x @ x.T, where=jnp.tri(len(x), dtype=bool)) @ x

    for function, n in (
        (causal, 1000),
        (lambda x: nn.softmax(x @ x.T) @ x, 4096),
        (lambda x: band(len(x)) @ x, 100),
    ):
        assert "this is jax.jit" in str(sparse_jit(function).explain(normal(n, 8)))
    assert isinstance(sparse_jit(jnp.diag)(normal(3000)), jax.Array)


MASKS = [
    lambda i, j: (i - j < 40) & (j <= i) | (j < 3),
    lambda i, j: abs(i // 3 - j // 2) <= 7,
    lambda i, j: ((i - j) % 4 == 0) & (abs(i - j) < 90),
    lambda i, j: ~((i * 0.1 - j * 0.1) ** 2 < 4),
    lambda i, j: (i * 3_000_000 - j * 3_000_000 < 9) & (i - j > -50),  # it overflows
]


@pytest.mark.parametrize("mask", MASKS)
def test_any_formula_of_positions(mask):
    check(
        lambda x: mask(jnp.arange(2100)[:, None], jnp.arange(2003)) @ x,
        normal(2003),
        tolerance=1e-4,
    )


def test_counts_beyond_int32():
    a = random_csr(HUGE, HUGE, 1000)
    found = sparse_jit(lambda a: jnp.argwhere(a, size=1003, fill_value=-1))(bcsr(a))
    np.testing.assert_array_equal(found, [*np.argwhere(a), *[[-1, -1]] * 3])
    counts = sparse_jit(lambda a: jnp.histogram(a, jnp.array([-9, -1e-9, 1e-9, 9]))[0])(bcsr(a))
    np.testing.assert_allclose(counts, [(a < 0).sum(), HUGE**2, (a > 0).sum()], rtol=1e-6)


def test_ties_and_nans_fall_as_in_the_dense_program():
    dense = np.zeros((300, 300), "f4")
    dense[:4, :6] = [[2, 0, 2, np.nan, -1, -1], [-1] * 6, [np.inf, 1, 0, 1, 0, -np.inf], [0] * 6]
    stored_zeros = sparse_jit(lambda a: a - (a == 1))(asarray(dense))
    check(lambda a: (lax.top_k(a, 8), jnp.argsort(a)[:, :9], jnp.median(a, 1)), stored_zeros)


def test_a_fill_is_checked_when_it_is_known():
    a, groups = bcsr(abs(random_csr(HUGE, HUGE, 1000))), np.arange(HUGE) // 2
    pool = sparse_jit(jax.ops.segment_max, static_argnums=2, output_format="sparse")
    assert pool(a, groups, HUGE // 2).nse <= 1000
    with pytest.raises(jax.errors.JaxRuntimeError, match="not zero where nothing is stored"):
        jax.block_until_ready(pool(a, groups, HUGE // 2 + 1))  # an empty group gives -inf


def test_a_line_of_masked_scores_is_not_dropped_in_silence():
    def attend(a, x):
        return dropped(nn.softmax(jnp.where(a != 0, x @ x.T, -1e9))) @ x

    a = pruned(300, 300, density=0.005)
    check(attend, bcsr(a), normal(300, 4), max_dense_bytes=300**2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="where=mask"):  # too many to compute
        sparse_jit(attend)(bcsr(random_csr(HUGE, HUGE, 1000)), normal(HUGE, 4)).block_until_ready()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_residual_of_a_close_fit(dtype):
    u = np.kron(np.eye(4), np.ones((8, 1)))
    u = np.pad(u * (1 + abs(normal(32, 4))), ((0, 968), (0, 0))).astype(dtype)
    x = sp.csr_array(u @ u.T * (1 + np.finfo(dtype).eps ** 0.5))
    want = ((x.toarray() - u.astype(np.longdouble) @ u.T) ** 2).sum()
    with jax.enable_x64(dtype == "f8"):
        got = sparse_jit(lambda x, u: ((x - u @ u.T) ** 2).sum(), max_dense_bytes=10**5)(x, u)
    np.testing.assert_allclose(float(got), float(want), rtol=1e-2)


def test_kron_and_min_plus_of_two():
    a, b = (abs(random_csr(500, 500, 866, seed)) for seed in range(2))
    assert_close(sparse_jit(jnp.kron)(bcsr(a), bcsr(b)), sp.kron(a, b))

    def min_plus(a, b):
        a, b = (jnp.where(x != 0, x, jnp.inf) for x in (a, b))
        return (a[:, :, None] + b[None]).min(1)

    check(min_plus, bcsr(a[:200, :200]), bcsr(b[:200, :200]), max_dense_bytes=10**6)
