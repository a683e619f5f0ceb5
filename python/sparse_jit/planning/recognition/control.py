"""Following factors through loops and branches.

What no iteration changes is taken out of the carry. Factors that a loop or a branch replaces, as in
a chord method, are passed as their matrix. The runtime finds factors by their matrix, so nothing is
factored twice.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..state.jaxprs import scan_counts
from ..state.signature import split
from .meanings import RESULTS, Factorization, Node, Step, arranged
from .walk import Walk, follows


class _Mismatch(Exception):
    """The values that meet are not what was assumed. The argument is a weaker assumption."""


@dataclasses.dataclass(frozen=True)
class _Crossing:
    """How a list of nodes goes through a loop's carry, or out of a branch."""

    first: Sequence[Node]
    fixed: frozenset[int]  # the places of the nodes that stay as they are
    as_matrix: frozenset[int]  # the places of the factors that are passed as their matrix

    @classmethod
    def hoped_for(cls, walk: Walk, nodes: Sequence[Node], *, may_stay: bool) -> _Crossing:
        fixed = {n for n, x in enumerate(nodes) if may_stay and x.is_part}
        # The matrix would not give a gradient to whatever else reads the factors.
        parts = {n for n, x in enumerate(nodes) if x.playing(*RESULTS) and not walk.keeps_rules}
        return cls(nodes, frozenset(fixed), frozenset(parts))

    def _leaders(self, nodes: Sequence[Node]) -> dict[int, int]:
        """Map each part passed as a matrix to the place of the first part of its factorisation."""
        places = [n for n in sorted(self.as_matrix - self.fixed) if nodes[n].playing(*RESULTS)]
        owners = [nodes[n].factorization for n in places]
        return {n: places[owners.index(of)] for n, of in zip(places, owners, strict=True)}

    def pack(self, nodes: Sequence[Node]) -> dict[int, Any]:
        if changed := {n for n in self.fixed if nodes[n] is not self.first[n]}:
            raise _Mismatch(dataclasses.replace(self, fixed=self.fixed - changed))
        leaders, found = self._leaders(self.first), self._leaders(nodes)
        if others := {
            n
            for n in leaders
            if found.get(n) != leaders[n] or _kind(nodes[n]) != _kind(self.first[n])
        }:
            raise _Mismatch(dataclasses.replace(self, as_matrix=self.as_matrix - others))
        plain = set(range(len(nodes))) - self.fixed - leaders.keys()
        matrices = {n: nodes[n].factorization.matrix for n in leaders.values()}
        return {n: nodes[n].array for n in plain} | matrices

    def unpack(self, packed: dict[int, Any]) -> list[Node]:
        nodes, leaders = list(self.first), self._leaders(self.first)
        made = {
            n: Factorization.of(packed[n], is_hermitian=nodes[n].factorization.is_hermitian)
            for n in set(leaders.values())
        }
        for n in set(range(len(nodes))) - self.fixed:
            nodes[n] = nodes[n].rebuilt(made[leaders[n]]) if n in leaders else Node(packed[n])
        return nodes


def _kind(node: Node) -> Any:
    part = node.meaning
    return part and (part.role, part.axes, part.conjugated, part.of.is_hermitian)


def _settled(crossing: _Crossing, emit: Callable[[_Crossing], list[Node]]) -> list[Node]:
    while True:
        try:
            return emit(crossing)
        except _Mismatch as mismatch:
            (crossing,) = mismatch.args


@follows("scan")
def _scan(walk: Walk, step: Step) -> list[Node]:
    params = step.params
    constants, initial, sequences = split(step.operands, scan_counts(params, len(step.operands)))
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    inside = dataclasses.replace(walk, is_in_loop=walk.keeps_rules)

    def emit(crossing: _Crossing) -> list[Node]:
        def body(packed: Any, rows: Any) -> Any:
            operands = [*constants, *crossing.unpack(packed), *map(Node, rows)]
            results = inside.run(params["jaxpr"], operands)
            return crossing.pack(results[: len(initial)]), [
                x.array for x in results[len(initial) :]
            ]

        rows = [x.array for x in sequences]
        packed, stacked = lax.scan(body, crossing.pack(initial), rows, **options)
        return [*crossing.unpack(packed), *map(Node, stacked)]

    return _settled(_Crossing.hoped_for(walk, initial, may_stay=True), emit)


@follows("while")
def _while(walk: Walk, step: Step) -> list[Node]:
    params = step.params
    counts = params["cond_nconsts"], params["body_nconsts"], len(step.operands)
    for_test, for_body, initial = split(step.operands, counts)

    def emit(crossing: _Crossing) -> list[Node]:
        def running(packed: Any) -> Any:
            return walk.run(params["cond_jaxpr"], [*for_test, *crossing.unpack(packed)])[0].array

        def body(packed: Any) -> Any:
            updated = crossing.pack(
                walk.run(params["body_jaxpr"], [*for_body, *crossing.unpack(packed)])
            )
            if not params["cond_jaxpr"].out_avals[0].shape:
                return updated
            # Under vmap, the loops of the batch that have finished keep their carry.
            return jax.tree.map(functools.partial(_select, running(packed)), updated, packed)

        start = crossing.pack(initial)
        return crossing.unpack(lax.while_loop(lambda x: jnp.any(running(x)), body, start))

    hope = _Crossing.hoped_for(walk, initial, may_stay=True)
    # Under vmap, a matrix need not have the batch axis first.
    if params["cond_jaxpr"].out_avals[0].shape:
        hope = dataclasses.replace(hope, as_matrix=frozenset())
    return _settled(hope, emit)


def _select(test: Any, new: Any, old: Any) -> Any:
    return lax.select(arranged(test, range(test.ndim), new.shape), new, old)


@follows("cond")
def _cond(walk: Walk, step: Step) -> list[Node]:
    (index, *operands), branches = step.operands, step.params["branches"]
    if platforms := step.params.get("branches_platforms"):
        # All branches compute the same, and factors are sparse only on the CPU.
        on_cpu = next(n for n, names in enumerate(platforms) if names is None or "cpu" in names)
        return walk.run(branches[on_cpu], operands)
    crossings: list[_Crossing] = []

    def run(branch: Any) -> Any:
        results = walk.run(branch, operands)
        if not crossings:
            crossings.append(_Crossing.hoped_for(walk, results, may_stay=False))
        return crossings[-1].pack(results)

    while True:
        try:
            packed = lax.switch(index.array, [functools.partial(run, x) for x in branches])
        except _Mismatch as mismatch:
            crossings.extend(mismatch.args)
        else:
            return crossings[-1].unpack(packed)
