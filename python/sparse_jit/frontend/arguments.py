"""The flattened arguments of one call. Calls pass through this code often, so it is kept lean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ..arrays import containers
from ..errors import ArgumentError, OptionError
from .options import Selection


class Arguments:
    """The arguments of a call, split into static values, leaves and buffers.

    `operands` has one array for each leaf (the data, for a sparse one), and then all index buffers.
    `kinds` has None for a dense leaf. For a sparse leaf, it has the kind from
    `containers.take_apart` and the number of index buffers.
    """

    __slots__ = ("key", "kinds", "leaves", "operands", "static", "tree")

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], static: Selection | None
    ) -> None:
        self.static: tuple[Any, ...] = ()
        if static is not None:
            args, kwargs = self._set_aside(static, args, kwargs)
        self.tree: Any
        self.leaves, self.tree = jax.tree_util.tree_flatten((args, kwargs), containers.is_sparse)
        operands: list[Any] = []
        index: list[Any] = []
        kinds: list[tuple[Any, int] | None] = []
        for leaf in self.leaves:
            if containers.is_sparse(leaf):
                kind, leaf, buffers = containers.take_apart(leaf)
                index += buffers
                kinds.append((kind, len(buffers)))
            else:
                kinds.append(None)
            operands.append(leaf)
        self.operands: list[Any] = operands + index
        self.kinds: tuple[tuple[Any, int] | None, ...] = tuple(kinds)
        try:
            avals = tuple([operand.aval for operand in self.operands])
        except AttributeError:
            avals = tuple(map(self._aval, range(len(self.operands))))
        self.key = self.tree, self.static, self.kinds, avals

    @property
    def avals(self) -> tuple[Any, ...]:
        avals: tuple[Any, ...] = self.key[-1]
        return avals

    def _aval(self, n: int) -> Any:
        try:
            return jax.typeof(self.operands[n])
        except TypeError as error:
            raise OptionError(
                f"{self.name(n)} is a {type(self.operands[n]).__name__}, "
                "which is not an array that "
                "JAX or sparse_jit knows. Convert it, "
                "or list it in static_argnums or static_argnames."
            ) from error

    def _set_aside(
        self, static: Selection, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Move the static arguments into `self.static`, and return the other arguments."""
        positions = static.among(len(args))
        fixed = [(n, args[n]) for n in sorted(positions)] + [
            (k, kwargs[k]) for k in static.names if k in kwargs
        ]
        self.static = tuple((place, type(value), value) for place, value in fixed)
        try:
            hash(self.static)
        except TypeError as error:
            raise ArgumentError(f"static arguments must be hashable: {error}") from error
        return tuple(x for n, x in enumerate(args) if n not in positions), {
            k: x for k, x in kwargs.items() if k not in static.names
        }

    def name(self, leaf: int) -> str:
        """Name a leaf for messages, as in "argument 0['w']"."""
        paths = jax.tree_util.tree_flatten_with_path(self.tree.unflatten(range(len(self.leaves))))[
            0
        ]
        if leaf >= len(paths):
            return "an index buffer"
        _, first, *rest = paths[leaf][0]
        place = getattr(first, "key", None) or self.positions()[first.idx]
        return f"argument {place}{jax.tree_util.keystr(tuple(rest))}"

    def positions(self) -> list[int]:
        """Return the original positions of the positional arguments that are not static."""
        fixed = [place for place, _, _ in self.static if isinstance(place, int)]
        return [
            n for n in range(len(self.tree.children()[0].children()) + len(fixed)) if n not in fixed
        ]


def restore(
    tree: Any, static: Sequence[Any], leaves: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Rebuild `args` and `kwargs` from the static arguments and `leaves`."""
    dynamic, kwargs = tree.unflatten(leaves)
    args = list(dynamic)
    for place, _, value in static:
        if isinstance(place, int):
            args.insert(place, value)
        else:
            kwargs[place] = value
    return args, kwargs
