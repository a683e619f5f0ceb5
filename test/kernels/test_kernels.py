"""One kernel of each kind and layout, against NumPy and SciPy. `tools/check-arm` runs these."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

from helpers import assert_close, bcoo, bcsr, in_new_process, normal, pruned, random_csr
from sparse_jit import asarray, prepare, sparse_jit
from sparse_jit.backend import compiler
from sparse_jit_passes.support import machine

S, T, X = random_csr(700, 700, 40_000), random_csr(700, 700, 3000, seed=1), normal(700, 21)
WIDE, SQUARE = random_csr(3000, 70_000, 1_500_000), (T + 9 * sp.eye_array(700, dtype="f4")).tocsr()

# How the sparse operands are given, the dense program, and its dense operands.
CASES = {
    "groups": (lambda: [bcsr(S)], lambda a, x: jnp.maximum(a @ x - 1, 0), [X[:, 0]]),
    "rows": (lambda: [bcsr(T)], lambda a, x: a @ x, [normal(700, 70)]),
    "columns": (lambda: [asarray(T)], lambda a, x: x.T @ a, [X[:, :16]]),
    "pairs": (lambda: [bcoo(S)], lambda a, x: x.T @ a, [X[:, :3]]),
    "blocks": (lambda: [asarray(T, "bsr", block=(4, 10))], lambda a, x: a * (a @ x @ x.T), [X]),
    "prepared": (lambda: [prepare(S, batch=21)], lambda a, x: x.T @ a, [X]),
    "half-pruned": (lambda: [prepare(pruned(700, 40, density=0.5))], lambda a, x: x.T @ a, [X]),
    "masked": (lambda: [bcsr(T)], lambda a, x: a * (x @ x.T), [X]),
    "reductions": (lambda: [bcsr(S)], lambda a: (a.sum(0), a.max(1)), []),
    "merges": (lambda: [bcsr(S), bcoo(T)], lambda a, b: (a + b.T, a * b), []),
    "two sparse": (lambda: [bcsr(T), bcsr(T)], lambda a, b: abs(a @ b).max(1), []),
    "terms": (
        lambda: [bcsr(T)],
        lambda a, x: (a[..., None] * jnp.tanh(x[:, None] - x)).sum(1),
        [X],
    ),
    "complex": (lambda: [bcsr(T * (1 + 2j))], lambda a, x: a @ x, [X.astype("c8")]),
    "integers": (lambda: [bcsr((9 * T).astype("i1"))], lambda a, x: a @ x, [(9 * X).astype("i1")]),
    "halves": (lambda: [prepare(asarray(S).astype("f2"))], lambda a, x: x @ a, [X[:, 0]]),
}


HALF_PRUNED = "product<bitmap" if machine.host().masks_loads else "product<groups"
NARROW = ":float16" * machine.host().widens_halves
# How the names of the kernels that each must run begin.
KERNELS = {
    "groups": ["product<groups"],
    "rows": ["product<csr,dense"],
    "columns": ["product<csc,dense"],
    "pairs": ["product<pairs"],
    "blocks": ["product<bsr(4,10", "product<csr,dense,dense"],
    "prepared": ["product<groups"],
    "half-pruned": [HALF_PRUNED],
    "masked": ["product<csr,dense,dense"],
    "reductions": ["sum<csr", "max<csr"],
    "merges": ["merge<csr,csr->count", "merge<csr,csr->places", "product<csr,csr->sampled"],
    "two sparse": [*(f"product<csr,csr->{x}" for x in ("count", "fill", "values")), "max<csr"],
    "terms": ["sum<csr,dense,dense"],
    "complex": ["product<csr,dense"],
    "integers": ["product<csr,dense"],
    "halves": [f"product<groups:u16{NARROW},"],
}


def run_with(beginnings, function, *arguments):
    """Its result, provided that it has just those kernels."""
    with mock.patch.object(compiler, "compile_kernel", wraps=compiler.compile_kernel) as lowered:
        result = function(*arguments)
    names = {repr(call.args[0]) for call in lowered.call_args_list}
    known = {next((x for x in beginnings if name.startswith(x)), name) for name in names}
    assert known == set(beginnings)
    return result


@pytest.mark.parametrize("name", CASES)
def test_a_kernel(name):
    make, function, dense = CASES[name]
    sparse, ours = make(), sparse_jit(function)
    want = function(*(np.asarray(a.todense()) for a in sparse), *dense)
    call = jax.jit(ours) if name in ("columns", "pairs", "prepared") else ours
    assert_close(run_with(KERNELS[name], call, *sparse, *dense), want, 1e-4)


def test_bands():
    x = normal(70_000)
    got = run_with(["product<bands"], sparse_jit(jnp.matmul), bcsr(WIDE), x)
    assert_close(got, WIDE @ x, 1e-4)


def test_a_direct_solve():
    solve, arguments = sparse_jit(jnp.linalg.solve), (bcsr(SQUARE), X)
    assert "name=solve" in solve.lower(*arguments).as_text(stage="plan")
    assert_close(solve(*arguments), spsolve(SQUARE, X), 1e-4)


@pytest.mark.skipif("sse" not in machine.supported_isas(), reason="this is no x86 CPU")
def test_halves_on_a_cpu_that_cannot_widen_them():
    code = 'check(jnp.matmul, normal(70), prepare(pruned(70, 70).astype("f2")), tolerance=1e-4)'
    environment = os.environ | {machine.ISA_VARIABLE: "sse"}
    assert in_new_process(f"from sparse_jit import prepare; {code}", environment) == ""
