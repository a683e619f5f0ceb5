"""The parts that time whole programs."""

from __future__ import annotations

import functools
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.example_libraries import stax

from sparse_jit import asarray, prepare, sparse_jit

from . import contestants as c
from . import data
from .contestants import matmul
from .timing import Case, Setup, waited

sys.path.append(str(pathlib.Path(__file__).parents[2] / "docs" / "examples"))
import pagerank
import regrowth
import vision_transformer


def vit() -> Iterator[Case]:
    model, image = vision_transformer.ViT(), jnp.asarray(data.normal(1, 224, 224, 3))
    parameters = jax.jit(functools.partial(model.init, train=False))(jax.random.key(0), image)

    def compiled(jit: Any, weights: Any) -> Setup:
        return lambda: waited(
            jit(functools.partial(model.apply, train=False)).lower(weights, image).compile(),
            weights,
            image,
        )

    for sparsity in (0.8, 0.9):
        dense, sparse = vision_transformer.pruned(parameters, sparsity)
        contestants = {c.OURS: compiled(sparse_jit, sparse), "dense XLA": compiled(c.jit, dense)}
        contestants[c.UNDER_JIT] = compiled(lambda f: jax.jit(sparse_jit(f)), sparse)
        yield Case(
            f"{sparsity:.0%} sparse",
            contestants,
            np.asarray(contestants["dense XLA"]()()),
            {"sparsity": sparsity},
        )


def mnist() -> Iterator[Case]:
    initialise, apply = stax.serial(stax.Dense(400), stax.Softplus)

    def whole(key: Any, x: Any) -> Any:
        return apply(initialise(key, (-1, 784))[1], x)

    weights, key = data.normal(784, 400), jax.random.PRNGKey(0)
    for batch in (320, 3200, 32000, 60000):
        images = np.resize(data.digits(), (batch, 784))
        x = scipy.sparse.csr_array(images)
        for title, function, other in (
            ("product", matmul, weights),
            ("whole", lambda x, key: whole(key, x), key),
        ):
            contestants = {
                c.OURS: c.ours(function, x, other, convert=c.bcoo),
                c.UNDER_JIT: c.under_jit(function, x, other, convert=c.bcoo),
                "dense XLA": c.with_jax(function, jnp.asarray, images, other),
            }
            yield Case(
                f"{title}, {batch:,} images",
                contestants,
                np.asarray(function(images, other)),
                {"program": title},
            )


def _conjugate_gradients(a: Any) -> Case:
    a = a / abs(a).max()
    b, scale = a @ np.ones(a.shape[0], np.float32), 1 / a.diagonal()
    jacobi = scipy.sparse.linalg.LinearOperator(a.shape, lambda r: scale * r, dtype=np.float32)

    def solve(a: Any, b: Any, scale: Any) -> Any:
        return jax.scipy.sparse.linalg.cg(
            lambda x: a @ x, b, tol=0, maxiter=200, M=lambda r: scale * r
        )[0]

    def by_scipy() -> Any:
        return scipy.sparse.linalg.cg(a, b, rtol=0, maxiter=200, M=jacobi)[0]

    contestants = c.our_cases(solve, a, b, scale)
    contestants |= {"SciPy": lambda: by_scipy, "JAX BCOO": c.with_jax(solve, c.bcoo, a, b, scale)}
    return Case("200 CG iterations", contestants, by_scipy(), tolerance=2e-2)


def _pagerank(links: Any) -> Case:
    def by_scipy() -> Any:
        count, share = links.shape[0], np.float32(0.85) / np.maximum(links.sum(0), np.float32(1e-9))
        rank = np.full(count, 1 / count, np.float32)
        for _ in range(50):
            rank = links @ (share * rank)
            rank += (1 - rank.sum()) / count
        return rank

    return Case(
        "50 PageRank iterations",
        c.our_cases(pagerank.pagerank, links) | {"SciPy": lambda: by_scipy},
        by_scipy(),
    )


def solvers() -> Iterator[Case]:
    stiffness, mesh = data.named("bcsstk16"), data.named("wave")
    line = scipy.sparse.diags_array(
        [-1, 2.01, -1], offsets=[-1, 0, 1], shape=(200, 200), dtype=np.float32
    )
    grid = scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))
    yield _conjugate_gradients(grid if stiffness is None else stiffness)
    yield _pagerank(abs(grid) if mesh is None else mesh)


def _gcn(name: str, a: Any) -> Case:
    a = (abs(a) / abs(a).sum(1).max()).astype(np.float32)
    x, labels = data.normal(a.shape[0], 128), np.arange(a.shape[0]) % 16
    weights = [0.1 * data.normal(128, 64), 0.1 * data.normal(64, 16)]

    def loss(weights: Any, a: Any, x: Any) -> Any:
        logits = a @ (jax.nn.relu(a @ (x @ weights[0])) @ weights[1])
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 16)).sum(1).mean()

    def step(weights: Any, a: Any, x: Any) -> Any:
        return jnp.concatenate([g.ravel() for g in jax.grad(loss)(weights, a, x)])

    def torch() -> Callable[[], Any]:
        t, matrix, transposed = c.torch_module(), c.torch_csr(a), c.torch_csr(a.T.tocsr())
        features, targets = t.tensor(x), t.tensor(labels)
        w = [t.tensor(each, requires_grad=True) for each in weights]

        class Smooth(t.autograd.Function):  # with the transpose made once, as graph libraries do
            forward = staticmethod(lambda _, h: matrix @ h)
            backward = staticmethod(lambda _, g: transposed @ g)

        def call() -> Any:
            logits = Smooth.apply(Smooth.apply(features @ w[0]).relu() @ w[1])
            return t.cat(
                [
                    g.ravel()
                    for g in t.autograd.grad(t.nn.functional.cross_entropy(logits, targets), w)
                ]
            )

        return call

    contestants = c.our_cases(step, weights, a, x) | {
        "JAX BCOO": c.with_jax(step, c.bcoo, weights, a, x),
        "JAX BCSR": c.with_jax(step, c.bcsr, weights, a, x),
        "torch": torch,
    }
    return Case(name, contestants, np.asarray(contestants["JAX BCOO"]()()))


