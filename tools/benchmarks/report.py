"""Tables: a summary of speed-ups, and every time of each part."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import intermediates, learning, linalg, portable, solves, structure
from .contestants import (
    NEW_PATTERN,
    NEW_UNDER_JIT,
    NEW_VALUES,
    OURS,
    OURS_BCOO,
    OURS_SHARING,
    UNDER_JIT,
)
from .messages import EDGE_LISTS, PROGRAMS
from .special_paths import WITHOUT

Result = dict[str, Any]
JAX_SPARSE = ("JAX BCOO", "JAX BCSR")
SPARSE_PEERS = (*JAX_SPARSE, "SciPy", "MKL", "torch", "GraphBLAS")
DENSE = ("dense XLA",)


def seconds(result: Result, names: Sequence[str]) -> float | None:
    """Of the fastest of them that ran."""
    times = [result["contestants"].get(name, {}).get("seconds") for name in names]
    return min(filter(None, times), default=None)


def has_our_failure(results: Iterable[Result]) -> bool:
    """Tell whether one of our contestants failed. A peer may simply be missing."""
    return any(
        name.startswith(OURS) and "failed" in outcome
        for result in results
        for name, outcome in result["contestants"].items()
    )


def speedups(results: Sequence[Result], peers: Sequence[str], ours: str = OURS) -> dict[str, float]:
    pairs = {
        result["name"]: (seconds(result, peers), seconds(result, [ours])) for result in results
    }
    return {name: theirs / taken for name, (theirs, taken) in pairs.items() if theirs and taken}


def geometric_mean(ratios: Sequence[float]) -> float:
    return float(np.exp(np.mean(np.log(ratios))))


@dataclasses.dataclass(frozen=True)
class Row:
    part: str
    title: str
    peers: Sequence[str]
    applies: Callable[[Result], bool] = lambda result: True
    ours: str = OURS

    def cells(self, results: Sequence[Result]) -> list[str] | None:
        chosen = list(filter(self.applies, results))
        ratios = list(speedups(chosen, self.peers, self.ours).values())
        if not ratios:
            return None
        others = [
            list(speedups(chosen, self.peers, case).values())
            for case in (NEW_VALUES, NEW_PATTERN, UNDER_JIT, NEW_UNDER_JIT)
        ]
        return [
            self.title, f"{geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x",
            *(f"{geometric_mean(x):.2f}x" if x and self.ours == OURS else "" for x in others),
        ]  # fmt: skip


def _has(**facts: Any) -> Callable[[Result], bool]:
    return lambda result: all(result.get(name) == value for name, value in facts.items())


def _is_large(result: Result) -> bool:
    return bool(result["entries"] > 100_000)


def _is_thin(result: Result) -> bool:
    return bool(result["density"] <= 0.01 and result["sweep"].startswith("8 "))


ROWS = [
    Row("vit", "ViT-B/16 at 80%, against dense XLA", DENSE, _has(sparsity=0.8)),
    Row("vit", "ViT-B/16 at 90%, against dense XLA", DENSE, _has(sparsity=0.9)),
    *(
        Row("spmv", f"SpMV over 100k entries, {form}, against {title}", peers, _is_large, ours)
        for form, ours in (("BCSR", OURS), ("BCOO", OURS_BCOO))
        for title, peers in (("SciPy", ["SciPy"]), ("JAX's sparse", JAX_SPARSE))
    ),
    Row("spmv", "SpMV over 40k entries, against the fastest peer", SPARSE_PEERS + DENSE),
    Row("vector", "`x @ A` for a vector, against SciPy", ["SciPy"]),
    Row("spmm", "SpMM with 16 to 256 columns, against the fastest sparse peer", SPARSE_PEERS),
    Row("spmm", "the same with 16 columns alone", SPARSE_PEERS, _has(columns=16)),
    Row("left", "`x @ W`, against the fastest sparse peer", SPARSE_PEERS),
    Row("masked", "`M * (U @ V.T)`, against `torch.sparse.sampled_addmm`", ["torch"]),
    Row("masked", "the same with `M` a `SparseArray`", ["torch"], ours=OURS_SHARING),
    *(
        Row("patterns", f"`{name}`, sorted, against SciPy", ["SciPy"], _has(operation=name))
        for name in ("A + B", "A * B", "A @ B", "A.T")
    ),
    Row("patterns", "those four, against MKL or GraphBLAS", ["MKL", "GraphBLAS"]),
    Row("sweep", "(8 x 10000) @ (10000 x 8) up to 1% dense, against dense XLA", DENSE, _is_thin),
    Row("sweep", "that and the reverse shapes at every density", DENSE),
    Row("mnist", "MNIST times a dense layer, against dense XLA", DENSE, _has(program="product")),
    Row("mnist", "the whole stax program, against dense XLA", DENSE, _has(program="whole")),
    Row("solvers", "CG and PageRank, against SciPy", ["SciPy"]),
    *(
        Row("direct", f"a direct solve, {title}, against {peer}", [peer], ours=ours)
        for title, ours in (
            ("known pattern", solves.KNOWN),
            ("positive definite", solves.POSITIVE),
            ("new pattern", solves.NEW),
        )
        for peer in ("SciPy", "pypardiso", "sparsax")
    ),
    Row("jacobians", "the Jacobian of a flow on a mesh, against asdex", ["asdex"]),
    Row("gcn", "a GCN training step, against JAX's sparse", JAX_SPARSE),
    Row("gcn", "a GCN training step, against `torch.sparse`", ["torch"]),
    *(
        Row("messages", f"{name}, against {peer}", [peer], _has(program=name))
        for name in PROGRAMS
        for peer in (EDGE_LISTS, "torch")
    ),
    *(
        Row("structure", name, [structure.BY_HAND, "SciPy"], _has(name=name))
        for name in structure.NAMES
    ),
    *(
        Row("intermediates", name, [structure.BY_HAND, "SciPy"], _has(name=name))
        for name in intermediates.PROGRAMS
    ),
    *(
        Row(part, f"{name}, against {peer}", [peer], _has(name=name))
        for part, names in learning.NAMES.items()
        for name in names
        for peer in (structure.BY_HAND, *DENSE, learning.FLEX)
    ),
    Row("training", "a layer's training step at 90%, against dense XLA", DENSE, _has(block=1)),
    Row("training", "the same with 16 x 16 blocks", DENSE, _has(block=16)),
    *(
        Row(
            "stack",
            f"eight pruned layers, {rows} at a time, against dense XLA",
            DENSE,
            _has(rows=n),
        )
        for n, rows in ((1, "one row"), (8, "8 rows"), (128, "128 rows"))
    ),
    *(
        Row("decoding", f"{name}, against dense XLA", DENSE, _has(name=name))
        for name in (
            *(f"{share}% pruned, float32, {n} rows" for share in (50, 70) for n in (1, 8, 128)),
            *(f"50% pruned, {dtype}, 1 rows" for dtype in ("bfloat16", "int8")),
        )
    ),
    Row("batch", "the gradient of a loss on `X[rows] @ w`, against SciPy", ["SciPy"]),
    Row("scaling", "SpMV with 1M and 10M entries, against the fastest peer", SPARSE_PEERS),
    Row("tiny", "a tiny product, against a tiny dense `jax.jit` call", DENSE),
    *(
        Row("portable", f"portable, {name}, against {peer}", [peer], _has(product=name), ours)
        for name in portable.PRODUCTS
        for format, (ours, _) in portable.FORMATS.items()
        for peer in (format, format + portable.CUSPARSE)
    ),
    Row("paths", "the special paths, against doing without", [WITHOUT]),
]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    every = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*every, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in every)


def summary(parts: dict[str, list[Result]]) -> str:
    rows = [cells for row in ROWS if (cells := row.cells(parts.get(row.part, [])))]
    header = ["work", "speed-up", "worst", "new values", "new pattern", "under `jit`"]
    return _table([*header, "`jit`, new pattern"], rows)


def other_figures(parts: dict[str, list[Result]]) -> list[str]:
    """Those that do not fit the summary's columns."""
    lines = []
    for result in parts.get("vit", []):
        taken, dense = (result["contestants"][name].get("setup", np.nan) for name in (OURS, *DENSE))
        lines.append(f"ViT at {result['name']}: set up in {taken - dense:.1f} s more than dense")
        inside = result["contestants"][UNDER_JIT].get("setup", np.nan)
        lines.append(f"ViT at {result['name']}: set up under jit in {inside / dense:.1f}x the time")
    for result in parts.get("intermediates", []):
        first, peak = result["first_seconds"], result["peak_bytes"] / 1e6
        lines.append(f"{result['name']}: a first call under jit takes {first:.1f} s, {peak:.0f} MB")
    for result in (*parts.get("factors", []), *parts.get("spectra", [])):
        peers = [name for name in result["contestants"] if not name.startswith(OURS)]
        for ours in (linalg.BY_PARDISO, linalg.BY_EIGEN):
            ratios = [
                f"{x:.2f}x {peer}"
                for peer in peers
                for x in speedups([result], [peer], ours).values()
            ]
            lines += [f"{result['name']}: {ours}, {', '.join(ratios)}"] * bool(ratios)
    if len(held := [result["held_bytes"] for result in parts.get("scaling", [])]) == 2:
        lines.append(f"Ten times the entries hold {held[1] / held[0]:.1f}x the memory")
    return lines


