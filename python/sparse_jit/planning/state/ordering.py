"""A canonical order for a program's results and equations.

A value answers from the forms that it has already, so a plan depends on who asks first. The order
of asking therefore follows from what the program computes, and not from how its results are listed.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from .jaxprs import equations, has_effects, variables

# A variable's key is the length of the longest path to it, and a digest of what it computes.
_Key = tuple[int, int]


def result_order(program: Any) -> list[int]:
    """Order the results so that each precedes those computed from it, which may use its array."""
    jaxpr = getattr(program, "jaxpr", program)
    if len(jaxpr.outvars) < 2:
        return list(range(len(jaxpr.outvars)))
    keys = _keys(jaxpr, [(0, n) for n in range(len(jaxpr.invars))])
    return sorted(range(len(keys)), key=keys.__getitem__)


def equation_order(program: Any) -> list[Any]:
    """Sort the equations: first those with effects, then those that most results need.

    Ties keep their order.
    """
    jaxpr = getattr(program, "jaxpr", program)
    needed_by: dict[Any, int] = collections.defaultdict(int)  # a bit for each result
    for rank, n in enumerate(result_order(jaxpr)):
        for variable in variables([jaxpr.outvars[n]]):
            needed_by[variable] |= 1 << rank
    for equation in reversed(jaxpr.eqns):
        bits = (2 << len(jaxpr.outvars)) - 1 if has_effects(equation) else 0
        for variable in equation.outvars:
            bits |= needed_by[variable]
        needed_by[id(equation)] = bits
        for variable in variables(equation.invars):
            needed_by[variable] |= bits
    return sorted(jaxpr.eqns, key=lambda x: (-needed_by[id(x)].bit_count(), needed_by[id(x)]))


def _keys(jaxpr: Any, arguments: Sequence[_Key]) -> list[_Key]:
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> _Key:
        is_literal = isinstance(atom, Literal)
        return (0, _digest(atom.val)) if is_literal else known.get(atom, (0, _digest(atom.aval)))

    for equation in jaxpr.eqns:
        operands, bodies = list(map(read, equation.invars)), list(jaxprs_in_params(equation.params))
        if equation.primitive.name == "jit":
            results = _keys(bodies[0], operands)
        else:
            leaves = jax.tree.leaves(equation.params)
            plain = [x for x in leaves if isinstance(x, (int, float, str, np.dtype))]
            names = [x.primitive.name for body in bodies for x in equations(body)]
            depth = 1 + max((depth for depth, _ in operands), default=0)
            digest = _digest((equation.primitive.name, operands, plain, names))
            results = [(depth, digest + n) for n in range(len(equation.outvars))]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _digest(content: Any) -> int:
    return zlib.crc32(str(content).encode())  # Unlike `hash`, this is the same in every process.
