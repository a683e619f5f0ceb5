"""Compare reported diagnostics with the `expected-error` comments, for `--verify-diagnostics`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sparse_jit_passes.support.diagnostics import Diagnostic

_EXPECTED = re.compile(
    r"expected-(error|warning|remark|note)(-re)?\s*(@\s*[-+]\d+|@above|@below|@unknown)?"
    r"\s*\{\{(.*)\}\}"
)


def _target_line(lines: Sequence[str], at: int, place: str) -> int:
    if place == "@unknown":
        return 0
    if place in ("@above", "@below"):
        step = 1 if place == "@below" else -1
        while 0 <= at < len(lines) and _EXPECTED.search(lines[at]):
            at += step
        return at + 1
    return at + 1 + int(place.lstrip("@ ") or 0)


def _pattern(text: str, is_regex: bool) -> str:
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return "".join(part if n % 2 else re.escape(part) for n, part in enumerate(parts))


def mismatches(source: str, name: str, reported: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Return an error for each diagnostic that is expected but not reported, or the reverse."""
    lines, unmatched, problems = source.splitlines(), list(reported), []
    for at, line in enumerate(lines):
        if (expected := _EXPECTED.search(line)) is None:
            continue
        severity, is_regex, place, text = expected.groups("")
        wanted, pattern = _target_line(lines, at, place), _pattern(text, bool(is_regex))
        for each in unmatched:
            if (each.severity, each.line) == (severity, wanted) and re.search(
                pattern, each.message
            ):
                unmatched.remove(each)
                break
        else:
            message = f'expected {severity} "{text}" was not produced'
            problems.append(Diagnostic(message, name, at + 1, expected.start() + 1))
    for each in unmatched:
        problems.append(
            Diagnostic(f"unexpected {each.severity}: {each.message}", name, each.line, each.column)
        )
    return problems