def share_of_limit(result: Result, limits: dict[str, float]) -> float | None:
    """Of the FLOP rate or of the memory bandwidth, whichever binds. Caches can beat the latter."""
    taken = seconds(result, [OURS])
    if taken is None or "flops" not in result:
        return None
    return float(max(result["flops"] / limits["flops"], result["bytes"] / limits["bytes"]) / taken)


def part_table(results: Sequence[Result], limits: dict[str, float] | None = None) -> str:
    """Microseconds, with half the width of the 95% interval; then why any contestant is absent."""
    names = list(dict.fromkeys(name for result in results for name in result["contestants"]))
    rows, failures = [], {}
    for result in results:
        row = [result["name"]]
        for name in names:
            found = result["contestants"].get(name, {})
            if "failed" in found:
                failures[f"{name}: {found['failed']}"] = None
            spread = np.ptp(found.get("interval", [0])) / 2 / found.get("seconds", 1)
            row.append(
                f"{1e6 * found['seconds']:,.0f} ±{spread:.0%}" if "seconds" in found else "n/a"
            )
        share = share_of_limit(result, limits) if limits else None
        setups = (result["contestants"].get(name, {}).get("setup") for name in (OURS, *DENSE))
        rows.append(
            [
                *row,
                " / ".join(f"{x:.2f} s" for x in setups if x and x >= 0.005),
                f"{share:.0%}" if share else "",
            ]
        )
    return "\n".join(
        [
            _table(["microseconds", *names, "setup, ours / dense", "of limit"], rows),
            *(f"n/a, {x}" for x in failures),
        ]
    )
