"""Each primitive that has a rule, with no dense array allowed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax import lax
from jax.experimental import sparse
from jax.experimental.sparse import BCOO, transform

from helpers import assert_close, bcoo, bcsr, check, densify, normal, pruned
from sparse_jit import sparse_jit

A, B = np.tanh(pruned(6, 6)), pruned(6, 6, seed=1)
UNARY = "abs asin asinh atan atanh bessel_i1e expm1 log1p neg sign sin sinh square tan tanh"
LATER = "asinpi atanpi exp2m1 log2p1 sinpi tanpi"


def with_a_custom_rule(a, b):
    jax.config.update("jax_custom_jvp3", True)
    try:
        square = jax.custom_jvp(jnp.square)
        square.defjvps(lambda tangent, _, x: 2 * x * tangent)
        return square(a)
    finally:
        jax.config.update("jax_custom_jvp3", False)


# What `jax.experimental.sparse.sparsify` has a rule for, as programs that bind each.
KNOWN_TO_JAX = {name: lambda a, b, name=name: getattr(lax, name)(a) for name in UNARY.split()} | {
    "add": lambda a, b: a + b,
    "broadcast_in_dim": lambda a, b: jnp.broadcast_to(a, (2, 6, 6)),
    "concatenate": lambda a, b: jnp.concatenate([a, b]),
    "cond": lambda a, b: lax.cond(a.sum() > 0, lambda: a, lambda: b),
    "conj": lambda a, b: lax.conj(1j * a),
    "conv_general_dilated": lambda a, b: lax.conv(a[None], jnp.ones((1, 6, 2)), (1,), "VALID"),
    "convert_element_type": lambda a, b: (9 * a).astype(np.int8),
    "copy": lambda a, b: jnp.copy(a),
    "custom_jvp_call": lambda a, b: jax.nn.relu(a),
    "div": lambda a, b: a / 3,
    "dot_general": lambda a, b: a @ b,
    "dynamic_slice": lambda a, b: lax.dynamic_slice(a, (b.argmax() % 3, 1), (3, 3)),
    "gather": lambda a, b: a[jnp.array([4, 0, 4])],
    "imag": lambda a, b: lax.imag(1j * a),
    "integer_pow": lambda a, b: a**3,
    "jit": lambda a, b: jax.jit(jnp.negative)(a),
    "mul": lambda a, b: a * b,
    "real": lambda a, b: lax.real(a + 1j * b),
    "reduce_sum": lambda a, b: a.sum(0),
    "reshape": lambda a, b: a.reshape(4, 9),
    "rev": lambda a, b: a[::-1],
    "scan": lambda a, b: lax.scan(lambda c, _: (c + b, None), a, length=2)[0],
    "slice": lambda a, b: lax.slice(a, (1, 0), (5, 6), (1, 2)),
    "sqrt": lambda a, b: lax.sqrt(abs(a)),
    "squeeze": lambda a, b: lax.squeeze(a[:1], [0]),
    "stack": lambda a, b: jnp.stack([a, b], 1),
    "stage": lambda a, b: lax.stage(a),
    "sub": lambda a, b: a - b,
    "todense": lambda a, b: sparse.todense(a),
    "transpose": lambda a, b: a.T,
    "while": lambda a, b: lax.while_loop(lambda c: abs(c).sum() > 1, lambda c: c / 2, a),
}

if hasattr(lax, "sinpi"):  # those of later versions
    KNOWN_TO_JAX |= {name: lambda a, b, name=name: getattr(lax, name)(a) for name in LATER.split()}
    KNOWN_TO_JAX["complex"] = lax.complex
    KNOWN_TO_JAX["call_hi_primitive"] = with_a_custom_rule
    KNOWN_TO_JAX["eval_jaxpr"] = lambda a, b: jax.jit(jnp.negative).trace(a)(a)


def test_every_primitive_that_jax_knows_is_listed():
    names = {p.name for p in (*transform.sparse_rules_bcoo, *transform.sparse_rules_bcsr)}
    assert names <= set(KNOWN_TO_JAX)


@pytest.mark.parametrize("convert", [bcoo, bcsr])
def test_what_jax_knows_runs_without_densifying(convert):
    def every(a, b):
        return {name: function(a, b) for name, function in KNOWN_TO_JAX.items()}

    ours = sparse_jit(every, output_format="sparse", max_dense_bytes=0)
    assert_close(ours(convert(A), convert(B)), jax.jit(every)(A, B))
    assert "Made dense: none" in ours.explain(convert(A), convert(B))


def test_duplicates_are_merged_before_anything_nonlinear():
    a = BCOO(
        (jnp.array([2.0, -3, 0.75, 0.75]), jnp.array([[0, 1], [0, 1], [2, 0], [2, 0]])),
        shape=(3, 2),
    )
    check(lambda a: (abs(a), a * a, a.astype(int), a.max(1), a > 1, jnp.count_nonzero(a)), a)


def test_unstored_zeros_count_in_reductions():
    a = BCOO(
        (jnp.array([-1.0, 0, -2, -4, -3]), jnp.array([[0, 0], [0, 2], [1, 0], [1, 1], [1, 2]])),
        shape=(3, 3),
    )

    def reductions(a):
        each = (jnp.argmax, jnp.argmin, jnp.max, jnp.prod, jnp.all, jnp.any, jnp.mean, jnp.var)
        return [f(a, axis) for f in each for axis in (1, None)]

    check(reductions, a, max_dense_bytes=0)


def test_complex_reductions():
    check(lambda a: (a.sum(0), (a + 1).prod(1), a.mean(1)), bcsr(A + 1j * B))


def test_a_sum_with_a_dense_array_inside_a_branch_or_a_loop():
    def f(a, d):
        chosen = lax.cond(d[0, 0] > 0, lambda: a, lambda: jnp.roll(a, 1, 0) + d)
        return chosen, lax.fori_loop(0, 2, lambda _, c: c * jnp.cos(a[::-1] + d), d)

    check(f, bcoo(A), -abs(normal(6, 6)))


def test_sums_over_the_factors_of_what_may_not_be_built():
    def f(a, u):
        modular = a - jnp.outer(u[:, 0], u[:, 1]) / 3
        return (
            modular @ u,
            modular.sum(0),
            jax.grad(lambda s: (jax.nn.softmax(s * a) @ u).var())(1.0),
        )

    check(f, bcsr(pruned(40, 40)), normal(40, 2), max_dense_bytes=1000)


def test_an_infinite_fill_spares_the_rows_that_store_an_entry_there():
    def f(a, v):
        logarithms = jnp.log(abs(a) + v)
        return logarithms @ jnp.ones(6), logarithms.sum(1)

    sums = check(f, bcsr(A), np.float32([1, 0, 2, 3, 1, 1]), max_dense_bytes=0)[1]
    assert 0 < np.isinf(sums).sum() < 6


def test_small_integers_widen_in_a_sum():
    check(lambda a: (a.sum(0), a + a), bcsr(np.full((3, 2), 200, np.uint8)))


def test_a_transpose_made_outside_is_not_sorted():
    a = BCOO.fromdense(A)
    check(lambda a, t: (a * t, a + t, t.argmax(1)), a, a.T)


def test_nothing_stored():
    check(lambda a: (a.sum(0), a.max(), a @ a.T, a + a, a[1]), bcsr(np.zeros((3, 4), np.float32)))


def test_batch_and_dense_axes_with_padding():
    a = BCOO.fromdense(pruned(3, 5, 4), n_batch=1, n_dense=1, nse=7)
    check(
        lambda a, d: (a * d, a.reshape(3, 1, 20), jnp.einsum("bij,bij->b", a, d)),
        a,
        normal(3, 5, 4),
    )


def test_a_shape_whose_size_overflows_64_bits():
    at = jnp.array([[5, 999_999, 0, 7, 3], [1, 2, 3, 4, 5]])
    a = BCOO((jnp.array([2.0, 3.0]), at), shape=(10**6,) * 5)
    f = sparse_jit(lambda a, at: (a[tuple(at)], (a * a).sum()))
    assert [f(a, place) for place in (at[0], at[0] + 1)] == [(2, 13), (0, 13)]


def test_iteration_and_splitting():
    check(lambda a: ([row * n for n, row in enumerate(a[:2])], jnp.split(a, [2], 1)), bcsr(A))


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_solvers(solver):
    matrix = sp.diags_array([-1, 4, -1], offsets=[-1, 0, 1], shape=(40, 40), dtype=np.float32)
    solve = getattr(jax.scipy.sparse.linalg, solver)
    got = sparse_jit(lambda a, b: solve(a, b, tol=1e-7)[0])(bcsr(matrix), normal(40))
    assert_close(got, np.linalg.solve(densify(matrix), normal(40)))


DRAWS = {
    "dropout": lambda a, key: jnp.where(jax.random.bernoulli(key, 0.7, a.shape), a / 0.7, 0),
    "narrow": lambda a, key: a.T * jax.random.uniform(key, a.T.shape, jnp.bfloat16),
    "a key for each": lambda a, key: jax.vmap(lambda k: a * jax.random.normal(k, a.shape))(
        jax.random.split(key, 2)
    ),
}


@pytest.mark.parametrize("name, is_wide", [*((name, False) for name in DRAWS), ("dropout", True)])
def test_random_numbers_are_the_dense_programs_and_drawn_at_the_entries_alone(name, is_wide):
    with jax.enable_x64(is_wide):
        a, key = bcoo(pruned(301, 401, density=0.01)), jax.random.key(3)
        compiled = sparse_jit(DRAWS[name]).lower(a, key).compile()
        assert_close(compiled(a, key), jax.jit(DRAWS[name])(a.todense(), key))
    assert not re.search("301,401|401,301", compiled.as_text())


@pytest.mark.parametrize("impl, is_partitionable", [("rbg", True), ("threefry2x32", False)])
def test_other_generators_give_their_own_numbers(impl, is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        a, key = bcoo(pruned(301, 401, density=0.01)), jax.random.key(3, impl=impl)
        check(lambda a, key: a * jax.random.uniform(key, a.shape), a, key)
