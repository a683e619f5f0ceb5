"""The special paths that the other parts hardly reach, each timed with and without it.

A path has to gain 10% on some case to keep its code. A threshold turns each one off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import scipy.sparse

from sparse_jit import asarray
from sparse_jit.planning.costs import thresholds

from . import contestants as c
from . import data
from .contestants import matmul
from .data import normal, random
from .timing import Case

WITHOUT = "without the path"


def _case(
    name: str, off: dict[str, float], function: Callable[..., Any], *operands: Any, **options: Any
) -> Case:
    """`function` must take SciPy's arrays too."""
    setup = options.pop("called", c.ours)(function, *operands, **options)

    def without() -> Callable[[], Any]:
        with mock.patch.multiple(thresholds, **off):
            call = setup()
            call()  # plans it
        return call

    return Case(name, {c.OURS: setup, WITHOUT: without}, function(*operands))


def _convolution(w: Any, x: Any) -> Any:
    taps = w.toarray().reshape(128, 128, 3, 3) if scipy.sparse.issparse(w) else w
    return jax.lax.conv(x, taps, (1, 1), "SAME")


def _gelu(a: Any) -> Any:
    if not scipy.sparse.issparse(a):
        return jax.nn.gelu(a)
    return scipy.sparse.csr_array((np.asarray(jax.nn.gelu(a.data)), a.indices, a.indptr), a.shape)


def _trace_by_a_loop(a: Any) -> Any:
    if scipy.sparse.issparse(a):
        return a.trace()
    return jax.lax.fori_loop(0, len(a), lambda i, total: total + a[i, i], 0.0)


def cases() -> Iterator[Case]:
    graph, small = random(17_000, 17_000, 8e-4), random(2700, 2700, 2e-3)
    offsets = [n + 600 * band for band in (-1, 0, 1) for n in range(-10, 10)]
    mesh = scipy.sparse.diags_array([1.0] * len(offsets), offsets=offsets, shape=(5000, 5000))
    yield _case(
        "a filter that slides", {"PATCH_COST": 0}, _convolution,
        random(128, 128 * 9, 0.05), normal(8, 128, 28, 28),
        convert=lambda w: asarray(w.toarray().reshape(128, 128, 3, 3), "coo"),
    )  # fmt: skip
    yield _case(
        "a scale that moves", {"SCALED_PER_ENTRY": 0}, lambda x, w, s: x @ (w.astype("f4") * s),
        normal(8, 768), (20 * random(768, 3072, 0.1)).astype(np.int8), normal(3072),
    )  # fmt: skip
    for name, called in (("an epilogue", c.ours), ("the same on checked indices", c.under_jit)):
        yield _case(
            name, {"EPILOGUE_EQUATIONS": 0}, lambda a, x, b: jax.nn.relu(a @ x + b),
            random(8000, 2000, 3e-3), normal(2000, 64), normal(64), called=called,
        )  # fmt: skip
    yield _case(
        "XLA for a full mask", {"FULL_MASK": 2}, lambda m, u, v: m * (u @ v.T),
        random(1000, 1000, 0.7), normal(1000, 512), normal(1000, 512, seed=1),
    )  # fmt: skip
    yield _case(
        "XLA for a full matrix", {"FULL_ENOUGH": 2}, matmul,
        random(1000, 1000, 1), normal(1000, 1024),
    )  # fmt: skip
    yield _case(
        "a dense product turned round", {"LEAST_CHOSEN": math.inf}, lambda a, x, y: (a @ x).T @ y.T,
        small, normal(2700, 256), normal(512, 2700),
    )  # fmt: skip
    yield _case(
        "a thin dense product", {"LEAST_THIN": math.inf}, lambda a, x, w: a @ (x @ w),
        graph, normal(17_000, 64), normal(64, 16),
    )  # fmt: skip
    yield _case(
        "no panels for a mesh", {"ROWS_IN_REACH": 10**9}, matmul,
        data.canonical(mesh), normal(5000, 128),
    )  # fmt: skip
    yield _case(
        "bands of a long vector", {"LEAST_IN_BAND": math.inf}, matmul,
        random(300_000, 300_000, 7e-5), normal(300_000),
    )  # fmt: skip
    yield _case(
        "a function of an odd number of entries", {"LEAST_SHARED_LOOP": math.inf}, _gelu,
        random(20_000, 20_000, 999_999 / 20_000**2), convert=asarray,
    )  # fmt: skip
    yield _case(
        "a search for few entries", {"SEARCHED_RATIO": math.inf}, _trace_by_a_loop,
        data.canonical(small + scipy.sparse.eye_array(2700)),
    )  # fmt: skip
