"""Located messages, in a form that crosses from the worker to the user's process."""

from __future__ import annotations

import dataclasses
import re

_PLACE = re.compile(r'"([^"]*)":(\d+):(\d+)')


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    message: str
    file: str = ""
    line: int = 0
    column: int = 0
    severity: str = "error"

    @classmethod
    def at(cls, location: object, message: str, severity: str = "error") -> Diagnostic:
        """Make a diagnostic at a location from jaxlib's MLIR or upstream's. Both print alike."""
        place = _PLACE.search(str(location))
        if place is None:
            return cls(message, severity=severity)
        # The bindings name text that was parsed from a string after the text itself.
        file = "" if place[1] == "-" or "\\0A" in place[1] else place[1]
        return cls(message, file, int(place[2]), int(place[3]), severity)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}:{self.column}: " if self.line else ""
        return f"{place}{self.severity}: {self.message}"


class PassError(Exception):
    """The error for IR that a parser or a pass refuses."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    @classmethod
    def at(cls, location: object, message: str) -> PassError:
        return cls(Diagnostic.at(location, message))

    @classmethod
    def from_mlir(cls, error: Exception) -> PassError:
        found = getattr(error, "error_diagnostics", ())
        located = [Diagnostic.at(item.location, item.message) for item in found]
        return cls(*(located or [Diagnostic(str(error).strip())]))

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))
