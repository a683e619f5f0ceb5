"""The options of `sparse_jit`, checked once."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..arrays.containers import is_sparse
from ..backend.index_ops import MOST_ENTRIES
from ..errors import ArgumentError, OptionError
from ..planning.state.signature import DENSE, Kind, Output

_KINDS = {None: Kind.AUTO, "dense": Kind.DENSE, "sparse": Kind.SPARSE}
_JIT_OPTIONS = frozenset(inspect.signature(jax.jit).parameters) - {"fun"}


@dataclasses.dataclass(frozen=True)
class Selection:
    """Some of a function's parameters, by position and by name."""

    positions: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], options: Mapping[str, Any], prefix: str) -> Selection:
        """Read the options `{prefix}_argnums` and `{prefix}_argnames`.

        As in `jax.jit`, if only one of the two is given, the other follows from the signature.
        """
        given = options.get(f"{prefix}_argnums"), options.get(f"{prefix}_argnames")
        positions, names = (
            () if x is None else (x,) if isinstance(x, (int, str)) else tuple(x) for x in given
        )
        if (given[0] is None) != (given[1] is None):
            try:
                parameters = list(inspect.signature(function).parameters.values())
            except (TypeError, ValueError):
                parameters = []
            either = [
                (n, p.name) for n, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD
            ]
            both = [(n, name) for n, name in either if n in positions or name in names]
            positions, names = (
                (*positions, *(n for n, _ in both)),
                (*names, *(name for _, name in both)),
            )
        return cls(tuple(dict.fromkeys(positions)), tuple(dict.fromkeys(names)))

    def __bool__(self) -> bool:
        return bool(self.positions or self.names)

    def among(self, count: int) -> set[int]:
        """Return the selected positions among `count` arguments, with negative ones wrapped."""
        return {n % count for n in self.positions if -count <= n < count}


@dataclasses.dataclass(frozen=True)
class Options:
    output_format: Any
    nse: Any
    max_dense_bytes: int
    jit: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.jit) - _JIT_OPTIONS):
            raise OptionError(
                f"sparse_jit has no option {unknown[0]!r}. It takes output_format, nse, "
                "max_dense_bytes, and those of jax.jit."
            )
        for format in jax.tree.leaves(self.output_format):
            if not (callable(format) or isinstance(format, Output)) and format not in (
                "dense",
                "sparse",
            ):
                raise ArgumentError(
                    f"unknown output_format {format!r}. Use None, 'dense', 'sparse', "
                    "or a pytree of these."
                )
        for nse in jax.tree.leaves(self.nse):
            check_count("nse", nse)
        if (
            isinstance(self.max_dense_bytes, bool)
            or not isinstance(self.max_dense_bytes, numbers.Real)
            or not self.max_dense_bytes >= 0
        ):
            raise ArgumentError(
                f"max_dense_bytes must be a number of bytes, not {self.max_dense_bytes!r}"
            )

    @property
    def asks_for_sparse(self) -> bool:
        return any(format != "dense" for format in jax.tree.leaves(self.output_format))

    @property
    def largest_nse(self) -> int | None:
        return max(map(int, jax.tree.leaves(self.nse)), default=None)

    def per_result(self, name: str, results: Any) -> list[Any]:
        """Return the value of the option `name` for each array among `results`."""
        prefix, spread = getattr(self, name), []

        def spread_over(choice: Any, subtree: Any) -> None:
            spread.extend([choice] * len(jax.tree.leaves(subtree, is_sparse)))

        try:
            jax.tree.map(spread_over, prefix, results, is_leaf=lambda x: x is None)
        except ValueError as error:
            structure = jax.tree.structure(results, is_sparse)
            raise ArgumentError(
                f"{name}={prefix!r} does not match the results, {structure}. Give one value, "
                "or a pytree prefix of them."
            ) from error
        return spread


def output_for(format: Any, nse: Any, aval: Any) -> Output:
    """Return the `Output` for one result, from the options that apply to it.

    Besides what a user may pass, `format` may be an `Output`, from the operators, or a function
    from a shape to a storage, from `asarray`.
    """
    nse = None if nse is None else int(nse)
    if isinstance(format, Output):
        return format
    if callable(format):
        return Output(Kind.NEW, storage=format(aval.shape), nse=nse)
    return DENSE if format == "dense" else Output(_KINDS[format], nse=nse)


def check_count(name: str, count: Any) -> None:
    try:
        is_count = not isinstance(count, bool) and 0 <= operator.index(count) <= MOST_ENTRIES
    except TypeError:
        is_count = False
    if not is_count:
        raise ArgumentError(
            f"{name} must be a whole number from 0 to {MOST_ENTRIES:,}, not {count!r}"
        )
