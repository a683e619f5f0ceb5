"""Scatter, as the sum of what stays and of the updates at their new coordinates."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..algebra.structure import is_virtual
from ..patterns import Pattern, Stored
from ..products import contraction
from ..state import Array, indices
from ..values import Constant, Sparse, Support, Value, like, maps, zeros
from ..values.rearrange import concatenate, reshape, window
from .addressing import Addressing, reached
from .gather import by_elements


def _last_for_each(pattern: Pattern, axes: Sequence[int]) -> Pattern:
    form = pattern.project(axes).canonical()
    if form.group is None:
        return pattern
    with pattern.deriving():
        numbers = indices.count_up(pattern.nse)
        last = jnp.zeros_like(numbers).at[form.group].max(numbers, mode="drop")
        return pattern.selected(indices.take(last, form.group) == numbers)


def _scattered(updates: Value, addressing: Addressing, last_wins: bool) -> Value:
    """Return a value of the target's shape that is zero except where the updates land."""
    if updates.is_zero:
        return zeros(addressing.target, updates.dtype)
    if layer := addressing.layer:
        numbers = (Constant(n, (), layer.dtype) for n in range(addressing.target[0]))
        nothing = zeros((), updates.dtype)
        each = (maps.where(maps.binary(lax.eq, layer, n), updates, nothing) for n in numbers)
        return concatenate([reshape(x, (1, *x.shape)) for x in each], 0)
    is_product = not last_wins and not updates.is_sparse and is_virtual(updates)
    if is_product and (factors := addressing.as_product(updates, scatters=True)):
        return contraction.contract(factors, updates.dtype)
    is_crossed = len(addressing.groups) > 1  # The updates outnumber the indices, as with `ix_`.
    if is_product and is_crossed and not addressing.unused_axes and updates.dtype.kind in "fc":
        return addressing.from_selections(updates)
    is_added = (
        not last_wins and not updates.is_sparse and jnp.issubdtype(updates.dtype, jnp.floating)
    )
    if is_added and addressing.picks_few_rows:  # The gradient of an embedding is such a case.
        return addressing.from_selections(updates)
    if unused := addressing.unused_axes:
        shape = [1 if n in unused else size for n, size in enumerate(updates.shape)]
        starts = [size - 1 if n in unused else 0 for n, size in enumerate(updates.shape)]
        last = functools.partial(window, starts=starts, shape=shape)
        once = last(updates) if last_wins else contraction.total(updates, unused)
        addressing = addressing.with_starts(last, tuple(shape))
        updates = reshape(once, shape)
    is_sparse = updates.is_sparse and updates.has_zero_fill

    def summands() -> Stored:
        stored = updates.summands() if is_sparse else updates.every_element()
        pattern = stored.pattern
        for group in addressing.groups if last_wins else ():
            winners = addressing.selection(group)
            winners = _last_for_each(winners, range(len(group.axes), len(winners.shape)))
            with pattern.deriving(winners.scope):
                wins = indices.take(winners.mask(), pattern.key(group.axes))
                pattern = pattern.selected(wins, cached=False)
        return stored.moved(addressing.pointed_at(pattern)[0])

    def sample(pattern: Pattern) -> Array | None:
        has_lines = is_crossed or addressing.passed_through
        if is_sparse or not updates.is_large or updates.is_built or not has_lines:
            return result._look_up(pattern)
        return _pulled(updates, addressing, pattern, last_wins)

    given = updates.sparsity if is_sparse else Support(updates, updates.size)
    support = given.but(fill=zeros(addressing.target, updates.dtype), returns_sparse=True)
    operands = [updates, *addressing.operands]
    result = like(support.fill, operands, summands=summands, sample=sample, support=support)
    return result


def _pulled(updates: Value, addressing: Addressing, pattern: Pattern, last_wins: bool) -> Array:
    """Sample a scatter of lazy updates, which are evaluated only where they land on `pattern`."""
    needed = by_elements(Sparse(Stored.ones(pattern, bool)), addressing, 0).stored().pattern
    sparse = Sparse(Stored.here(needed, updates.at(needed)))
    return _scattered(sparse, addressing, last_wins).at(pattern)


def scatter(value: Value, updates: Value, addressing: Addressing, *, adds: bool) -> Value:
    if not adds:
        hit: Value = Constant(True, addressing.target, np.dtype(bool))
        for group in addressing.groups:
            selection = addressing.selection(group)
            target_axes = range(len(group.axes), len(selection.shape))
            hit = maps.multiply(
                hit, reached(selection, group.targets, addressing.target, target_axes)
            )
        value = maps.where(hit, zeros(value.shape, value.dtype), value)
    new = _scattered(updates, addressing, last_wins=not adds)
    return value if new.is_zero else maps.add(value, new)
