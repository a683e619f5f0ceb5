"""What can be seen of the planner: its graph, its plan and its reasons."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest

from helpers import bcsr, check, normal, pruned
from sparse_jit import SparseJitError, sparse_jit

A, U, V = bcsr(pruned(300, 200, density=0.05)), normal(300, 8), normal(200, 8)

# Several of these could use what another one leaves behind.
RESULTS = {
    "product": lambda a, p, v: p,
    "masked": lambda a, p, v: a * p,
    "twice": lambda a, p, v: 2 * a * p,
    "sorted": lambda a, p, v: jnp.sort(p),
    "chain": lambda a, p, v: p @ a.T,
    "columns": lambda a, p, v: (a * p).sum(0),
    "transposed": lambda a, p, v: a.T @ p[:, 0],
}


def work_of(function, *arguments):
    """The plan's operations, with their types and parameters, in any order."""
    text = sparse_jit(function).lower(*arguments).as_text(stage="plan")
    return sorted(re.findall(r":\w+\[[\d,]*\] = \w+|(?:kernel|name)=\S+", text))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "in a jit"])
@pytest.mark.parametrize("names", list(itertools.combinations(RESULTS, 2)), ids="-".join)
def test_a_plan_does_not_depend_on_the_order_of_the_results(names, wrap):
    def listing(order):
        def function(a, u, v):
            p = u @ v.T
            return [RESULTS[name](a, p, v) for name in order]

        return wrap(function)

    work = work_of(listing(names), A, U, V)
    assert work
    assert work_of(listing(names[::-1]), A, U, V) == work


def test_a_product_that_is_a_result_is_not_computed_again_for_a_mask():
    def function(a, u, v):
        p = u @ v.T
        return a * p, p

    assert "Kernels: none" in sparse_jit(function).explain(A, U, V)
    check(function, A, U, V)


def test_effects_keep_their_order():
    seen = []

    def function(a, v):
        late = a @ v
        jax.debug.callback(lambda _: seen.append(1), late, ordered=True)
        jax.debug.callback(lambda _: seen.append(2), v, ordered=True)
        return late.sum(), v + 1

    sparse_jit(function)(A, V)
    jax.effects_barrier()
    assert seen == [1, 2]


def test_explain_names_rewrites_and_reasons():
    report = sparse_jit(lambda a, u: (a @ a.T) @ u[:, 0]).explain(A, U)
    assert re.search(r"Rewrites:\n  - reassociate .*test_plans.py:\d+: dot_general", report)
    assert "why: it serves many products with a vector" in report
    assert "Rewrites: none" in sparse_jit(jnp.matmul).explain(A, V)


def test_explain_says_why_a_full_matrix_has_no_kernel():
    full = bcsr(pruned(600, 600, density=1))
    assert "is XLA's matmul" in sparse_jit(jnp.matmul).explain(full, normal(600, 600))


def test_the_graph_of_a_loop_and_of_a_deep_chain():
    def function(a, x):
        for _ in range(1200):
            x = jnp.sin(x)
        return jax.lax.fori_loop(0, 3, lambda _, x: a.T @ (a @ x), x)

    lines = sparse_jit(function).lower(A, V).as_text(stage="graph").splitlines()
    assert sum(" = sin %" in line for line in lines) == 1200
    assert re.fullmatch(r"%\d+ = scan .*%0.* : float32\[200,8\] dense", lines[-2])


def test_an_unknown_stage_names_all_of_them():
    with pytest.raises(SparseJitError, match="graph, plan, stablehlo"):
        sparse_jit(jnp.matmul).lower(A, V).as_text(stage="jaxpr")
