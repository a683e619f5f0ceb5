"""Source locations: the user's line and function that an operation comes from."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
import sysconfig
from typing import Any

import jax
from jax.extend import source_info_util
from jax.lax import Precision

_PACKAGE = f"{pathlib.Path(__file__).parents[2]}/"
_JAX = str(pathlib.Path(jax.__file__).parents[1])
_LIBRARIES = _PACKAGE, _JAX, sysconfig.get_path("stdlib"), "<frozen"
source_info_util.register_exclusion(_PACKAGE)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An operation of the user's program."""

    operation: str
    source_info: Any = None
    caller: Site | None = None
    jitted: str = ""  # the name of the function, if the operation is a `jit`
    # The precision of the emitted matmuls. With DEFAULT, a GPU rounds their operands to 10 bits.
    precision: Precision = Precision.HIGHEST
    # Inside a routine, only an array with two axes at least this long can be sparse.
    least_side: int = 0

    @classmethod
    def of(cls, equation: Any, caller: Site | None = None) -> Site:
        name = equation.primitive.name
        jitted = equation.params["name"] if name == "jit" else ""
        may_round = equation.params.get("precision", ()) in (None, (Precision.DEFAULT,) * 2)
        precision = Precision.DEFAULT if may_round else Precision.HIGHEST
        return cls(
            name,
            equation.source_info,
            caller,
            jitted,
            precision,
            caller.least_side if caller else 0,
        )

    @functools.cached_property
    def _frames(self) -> list[Any]:
        """Return the frames from the innermost up to the first that is in the user's code."""
        frames = list(self.traceback.frames) if self.traceback else []
        in_user_code = (
            n for n, frame in enumerate(frames) if not frame.file_name.startswith(_LIBRARIES)
        )
        return frames[: next(in_user_code, -1) + 1]

    @property
    def traceback(self) -> Any:
        return self.source_info and self.source_info.traceback

    @property
    def origin(self) -> Site:
        """Return this site, or the user's call of the library function that contains it."""
        return self if self._frames or self.caller is None else self.caller.origin

    @property
    def line(self) -> str:
        if frames := self.origin._frames:
            return f"{frames[-1].file_name}:{frames[-1].line_num}"
        return source_info_util.summarize(self.source_info) if self.source_info else ""

    @property
    def function(self) -> str:
        """Return the name that the user called, such as `solve` where the operation is `lu`."""
        if not self.source_info:
            return self.operation
        origin = self.origin
        called, inner, *_ = [*(frame.function_name for frame in origin._frames[-2::-1]), "", ""]
        if called.startswith("_IndexUpdateRef."):
            return called.replace("_IndexUpdateRef", ".at[]")
        if called.startswith("_forward_method"):
            called = inner.lstrip("_")
        public = (x for x in (called, origin.jitted) if x.isidentifier() and not x.startswith("_"))
        # The prefix is on our primitives, such as that of a recognised solve.
        return next(public, self.operation.removeprefix("sparse_"))

    @property
    def call(self) -> str:
        """Return the line and the name of the function called there, for error messages."""
        return f"{self.line}: {self.function}" if self.line else self.function

    def __str__(self) -> str:
        return f"{self.line}: {self.operation}" if self.line else self.operation
