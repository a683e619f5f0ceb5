"""Rules for `shard_map`, and for sums across devices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..patterns import Pattern, Stored
from ..recognition import for_planning
from ..state import Array, Shape, branch, planner, sharding
from ..values import Dense, Sparse, Value, conventions, like, rearrange
from ..values.conventions import AsEntries, Convention, Description
from .control import needs_planning, resampled
from .table import Family, Step, rule


def _gathered(pattern: Pattern, axes: Any) -> Pattern:
    """Return a pattern that lists the entries of every device, end to end."""
    coords = [lax.all_gather(coord, axes, tiled=True) for coord in pattern.coords]
    return Pattern.listing(coords, pattern.shape, lax.all_gather(pattern.mask(), axes, tiled=True))


@rule(Family.DEVICES, "psum", "psum_invariant", takes_anything=True)
def _sum(step: Step, *operands: Value) -> list[Value] | None:
    axes = step.params["axes"]
    if step.params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return None
    return [_summed(operand, axes, step.name == "psum_invariant") for operand in operands]


def _summed(value: Value, axes: Any, tracks_variance: bool) -> Value:
    def sample(pattern: Pattern) -> Array | None:
        if pattern.entries.uniform and (tracks_variance or pattern.cached):
            return lax.psum(value.at(pattern), axes)
        if value.fits and value.size <= pattern.likely * lax.axis_size(axes):
            return None
        # Each device may ask for other entries.
        return lax.psum_scatter(value.at(_gathered(pattern, axes)), axes, tiled=True)

    if value.is_sparse and value.has_zero_fill and value.size:
        stored = value.summands()
        pattern = _gathered(stored.pattern, axes)
        everything = Stored.here(pattern, lax.all_gather(stored.values, axes, tiled=True))
        return Sparse(everything, value.sources, returns_sparse=False)
    if value.is_buffer or value.ndim < 2:
        return Dense(lax.psum(value.dense(), axes))
    return like(value, [], build=lambda: lax.psum(value.dense(), axes), sample=sample)


def _names(spec: Any) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(tuple(spec)))


def _starts(spec: Any, local: Shape) -> list[Array]:
    """Return the coordinates at which this device's shard begins."""
    pairs = itertools.zip_longest(spec, local)
    return [lax.axis_index(names) * size if names else jnp.int32(0) for names, size in pairs]


def _run_sharded(
    step: Step, operands: Sequence[Value], extra: Any, finish: Callable[..., Any], out_specs: Any
) -> Any:
    """Run the step's body in a `shard_map`, and then `finish` on its results and `extra`.

    Sparse operands go to every device whole, and each device keeps the entries of its shard.
    """
    params, jaxpr = step.params, step.params["jaxpr"]
    kinds = [conventions.convention_for([Description.of(operand, -1)]) for operand in operands]

    def received(kind: Convention, packed: Any, spec: Any, variable: Any) -> Value:
        value, local = kind.unpack(packed), variable.aval.shape
        if not (isinstance(kind, AsEntries) and _names(spec)):
            return value
        return rearrange.moving_window(value, list(map(Dense, _starts(spec, local))), local)

    @branch
    def body(packed: Any, extra: Any) -> Any:
        # No work can move out of the body.
        with planner().setting(root=planner().scope, capacities=None):
            values = list(map(received, kinds, packed, params["in_specs"], jaxpr.invars))
            return finish(step.evaluate(for_planning(jaxpr), values), extra)

    given = zip(kinds, params["in_specs"], strict=True)
    specs = [jax.P() if isinstance(kind, AsEntries) else spec for kind, spec in given]
    mapped = jax.shard_map(
        body, mesh=params["mesh"], in_specs=(specs, jax.P()), out_specs=out_specs,
        axis_names=params["newly_manual_axes"], check_vma=False,
    )  # fmt: skip
    sent = zip(kinds, conventions.pack(kinds, operands), step.equation.invars, strict=True)
    packed = [x if isinstance(k, AsEntries) else sharding.typed_as(x, v.aval) for k, x, v in sent]
    return jax.tree.map(sharding.replicated, mapped(packed, extra))


@rule(Family.DEVICES, "shard_map", takes_anything=True)
def _shard_map(step: Step, *operands: Value) -> list[Value]:
    specs, kinds = step.params["out_specs"], []

    def whole(n: int, value: Value) -> Value:
        if not _names(specs[n]):
            return value
        return rearrange.embed(value, _starts(specs[n], value.shape), step.avals[n].shape)

    def sent(n: int, value: Value) -> Any:
        is_sparse = value.is_sparse and value.has_zero_fill
        described = Description.of(whole(n, value), -1) if is_sparse else None
        kinds.append(kind := conventions.convention_for([described]))
        is_listed = isinstance(kind, AsEntries)
        return (None, kind.pack(whole(n, value))) if is_listed else (value.dense(), None)

    def finish(values: list[Value], _: Any) -> Any:
        return [sent(n, value) for n, value in enumerate(values)]

    def resample(n: int, pattern: Pattern) -> Array:
        def sample(values: list[Value], wanted: Any) -> Array:
            value = whole(n, values[n])
            elements = value.at(Pattern.listing(wanted[0], pattern.shape, wanted[1], uniform=True))
            return lax.psum(elements, _names(specs[n])) if _names(specs[n]) else elements

        return _run_sharded(step, operands, (pattern.coords, pattern.mask()), sample, jax.P())

    if not needs_planning(step, operands):
        return resampled(step, step.run_dense(operands), resample)
    out_specs = [(spec, jax.P(_names(spec) or None)) for spec in specs]
    pairs = _run_sharded(step, operands, (), finish, out_specs)
    results = [
        kind.unpack_many(packed, aval.shape) if isinstance(kind, AsEntries) else Dense(dense)
        for kind, (dense, packed), aval in zip(kinds, pairs, step.avals, strict=True)
    ]
    return resampled(step, results, resample)
