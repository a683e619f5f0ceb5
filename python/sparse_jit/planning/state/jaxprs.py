"""Small questions about jaxprs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params


def equations(jaxpr: Any) -> Iterator[Any]:
    """All of them, those in control flow too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def named_axes(owner: Any) -> set[Any]:
    """The axes that the collectives of an equation or a jaxpr mention."""
    return {effect.name for effect in owner.effects if type(effect).__name__ == "NamedAxisEffect"}


def has_effects(owner: Any) -> bool:
    """JAX counts the mention of an axis as an effect, but dropping or repeating it is harmless."""
    return len(owner.effects) > len(named_axes(owner))


def bind(equation: Any, arguments: Sequence[Any]) -> list[Any]:
    """Run an equation as it stands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def is_jaxs(body: Any, *names: str) -> bool:
    """Whether it was traced from a function of JAX's own. A transform of it keeps the name."""
    name, _, place = (getattr(body, "jaxpr", body).debug_info.func_src_info or "").partition(" at ")
    return name in names and place.startswith(jax.__path__[0])
