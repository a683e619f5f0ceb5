"""Writes the pages of operations and of rewrites: python tools/list_operations.py"""

import pathlib
import textwrap

from sparse_jit.planning.rules.table import RULES, Family
from sparse_jit.planning.state.rewriting import REWRITES

DOCS = pathlib.Path(__file__).parents[1] / "docs"

_OPERATIONS = """\
# What runs sparse

<!-- Made by tools/list_operations.py from the rule tables. -->

JAX traces your function into primitives, which `jax.make_jaxpr` shows. This page lists the
primitives that can work on the stored entries alone. Any other primitive, such as `fft` or `eig`,
gets a dense copy of its operand. Some of the names exist only in later versions of JAX.

A program that uses only these primitives may still need a dense array. For example, `jnp.exp(A + U
@ V.T)` differs at every position. [Limits](limits.md#operations) lists the usual cases, and
[`explain`](explain.md) tells you for your program. A very small array may also be made dense where
a larger one would not, which you notice only if you set `max_dense_bytes` lower still.
"""

_REWRITES = """\
# Rewrites

<!-- Made by tools/list_operations.py from the table of rewrites. -->

A rewrite replaces one operation by cheaper ones that give the same answer. For each operation, the
compiler takes the first rewrite in this table that is legal and pays. [`explain`](explain.md) lists
the ones that it took. [The contract](contract.md#what-may-be-regrouped) says how they affect
rounding.

Below, `S` and `A` are sparse. The *fill* of an array is what it holds where nothing is stored.
[The glossary](glossary.md) has the other terms.
"""

_FAMILIES = {
    Family.ELEMENTWISE: "The operands may be sparse, dense or scalar, and may be broadcast. The "
    "operation need not keep zeros: `exp(A)` is stored as its entries and one value for the rest.",
    Family.REDUCTIONS: "These reduce over any axes, and count the zeros that are not stored. "
    "`mean`, `var`, `count_nonzero`, the norms, `softmax` and pooling are made of them.",
    Family.ORDER: "The whole result of these is dense, but reading a few of its elements costs "
    "only what is stored. Examples are `sort(A)[:, -1]`, `median`, `quantile`, their NaN forms, "
    "and `nonzero` with a size.",
    Family.PRODUCTS: "These are `matmul`, `einsum`, `outer` and convolution. Either operand may "
    "be sparse, or both. A product under a sparse mask is computed only at the mask's entries.",
    Family.SOLVES: "Only some uses of these are sparse. See [direct solves](solves.md) and "
    "[eigenpairs, least squares and exponentials](spectra.md).",
    Family.STRUCTURE: "These move elements. `tril`, `triu`, `eye`, `diag` and iterating over an "
    "array are made of them.",
    Family.INDEXING: "`A[i, j]`, `A[rows]`, `A[ix_(r, c)]`, `take`, `diagonal`, `.at[]`, the "
    "`segment_` functions, `bincount` and `histogram` are made of these.",
    Family.RANDOM: "With JAX's default generator, `bernoulli`, `uniform` and `normal` can be drawn "
    "only at a sparse array's entries, as dropout needs. The numbers are the dense program's.",
    Family.CONTROL: "Operands, carries and results may be sparse. `fori_loop` and `switch` are "
    "made of these.",
    Family.CALLS: "These calls are inlined. `cg`, `gmres` and `bicgstab` trace to a "
    "`custom_linear_solve`.",
    Family.DEVICES: "`pmap` traces to a `shard_map`. Other collectives take dense operands.",
    Family.OBJECTS: "A BCOO or BCSR that the function closes over or builds traces to these.",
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
