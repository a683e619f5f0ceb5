"""Repeat a direct call on the same sparse arrays, without running Python's checks.

Checking the arguments in Python takes as long as a small product. So a call that took the slow path
is recorded here: what to read from the arguments, what those reads must give, and what to run.
runtime/shortcut.cc follows the record. It reads the fields of the named tuples by position, so
their order matters.

The *pool* is a list of the positional arguments, the dict of keywords, and everything that is read
from them. A *place* is an index into the pool.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.sparse import BCOO, BCSR
from jax.extend.core import find_top_trace
from jax.tree_util import tree_flatten, tree_leaves, treedef_is_leaf

from .. import runtime
from ..arrays.sparse_array import SparseArray
from ..execution.executable import Executable, Repeat
from ..execution.identity import ByIdentity
from ..planning.costs import thresholds
from ..planning.state.signature import DENSE
from .arguments import Arguments
from .tracing import Traced

_current_trace = functools.partial(find_top_trace, ())
with jax.core.eval_context():
    _TOP_LEVEL = _current_trace()  # the only trace under which a shortcut may be taken

MISS: Any = NotImplemented
# The fields are listed in the order in which JAX flattens them.
_FIELDS: dict[type, tuple[str, ...]] = {
    BCOO: ("data", "indices"),
    BCSR: ("data", "indices", "indptr"),
}

_Finish = Callable[..., Any]


class _Route(NamedTuple):
    """The instructions for filling a pool from the arguments of a call."""

    argument_count: int
    takes_keywords: bool
    reads: tuple[Any, ...]  # alternately a place, and an attribute or a function that gives a tuple
    facts: tuple[int, ...]  # the places of the items that must equal a recording's signature
    watched: tuple[int, ...]  # the places of the buffers that were converted


class _Recording(NamedTuple):
    """The work to do for a call whose facts equal `signature`."""

    signature: tuple[Any, ...]
    kept: tuple[Any, ...]
    inputs: tuple[int, ...]  # the places of the inputs of `run`, in the pool followed by `kept`
    run: Callable[..., list[Any]]
    finish: _Finish  # a function from the results' buffers and the shared ones to the answer
    shared: tuple[int, ...]  # the places of the index buffers that results share with arguments
    uses: Iterator[Any]  # The recording is valid until this iterator ends.


def is_top_level() -> bool:
    return _current_trace() is _TOP_LEVEL


def _flattened(value: Any) -> tuple[Any, ...]:
    leaves, tree = tree_flatten(value)
    return tree, *leaves


class _Reader:
    """A reader that fills a pool from one call, and records its reads as a route."""

    def __init__(self, arguments: Arguments) -> None:
        args, kwargs = arguments.tree.unflatten(arguments.leaves)
        self._start = len(args), bool(kwargs)
        self.pool = [*args, kwargs]
        self.facts: list[int] = []
        self.buffers: list[int] = []
        self._reads: list[Any] = []
        for place in range(len(args) + bool(kwargs)):
            self._take_apart(place)

    def read(self, place: int, names: Sequence[str]) -> list[int]:
        for name in names:
            self._reads += place, name
            self.pool.append(getattr(self.pool[place], name))
        return list(range(len(self.pool) - len(names), len(self.pool)))

    def route(self, watched: Sequence[int]) -> _Route:
        return _Route(*self._start, tuple(self._reads), tuple(self.facts), tuple(watched))

    def _spread(self, place: int, function: Callable[[Any], tuple[Any, ...]]) -> list[int]:
        first = len(self.pool)
        self._reads += place, function
        self.pool += function(self.pool[place])
        return list(range(first, len(self.pool)))

    def _take_apart(self, place: int) -> None:
        value = self.pool[place]
        if isinstance(value, jax.Array):
            self.buffers.append(place)
        elif fields := _FIELDS.get(type(value)):
            self.facts += self.read(place, ("__class__", "shape"))
            self.buffers += self.read(place, fields)
        elif type(value) is SparseArray:
            self.facts += self.read(place, ("__class__", "_layout"))
            self.buffers += self.read(place, ("data",))
            if not value._layout.static:
                self.buffers += self._spread(self.read(place, ("_indices",))[0], tuple)
        else:
            tree, *leaves = self._spread(place, _flattened)
            self.facts.append(tree)
            self.buffers += leaves


class Shortcuts:
    """The shortcuts of one function.

    A shortcut is found by the identity of the buffers that were converted, and is freed with them.
    """

    def __init__(self) -> None:
        self.take: Callable[[tuple[Any, ...], dict[str, Any]], Any] = lambda args, kwargs: MISS
        self._tables: dict[_Route, ByIdentity[tuple[_Recording, ...]]] = {}

    def record(self, arguments: Arguments, traced: Traced, executable: Executable) -> None:
        if not runtime.is_built() or (repeat := executable.repeat(arguments.operands)) is None:
            return
        if not all(isinstance(buffer, jax.Array) for buffer in tree_leaves(arguments.leaves)):
            return
        reader = _Reader(arguments)
        pool, buffers = reader.pool, reader.buffers
        numbers, constants = _places(arguments, len(buffers))
        if constants and any(
            k and n not in repeat.converted for n, k in enumerate(arguments.kinds)
        ):
            return  # The recording would hold a static pattern, with no watched values to free it.
        converted = [numbers[n] for n in repeat.converted]
        watched = [buffers[n] for n in converted if n < len(buffers)]
        for place in sorted(set(buffers) - set(watched)):
            reader.facts += reader.read(place, ["aval"])

        kept = (*constants, *repeat.kept)
        places = [*buffers, *range(len(pool), len(pool) + len(kept))]
        operands = [*(places[n] for n in numbers), *places[len(buffers) + len(constants) :]]
        arrays = [pool[place] for place in watched]
        finish, shared = _finisher(traced, repeat, arguments.leaves)
        uses = thresholds.PROVISIONAL_CALLS if repeat.is_provisional else sys.maxsize
        recording = _Recording(
            tuple(pool[place] for place in reader.facts), kept,
            tuple(repeat.stage.pick(operands)), repeat.stage.jitted,
            finish, tuple(buffers[n] for n in shared),
            itertools.repeat(True, uses),
        )  # fmt: skip
        table = self._table_for(reader.route(watched))
        others = [each for each in table.get(arrays) or () if operator.length_hint(each.uses)]
        table.put(arrays, (recording, *others)[: thresholds.MOST_RECORDINGS])

    def _table_for(self, route: _Route) -> ByIdentity[tuple[_Recording, ...]]:
        tables = self._tables
        if route not in tables:
            tables = {
                route: ByIdentity(),
                **dict(list(tables.items())[: thresholds.MOST_ROUTES - 1]),
            }
            routes = tuple((*each, table.entries) for each, table in tables.items())
            self._tables, self.take = tables, runtime.shortcut((_current_trace, _TOP_LEVEL, routes))
        return tables[route]


def _finisher(traced: Traced, repeat: Repeat, leaves: Sequence[Any]) -> tuple[_Finish, list[int]]:
    """Return a function that makes the answer from the results' buffers.

    Also return the numbers of the arguments' buffers that the function needs, which are the index
    buffers that results share with arguments.
    """
    unflatten: Callable[[Any], Any] = traced.result_tree.unflatten
    if all(output is DENSE for output in repeat.outputs):
        is_one = len(repeat.outputs) == 1 and treedef_is_leaf(traced.result_tree)
        return operator.itemgetter(0) if is_one else unflatten, []
    tree: Any
    buffers_of_leaves, tree = tree_flatten(list(leaves))
    count = sum(output.buffer_count for output in repeat.outputs)
    numbered = tree.unflatten(range(count, count + len(buffers_of_leaves)))
    arrays: Any
    templates = traced.arrays(repeat.outputs, list(range(count)), numbered)
    order, arrays = tree_flatten(templates)
    shared = [n for n in dict.fromkeys(order) if n >= count]
    order = [n if n < count else count + shared.index(n) for n in order]
    if not repeat.trim and treedef_is_leaf(traced.result_tree):
        return _like(templates[0], order), [n - count for n in shared]
    trim = repeat.trim or list

    def finish(results: Sequence[Any], *indices: Any) -> Any:
        buffers = (*trim(results), *indices)
        return unflatten(arrays.unflatten([buffers[n] for n in order]))

    return finish, [n - count for n in shared]


def _like(template: Any, order: list[int]) -> _Finish:
    """Return a function that makes a sparse array like `template` from buffers.

    Unflattening a pytree would take three times as long.
    """
    if isinstance(template, SparseArray):

        def assemble(results: Sequence[Any], *indices: Any) -> Any:
            buffers = (*results, *indices)
            return SparseArray._assemble(template._layout, [buffers[n] for n in order])

        return assemble
    kind, attributes = type(template), vars(template)
    fields = list(zip(_FIELDS[kind], order, strict=True))

    def copy(results: Sequence[Any]) -> Any:
        array = object.__new__(kind)
        array.__dict__ = copied = attributes.copy()
        for name, n in fields:
            copied[name] = results[n]
        return array

    return copy


def _places(arguments: Arguments, buffer_count: int) -> tuple[list[int], list[Any]]:
    """Return the number of each operand's buffer, and the buffers of the static patterns.

    The buffers of the arguments' leaves are numbered first, and those of static patterns after
    them.
    """
    firsts, index, constants, start = [], [], [], 0
    remaining = iter(arguments.operands[len(arguments.leaves) :])
    for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True):
        number_by_id = {id(buffer): start + n for n, buffer in enumerate(tree_leaves(leaf))}
        for _ in range(kind[1] if kind else 0):
            operand = next(remaining)
            if id(operand) not in number_by_id:
                constants.append(operand)
            index.append(number_by_id.get(id(operand), buffer_count + len(constants) - 1))
        firsts.append(start)
        start += len(tree_leaves(leaf))
    return firsts + index, constants
