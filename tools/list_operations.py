"""Writes docs/operations.md from the rule tables: python tools/list_operations.py"""

import pathlib
import textwrap

from sparse_jit.planning.rules import RULES

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "operations.md"

_INTRODUCTION = """\
# What runs sparse

<!-- Made by tools/list_operations.py from the rule tables. -->

These are the JAX primitives that have a rule. Any `jax.numpy`, flax or optax code that comes down
to them costs what the sparse operands store. `jax.make_jaxpr` shows what a function comes down to.
Any other primitive, such as `sort`, `cumsum`, `fft` or `lu`, gets its operand dense, and
[`explain`](explain.md) says so. Some names exist in later versions of JAX only.
"""

_FAMILIES = {
    "Elementwise": "With sparse, dense or scalar operands, broadcast from either side. They need "
    "not keep zeros: `exp(A)` and `A == 0` are carried as entries and one value for the rest.",
    "Reductions": "Over any axes, with unstored zeros counted. `mean`, `var`, `count_nonzero`, "
    "the norms and `softmax` are made of these.",
    "Products": "`matmul`, `einsum`, `outer` and convolution, with either or both operands sparse. "
    "Under a sparse mask a product is computed at the mask's entries alone.",
    "Structure": "`tril`, `triu`, `eye`, `diag` and iteration come down to these.",
    "Indexing": "`A[i, j]`, `A[rows]`, `A[ix_(r, c)]`, `take`, `diagonal`, "
    "`.at[].set` and `.at[].add`.",
    "Random numbers": "`bernoulli`, `uniform` and `normal` with the default generator draw the "
    "dense program's numbers at a sparse array's entries alone, as for dropout.",
    "Control flow": "With sparse operands, carries and results. `fori_loop` and `switch` too.",
    "Calls": "Inlined. `cg`, `gmres` and `bicgstab` are a `custom_linear_solve`.",
    "Many devices": "`pmap` is a `shard_map`. Other collectives take dense operands.",
    "BCOO and BCSR objects": "Bound by one that the function closes over or builds.",
}


def page() -> str:
    parts = [_INTRODUCTION]
    for family in dict.fromkeys([*_FAMILIES, *(rule.family for rule in RULES.values())]):
        names = sorted(f"`{name}`" for name, rule in RULES.items() if rule.family == family)
        paragraphs = (textwrap.fill(text, 100) for text in (_FAMILIES[family], ", ".join(names)))
        parts.append("\n\n".join([f"## {family}", *paragraphs]) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
