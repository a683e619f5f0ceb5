"""Writes the pages of operations and of rewrites: python tools/list_operations.py"""

import pathlib
import textwrap

from sparse_jit.planning.rules.table import RULES, Family
from sparse_jit.planning.state.rewriting import REWRITES

DOCS = pathlib.Path(__file__).parents[1] / "docs"

_OPERATIONS = """\
# What runs sparse

<!-- Made by tools/list_operations.py from the rule tables. -->

These are the JAX primitives that have a rule. Any `jax.numpy`, flax or optax code that comes down
to them costs what the sparse operands store. `jax.make_jaxpr` shows what a function comes down to.
Any other primitive, such as `fft` or `eig`, gets its operand dense, and
[`explain`](explain.md) says so. Some names exist in later versions of JAX only.
"""

_REWRITES = """\
# Rewrites

<!-- Made by tools/list_operations.py from the table of rewrites. -->

This is the algebra that the planner applies. For each operation it takes the first rewrite
that is legal and pays, and [`explain`](explain.md) lists those that it took.
[The contract](contract.md#what-may-be-regrouped) says what that means for rounding.
`S` and `A` are sparse. A value's fill is what it holds where nothing is stored.
"""

_FAMILIES = {
    Family.ELEMENTWISE: "With sparse, dense or scalar operands, broadcast from either side. They "
    "need not keep zeros: `exp(A)` and `A == 0` are carried as entries and one value for the rest.",
    Family.REDUCTIONS: "Over any axes, with unstored zeros counted. `mean`, `var`, "
    "`count_nonzero`, the norms and `softmax` are made of these. Pooling too.",
    Family.ORDER: "The result is dense, but a few of its elements cost only what is stored: "
    "`sort(A)[:, -1]`, `median`, `quantile` and their NaN forms, and `nonzero` with a size.",
    Family.PRODUCTS: "`matmul`, `einsum`, `outer` and convolution, with either or both operands "
    "sparse. Under a sparse mask a product is computed at the mask's entries alone.",
    Family.SOLVES: "Only some uses of these are sparse: see [direct solves](solves.md) and "
    "[eigenpairs, least squares and exponentials](spectra.md).",
    Family.STRUCTURE: "`tril`, `triu`, `eye`, `diag` and iteration come down to these.",
    Family.INDEXING: "`A[i, j]`, `A[rows]`, `A[ix_(r, c)]`, `take`, `diagonal`, "
    "`.at[]`, the `segment_` functions, `bincount` and `histogram`.",
    Family.RANDOM: "`bernoulli`, `uniform` and `normal` with the default generator draw the "
    "dense program's numbers at a sparse array's entries alone, as for dropout.",
    Family.CONTROL: "With sparse operands, carries and results. `fori_loop` and `switch` too.",
    Family.CALLS: "Inlined. `cg`, `gmres` and `bicgstab` are a `custom_linear_solve`.",
    Family.DEVICES: "`pmap` is a `shard_map`. Other collectives take dense operands.",
    Family.OBJECTS: "Bound by one that the function closes over or builds.",
}


def operations() -> str:
    parts = [_OPERATIONS]
    for family in Family:
        names = sorted(f"`{name}`" for name, rule in RULES.items() if rule.family == family)
        paragraphs = (textwrap.fill(text, 100) for text in (_FAMILIES[family], ", ".join(names)))
        parts.append("\n\n".join([f"## {family}", *paragraphs]) + "\n")
    return "\n".join(parts)


def rewrites() -> str:
    lines = [_REWRITES, "| name | before -> after | legal when | pays when |", "| --- " * 4 + "|"]
    lines += [f"| `{x.name}` | `{x.sketch}` | {x.legal} | {x.pays} |" for x in REWRITES]
    return "\n".join(lines) + "\n"


PAGES = {DOCS / "operations.md": operations, DOCS / "rewrites.md": rewrites}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