def gcn() -> Iterator[Case]:
    graphs = data.graphs()
    for name in [name for name in ("cora", "astro-ph") if name in graphs] or graphs:
        yield _gcn(name, graphs[name])


def training_step() -> Iterator[Case]:
    x, target = jnp.asarray(data.normal(256, 768)), jnp.asarray(data.normal(256, 3072, seed=1))

    def step(jit: Any, weights: Any) -> Setup:
        layer = jit(matmul)
        gradients = jax.jit(jax.grad(lambda x, w, t: ((layer(x, w) - t) ** 2).sum(), (0, 1)))
        return lambda: waited(lambda: jax.block_until_ready(gradients(x, weights, target))[0])

    for block in (1, 16):
        w = regrowth.random_layer(np.random.default_rng(0), (768, 3072), 0.1, block)
        fixed = (
            asarray(w, static=True)
            if block == 1
            else asarray(w, "bsr", block=(block, block), static=True)
        )
        contestants = {c.OURS: step(sparse_jit, fixed), "dense XLA": step(jax.jit, w.todense())}
        yield Case(
            f"{block} x {block} blocks",
            contestants,
            np.asarray(contestants["dense XLA"]()()),
            {"block": block},
        )


def _network(x: Any, *weights: Any) -> Any:
    return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)


def stack() -> Iterator[Case]:
    """Layers of 640 x 2560 and 2560 x 640 at 90%, with their weights as arguments."""
    shapes = [(640, 2560), (2560, 640)] * 4
    weights = [data.random(*shape, 0.1, seed) / 10 for seed, shape in enumerate(shapes)]
    forms = {"BCOO": c.bcoo, "static": functools.partial(asarray, static=True)}
    forms["CSC"] = functools.partial(asarray, format="csc")
    for rows in (1, 8, 128):
        operands = data.normal(rows, 640), *weights
        forms["prepared"] = functools.partial(prepare, batch=rows)
        contestants = {
            c.OURS: c.ours(_network, *operands),
            c.UNDER_JIT: c.under_jit(_network, *operands),
            c.NEW_UNDER_JIT: c.new_under_jit(_network, *operands),
        }
        for name, convert in forms.items():
            contestants[f"{c.UNDER_JIT}, {name}"] = c.under_jit(
                _network, *operands, convert=convert
            )
        contestants["dense XLA"] = c.with_jax(_network, c.dense, *operands)
        yield Case(
            f"{rows} rows", contestants, np.asarray(contestants["dense XLA"]()()), {"rows": rows}
        )


def decoding() -> Iterator[Case]:
    """200 MB of half-pruned weights, which no cache holds."""

    def quantized(x: Any, *weights: Any) -> Any:
        return _network(x, *(w.astype(np.float32) * jnp.full(w.shape[1], 2**-11) for w in weights))

    shapes = [(1280, 5120), (5120, 1280)] * 4
    whole = [
        np.round(30 * data.normal(*shape, seed=n)).clip(-127, 127) for n, shape in enumerate(shapes)
    ]
    for sparsity, rows, dtype in (
        *((sparsity, rows, "float32") for sparsity in (0.5, 0.7) for rows in (1, 8, 128)),
        *((0.5, 1, narrow) for narrow in ("bfloat16", "int8")),
    ):
        network, scale = (quantized, 1) if dtype == "int8" else (_network, 2**-11)
        rng, x = np.random.default_rng(0), jnp.asarray(data.normal(rows, 1280))
        dense = [jnp.asarray(w * scale * (rng.random(w.shape) > sparsity), dtype) for w in whole]
        sparse = [asarray(w, "csc") for w in dense]
        contestants = {
            c.OURS: c.ours(network, x, *sparse),
            c.UNDER_JIT: c.under_jit(network, x, *prepare(sparse, batch=rows)),
            "dense XLA": c.with_jax(network, c.dense, x, *dense),
        }
        facts = {"sparsity": sparsity, "rows": rows, "dtype": dtype}
        name = f"{sparsity:.0%} pruned, {dtype}, {rows} rows"
        yield Case(name, contestants, np.asarray(contestants["dense XLA"]()()), facts)


def mini_batch() -> Iterator[Case]:
    x, w = data.random(200_000, 10_000, 3e-3), data.normal(10_000)
    rows, y = np.random.default_rng(0).integers(0, 200_000, 256), data.normal(256)
    gradient = jax.grad(lambda w, x, rows, y: ((x[rows] @ w - y) ** 2).sum())

    def by_scipy() -> Any:
        batch = x[rows]
        return 2 * (batch.T @ (batch @ w - y))

    operands = w, x, rows, y
    contestants = {
        c.OURS: c.ours(gradient, *operands),
        c.UNDER_JIT: c.under_jit(gradient, *operands),
    }
    yield Case("256 rows of 200,000", contestants | {"SciPy": lambda: by_scipy}, by_scipy())
