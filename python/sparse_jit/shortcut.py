"""Repeating a direct call on the same sparse arrays, with as little Python as there can be.

Beside XLA's dispatch, which fills the instruction cache, generic loops over the arguments cost as
much as the dispatch itself. So the checks are written out for the arguments at hand.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.sparse import BCOO, BCSR
from jax.extend.core import find_top_trace
from jax.tree_util import tree_flatten, tree_leaves

from . import settings
from .arguments import Arguments
from .execution import launch
from .execution.executable import Executable, Repeat
from .execution.identity import ByIdentity
from .planning.signature import DENSE
from .tracing import Traced

with jax.core.eval_context():
    TOP_LEVEL = find_top_trace(())  # the only trace under which a shortcut may be taken

MISS = object()
_MOST_SIGNATURES = 8  # for the same sparse arrays
# In the order in which JAX flattens them.
_FIELDS: dict[type, tuple[str, ...]] = {
    BCOO: ("data", "indices"),
    BCSR: ("data", "indices", "indptr"),
}

_TAKE = """
def take(args, kwargs):
    try:
        {unpack}
        signature = for_tracing(), {signature}
        for found in recordings.by_ids(({ids})) or ():
            if found.signature == signature and not ({deleted}):
                break
        else:
            return MISS
    except (AttributeError, ValueError):
        return MISS
    kept = found.kept
    return found.finish(found.run({inputs}))
"""


@dataclasses.dataclass(frozen=True, slots=True)
class _Recording:
    signature: tuple[Any, ...]
    kept: list[Any]
    run: Callable[..., list[Any]]
    finish: Callable[[list[Any]], Any]


class _Reader:
    """Statements that put each buffer into a variable, and what else must be as it is now."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = [f"arg{n}" for n in range(len(args))]
        self.statements = [f"[{', '.join(names)}] = args"]
        self.buffers: dict[str, Any] = {}
        self.facts: dict[str, Any] = {} if kwargs else {"kwargs": {}}
        for name, value in [*zip(names, args, strict=True), *[("kwargs", kwargs)] * bool(kwargs)]:
            self._read(name, value)

    def _read(self, name: str, value: Any) -> None:
        if isinstance(value, jax.Array):
            self.buffers[name] = value
        elif fields := _FIELDS.get(type(value)):
            self.facts |= {f"type({name})": type(value), f"{name}.shape": value.shape}
            self.statements += [f"{name}_{field} = {name}.{field}" for field in fields]
            self.buffers |= {f"{name}_{field}": getattr(value, field) for field in fields}
        else:
            leaves, self.facts[f"{name}_tree"] = tree_flatten(value)
            own = {f"{name}_{n}": leaf for n, leaf in enumerate(leaves)}
            self.statements.append(f"[{', '.join(own)}], {name}_tree = tree_flatten({name})")
            self.buffers |= own


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<sparse_jit shortcut>", "exec")


class Shortcuts:
    """Each is found by the identity of the buffers that were converted, and goes with them."""

    def __init__(self) -> None:
        self.take: Callable[[Sequence[Any], dict[str, Any]], Any] = lambda args, kwargs: MISS
        self._table: tuple[str, ByIdentity[list[_Recording]]] = "", ByIdentity()

    def record(self, arguments: Arguments, traced: Traced, executable: Executable) -> None:
        if (repeat := executable.repeat(arguments.operands)) is None:
            return
        reader = _Reader(*arguments.tree.unflatten(arguments.leaves))
        if not all(isinstance(buffer, jax.Array) for buffer in reader.buffers.values()):
            return
        places, constants = _places(arguments, len(reader.buffers))
        kept = constants + repeat.kept
        names = [*reader.buffers, *(f"kept[{n}]" for n in range(len(kept)))]
        pool = [*(names[place] for place in places), *names[len(names) - len(repeat.kept) :]]
        watched = [pool[n] for n in repeat.converted if pool[n] in reader.buffers]
        others = {name: x for name, x in reader.buffers.items() if name not in watched}
        facts = reader.facts | {f"{name}.aval": x.aval for name, x in others.items()}
        source = _TAKE.format(
            unpack="; ".join(reader.statements),
            ids="".join(f"id({name}), " for name in watched),
            signature=", ".join(facts),
            deleted=" or ".join(f"{name}.is_deleted()" for name in watched) or False,
            inputs=", ".join(pool[n] for n in repeat.stage.places),
        )

        finish = _finisher(traced, repeat)
        signature = settings.for_tracing(), *facts.values()
        arrays = [reader.buffers[name] for name in watched]
        recording = _Recording(
            signature, kept, _quickest(repeat, arguments.operands, arrays), finish
        )
        recordings = self._recordings_for(source)
        recordings.put(arrays, [recording, *(recordings.get(arrays) or ())][:_MOST_SIGNATURES])

    def _recordings_for(self, source: str) -> ByIdentity[list[_Recording]]:
        current, recordings = self._table
        if current != source:
            recordings = ByIdentity()
            scope: dict[str, Any] = {"recordings": recordings, "MISS": MISS}
            scope |= {"for_tracing": settings.for_tracing, "tree_flatten": tree_flatten}
            exec(_compiled(source), scope)
            self._table, self.take = (source, recordings), scope["take"]
        return recordings


def _finisher(traced: Traced, repeat: Repeat) -> Callable[[list[Any]], Any]:
    """From the buffers of the results to what the caller gets."""
    if (trim := repeat.trim) is not None:
        return lambda results: traced.results(repeat.outputs, trim(results), ())
    unflatten: Callable[[Any], Any] = traced.result_tree.unflatten
    if all(output is DENSE for output in repeat.outputs):
        return unflatten
    numbers = range(sum(output.buffer_count for output in repeat.outputs))
    arrays: Any
    order, arrays = tree_flatten(traced.arrays(repeat.outputs, list(numbers), ()))
    return lambda results: unflatten(arrays.unflatten([results[n] for n in order]))


def _quickest(repeat: Repeat, operands: list[Any], watched: list[Any]) -> launch.Run:
    stage, count = repeat.stage, len(operands)
    if stage.lone_kernel is None:
        return stage.jitted
    inputs, ids = stage.pick(operands + repeat.kept), set(map(id, watched))
    same = [
        n for n, place in enumerate(stage.places) if place >= count or place in repeat.converted
    ]
    return launch.bare(
        stage.lone_kernel, inputs, stage.jitted,
        kept=[n for n in same if id(inputs[n]) not in ids],
        watched=[n for n in same if id(inputs[n]) in ids],
    )  # fmt: skip


def _places(arguments: Arguments, buffer_count: int) -> tuple[list[int], list[Any]]:
    """Where each operand is among the buffers, or after them, among the static patterns."""
    firsts, index, constants, start = [], [], [], 0
    remaining = iter(arguments.operands[len(arguments.leaves) :])
    for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True):
        own = {id(buffer): start + n for n, buffer in enumerate(tree_leaves(leaf))}
        for _ in range(kind[1] if kind else 0):
            operand = next(remaining)
            if id(operand) not in own:
                constants.append(operand)
            index.append(own.get(id(operand), buffer_count + len(constants) - 1))
        firsts.append(start)
        start += len(tree_leaves(leaf))
    return firsts + index, constants
