"""The dense products that are ours and not XLA's."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_close, bcsr, check, in_new_process, normal, pruned
from sparse_jit import sparse_jit
from sparse_jit_passes.support.machine import supported_isas

SOME_SPARSE = bcsr(np.eye(2, dtype=np.float32))


@pytest.fixture
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda _=None: 1)


def kernels_in(function, *arguments):
    return sparse_jit(function).explain(*arguments).count("in strips")


def einsum_case(spec, dtype=np.float32, **sizes):
    """Its operands are small integers, so that any order of summing is exact."""
    rng, subscripts = np.random.default_rng(0), spec.partition("->")[0].split(",")
    x, y = (rng.integers(-3, 4, [sizes[n] for n in each]).astype(dtype) for each in subscripts)
    return lambda _, x, y: jnp.einsum(spec, x, y), SOME_SPARSE, x, y


def check_exactly(spec, **sizes):
    function, *arguments = einsum_case(spec, **sizes)
    assert kernels_in(function, *arguments) == 1
    want = np.einsum(spec, *arguments[1:], optimize=True)
    np.testing.assert_array_equal(sparse_jit(function)(*arguments), want)


@pytest.mark.usefixtures("one_device", "checked")
@pytest.mark.parametrize("left, right", list(itertools.product(["mk", "km"], ["kn", "nk"])))
@pytest.mark.parametrize("m, k, n", [(1001, 37, 83), (21, 5003, 23)], ids=["tall", "long sum"])
def test_matrices_that_lie_either_way(left, right, m, k, n):
    check_exactly(f"{left},{right}->mn", m=m, k=k, n=n)


@pytest.mark.usefixtures("one_device", "checked")
@pytest.mark.parametrize(
    "spec, sizes",
    [
        ("amhk,anhk->ahmn", {"a": 1, "h": 12, "m": 71, "n": 71, "k": 40}),
        ("ahmk,aknh->amhn", {"a": 1, "h": 12, "m": 71, "n": 40, "k": 71}),
        ("ahmk,akhn->amhn", {"a": 1, "h": 12, "m": 71, "n": 40, "k": 71}),
        ("amhk,anhk->ahmn", {"a": 3, "h": 4, "m": 71, "n": 71, "k": 40}),
        ("hmk,hkn->hmn", {"h": 1700, "m": 5, "n": 7, "k": 37}),
        ("amjk,kjn->amn", {"a": 7, "m": 301, "n": 33, "j": 5, "k": 7}),
        ("mk,kn->mn", {"m": 6203, "n": 90, "k": 4}),
    ],
    ids=["scores", "heads last", "heads", "two batch axes", "one strip", "merged axes", "bands"],
)
def test_batches_and_further_axes(spec, sizes):
    check_exactly(spec, **sizes)


@pytest.mark.usefixtures("one_device")
def test_a_transposed_operand_is_read_where_it_lies():
    def f(_, x, y):
        return x.transpose(0, 2, 1, 3) @ y.transpose(0, 2, 3, 1)

    arguments = SOME_SPARSE, normal(1, 70, 12, 40), normal(1, 90, 12, 40, seed=1)
    check(f, *arguments)
    assert "stablehlo.transpose" not in sparse_jit(f).lower(*arguments).as_text()


@pytest.mark.usefixtures("one_device")
def test_an_infinity_in_the_terms_that_two_parts_share_counts_once():
    x, y = np.ones((5003, 21), np.float32), np.ones((5003, 23), np.float32)
    x[4490:4510:2, 0], y[:, 1] = np.inf, 0
    with np.errstate(invalid="ignore"):
        want = x.T @ y
    np.testing.assert_array_equal(sparse_jit(lambda _, x, y: x.T @ y)(SOME_SPARSE, x, y), want)


@pytest.mark.usefixtures("one_device", "checked")
def test_a_graph_layer_with_its_epilogue_and_its_gradient():
    def loss(weights, a, x):
        return jnp.sin(a @ jax.nn.relu(x @ weights[0] + weights[1])).sum()

    weights = normal(50, 43, seed=1) / 7, normal(43, seed=2)
    arguments = weights, bcsr(pruned(1201, 1201, density=0.005)), normal(1201, 50)
    check(jax.value_and_grad(loss), *arguments, tolerance=1e-4)
    assert kernels_in(jax.grad(loss), *arguments) == 2
    assert "dot_general, then add, max" in sparse_jit(loss).explain(*arguments)


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(
    "spec, sizes",
    [
        ("mk,kn->mn", {"m": 100, "k": 100, "n": 100}),
        ("mk,kn->mn", {"m": 500, "k": 500, "n": 500}),
        ("mk,kn->mn", {"m": 100_000, "k": 30, "n": 1}),
        ("km,kn->mn", {"m": 200, "k": 2000, "n": 200}),
        ("mk,kn->mn", {"m": 1001, "k": 37, "n": 83, "dtype": np.int32}),
    ],
    ids=["small", "square", "a vector", "a large gradient", "integers"],
)
def test_other_products_stay_with_xla(spec, sizes):
    assert kernels_in(*einsum_case(spec, **sizes)) == 0


def test_all_stay_with_xla_where_it_could_divide_them_among_devices():
    assert kernels_in(*einsum_case("mk,kn->mn", m=1001, k=37, n=83)) == 0


@pytest.mark.usefixtures("one_device")
def test_inside_a_shard_map():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    function, a, x, y = einsum_case("mk,kn->mn", m=1001, k=37, n=83)
    specs = {
        "mesh": mesh,
        "in_specs": (jax.P(), jax.P("rows"), jax.P()),
        "out_specs": jax.P("rows"),
    }
    assert_close(jax.shard_map(sparse_jit(function), **specs)(a, x, y), x @ y)
    assert_close(sparse_jit(jax.shard_map(function, **specs))(a, x, y), x @ y)


def test_the_narrowest_vectors_in_a_process_with_one_device():
    code = """
    from test_thin_products import check_exactly
    check_exactly("mhk,nhk->hmn", h=12, m=71, n=71, k=40)
    check_exactly("km,kn->mn", m=21, k=5003, n=23)
    """
    in_new_process(code, os.environ | {"SPARSE_JIT_ISA": supported_isas()[-1]})
