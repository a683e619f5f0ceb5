"""Find the results that are static weights after a gradient step.

Inside `sparse_jit` a gradient has every position, so such a step would undo the pruning. Any other
sum of a static array and a dense one is meant to be dense, and stays allowed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, jaxprs_in_params

from ..planning.state.signature import Kind, Output

# A weight passes through these primitives in an update: decay, projections, casts and skips.
_UPDATES = {"add", "sub", "mul", "div", "max", "min", "clamp", "select_n", "convert_element_type"}
_UPDATES |= {"copy", "stop_gradient", "reshard", "sharding_constraint"}
_REFUSAL = (
    "{} has a static pattern, and this function returns it after a gradient step. Inside "
    "sparse_jit a gradient has every position, so the pruned weights would grow back. Keep jax.jit "
    "on the step and put sparse_jit on the loss alone, or return where(W != 0, new, 0). If you "
    "want dense weights, pass output_format='dense'."
)


class _Lineage(NamedTuple):
    weight: str = ""  # the name of the static weight that this value is an update of, if any
    has_gradient: bool = False


def guarded(outputs: Sequence[Output], jaxpr: Any, static: Mapping[int, str]) -> tuple[Output, ...]:
    """Mark the outputs that are static weights after a gradient step, so that none becomes dense.

    `static` maps the place of each input with a static pattern to its name.
    """
    if not static:
        return tuple(outputs)
    lineages = _follow(jaxpr, [_Lineage(static.get(n, "")) for n in range(len(jaxpr.invars))], "")
    return tuple(
        dataclasses.replace(output, if_dense=_REFUSAL.format(weight))
        if weight and has_gradient and output.kind == Kind.AUTO
        else output
        for output, (weight, has_gradient) in zip(outputs, lineages, strict=True)
    )


def _follow(jaxpr: Any, given: Sequence[_Lineage], outer_transforms: str) -> list[_Lineage]:
    """Return the lineage of each result of `jaxpr`, given those of its inputs."""
    # Calls, branches and loops all pass their last operands to their bodies.
    known = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

    def read(atom: Any) -> _Lineage:
        return _Lineage() if isinstance(atom, Literal) else known.get(atom, _Lineage())

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        transforms = outer_transforms + str(equation.source_info.name_stack)
        bodies = [
            _follow(body, operands, transforms)
            for body in jaxprs_in_params(equation.params)
            if len(body.outvars) == len(equation.outvars)
        ]
        for n, variable in enumerate(equation.outvars):
            sources = [body[n] for body in bodies] or operands
            is_update = (bodies or equation.primitive.name in _UPDATES) and "jvp(" not in transforms
            known[variable] = _Lineage(
                max((x.weight for x in sources), default="") if is_update else "",
                "transpose(" in transforms or any(x.has_gradient for x in sources),
            )
    return [read(atom) for atom in jaxpr.outvars]
