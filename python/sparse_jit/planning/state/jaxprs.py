"""Small questions about jaxprs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

INLINED = "jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"
EXPANDED = "call_hi_primitive"  # what later versions of JAX may make of a custom derivative
# Equinox and lineax wrap ordinary JAX code in these, for the sake of their transforms.
WRAPPERS = (
    "linear_solve", "nonbatchable", "nondifferentiable", "nondifferentiable_backward",
    "select_if_vmap", "maybe_set",
)  # fmt: skip


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every equation, including those inside control flow."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def named_axes(owner: Any) -> set[Any]:
    """Return the axes that the collectives of an equation or a jaxpr mention."""
    return {effect.name for effect in owner.effects if type(effect).__name__ == "NamedAxisEffect"}


def has_effects(owner: Any) -> bool:
    """Tell whether an equation or a jaxpr has effects other than mentioning an axis.

    JAX counts such a mention as an effect, but dropping or repeating it is harmless.
    """
    return len(owner.effects) > len(named_axes(owner))


def bind(equation: Any, arguments: Sequence[Any]) -> list[Any]:
    """Run an equation as it stands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def body_of(equation: Any) -> Any:
    """Return the program that a call stands for, once no transform is left to apply."""
    primitive, params = equation.primitive, equation.params
    if primitive.name in INLINED:
        return params.get("jaxpr", params.get("call_jaxpr"))
    function = primitive.to_lojax if primitive.name == EXPANDED else primitive.impl
    return jax.make_jaxpr(lambda *xs: function(*xs, **params))(*(x.aval for x in equation.invars))


def scan_counts(params: Mapping[str, Any], operands: int) -> list[int]:
    """Return the counts with which to `split` a scan's operands: constants, carries, sequences.

    The last count may be too large, and then means all the rest.
    """
    if "ft_in" in params:  # jax 0.11 and later
        return [len(part) for part in params["ft_in"].unpack()]
    return [params["num_consts"], params["num_carry"], operands]


def without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    wanted = [True] * len(program.out_avals)
    live, _ = partial_eval.dce_jaxpr(program.jaxpr, wanted, instantiate=True)
    return ClosedJaxpr(live, program.consts)
