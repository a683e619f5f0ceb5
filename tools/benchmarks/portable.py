"""The portable lowering beside `jax.experimental.sparse`, under `jit` on JAX's default device."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import sparse

from sparse_jit import sparse_jit
from sparse_jit.backend.targets import PORTABLE_VARIABLE

from . import contestants as c
from . import data
from .contestants import matmul
from .timing import Case, Setup, waited

FORMATS = {
    "JAX BCOO": ("sparse_jit, portable BCOO", c.bcoo),
    "JAX BCSR": ("sparse_jit, portable BCSR", c.bcsr),
}
CUSPARSE = ", cuSPARSE"
PRODUCTS = "a vector", "64 columns", "`x @ W`", "the masked product"


def _compiled(function: Callable[..., Any], convert: Any, *operands: Any) -> Setup:
    def setup() -> Callable[[], Any]:
        arguments = c.converted(convert, operands)
        with mock.patch.dict(os.environ, {PORTABLE_VARIABLE: "1"}):
            lowered = jax.jit(lambda *x: function(*x)).lower(*arguments)  # never a cached one
        return waited(lowered.compile(), *arguments)

    return setup


def _with_cusparse(setup: Setup) -> Setup:
    """JAX calls it on a GPU only when asked to."""

    def asked() -> Callable[[], Any]:
        jax.config.update("jax_bcoo_cusparse_lowering", True)
        try:
            return setup()
        finally:
            jax.config.update("jax_bcoo_cusparse_lowering", False)

    return asked


def _sampled(mask: Any, u: Any, v: Any) -> Any:
    numbers = ((1,), (1,)), ((), ())
    sums = sparse.bcoo_dot_general_sampled(u, v, mask.indices, dimension_numbers=numbers)
    return sparse.BCOO((mask.data * sums, mask.indices), shape=mask.shape)


def cases() -> Iterator[Case]:
    chosen = list(data.pruned_layers().items())[::3] + list(data.graphs().items())[::2]
    is_on_cpu = jax.default_backend() == "cpu"
    if not is_on_cpu:  # the others take little longer there than a launch does
        chosen += [
            ("large graph", data.random(500_000, 500_000, 4e-5)),
            ("large skewed graph", data.skewed(500_000, 10_000_000)),
            ("large layer", data.random(8192, 8192, 0.1)),
        ]
    for name, a in chosen:
        x, u = data.normal(a.shape[1], 64), data.normal(a.shape[0], 64)
        (rows, columns), masked = a.tocoo().coords, a.copy()
        masked.data *= np.einsum("ek,ek->e", u[rows], x[columns])
        programs = [
            (matmul, matmul, [x[:, 0]], a @ x[:, 0]),
            (matmul, matmul, [x], a @ x),
            (lambda a, x: x @ a, lambda a, x: x @ a, [u.T.copy()], u.T @ a),
            (lambda a, u, v: a * (u @ v.T), _sampled, [u, x], masked),
        ]
        for product, (ours, theirs, dense, want) in zip(PRODUCTS, programs, strict=True):
            contestants = {}
            for peer, (our_name, convert) in list(FORMATS.items())[: 1 + (ours is matmul)]:
                contestants[our_name] = _compiled(sparse_jit(ours), convert, a, *dense)
                contestants[peer] = _compiled(theirs, convert, a, *dense)
                if not is_on_cpu and theirs is not _sampled:
                    contestants[peer + CUSPARSE] = _with_cusparse(contestants[peer])
            yield Case(f"{name}, {product}", contestants, want, {"product": product})
