"""How rules are registered, and what they are handed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .. import sharding
from ..context import Site
from ..indices import Array
from ..values import Deferred, Dense, Value

# A rule takes the step and its operands. It returns None to have the step run dense.
RuleFunction = Callable[..., Value | Sequence[Value] | None]


@dataclasses.dataclass(frozen=True)
class Rule:
    function: RuleFunction
    family: str
    takes_anything: bool  # keys, refs and tokens too
    takes_empty: bool  # operands without elements


RULES: dict[str, Rule] = {}


def rule(
    family: str, *names: str, takes_anything: bool = False, takes_empty: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(names, Rule(function, family, takes_anything, takes_empty)))
        return function

    return register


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


@dataclasses.dataclass(frozen=True)
class Step:
    """One equation of the user's program."""

    equation: Any
    site: Site
    interpreter: Callable[..., list[Value]]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def avals(self) -> list[Any]:
        return [variable.aval for variable in self.equation.outvars]

    @property
    def aval(self) -> Any:
        return self.equation.outvars[0].aval

    def evaluate(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        return self.interpreter(jaxpr, arguments, self.site)

    def run_dense(self, operands: Sequence[Value]) -> list[Value]:
        pairs = zip(operands, self.equation.invars, strict=True)
        arrays = bind(self.equation, [sharding.typed_as(x.dense(), atom.aval) for x, atom in pairs])
        return [Dense(array) for array in arrays]

    def builder(self, operands: Sequence[Value]) -> Callable[[], Array]:
        return lambda: self.run_dense(operands)[0].dense()

    def dense_unless_sampled(self, operands: Sequence[Value], lazy: Value) -> Value:
        """`lazy`, but built by the user's own operation if nothing about it is sparse."""
        if any(operand.comes_from_sparse for operand in operands):
            return lazy
        support = lazy.support if lazy.support and 4 * lazy.support.bound < lazy.size else None
        return Deferred(
            lazy.shape, lazy.dtype, operands, build=self.builder(operands), sample=lazy.at,
            entries=lazy.stored, varies=lazy.varies,
            support=support and dataclasses.replace(support, natural=False),
        )  # fmt: skip
