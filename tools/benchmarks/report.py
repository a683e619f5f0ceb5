"""Tables, and each target beside what was measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .contestants import NEW_PATTERN, NEW_VALUES, OURS, OURS_BCOO, OURS_SHARING
from .messages import EDGE_LISTS, PROGRAMS

Result = dict[str, Any]
JAX_SPARSE = ("JAX BCOO", "JAX BCSR")
SPARSE_PEERS = (*JAX_SPARSE, "SciPy", "MKL", "torch", "GraphBLAS")
DENSE = ("dense XLA",)


def seconds(result: Result, names: Sequence[str]) -> float | None:
    """Of the fastest of them that ran."""
    times = [result["contestants"].get(name, {}).get("seconds") for name in names]
    return min(filter(None, times), default=None)


def speedups(results: Sequence[Result], peers: Sequence[str], ours: str = OURS) -> dict[str, float]:
    pairs = {
        result["name"]: (seconds(result, peers), seconds(result, [ours])) for result in results
    }
    return {name: theirs / own for name, (theirs, own) in pairs.items() if theirs and own}


def geometric_mean(ratios: Sequence[float]) -> float:
    return float(np.exp(np.mean(np.log(ratios))))


@dataclasses.dataclass(frozen=True)
class Target:
    part: str
    title: str
    peers: Sequence[str]
    mean: float
    least: float = 0
    ours: str = OURS
    applies: Callable[[Result], bool] = lambda result: True

    def row(self, results: Sequence[Result]) -> list[str] | None:
        chosen = list(filter(self.applies, results))
        ratios = list(speedups(chosen, self.peers, self.ours).values())
        if not ratios:
            return None
        mean, wanted = geometric_mean(ratios), [f"{self.mean:.2g}x"] * bool(self.mean)
        wanted += [f"none below {self.least:.2g}x"] * bool(self.least)
        is_met = mean >= self.mean and min(ratios) >= self.least
        others = [
            list(speedups(chosen, self.peers, case).values()) for case in (NEW_VALUES, NEW_PATTERN)
        ]
        return [
            self.title, f"{mean:.2f}x", f"{min(ratios):.2f}x",
            *(f"{geometric_mean(x):.2f}x" if x and self.ours == OURS else "" for x in others),
            ", ".join(wanted), ("met" if is_met else "**missed**") * bool(wanted),
        ]  # fmt: skip


def _has(**facts: Any) -> Callable[[Result], bool]:
    return lambda result: all(result.get(name) == value for name, value in facts.items())


def _is_large(result: Result) -> bool:
    return bool(result["entries"] > 100_000)


def _is_thin(result: Result) -> bool:
    return bool(result["density"] <= 0.01 and result["sweep"].startswith("8 "))


TARGETS = [
    Target("vit", "ViT-B/16 at 80%, against dense XLA", DENSE, 2, applies=_has(sparsity=0.8)),
    Target("vit", "ViT-B/16 at 90%, against dense XLA", DENSE, 3, applies=_has(sparsity=0.9)),
    *(
        Target(
            "spmv",
            f"matrix-vector over 100k entries, {form}, against {title}",
            peers,
            mean,
            0,
            ours,
            _is_large,
        )
        for form, ours in (("BCSR", OURS), ("BCOO", OURS_BCOO))
        for title, peers, mean in (("SciPy", ["SciPy"], 1.7), ("JAX's sparse", JAX_SPARSE, 5))
    ),
    Target(
        "spmv",
        "matrix-vector over 40k entries, against the fastest peer",
        SPARSE_PEERS + DENSE,
        1.2,
        0.8,
    ),
    Target(
        "spmv",
        "matrix-vector on a new pattern, against JAX's sparse",
        JAX_SPARSE,
        1,
        ours=NEW_PATTERN,
    ),
    Target(
        "spmm",
        "times 64 and 256 columns, against JAX BCSR or MKL",
        ["JAX BCSR", "MKL"],
        1.5,
        applies=lambda r: r["columns"] >= 64,
    ),
    Target(
        "spmm", "times 16 to 256 columns, against the fastest sparse peer", SPARSE_PEERS, 2.5, 1
    ),
    Target("left", "`x @ W`, against the fastest sparse peer", SPARSE_PEERS, 2.5, 1),
    Target("masked", "`M * (U @ V.T)`, against `torch.sparse.sampled_addmm`", ["torch"], 2),
    Target("masked", "the same with `M` a `SparseArray`", ["torch"], 2, ours=OURS_SHARING),
    *(
        Target(
            "patterns",
            f"`{name}`, sorted, against SciPy",
            ["SciPy"],
            1.2,
            applies=_has(operation=name),
        )
        for name in ("A + B", "A * B", "A @ B", "A.T")
    ),
    Target("patterns", "those four, against MKL or GraphBLAS", ["MKL", "GraphBLAS"], 0),
    Target(
        "sweep",
        "(8 x 10000) @ (10000 x 8) up to 1% dense, against dense XLA",
        DENSE,
        3,
        applies=_is_thin,
    ),
    Target("sweep", "that and the reverse shapes at every density", DENSE, 0, 1 / 1.3),
    Target(
        "mnist",
        "MNIST images times a dense layer, against dense XLA",
        DENSE,
        2,
        applies=_has(program="product"),
    ),
    Target(
        "mnist",
        "the whole stax program, against dense XLA",
        DENSE,
        1.2,
        applies=_has(program="whole"),
    ),
    Target("solvers", "CG and PageRank, against SciPy", ["SciPy"], 2),
    Target("gcn", "a GCN training step, against JAX's sparse", JAX_SPARSE, 2),
    Target("gcn", "a GCN training step, against `torch.sparse`", ["torch"], 1.5),
    *(
        Target("messages", f"{name}, against {peer}", [peer], 0, applies=_has(program=name))
        for name in PROGRAMS
        for peer in (EDGE_LISTS, "torch")
    ),
    Target(
        "training",
        "a layer's training step at 90%, against dense XLA",
        DENSE,
        1.5,
        applies=_has(block=1),
    ),
    Target("training", "the same with 16 x 16 blocks", DENSE, 4, applies=_has(block=16)),
    Target("scaling", "1M and 10M entries, against the fastest peer", SPARSE_PEERS, 0, 1),
    Target("tiny", "a tiny product, against a tiny dense `jax.jit` call", DENSE, 0.4),
]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    every = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*every, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in every)


def targets_table(parts: dict[str, list[Result]]) -> str:
    rows = [row for target in TARGETS if (row := target.row(parts.get(target.part, [])))]
    return _table(["work", "speed-up", "worst", "new values", "new pattern", "target", ""], rows)


def other_targets(parts: dict[str, list[Result]]) -> list[str]:
    """Those that are not speed-ups."""
    lines = []
    for result in parts.get("vit", []):
        own, dense = (result["contestants"][name].get("setup", np.nan) for name in (OURS, *DENSE))
        lines.append(
            f"ViT at {result['name']}: set up in {own - dense:.1f} s more than dense (target: 2 s)"
        )
    if len(held := [result["held_bytes"] for result in parts.get("scaling", [])]) == 2:
        lines.append(
            f"Ten times the entries hold {held[1] / held[0]:.1f}x the memory (target: 12x)"
        )
    return lines


def share_of_limit(result: Result, limits: dict[str, float]) -> float | None:
    """Of the FLOP rate or of the memory bandwidth, whichever binds. Caches can beat the latter."""
    own = seconds(result, [OURS])
    if own is None or "flops" not in result:
        return None
    return float(max(result["flops"] / limits["flops"], result["bytes"] / limits["bytes"]) / own)


def part_table(results: Sequence[Result], limits: dict[str, float]) -> str:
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
        share = share_of_limit(result, limits)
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
