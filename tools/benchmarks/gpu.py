"""The benchmark's `portable` part alone, for `tools/check-gpu`, which has no plotting library."""

from __future__ import annotations

import sys

from . import portable, report, timing

_TURNS = 9


def main() -> int:
    results = [timing.run(case, _TURNS) for case in portable.cases()]
    print(report.part_table(results), report.summary({"portable": results}), sep="\n\n")
    return int(report.has_our_failure(results))


if __name__ == "__main__":
    sys.exit(main())
