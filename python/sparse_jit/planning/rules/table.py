"""The table of rules, and the `Step` that each rule is given."""

from __future__ import annotations

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..algebra import row_blocks
from ..costs import thresholds
from ..state import Array, planner, sharding
from ..state.sites import Site
from ..values import Dense, Lazy, Value, like, terms, vectors

# A rule takes the step and its operands. It returns None to have the step run dense.
RuleFunction = Callable[..., Value | Sequence[Value] | None]


class Family(enum.StrEnum):
    """A group of rules. Each family has a heading in docs/operations.md."""

    ELEMENTWISE = "Elementwise"
    REDUCTIONS = "Reductions"
    ORDER = "Order along an axis"
    PRODUCTS = "Products"
    SOLVES = "Linear algebra"
    STRUCTURE = "Structure"
    INDEXING = "Indexing"
    RANDOM = "Random numbers"
    CONTROL = "Control flow"
    CALLS = "Calls"
    DEVICES = "Many devices"
    OBJECTS = "BCOO and BCSR objects"


class Rule(NamedTuple):
    function: RuleFunction
    family: Family
    takes_anything: bool  # The rule also takes keys, refs and tokens.
    takes_empty: bool  # The rule also takes operands without elements.


RULES: dict[str, Rule] = {}


def primitives_of(family: Family) -> set[str]:
    return {name for name, each in RULES.items() if each.family == family}


def rule(
    family: Family, *names: str, takes_anything: bool = False, takes_empty: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        if taken := RULES.keys() & names:
            raise ValueError(f"{min(taken)} has a rule already")
        RULES.update(dict.fromkeys(names, Rule(function, family, takes_anything, takes_empty)))
        return function

    return register


class Step:
    """One equation of the user's program."""

    def __init__(self, equation: Any, site: Site, interpreter: Callable[..., list[Value]]) -> None:
        self.equation, self.site, self.interpreter = equation, site, interpreter
        self.name: str = equation.primitive.name
        self.params: dict[str, Any] = dict(equation.params)
        self.avals: list[Any] = [variable.aval for variable in equation.outvars]

    @property
    def aval(self) -> Any:
        return self.avals[0]

    def evaluate(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        return self.interpreter(jaxpr, arguments, self.site)

    def applied(self, operands: Sequence[Value]) -> list[Value]:
        """Return the step's results by its rule, or else by the user's operation."""
        results = RULES[self.name].function(self, *operands)
        if results is None:
            return self.run_dense(operands)
        return [results] if isinstance(results, Value) else list(results)

    def in_blocks(self, operand: Value, along: Sequence[int], least: int) -> list[Value] | None:
        """Apply the step to a block of rows at a time, if the operand is a large product."""

        def of_block(block: Value, avals: list[Any]) -> list[Value]:
            part = copy.copy(self)
            part.avals = avals
            return part.applied([block])

        return row_blocks.in_blocks(of_block, operand, along, self.avals, least)

    def run_dense(self, operands: Sequence[Value]) -> list[Value]:
        with planner().setting(reader=self.site):
            arrays = [x.dense() for x in operands]
        return list(map(Dense, sharding.run_as_typed(self.equation, arrays)))

    def builder(self, operands: Sequence[Value]) -> Callable[[], Array]:
        return lambda: self.run_dense(operands)[0].dense()

    def lazy(self, operands: Sequence[Value], **forms: Any) -> Lazy:
        """Return a lazy result that the user's operation builds, and that also has `forms`."""
        return like(self.aval, operands, build=self.builder(operands), **forms)

    def lazily_dense(self, operands: Sequence[Value]) -> list[Lazy]:
        """Return the results of the user's operation, which runs only if one of them is read."""
        whole = functools.cache(lambda: self.run_dense(operands))

        def result(n: int, aval: Any) -> Lazy:
            return like(aval, operands, build=lambda: whole()[n].dense())

        return list(itertools.starmap(result, enumerate(self.avals)))

    def dense_unless_sampled(self, operands: Sequence[Value], lazy: Value) -> Value:
        """Return `lazy`, but built by the user's operation if no operand comes from sparse data."""
        if any(operand.comes_from_sparse for operand in operands):
            return lazy
        if lazy.support and any(x.is_sparse and not x.fits for x in operands):
            support = lazy.support.but(returns_sparse=False)
            return like(lazy, operands, sample=lazy.at, entries=lazy.stored, support=support)
        kept_support = (
            lazy.support if thresholds.SAMPLE_ENOUGH * lazy.sparsity.likely < lazy.size else None
        )
        has_vectors = vectors.has_vectors(lazy)
        # Vectors are kept together along the axes that only the outlines do not vary along.
        varies = frozenset(range(lazy.ndim)) if has_vectors else lazy.varies
        return self.lazy(
            operands, sample=lazy.at, entries=lazy.stored, summands=lazy.summands,
            varies=varies, support=kept_support and kept_support.but(returns_sparse=False),
            vectors=functools.partial(vectors.at, lazy) if has_vectors else None,
            outlines=lambda: terms.drivers(lazy, {}) if has_vectors else None,
        )  # fmt: skip
