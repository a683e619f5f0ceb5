"""`shard_map`, and the sums across devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..patterns import Pattern, Stored
from ..state import Array, Shape, planner, sharding
from ..values import Dense, Lazy, Sparse, Value, conventions, rearrange
from ..values.conventions import AsEntries, Description
from .control import needs_planning, resampled
from .table import Family, Step, rule


def _gathered(pattern: Pattern, axes: Any) -> Pattern:
    """The entries of every device, end to end."""
    *coords, valid = (
        lax.all_gather(x, axes, tiled=True) for x in (*pattern.coords, pattern.mask())
    )
    return Pattern.listing(coords, pattern.shape, valid)


@rule(Family.DEVICES, "psum", "psum_invariant", takes_anything=True)
def _sum(step: Step, *operands: Value) -> list[Value] | None:
    axes = step.params["axes"]
    if step.params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return None
    return [_summed(operand, axes, step.name == "psum_invariant") for operand in operands]


def _summed(value: Value, axes: Any, tracks_variance: bool) -> Value:
    def sample(pattern: Pattern) -> Array | None:
        if pattern.entries.uniform and (tracks_variance or pattern.entries.cached):
            summed: Array = lax.psum(value.at(pattern), axes)
            return summed
        if value.fits and value.size <= pattern.nse * lax.axis_size(axes):
            return None
        # Each device may ask for other entries.
        own: Array = lax.psum_scatter(value.at(_gathered(pattern, axes)), axes, tiled=True)
        return own

    if value.is_sparse and value.has_zero_fill and value.support and value.size:
        stored = value.summands()
        everything = Stored.here(
            _gathered(stored.pattern, axes), lax.all_gather(stored.values, axes, tiled=True)
        )
        return Sparse(everything, value.support.sources, returns_sparse=False)
    if value.is_built or value.ndim < 2:
        return Dense(lax.psum(value.dense(), axes))
    return Lazy(
        value.shape, value.dtype, [], build=lambda: lax.psum(value.dense(), axes), sample=sample
    )


def _names(spec: Any) -> tuple[Any, ...]:
    return tuple(
        name for each in spec if each for name in (each if isinstance(each, tuple) else (each,))
    )


def _starts(spec: Any, local: Shape) -> list[Array]:
    """Where this device's shard begins."""
    names = [*spec, *[None] * (len(local) - len(spec))]
    return [
        lax.axis_index(n) * size if n else jnp.int32(0)
        for n, size in zip(names, local, strict=True)
    ]


def _run_sharded(
    step: Step, operands: Sequence[Value], extra: Any, finish: Callable[..., Any], out_specs: Any
) -> Any:
    """Sparse operands go to every device whole, and each keeps the entries of its own shard."""
    params, jaxpr = step.params, step.params["jaxpr"]
    kinds = [conventions.convention_for([Description.of(operand, -1)]) for operand in operands]

    def body(packed: Any, extra: Any) -> Any:
        with planner().isolated():
            values = []
            for kind, each, spec, variable in zip(
                kinds, packed, params["in_specs"], jaxpr.invars, strict=True
            ):
                value = kind.unpack(each)
                if isinstance(kind, AsEntries) and _names(spec):
                    local = variable.aval.shape
                    value = rearrange.moving_window(
                        value, [Dense(x) for x in _starts(spec, local)], local
                    )
                values.append(value)
            return finish(step.evaluate(jaxpr, values), extra)

    specs = [
        jax.P() if isinstance(kind, AsEntries) else spec
        for kind, spec in zip(kinds, params["in_specs"], strict=True)
    ]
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

    def finish(values: list[Value], _: Any) -> Any:
        results = []
        for n, value in enumerate(values):
            is_sparse = value.is_sparse and value.has_zero_fill
            described = Description.of(whole(n, value), -1) if is_sparse else None
            kinds.append(kind := conventions.convention_for([described]))
            is_listed = isinstance(kind, AsEntries)
            results.append(
                (None, kind.pack(whole(n, value))) if is_listed else (value.dense(), None)
            )
        return results

    def resample(n: int, pattern: Pattern) -> Array:
        def sample(values: list[Value], wanted: Any) -> Array:
            own = whole(n, values[n]).at(
                Pattern.listing(wanted[0], pattern.shape, wanted[1], uniform=True)
            )
            summed: Array = lax.psum(own, _names(specs[n])) if _names(specs[n]) else own
            return summed

        sampled: Array = _run_sharded(
            step, operands, (pattern.coords, pattern.mask()), sample, jax.P()
        )
        return sampled

    if not needs_planning(step, operands):
        return resampled(step, step.run_dense(operands), resample)
    pairs = _run_sharded(
        step, operands, (), finish, [(spec, jax.P(_names(spec) or None)) for spec in specs]
    )
    results = [
        kind.unpack_many(packed, aval.shape) if isinstance(kind, AsEntries) else Dense(dense)
        for kind, (dense, packed), aval in zip(kinds, pairs, step.avals, strict=True)
    ]
    return resampled(step, results, resample)
