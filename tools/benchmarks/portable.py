"""The portable lowering beside `jax.experimental.sparse`, under `jit` on JAX's default device."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import sparse

from sparse_jit import sparse_jit
from sparse_jit.backend.targets import PORTABLE_VARIABLE

from . import contestants as c
from . import data
from .contestants import matmul
from .timing import Case, Setup, waited

FROM_BCSR, FROM_BCOO = "sparse_jit, portable BCSR", "sparse_jit, portable BCOO"
PRODUCTS = "a vector", "64 columns", "`x @ W`", "the masked product"


def _ours(function: Callable[..., Any], convert: Any, *operands: Any) -> Setup:
    def setup() -> Callable[[], Any]:
        arguments = c.converted(convert, operands)
        with mock.patch.dict(os.environ, {PORTABLE_VARIABLE: "1"}):
            return waited(jax.jit(sparse_jit(function)).lower(*arguments).compile(), *arguments)

    return setup


def _sampled(mask: Any, u: Any, v: Any) -> Any:
    numbers = ((1,), (1,)), ((), ())
    sums = sparse.bcoo_dot_general_sampled(u, v, mask.indices, dimension_numbers=numbers)
    return sparse.BCOO((mask.data * sums, mask.indices), shape=mask.shape)


def cases() -> Iterator[Case]:
    chosen = list(data.pruned_layers().items())[::3] + list(data.graphs().items())[::2]
    for name, a in chosen:
        x, u = data.normal(a.shape[1], 64), data.normal(a.shape[0], 64)
        (rows, columns), masked = a.tocoo().coords, a.copy()
        masked.data *= (u[rows] * x[columns]).sum(1)
        programs = [
            (matmul, matmul, [x[:, 0]], a @ x[:, 0]),
            (matmul, matmul, [x], a @ x),
            (lambda a, x: x @ a, lambda a, x: x @ a, [u.T.copy()], u.T @ a),
            (lambda a, u, v: a * (u @ v.T), _sampled, [u, x], masked),
        ]
        for product, (ours, theirs, dense, want) in zip(PRODUCTS, programs, strict=True):
            terms = a.nnz * (1 if dense[0].ndim == 1 else 64)
            contestants = {
                FROM_BCOO: _ours(ours, c.bcoo, a, *dense),
                "JAX BCOO": c.jax_bcoo(theirs, terms, a, *dense),
            }
            if ours is matmul:
                contestants[FROM_BCSR] = _ours(ours, c.bcsr, a, *dense)
                contestants["JAX BCSR"] = c.with_jax(theirs, c.bcsr, a, *dense)
            yield Case(f"{name}, {product}", contestants, want, {"product": product})
