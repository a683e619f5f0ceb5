"""Under an outer `jit`, finding the conversions that the runtime should remember.

A conversion is a pure function of some arrays of indices, its *sources*. Conversions with the same
sources form a *group*. A group becomes one step, which is skipped if the runtime has its results
for equal sources.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, jaxprs_in_params

from ...backend.custom_call import index_op_p, kernel_p
from ...backend.kernel import Kernel, export
from ..costs import thresholds
from ..state import counts, indices
from ..state.context import INSPECT
from ..state.counts import count_p
from ..state.jaxprs import equations as all_equations
from ..state.jaxprs import variables
from .rules import PLAIN
from .stream import can_be_held

# The operands of this primitive are the arrays that are compared, and then the rest. Its last
# result is a serial number, which a later step compares in place of the same sources.
remembered_p = Primitive("sparse_remembered")
# These operations on indices take far longer for an entry than comparing its indices does.
_EXPENSIVE = {"rank", "transpose", "group_rows", "sort_rows", "pack_bits", "take"}
_EXPENSIVE |= {"widest_level", "list_factor"}
_REPEATABLE = PLAIN | {"jit", "cond", "while", "scan", counts.AS_NUMBER}
_REPEATABLE |= {each.name for each in (kernel_p, index_op_p, count_p, counts.recount_p)}
_FOR_PEOPLE = {"where", "reason", "remark"}  # parameters that serve only for messages

Sources = frozenset[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Conversion:
    equations: Sequence[Any]
    constants: Mapping[Any, Any]
    compared: int  # the number of operands that are compared
    work: int  # a hash of all of the above, which names the conversion in any process


class _Cut(NamedTuple):
    """A part of a program: the places of its equations, and the variables that it is given."""

    places: list[int]
    inputs: list[Any]


class _Program:
    """A plan's equations, with the sources of each variable that only conversions lead to."""

    def __init__(
        self, equations: Sequence[Any], constants: Mapping[Any, Any], with_values: bool
    ) -> None:
        self.equations, self.constants, self._with_values = equations, constants, with_values
        self.places = {x: at for at, each in enumerate(equations) for x in each.outvars}
        self.counts = {x.params["name"]: x for x in equations if x.primitive is count_p}
        self.sources: dict[Any, Sources] = dict.fromkeys(constants, frozenset())
        # Free variables read no array, and are computed wherever they are needed.
        self.free: set[Any] = set()
        for equation in equations:
            parts = [self.sources.get(x, self._as_source(x)) for x in self.needs(equation)]
            is_free = self.free.issuperset(variables(equation.invars))
            is_free &= equation.primitive not in (count_p, kernel_p, index_op_p)
            is_conversion = is_free or INSPECT in str(equation.source_info.name_stack)
            if is_conversion and None not in parts and _can_be_remembered(equation):
                sources = frozenset().union(*filter(None, parts))
                self.sources |= dict.fromkeys(equation.outvars, sources)
                self.free.update(equation.outvars if is_free else ())

    def _as_source(self, variable: Any) -> Sources | None:
        """Return `variable` as a set of sources, or None unless its contents are likely to recur.

        XLA's arrays of indices are likely to recur, and so are arguments if `with_values` is set.
        """
        aval = variable.aval
        if not can_be_held(aval) or counts.has_counted_axis(aval):
            return None
        is_likely = aval.dtype.kind in "iub" or (self._with_values and variable not in self.places)
        return frozenset([variable]) if is_likely else None

    def needs(self, equation: Any) -> list[Any]:
        """Return the operands of `equation`, and the variables of the counts in its shapes."""
        makers = (self.counts.get(name) for name in sorted(counts.names_of(equation)))
        numbers = (maker.outvars[0] for maker in makers if maker and maker is not equation)
        return [*variables(equation.invars), *numbers]

    def group_of(self, variable: Any) -> Sources | None:
        is_made = variable in self.places and variable not in self.free
        return self.sources.get(variable) if is_made else None

    def in_order(self, made: Iterable[Any]) -> list[Any]:
        """Sort variables in the order in which they are made, the same in every process."""
        return sorted(
            made, key=lambda x: (at := self.places[x], self.equations[at].outvars.index(x))
        )

    def cut(self, wanted: Iterable[Any], is_given: Callable[[Any], bool]) -> _Cut:
        """Return the part of the program that computes `wanted` from inputs and given variables."""
        found, inputs, pending = set[int](), dict[Any, None](), list(wanted)
        while pending:
            variable = pending.pop()
            if variable not in self.places or is_given(variable):
                inputs[variable] = None
            elif (at := self.places[variable]) not in found:
                found.add(at)
                pending += self.needs(self.equations[at])
        return _Cut(sorted(found), list(inputs))

    def worthwhile(self, outputs: Sequence[Any]) -> set[Sources]:
        """Return the groups that take much longer than comparing their sources does."""
        likely = {name: equation.params["likely"] for name, equation in self.counts.items()}
        read = set(variables([*outputs, *(x for each in self.equations for x in each.invars)]))
        work = collections.Counter[Sources]()
        for equation in (x for x in self.equations if x.outvars and _is_expensive(x, read)):
            if (group := self.group_of(equation.outvars[0])) is not None:
                sizes = (atom.aval.size for atom in (*equation.invars, *equation.outvars))
                work[group] += max(int(counts.evaluated(size, likely)) for size in sizes)
        return {
            group
            for group, entries in work.items()
            if entries >= thresholds.LEAST_REMEMBERED
            and entries * thresholds.COMPARED_PER_ENTRY >= sum(x.aval.size for x in group)
        }

    def step(self, group: Sources, results: list[Any], serials: Mapping[Sources, Any]) -> Any:
        """Return the equation that replaces `group`. It may read other groups in `serials`."""
        smaller = set(serials) - {group}
        whole = self.cut(results, group.__contains__)
        remainder = self.cut(results, lambda x: x in group or self.group_of(x) in smaller)
        read = dict.fromkeys(
            x for x in map(self.group_of, remainder.inputs) if x is not None and x in smaller
        )
        sources = [x for x in whole.inputs if x in group]
        compared = [x for x in sources if not any(x in other for other in read)]
        # Layers that are alike get a name each, so that each one's first weights are kept.
        fingerprint = _Fingerprint(self.constants, seed=list(serials).index(group))
        fingerprint.add(sources, indices.pick(self.equations, whole.places), results + compared)
        compared += (serials[other] for other in read)
        others = [x for x in remainder.inputs if x not in compared and x not in self.constants]
        equations = indices.pick(self.equations, remainder.places)
        conversion = Conversion(equations, self.constants, len(compared), fingerprint.number)
        return equations[-1].replace(
            primitive=remembered_p, invars=compared + others, outvars=[*results, serials[group]],
            params={"conversion": conversion},
        )  # fmt: skip


