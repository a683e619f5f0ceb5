"""Which equations of a plan make and read each variable, and which only rename its bytes."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Literal

from ..state.jaxprs import variables

_MAY_KEEP_ORDER = ("reshape", "broadcast_in_dim", "squeeze", "slice", "pad", "transpose")


def keeps_every_byte(equation: Any) -> bool:
    """Tell whether `equation` only gives its operand's bytes another shape."""
    if equation.primitive.name not in _MAY_KEEP_ORDER:
        return False
    params, old, new = equation.params, equation.invars[0].aval, equation.outvars[0].aval
    axes = [axis for axis in params.get("permutation", ()) if old.shape[axis] > 1]
    axes += params.get("broadcast_dimensions", ())
    is_padded = any(map(any, params.get("padding_config", ())))
    is_transposed = equation.primitive.name == "reshape" and params["dimensions"] is not None
    return old.size == new.size and axes == sorted(axes) and not is_padded and not is_transposed


class Dataflow:
    """The maker and the readers of each variable.

    An equation is known by its place in the list. The outputs are read at the place `end`.
    """

    def __init__(self, equations: list[Any], outputs: Iterable[Any]) -> None:
        self.equations, self.end = equations, len(equations)
        self.makers = {x: at for at, each in enumerate(equations) for x in each.outvars}
        self.readers: dict[Any, set[int]] = collections.defaultdict(set)
        for at, atoms in enumerate([*(each.invars for each in equations), outputs]):
            for variable in variables(atoms):
                self.readers[variable].add(at)

    def maker(self, atom: Any) -> Any:
        """Return the equation that makes `atom`, or None for an input or a literal."""
        at = None if isinstance(atom, Literal) else self.makers.get(atom)
        return None if at is None else self.equations[at]

    def before_reshapes(self, atom: Any) -> Any:
        """Return the earliest variable that has the same bytes as `atom`."""
        while (maker := self.maker(atom)) is not None and keeps_every_byte(maker):
            atom = maker.invars[0]
        return atom

    def before_broadcasts(self, atom: Any) -> tuple[Any, list[int]]:
        """Return the array that `atom` repeats, and the axes of `atom` along which it runs."""
        axes, maker = [n for n, size in enumerate(atom.aval.shape) if size > 1], self.maker(atom)
        if maker is None or maker.primitive.name != "broadcast_in_dim":
            return atom, axes
        source, inner_axes = self.before_broadcasts(maker.invars[0])
        moved = [int(maker.params["broadcast_dimensions"][axis]) for axis in inner_axes]
        return (source, moved) if moved == sorted(moved) else (atom, axes)
