"""Shardings that are part of a type. A plan's own arrays have none: XLA's choice, or replicated."""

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
    """For an array of `rank` axes, of which the first `count` stay as they are sharded."""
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
    """Off its explicit mesh, if the plan's own is automatic."""
    is_typed = isinstance(array, jax.Array) and _is_left_to_xla(jax.typeof(array))
    return jax.device_get(array) if is_typed else array


def left_to_xla(mesh: Any, avals: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """With explicit axes made automatic, so that XLA finds the shardings of a plan's arrays."""
    typed = (x.sharding.mesh for x in avals if isinstance(x, jax.core.ShapedArray))
    explicit = next((x for x in (mesh, *typed) if x.explicit_axes), None)
    if explicit is None or explicit.manual_axes:
        return mesh, avals
    mesh = explicit.update_axis_types(dict.fromkeys(explicit.axis_names, AxisType.Auto))
    return mesh, [x.update(sharding=jax.NamedSharding(mesh, jax.P())) for x in avals]


def run_as_typed(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    """One of the user's own operations, on arrays with the types that it was traced with."""
    avals = [atom.aval for atom in equation.invars]
    typed = [x.aval for x in (*equation.invars, *equation.outvars)]
    if not any(isinstance(x, jax.core.ShapedArray) and _is_left_to_xla(x) for x in typed):
        return bind(equation, list(map(typed_as, arrays, avals)))
    mesh = next(x.sharding.mesh for x in typed if x.sharding.mesh.explicit_axes)
    specs = tuple(x.sharding.spec for x in avals)
    run = jax.sharding.explicit_axes(lambda *xs: bind(equation, xs), axes=mesh.explicit_axes)
    return list(run(*arrays, in_sharding=specs))
