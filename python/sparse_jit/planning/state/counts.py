"""Sizes that are known only as the program runs, such as the entries of a product of two matrices.

Each count is one of JAX's symbolic dimensions, so that shapes and sentinels follow it by
themselves. A choice cannot compare such a size, and asks what is `likely` or what is the `most`.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params

from ...backend.index_ops import MOST_ENTRIES
from ..costs import thresholds
from .context import Count, planner

Size = Any  # an int, or a symbolic expression in counts

# This primitive names the value of its operand, for use in the shapes of all later equations.
count_p = Primitive("sparse_count")
count_p.def_abstract_eval(lambda aval, **_: aval)
# This primitive gives a vector another counted size, which will have the same value.
recount_p = Primitive("sparse_recount")
recount_p.def_abstract_eval(lambda aval, size: aval.update(shape=(size,)))
AS_NUMBER = "dim_as_value"  # JAX's primitive that gives the value of a symbolic size

_SCOPE = jax.export.SymbolicScope()  # All plans share it, so that they share JAX's caches.
# The text of a symbolic expression may call these. They work on Python's numbers and on JAX's.
_FUNCTIONS = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: (a + b - abs(a - b)) // 2,
    "max": lambda a, b: (a + b + abs(a - b)) // 2,
}


def declared(count: Count) -> Size:
    """Return a new size, to which `define` must give a value wherever it is used."""
    name = f"n{len(planner().counts)}"
    planner().counts[name] = count
    return jax.export.symbolic_shape(name, scope=_SCOPE)[0]


def define(size: Size, number: jax.Array) -> jax.Array:
    """Set `size` to `number`, or to one if `number` is less.

    Every array of that size must depend on the result.
    """
    name = str(size)
    likely, where = planner().counts[name].likely, planner().site.call
    result: jax.Array = count_p.bind(number, name=name, likely=likely, where=where)
    return result


def counted(number: jax.Array, count: Count) -> tuple[Size, jax.Array]:
    """Declare a size, and define it at once."""
    return (size := declared(count)), define(size, number)


def is_counted(size: Size) -> bool:
    return bool(jax.export.is_symbolic_dim(size))


def has_counted_axis(aval: Any) -> bool:
    return any(map(is_counted, getattr(aval, "shape", ())))


def names_in(size: Size) -> list[str]:
    return re.findall(r"\bn\d+", str(size)) if is_counted(size) else []


def names_of(equation: Any) -> set[str]:
    """Return the names of the counts that an equation or its bodies mention."""
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    sizes = [size for aval in avals for size in getattr(aval, "shape", ()) if type(size) is not int]
    sizes += [equation.params["dim"]] if equation.primitive.name == AS_NUMBER else []
    names = {equation.params["name"]} if equation.primitive is count_p else set()
    inner = (names_of(each) for body in jaxprs_in_params(equation.params) for each in body.eqns)
    return names.union(*map(names_in, sizes), *inner)


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression.replace("^", "**"), "<size>", "eval")


def evaluated(size: Size, values: Mapping[str, Any]) -> Any:
    """Evaluate `size`, given a value for each count.

    JAX has no function for this, but it documents the syntax of the expressions.
    """
    return eval(_compiled(str(size)), {**_FUNCTIONS, **values}) if is_counted(size) else size


def _by(field: str, size: Size) -> int:
    values = {name: getattr(planner().counts[name], field) for name in names_in(size)}
    return int(evaluated(size, values))


def likely(size: Size) -> int:
    """Return the expected value of `size`, for choices by cost."""
    return _by("likely", size)


def most(size: Size) -> int:
    """Return an upper bound on `size`, for choices on which the answer depends."""
    return _by("most", size)


def room(size: Size) -> int:
    """Return the capacity to use where `size` must be static after all."""
    return _by("room", size)


def generous(size: Size) -> int:
    """Return a high estimate of `size`, to judge whether a dense array of positions is affordable.

    Without such an array, a kernel's result cannot be counted.
    """
    return max(likely(size), min(room(size), thresholds.STATIC_CAPACITY))


def at_most(size: Size, limit: int) -> Size:
    """Return the smaller of the two. A counted size stays as it is, having little padding."""
    return size if is_counted(size) else min(size, limit)


def narrowed(size: Size, number: jax.Array) -> tuple[Size, jax.Array]:
    """Return a new counted size for a `number` of entries that is at most `size`.

    Also return a zero, to be added to whatever must wait for the count.
    """
    # Patterns that are merged again and again mostly have the same entries.
    guess = max(planner().counts[name].likely for name in names_in(size))
    new_size, number = counted(
        number, Count(guess, *(min(x(size), MOST_ENTRIES) for x in (room, most)))
    )
    return new_size, number * 0
