"""The table of named rewrites, and the loop that tries them. The package `rewrites` fills it."""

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
    function: Callable[[Any], Any]  # It returns the subject's replacement, or None.
    is_symmetric: bool = False  # Trying one of an operation's equivalent forms is enough.


REWRITES: list[Rewrite] = []


def rewrite(
    name: str, subject: type, sketch: str, *, legal: str, pays: str, is_symmetric: bool = False
) -> Callable[[F], F]:
    """Add a function to the table. The rewrites of one subject are tried in their file's order."""

    def register(function: F) -> F:
        REWRITES.append(Rewrite(name, subject, sketch, legal, pays, function, is_symmetric))
        return function

    return register


def rewritten(*forms: Any) -> Any:
    """Return the result of the first rewrite that applies, or None.

    `forms` are equivalent spellings of one operation.
    """
    fired = planner().fired
    for each in (x for x in REWRITES if isinstance(forms[0], x.subject)):
        for form in forms[: 1 if each.is_symmetric else None]:
            start = len(fired)
            if (result := each.function(form)) is not None:
                fired.insert(start, (each.name, planner().site, result))
                return result
            del fired[start:]  # These rewrites fired in an attempt that was given up.
    return None
