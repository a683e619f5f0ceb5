"""The state of one planning run: its options, and the scope and line being planned."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import pathlib
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace

from ..backend import housekeeping
from ..errors import CapacityError
from .foresight import Foresight

# Ops under this name scope convert layouts. Staging may run them once and keep their results.
INSPECT = "sparse_jit_inspect"

# A static bound is modest if it is small outright, or a small multiple of what goes in.
_ALWAYS_MODEST, _MODEST_GROWTH = 1 << 22, 16
SMALL_CAPACITY = 4096  # padding up to this costs less than compiling again

_PACKAGE = f"{pathlib.Path(__file__).parents[1]}/"
_LIBRARIES = (
    _PACKAGE,
    str(pathlib.Path(jax.__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    "<frozen",
)
source_info_util.register_exclusion(_PACKAGE)


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """The top level, or a body of control flow. Work on outer values is emitted in their scope."""

    trace: Any
    depth: int = 0
    is_loop: bool = False


def deepest(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth, default=planner().root)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An operation of the user's program."""

    operation: str
    source_info: Any = None
    caller: Site | None = None
    jitted: str = ""  # the name of the function, if the operation is a `jit`

    @classmethod
    def of(cls, equation: Any, caller: Site | None = None) -> Site:
        name = equation.primitive.name
        jitted = equation.params["name"] if name == "jit" else ""
        return cls(name, equation.source_info, caller, jitted)

    @functools.cached_property
    def _frames(self) -> list[Any]:
        """From the innermost to the first that is the user's own rather than a library's."""
        frames = list(self.traceback.frames) if self.traceback else []
        own = (n for n, frame in enumerate(frames) if not frame.file_name.startswith(_LIBRARIES))
        return frames[: next(own, -1) + 1]

    @property
    def traceback(self) -> Any:
        return self.source_info and self.source_info.traceback

    @property
    def origin(self) -> Site:
        """Itself, or the call of a library's function that it is part of."""
        return self if self._frames or self.caller is None else self.caller.origin

    @property
    def line(self) -> str:
        if frames := self.origin._frames:
            return f"{frames[-1].file_name}:{frames[-1].line_num}"
        return source_info_util.summarize(self.source_info) if self.source_info else ""

    @property
    def function(self) -> str:
        """What the user called, such as `solve` where the operation is `lu`."""
        if not self.source_info:
            return self.operation
        origin = self.origin
        called, inner, *_ = [*(frame.function_name for frame in origin._frames[-2::-1]), "", ""]
        if called.startswith("_IndexUpdateRef."):
            return called.replace("_IndexUpdateRef", ".at[]")
        if called.startswith("_forward_method"):
            called = inner.lstrip("_")
        return next(
            (x for x in (called, origin.jitted) if x.isidentifier() and not x.startswith("_")),
            self.operation,
        )

    @property
    def call(self) -> str:
        """For errors: the line, with the name that stands there."""
        return f"{self.line}: {self.function}" if self.line else self.function

    def __str__(self) -> str:
        return f"{self.line}: {self.operation}" if self.line else self.operation


@dataclasses.dataclass(frozen=True)
class Room:
    """A buffer whose capacity a direct call may correct, having seen the count."""

    capacity: int
    count: jax.Array
    site: Site


@dataclasses.dataclass(frozen=True)
class Boundary:
    """A value that is about to leave its scope, and so must have a static size."""

    what: str
    site: Site  # where it is made
    nse: int | None


