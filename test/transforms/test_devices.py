"""Two devices in one process, and two processes."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.sparse import BCOO

import distributed_pagerank
from helpers import assert_close, bcoo, densify, normal, pruned, with_data
from sparse_jit import asarray, sparse_jit

W, X = pruned(8, 6, density=0.5), normal(6, 4)


def sharded(in_specs, out_specs):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    return functools.partial(jax.shard_map, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def total(w, x):
    return jax.lax.psum(jnp.sin(w @ x).sum(), "d")


def in_values(function, w):
    return jax.jit(jax.value_and_grad(lambda d, x: function(with_data(w, d), x), (0, 1)))(w.data, X)


@pytest.mark.parametrize("spec", [P(), P("d")], ids=["columns of x", "rows of w"])
def test_shard_map_inside(spec):
    f = sharded((spec, P() if spec else P(None, "d")), P())(total)
    want = in_values(lambda w, x: jnp.sin(w.todense() @ x).sum(), bcoo(W))
    assert_close(in_values(sparse_jit(f), bcoo(W)), want)


def test_shard_map_around():
    f = sharded((P(), P(None, "d")), P())(sparse_jit(total))
    assert_close(
        in_values(f, bcoo(W)), in_values(lambda w, x: jnp.sin(w.todense() @ x).sum(), bcoo(W))
    )


def test_shard_map_slices_a_sparse_array_by_rows():
    f = sharded((P("d"), P()), P("d"))(sparse_jit(lambda w, x: w[0] @ x))
    assert_close(f(asarray(W.reshape(2, 4, 6)), X), W @ X)


def test_pmap_around_and_inside():
    stack, xs = W.reshape(2, 4, 6), np.stack([X, -X])
    want = jax.pmap(total, "d")(stack, xs)
    assert_close(jax.pmap(sparse_jit(total), "d")(asarray(stack), xs), want)
    assert_close(sparse_jit(jax.pmap(total, "d"))(bcoo(stack), xs), want)


@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_results_stay_on_the_devices_of_their_arguments(on_a_mesh):
    def f(w):
        return jnp.tril(w), w.sum(0)

    mesh, ours = jax.sharding.Mesh(jax.devices()[:2], "d"), sparse_jit(f)
    where = jax.NamedSharding(mesh, P("d")) if on_a_mesh else jax.devices()[1]
    for nse in (30, 20, 22):  # the later ones are padded, and every result is trimmed
        w = jax.device_put(BCOO.fromdense(W, nse=nse), where)
        got = ours(w)
        assert_close(got, f(np.asarray(w.todense())))
        assert all(x.committed and x.devices() == w.data.devices() for x in jax.tree.leaves(got))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_sharded_arguments(kind, transform):
    mesh = jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    arguments = asarray(W, "coo", nse=40).to_bcoo(), X
    spread = jax.device_put(arguments, jax.NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        got = transform(sparse_jit(lambda w, x: (w @ x, w.max(0))))(*spread)
    assert_close(got, (W @ X, W.max(0)))


def launch(*arguments):
    command = [sys.executable, distributed_pagerank.__file__, "--nodes", "200", "--timeout", "120"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=180)


def test_two_processes_match_one(tmp_path):
    done = launch("--save", str(tmp_path))
    assert done.returncode == 0, done.stderr[-3000:]
    halves = [np.load(tmp_path / f"{n}.npz") for n in range(2)]

    def score(links):
        outgoing, rank = links.sum(0), jnp.full(200, 1 / 200)
        share = jnp.where(outgoing > 0, 0.85 / jnp.maximum(outgoing, 1e-9), 0)
        for _ in range(30):
            rank = links @ (share * rank)
            rank += (1 - rank.sum()) / 200
        return ((200 * rank) ** 2).mean(), rank

    parts = [distributed_pagerank.rows_of_links(n, n + 100, 200) for n in (0, 100)]
    links = np.concatenate(densify(parts))
    gradient, rank = jax.jit(jax.grad(score, has_aux=True))(links)
    assert_close(200 * np.concatenate([half["rank"] for half in halves]), 200 * rank, 1e-4)
    got = densify([part.with_data(x["gradient"]) for part, x in zip(parts, halves, strict=True)])
    assert_close(np.concatenate(got), gradient * (links != 0), 1e-4)


def test_a_failing_process_ends_the_others(tmp_path):
    done = launch("--save", str(tmp_path / "missing"))
    assert done.returncode == 1 and "the processes failed" in done.stderr


def test_sparse_values_between_devices():
    matrix, features = pruned(160, 160, density=0.02), normal(160, 4)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")

    def f(a, x):
        def on_each_device(rows, x):
            return 2 * rows, jax.lax.psum(rows, "d"), jax.lax.psum(x.T @ x, "d")

        specs = {"in_specs": P("d"), "out_specs": (P("d"), P(), P())}
        return jax.shard_map(on_each_device, mesh=mesh, **specs)(a, x)

    want = 2 * matrix, matrix.reshape(2, -1, 160).sum(0), features.T @ features
    assert_close(sparse_jit(f)(bcoo(matrix), features), want, 1e-4)