def with_remembered(
    equations: Sequence[Any],
    outputs: Sequence[Any],
    constants: Mapping[Any, Any],
    with_values: bool,
) -> list[Any]:
    """Return the same program, with one equation in place of each group worth remembering.

    `with_values` lets the numbers of an argument be a source too.
    """
    program = _Program(equations, constants, with_values)
    if not (chosen := program.worthwhile(outputs)):
        return list(equations)
    serial = jax.core.ShapedArray((), np.int64)
    serials = {x: Var(serial) for x in map(program.group_of, program.places) if x in chosen}
    with_effects = [at for at, equation in enumerate(equations) if equation.effects]
    needed = variables(outputs) + [x for at in with_effects for x in program.needs(equations[at])]
    # The sources of a step may come from the rest of the program, which may read earlier steps.
    needed += (source for group in serials for source in group)
    rest = program.cut(needed, lambda x: program.group_of(x) in chosen)
    timed = [((at, 0), equations[at]) for at in {*rest.places, *with_effects}]
    wanted = set(rest.inputs)
    # A group may read groups with fewer sources, so larger groups say first what they need.
    for group in sorted(serials, key=len, reverse=True):
        if results := [x for x in wanted if program.group_of(x) == group]:
            step = program.step(group, program.in_order(results), serials)
            wanted.update(step.invars)
            ready = max((program.places.get(x, -1) for x in group), default=-1)
            timed.append(((ready, 1 + len(group)), step))
    return [equation for _, equation in sorted(timed, key=lambda each: each[0])]


def _can_be_remembered(equation: Any) -> bool:
    """Tell whether the results of `equation` can be remembered.

    Those of a callback or of a random draw cannot, and become sources instead.
    """
    inner = (x for body in jaxprs_in_params(equation.params) for x in all_equations(body))
    is_plain = all(each.primitive.name in _REPEATABLE for each in (equation, *inner))
    return is_plain and not equation.effects and all(can_be_held(x.aval) for x in equation.outvars)


def _is_expensive(equation: Any, read: set[Any]) -> bool:
    if equation.primitive is not index_op_p:
        return equation.primitive is kernel_p
    is_sort = equation.params["name"] == "compress" and equation.outvars[-1] in read
    return is_sort or equation.params["name"] in _EXPENSIVE


class _Fingerprint:
    """A hash of what some equations compute. Nothing in the hash depends on the process."""

    def __init__(self, constants: Mapping[Any, Any], seed: int) -> None:
        self._hash, self._constants = hashlib.sha256(str(seed).encode()), constants
        self._numbers: dict[Any, int] = {}

    @property
    def number(self) -> int:
        return int.from_bytes(self._hash.digest()[: np.int64().itemsize], signed=True)

    def add(self, inputs: Sequence[Any], equations: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._atoms(inputs)
        for equation in equations:
            self._text(equation.primitive.name)
            self._atoms([*equation.invars, *equation.outvars])
            for name, param in sorted(equation.params.items()):
                self._param(None if name in _FOR_PEOPLE else param)
        self._atoms(outputs)

    def _text(self, part: object) -> None:
        self._hash.update(f"{part};".encode())

    def _array(self, array: Any) -> None:
        self._hash.update(np.asarray(array).tobytes())

    def _atoms(self, atoms: Sequence[Any]) -> None:
        for atom in atoms:
            if isinstance(atom, Literal):
                self._array(atom.val)
            elif atom in self._constants and atom not in self._numbers:
                self._array(self._constants[atom])
            is_named = not isinstance(atom, Literal)
            self._text((is_named and self._numbers.setdefault(atom, len(self._numbers)), atom.aval))

    def _param(self, param: Any) -> None:
        if isinstance(param, (Jaxpr, ClosedJaxpr)):
            jaxpr = getattr(param, "jaxpr", param)
            for constant in getattr(param, "consts", ()):
                self._array(constant)
            self.add([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        elif type(param) is tuple:
            self._text(len(param))
            for part in param:
                self._param(part)
        else:
            self._text(export(param) if isinstance(param, Kernel) else repr(param))