class Planner:
    def __init__(self, max_dense_bytes: int, nse: int, capacities: Sequence[int] | None) -> None:
        """`capacities` is None where shapes are static, and else what earlier runs found."""
        self.max_dense_bytes, self.nse, self.capacities = max_dense_bytes, nse, capacities
        self.kept_values: set[Any] = set()  # arguments whose conversions last from call to call
        self.has_read_runs = False
        self.rooms: list[Room] = []
        self.root = self.scope = Scope(_current_trace())
        self.site = self.consumer = Site("an argument")
        self.result: Any = None  # the value that is being built as a dense result
        self.result_limit: int | None = None  # replaces max_dense_bytes meanwhile
        self.boundary: Boundary | None = None
        self.sparse_shapes: set[tuple[int, ...]] = set()  # of the arrays that came in as sparse
        self.sparse_extents: set[tuple[int, ...]] = set()  # of the arguments, each sorted
        self.foresight = Foresight()
        self.memo: dict[Any, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _planner.set(self)
        try:
            yield
        finally:
            _planner.reset(token)

    @contextlib.contextmanager
    def _with(self, **fields: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    def nested(self, *, is_loop: bool) -> contextlib.AbstractContextManager[None]:
        """Enter from the body of a JAX control-flow operation."""
        return self._with(scope=Scope(_current_trace(), self.scope.depth + 1, is_loop))

    @contextlib.contextmanager
    def within(self, scope: Scope, site: Site | None = None) -> Iterator[None]:
        site = site or self.site
        line = source_info_util.user_context(site.origin.traceback)
        with self._with(scope=scope, site=site), set_current_trace(scope.trace), line:
            yield

    @contextlib.contextmanager
    def planning(self, site: Site) -> Iterator[None]:
        line = source_info_util.user_context(site.origin.traceback)
        with self._with(site=site, consumer=site), line:
            yield

    def crossing(self, boundary: Boundary | None) -> contextlib.AbstractContextManager[None]:
        return self._with(boundary=boundary)

    def building(self, result: Any, limit: int) -> contextlib.AbstractContextManager[None]:
        return self._with(result=result, result_limit=limit)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Enter from the body of a `shard_map`, out of which no work can be moved."""
        with self.nested(is_loop=False), self._with(root=self.scope, capacities=None):
            yield

    @property
    def can_resize(self) -> bool:
        return self.capacities is not None and self.scope is self.root

    def resizable(self, count: jax.Array, bound: int, guess: int) -> int:
        """The capacity that earlier runs found for `count`, else `guess`. Needs `can_resize`."""
        assert self.capacities is not None
        known = self.capacities[len(self.rooms) :]
        capacity = max(min(known[0] if known else guess, bound, housekeeping.MOST_ENTRIES), 1)
        self.rooms.append(Room(capacity, count, self.site))
        return capacity

    def room(self, count: jax.Array, bound: int, given: int) -> tuple[int, jax.Array]:
        """The capacity for `count` entries, at most `bound`, that come from `given` others.

        Also returns a zero that fails at run time if they do not fit: add it to what must wait.
        """
        if self.can_resize:
            return self.resizable(count, bound, max(given, SMALL_CAPACITY)), count * 0
        modest = min(max(_ALWAYS_MODEST, _MODEST_GROWTH * given), housekeeping.MOST_ENTRIES)
        boundary = self.boundary
        if boundary and boundary.nse is not None and boundary.site is self.site:
            capacity = boundary.nse
        elif boundary and boundary.nse is None and bound > modest:
            raise self.needs_nse(boundary.what, bound)
        else:
            capacity = max(modest, self.nse)
        if bound <= capacity:
            return max(bound, 1), count * 0
        return max(capacity, 1), count - self.require(count, capacity)

    def needs_nse(self, what: str, bound: int) -> CapacityError:
        return CapacityError(
            f"{self.site.call}: {what} needs a static size here, and may hold up to {bound:,} "
            "entries. Pass nse= to sparse_jit."
        )

    def require(self, count: jax.Array, capacity: int) -> jax.Array:
        message = (
            f"sparse_jit: {self.site.call} gives {{count}} entries, more than the capacity of "
            f"{capacity}. Pass nse= of at least that many."
        )
        return housekeeping.require(count, capacity, message)


_planner: contextvars.ContextVar[Planner] = contextvars.ContextVar("planner")


def planner() -> Planner:
    return _planner.get()


def _current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


@contextlib.contextmanager
def inspecting(scope: Scope, *extents: int) -> Iterator[None]:
    """For work on indices and layouts. It has 64-bit integers where `extents` need them."""
    is_wide = max(extents, default=0) > housekeeping.MOST_ENTRIES
    widths = jax.enable_x64(True) if is_wide else contextlib.nullcontext()
    with planner().within(scope), jax.named_scope(INSPECT), widths:
        yield
