"""The table of named rewrites, and trying them. The package `rewrites` fills it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from .context import planner

F = TypeVar("F", bound=Callable[[Any], Any])


@dataclasses.dataclass(frozen=True)
class Rewrite:
    name: str
    subject: type  # `Map`, `Sum` or `Product`
    sketch: str  # before -> after
    legal: str  # when the result is the dense program's, floating point included
    pays: str
    function: Callable[[Any], Any]  # gives the value that replaces the subject, or None
    is_symmetric: bool = False  # so one of the equal forms is enough for it


REWRITES: list[Rewrite] = []


def rewrite(
    name: str, subject: type, sketch: str, *, legal: str, pays: str, is_symmetric: bool = False
) -> Callable[[F], F]:
    """Adds a function to the table. Those of one subject are tried in the order of their file."""

    def register(function: F) -> F:
        REWRITES.append(Rewrite(name, subject, sketch, legal, pays, function, is_symmetric))
        return function

    return register


def rewritten(*forms: Any) -> Any:
    """What the first rewrite to apply makes of an operation, given in equal `forms`; or None."""
    fired = planner().fired
    for each in (x for x in REWRITES if isinstance(forms[0], x.subject)):
        for form in forms[: 1 if each.is_symmetric else None]:
            start = len(fired)
            if (result := each.function(form)) is not None:
                fired.insert(start, (each.name, planner().site, result))
                return result
            del fired[start:]  # they fired in an attempt that was given up
    return None
