"""Shardings that are part of a type.

The arrays that a plan makes have none. XLA chooses their shardings, or they are replicated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType

from .jaxprs import bind


def is_sharded(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and any(aval.sharding.spec)


def along_leading(sharding: Any, count: int, rank: int) -> Any:
    """Adapt `sharding` to `rank` axes, of which only the first `count` stay sharded."""
    return sharding.update(spec=jax.P(*tuple(sharding.spec)[:count], *[None] * (rank - count)))


def replicated(array: Any, *, but_leading: int = 0) -> Any:
    aval: Any = getattr(array, "aval", None)
    if not is_sharded(aval):
        return array
    return jax.reshard(array, along_leading(aval.sharding, but_leading, aval.ndim))


def typed_as(array: Any, aval: Any) -> Any:
    if not is_sharded(aval):
        return array
    if _is_left_to_xla(aval):
        return lax.with_sharding_constraint(array, aval.sharding.spec)
    return jax.reshard(array, aval.sharding)


def _is_left_to_xla(aval: Any) -> bool:
    here = jax.sharding.get_abstract_mesh()
    return bool(aval.sharding.mesh.explicit_axes and not here.empty and not here.explicit_axes)


def as_constant(array: Any) -> Any:
    """Take an array off its explicit mesh, if the plan's mesh is automatic."""
    is_typed = isinstance(array, jax.Array) and _is_left_to_xla(jax.typeof(array))
    return jax.device_get(array) if is_typed else array


def left_to_xla(mesh: Any, avals: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Make explicit mesh axes automatic, so that XLA finds the shardings of a plan's arrays."""
    typed = (x.sharding.mesh for x in avals if isinstance(x, jax.core.ShapedArray))
    explicit = next((x for x in (mesh, *typed) if x.explicit_axes), None)
    if explicit is None or explicit.manual_axes:
        return mesh, avals
    mesh = explicit.update_axis_types(dict.fromkeys(explicit.axis_names, AxisType.Auto))
    return mesh, [x.update(sharding=jax.NamedSharding(mesh, jax.P())) for x in avals]


def run_as_typed(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    """Run one of the user's operations, on arrays with the types that it was traced with."""
    avals, here = [atom.aval for atom in equation.invars], jax.sharding.get_abstract_mesh()
    typed = [x.aval for x in (*equation.invars, *equation.outvars)]
    meshes = {x.sharding.mesh for x in typed if isinstance(x, jax.core.ShapedArray)}
    kinds = {frozenset(mesh.explicit_axes) for mesh in meshes if not mesh.empty}
    if equation.primitive.name == "reshard" and len(kinds) > 1:  # Only the type changes.
        return list(arrays)

    def run(*operands: Any) -> list[Any]:
        return bind(equation, operands)

    traced_axes = next(iter(kinds), frozenset(here.explicit_axes))
    if not here.empty and (more := tuple(traced_axes.difference(here.explicit_axes))):
        specs = tuple(x.sharding.spec for x in avals)
        return list(jax.sharding.explicit_axes(run, axes=more, in_sharding=specs)(*arrays))
    if len(kinds) == 1 and (fewer := tuple(set(here.explicit_axes) - traced_axes)):
        return list(jax.sharding.auto_axes(run, axes=fewer, out_sharding=jax.P())(*arrays))
    return run(*map(typed_as, arrays, avals))
