"""The state of one planning run: its options, and the scope and line being planned."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace

from sparse_jit_passes.support import machine

from ...backend import index_ops
from . import indices
from .memo import Memo
from .sites import Site

P = ParamSpec("P")
R = TypeVar("R")

# Ops under this name scope convert layouts. Staging may run them once and keep their results.
INSPECT = "sparse_jit_inspect"


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """The top level, or a body of control flow. Work on outer values is emitted in their scope."""

    trace: Any
    depth: int = 0
    is_loop: bool = False

    @property
    def is_outside_loop(self) -> bool:
        """Tell whether work in this scope is done once for all iterations of the current loop."""
        return planner().scope.is_loop and self is not planner().scope


def deepest(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth, default=planner().root)


class Resizable(NamedTuple):
    """A buffer whose capacity a direct call may correct, having seen the count."""

    capacity: int
    needed: jax.Array
    site: Site


class Count(NamedTuple):
    """What is known of a number of entries before the program runs."""

    likely: int
    room: int  # the capacity that a static size would have had
    most: int


class Escape(NamedTuple):
    """A value that is about to leave its scope, and so must have a static size."""

    what: str
    site: Site  # where the value is made
    nse: int | None


class Approach(NamedTuple):
    """How a program is planned. The defaults change only where the usual plan cannot serve."""

    is_dense: bool = False  # Every operation runs as it is written.
    recognises_solves: bool = True  # If false, a solve is planned step by step.
    raises_errors: bool = True  # If false, a failed check is left for `checkify` to report.
    counts_entries: bool = True  # If false, every intermediate has a static capacity.
    tiles_scores: bool = True  # If false, masked scores are built or listed like other values.
    # The kinds of matrices (see `kind_of`) for which no routine is recognised.
    dense_matrices: frozenset[Any] = frozenset()


class Planner:
    def __init__(self, max_dense_bytes: int, nse: int, capacities: Sequence[int] | None) -> None:
        """`capacities` holds what earlier runs found, or is None if shapes are static."""
        self.max_dense_bytes, self.nse, self.capacities = max_dense_bytes, nse, capacities
        self.approach = Approach()
        self.keeps_conversions = False  # Conversions are kept, in a separate stage.
        self.is_inlined = False  # The plan becomes part of an outer `jit`.
        self.kept_values: set[Any] = set()  # arguments whose conversions last from call to call
        self.machine, self.depends_on_runs, self.lists_entries = machine.host(), False, False
        # The kinds of matrices for which a routine has iterated, and those for which it could not.
        self.iterated: set[Any] = set()
        self.declined: set[Any] = set()
        self.resizables: list[Resizable] = []
        self.counts: dict[str, Count] = {}
        self.root = self.scope = Scope(_current_trace())
        # `site` is the step whose work is being emitted, `consumer` the step that asked for that
        # work, and `reader` the step that runs dense on its result.
        self.site = self.consumer = self.reader = Site("an argument")
        self.result: Any = None  # the value that is being built as a dense result
        self.result_limit: int | None = None  # the limit for `result`, in place of max_dense_bytes
        self.escape: Escape | None = None
        self.sparse_shapes: set[tuple[int, ...]] = set()  # the shapes of the sparse inputs
        self.fired: list[tuple[str, Site, Any]] = []  # each rewrite, with the value that it gave
        self.decisions: list[Any] = []  # one decision for each normal form
        self.obstacles: list[str] = []  # notes for `explain`
        self.memo = Memo()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _planner.set(self)
        try:
            yield
        finally:
            _planner.reset(token)

    @contextlib.contextmanager
    def setting(self, **fields: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextlib.contextmanager
    def within(self, scope: Scope | None = None, site: Site | None = None) -> Iterator[None]:
        scope, site = scope or self.scope, site or self.site
        line = source_info_util.user_context(site.origin.traceback)
        with self.setting(scope=scope, site=site), set_current_trace(scope.trace), line:
            yield

    @contextlib.contextmanager
    def planning(self, site: Site) -> Iterator[None]:
        line = source_info_util.user_context(site.origin.traceback)
        with self.setting(site=site, consumer=site), line:
            yield

    @property
    def can_resize(self) -> bool:
        return self.capacities is not None and self.scope is self.root

    def resizable(self, count_for: Callable[[int], jax.Array], bound: int, guess: int) -> int:
        """Return the capacity that earlier runs found for a count, or else `guess`.

        The caller must have checked `can_resize`.
        """
        assert self.capacities is not None
        known = self.capacities[len(self.resizables) :]
        capacity = max(min(known[0] if known else guess, bound, index_ops.MOST_ENTRIES), 1)
        self.resizables.append(Resizable(capacity, count_for(capacity), self.site))
        return capacity


_planner: contextvars.ContextVar[Planner] = contextvars.ContextVar("planner")
planner = _planner.get


def _current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


def branch(function: Callable[P, R], *, is_loop: bool = False) -> Callable[P, R]:
    """Wrap a function for JAX's control flow, so that each call of it gets a new scope."""

    def nested(*args: P.args, **kwargs: P.kwargs) -> R:
        with planner().setting(scope=Scope(_current_trace(), planner().scope.depth + 1, is_loop)):
            return function(*args, **kwargs)

    return nested


def loop_body(function: Callable[P, R]) -> Callable[P, R]:
    return branch(function, is_loop=True)


@contextlib.contextmanager
def inspecting(scope: Scope, *extents: int) -> Iterator[None]:
    """Emit work on indices and layouts in `scope`, with 64-bit integers if `extents` need them."""
    with planner().within(scope), jax.named_scope(INSPECT), indices.wide_enough(*extents):
        yield
