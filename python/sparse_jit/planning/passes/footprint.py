"""How much memory a plan takes at once. The estimate errs low, since XLA fuses and reuses."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from ..rules.table import Family, primitives_of
from ..state import counts, remarks
from ..state.jaxprs import INLINED
from ..state.sites import Site

# XLA computes these primitives where they are read, so by themselves they build no array.
FUSED = {"broadcast_in_dim", "iota", "squeeze", "transpose", "rev", "pad"}
FUSED |= {"slice", "dynamic_slice", "gather", "concatenate", remarks.remark_p.name}
FUSED |= primitives_of(Family.ELEMENTWISE)
# These primitives may compute an operand as they read it, or may overwrite it.
_SPARING = ("reduce", "arg", "scatter", "dynamic_update_slice", "while", "scan", "cond", "sort")


@dataclasses.dataclass(eq=False)
class Buffer:
    aval: Any
    site: Site
    first: int | None = None  # the step from which the array must exist, if it ever must
    last: int = 0

    @property
    def nbytes(self) -> int:
        return nbytes(self.aval)


class Peak(NamedTuple):
    nbytes: int = 0  # the size of all the arrays that exist at the peak
    largest: Buffer | None = None  # the largest of those arrays


class _Step(NamedTuple):
    equation: Any
    site: Site
    operands: Sequence[Buffer | None]  # None for an array that this jaxpr did not make
    results: Sequence[Buffer]


def nbytes(aval: Any) -> int:
    """Return an array's size in bytes, or 0 if its length is counted.

    The runtime checks an array of counted length when it knows the count.
    """
    is_static = isinstance(aval, jax.core.ShapedArray) and not counts.has_counted_axis(aval)
    return int(aval.size * aval.dtype.itemsize) if is_static else 0


class Footprint:
    """The lifetime of each array that a jaxpr makes."""

    def __init__(self, jaxpr: Any, caller: Site | None = None) -> None:
        steps: list[_Step] = []
        results = _inline(jaxpr, [None] * len(jaxpr.invars), caller, steps)
        self._bodies: dict[int, list[Footprint]] = {}
        for n, (equation, site, operands, outputs) in enumerate(steps):
            name = equation.primitive.name
            is_fused = name in FUSED or name == "reshape"
            needs_operands = not is_fused and not name.startswith(_SPARING)
            for buffer in filter(None, operands):
                buffer.last = n if needs_operands else max(buffer.last, n - 1)
                buffer.first = n if needs_operands and buffer.first is None else buffer.first
            for buffer in outputs:
                buffer.first, buffer.last = None if is_fused else n, n
            if bodies := [Footprint(body, site) for body in jaxprs_in_params(equation.params)]:
                self._bodies[n] = bodies
        for buffer in filter(None, results):
            buffer.last = len(steps)
            buffer.first = buffer.last if buffer.first is None else buffer.first
        made = (buffer for step in steps for buffer in step.results)
        self._buffers = [buffer for buffer in made if buffer.first is not None and buffer.nbytes]

    def largest(self, includes: Callable[[Any], bool] = lambda aval: True) -> int:
        """Return the bytes of the largest array among those whose type `includes` accepts."""
        inner = (body.largest(includes) for bodies in self._bodies.values() for body in bodies)
        return max([*inner, *(x.nbytes for x in self._buffers if includes(x.aval))], default=0)

    def peak(self, includes: Callable[[Any], bool] = lambda aval: True) -> Peak:
        """Return the peak memory of the arrays whose type `includes` accepts."""
        included = [buffer for buffer in self._buffers if includes(buffer.aval)]
        made, freed = collections.Counter[int | None](), collections.Counter[int]()
        for buffer in included:
            made[buffer.first] += buffer.nbytes
            freed[buffer.last] += buffer.nbytes
        alive, most, when, inside = 0, 0, 0, Peak()
        for n in range(max([*freed, *self._bodies], default=0) + 1):
            peaks = (body.peak(includes) for body in self._bodies.get(n, ()))
            inner = max(peaks, key=lambda peak: peak.nbytes, default=Peak())
            # A body writes its results into the step's results, so they are counted once.
            if (total := alive + max(made[n], inner.nbytes)) > most:
                most, when, inside = total, n, inner
            alive += made[n] - freed[n]
        then = [x for x in included if x.first is not None and x.first <= when <= x.last]
        arrays = filter(None, [inside.largest, *then])
        return Peak(most, max(arrays, key=lambda buffer: buffer.nbytes, default=None))


def _inline(
    jaxpr: Any, arguments: Sequence[Buffer | None], caller: Site | None, steps: list[_Step]
) -> list[Buffer | None]:
    """Append a jaxpr's steps to `steps`, inlining calls as XLA does, and return its results."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Buffer | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        site, operands = Site.of(equation, caller), read(equation.invars)
        results: Sequence[Buffer | None]
        if equation.primitive.name in INLINED:
            results = _inline(next(jaxprs_in_params(equation.params)), operands, site, steps)
        else:
            results = buffers = [Buffer(variable.aval, site) for variable in equation.outvars]
            steps.append(_Step(equation, site, operands, buffers))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
