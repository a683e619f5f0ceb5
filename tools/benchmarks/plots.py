"""The plots."""

from __future__ import annotations

import pathlib
from typing import Any

from matplotlib.figure import Figure

from . import report
from .contestants import OURS
from .report import Result

_OURS, _THEIRS, _LOSS = "#1f6fb2", "#8a8a8a", "#c8553d"


def _by_density(results: list[Result]) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    sweeps = list(dict.fromkeys(result["sweep"] for result in results))
    for axes, sweep in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps, strict=True):
        by_density = {r["density"]: r for r in results if r["sweep"] == sweep and r["density"]}
        points = [by_density[density] for density in sorted(by_density)]
        for name, colour in ((OURS, _OURS), ("dense XLA", _THEIRS)):
            times = [1e6 * (report.seconds(result, [name]) or float("nan")) for result in points]
            axes.loglog(
                [result["density"] for result in points], times, "o-", color=colour, label=name
            )
        axes.set(
            title=f"({sweep}) @ ({' x '.join(sweep.split(' x ')[::-1])})",
            xlabel="density",
            ylabel="microseconds",
        )
        axes.yaxis.set(major_formatter="{x:,.0f}", minor_formatter="{x:,.0f}")
        axes.legend()
    return figure


def _vit(results: list[Result]) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    panels = (("seconds", 1e3, "one image (ms)"), ("setup", 1, "compiling and converting (s)"))
    for axes, (key, scale, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for shift, name, colour in ((-0.2, "dense XLA", _THEIRS), (0.2, OURS, _OURS)):
            heights = [scale * result["contestants"][name].get(key, 0) for result in results]
            axes.bar_label(
                axes.bar(
                    [n + shift for n in range(len(results))], heights, 0.4, color=colour, label=name
                ),
                fmt="%.3g",
            )
        axes.set(
            title=f"ViT-B/16: {title}",
            xticks=range(len(results)),
            xticklabels=[r["name"] for r in results],
        )
        axes.margins(y=0.3)
        axes.legend(ncols=2, loc="upper right")
    return figure


def _by_matrix(parts: dict[str, list[Result]]) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    panels = {
        "matrix-vector": parts.get("spmv"),
        "times 64 columns": [r for r in parts.get("spmm", []) if r["columns"] == 64],
    }
    panels = {title: results for title, results in panels.items() if results}
    for axes, (title, results) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        ratios = dict(
            sorted(
                report.speedups(results or [], report.SPARSE_PEERS).items(),
                key=lambda item: item[1],
            )
        )
        colours = [_OURS if ratio >= 1 else _LOSS for ratio in ratios.values()]
        axes.bar_label(
            axes.barh(
                [name.removesuffix(" x 64") for name in ratios],
                list(ratios.values()),
                color=colours,
            ),
            fmt="%.1fx",
            padding=2,
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.15)
        axes.set(title=title, xlabel="speed-up over the fastest sparse peer")
    return figure


def draw(parts: dict[str, list[Result]], folder: pathlib.Path) -> None:
    figures: dict[str, Any] = {}
    if "sweep" in parts:
        figures["density"] = _by_density(parts["sweep"])
    if "vit" in parts:
        figures["vit"] = _vit(parts["vit"])
    if parts.keys() & {"spmv", "spmm"}:
        figures["speedup"] = _by_matrix(parts)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)
