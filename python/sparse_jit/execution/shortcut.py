"""Repeating a direct call on the same sparse arrays, with as little Python as there can be."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.sparse import BCOO, BCSR
from jax.tree_util import tree_flatten, tree_leaves

from .. import settings
from ..arguments import Arguments
from ..planning.signature import DENSE
from ..tracing import Traced
from .executable import Repeat
from .identity import ByIdentity
from .runner import picker

MISS = object()
_AVAL, _IS_DELETED = operator.attrgetter("aval"), operator.methodcaller("is_deleted")


@dataclasses.dataclass(frozen=True, slots=True)
class _Recording:
    signature: list[Any]
    kept: list[Any]
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # from the buffers, followed by `kept`
    run: Callable[..., list[Any]]
    finish: Callable[[list[Any]], Any]


def _flatten(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The buffers, and the structure. JAX's own flattening of a BCOO takes twice as long."""
    buffers: list[Any] = []
    structure: list[Any] = [settings.for_tracing(), len(args)]
    arg: Any
    for arg in (*args, kwargs) if kwargs else args:
        kind = type(arg)
        if kind is BCSR:
            buffers += arg.data, arg.indices, arg.indptr
            structure += kind, arg.shape
        elif kind is BCOO:
            buffers += arg.data, arg.indices
            structure += kind, arg.shape
        elif hasattr(arg, "aval"):
            buffers.append(arg)
            structure.append(None)
        else:
            leaves, tree = tree_flatten(arg)
            buffers += leaves
            structure.append(tree)
    return buffers, structure


class Shortcuts:
    """Each is found by the identity of the buffers that were converted, and goes with them."""

    def __init__(self) -> None:
        self._table: tuple[list[int], ByIdentity[_Recording]] = [], ByIdentity()

    def take(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or `MISS`."""
        places, recordings = self._table
        if not places:
            return MISS
        try:
            buffers, signature = _flatten(args, kwargs)
            # Equal avals are nearly always one object, so comparing them runs no Python.
            signature += map(_AVAL, buffers)
            watched = list(map(buffers.__getitem__, places))
        except (IndexError, AttributeError):
            return MISS
        found = recordings.get(watched)
        if found is None or found.signature != signature or any(map(_IS_DELETED, watched)):
            return MISS
        return found.finish(found.run(*found.pick(buffers + found.kept)))

    def record(self, arguments: Arguments, traced: Traced, repeat: Repeat) -> None:
        def rebuilt(results: list[Any]) -> Any:
            return traced.results(*repeat.finish(results), ())

        is_dense = all(output is DENSE for output in repeat.outputs)
        finish = traced.result_tree.unflatten if is_dense else rebuilt
        buffers, structure = _flatten(*arguments.tree.unflatten(arguments.leaves))
        if not all(isinstance(buffer, jax.Array) for buffer in buffers):
            return
        places, constants = _places(arguments, buffers)
        watched = [places[n] for n in repeat.converted if places[n] < len(buffers)]
        first_kept = len(buffers) + len(constants)
        places += range(first_kept, first_kept + len(repeat.kept))
        pick = picker([places[n] for n in repeat.stage.places])
        signature, kept = [*structure, *map(_AVAL, buffers)], constants + repeat.kept
        if self._table[0] != watched:
            self._table = watched, ByIdentity()
        own, recordings = self._table
        if own == watched:
            recording = _Recording(signature, kept, pick, repeat.stage.jitted, finish)
            recordings.put([buffers[place] for place in watched], recording)


def _places(arguments: Arguments, buffers: list[Any]) -> tuple[list[int], list[Any]]:
    """Where each operand is among the buffers, or after them, among the static patterns."""
    firsts, index, constants, start = [], [], [], 0
    remaining = iter(arguments.operands[len(arguments.leaves) :])
    for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True):
        own = {id(buffer): start + n for n, buffer in enumerate(tree_leaves(leaf))}
        for _ in range(kind[1] if kind else 0):
            operand = next(remaining)
            if id(operand) not in own:
                constants.append(operand)
            index.append(own.get(id(operand), len(buffers) + len(constants) - 1))
        firsts.append(start)
        start += len(tree_leaves(leaf))
    return firsts + index, constants
