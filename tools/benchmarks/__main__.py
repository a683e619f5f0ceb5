"""Time sparse_jit beside its peers. Every answer is checked first."""

from __future__ import annotations

import argparse
import json
import pathlib
import sys

import tqdm

from . import data, machine, plots, report, timing
from .parts import NAMES, PARTS


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(NAMES)}; by default, all"
    )
    parser.add_argument("--turns", type=int, default=9, help="timings of each contestant")
    parser.add_argument("--match", default="", help="run only the cases whose name contains this")
    parser.add_argument(
        "--output", type=pathlib.Path, default="bench-results", help="for the JSON and the plots"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(NAMES):
        parser.error(f"no part is called {unknown.pop()}; use {', '.join(NAMES)}")
    if not data.FOLDER.is_dir():
        print("No folder of real matrices (SPARSE_JIT_DATA): using generated ones.")

    limits, parts, chosen = machine.limits(), {}, options.parts or NAMES
    found = {"machine": machine.description() | limits, "parts": parts}
    print(
        f"Limits: {limits['flops'] / 1e9:.0f} GFLOP/s, "
        f"and {limits['bytes'] / 1e9:.0f} GB/s from memory"
    )
    for name in (progress := tqdm.tqdm(chosen, unit="part", disable=None)):
        if name == "compile":
            found["cold compile"] = machine.cold_compile_seconds()
            progress.write(
                "\nA first product: "
                + ", ".join(f"{s:.2f} s for {k}" for k, s in found["cold compile"].items())
            )
            continue
        parts[name] = []
        for case in (case for case in PARTS[name]() if options.match in case.name):
            progress.set_description(f"{name}: {case.name}")
            parts[name].append(timing.run(case, options.turns))
        progress.write(f"\n{name}\n{report.part_table(parts[name], limits)}")
    print("", report.summary(parts), *report.other_figures(parts), sep="\n")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "results.json").write_text(json.dumps(found, indent=1))
    plots.draw({name: results for name, results in parts.items() if results}, options.output)
    return int(any(map(report.has_our_failure, parts.values())))


if __name__ == "__main__":
    sys.exit(main())
