"""Scatters that combine by any monoid. The gaps of sparse updates count as updates too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..kernels.monoid import SUM, Monoid
from ..kernels.rows import reduce_rows
from ..patterns import Pattern, Stored
from ..state import Array, indices, planner
from ..values import Constant, Dense, Lazy, Support, Value
from ..values.broadcasts import broadcast_to
from .addressing import Addressing


def combined(
    monoid: Monoid, terms: Stored, fill: Any, arrivals: Callable[[Pattern], Array] | None
) -> Stored:
    """Combine the duplicates of `terms` by `monoid`.

    If `arrivals` is given, it returns how many elements meet at each entry. Copies of `fill` make
    up that number.
    """
    form = terms.pattern.canonical()
    matrix, dtype = form.duplicates(), indices.arithmetic_dtype(terms.values.dtype)
    total = reduce_rows(monoid, matrix, terms.arranged(matrix, dtype))
    if arrivals is not None:
        gaps = arrivals(form.pattern) - jnp.diff(matrix.positions)
        total = monoid.with_copies(total, jnp.full_like(total, fill), gaps)
    return Stored.here(form.pattern, total.astype(terms.values.dtype))


def _landed(monoid: Monoid, updates: Value, addressing: Addressing) -> Value:
    """Scatter the updates into a dense array of the monoid's identity.

    The result is a broadcast along each axis that is taken whole and along which the updates do not
    vary.
    """
    passed = {t: n for t, n in addressing.passed_through.items() if n not in updates.varies}
    shape = tuple(1 if n in passed.values() else size for n, size in enumerate(updates.shape))
    target = tuple(1 if n in passed else size for n, size in enumerate(addressing.target))
    grid, dtype = Pattern.corner(shape, updates.shape), indices.arithmetic_dtype(updates.dtype)
    pattern, _ = addressing.pointed_at(grid)
    flat = indices.linearize(pattern.coords, target, pattern.nse)
    blank = jnp.full(math.prod(target), monoid.identity(dtype))
    places = blank.at[indices.masked(flat, pattern.valid, blank.size)]
    landed = getattr(places, monoid.scatter)(updates.at(grid).astype(dtype), mode="drop")
    return broadcast_to(Dense(landed.astype(updates.dtype).reshape(target)), addressing.target)


def scattered(monoid: Monoid, updates: Value, addressing: Addressing) -> Value | None:
    """Scatter the updates into the monoid's identity, or return None if that has many entries."""
    target, dtype, fill = addressing.target, updates.dtype, updates.fill.constant()
    identity = monoid.identity(indices.arithmetic_dtype(dtype))
    indexed = math.prod(n for t, n in enumerate(target) if t not in addressing.passed_through)
    points = updates.size // math.prod(indices.pick(target, list(addressing.passed_through)))
    has_few_targets = indexed <= indices.affordable_span(points)
    has_few_targets &= indexed <= points or indexed * dtype.itemsize <= planner().max_dense_bytes
    is_repeated = updates.varies.isdisjoint(addressing.passed_through.values())
    if is_repeated and has_few_targets and not updates.is_sparse:
        return _landed(monoid, updates, addressing)
    is_sparse = updates.is_sparse and fill is not None and (fill == identity or has_few_targets)
    if not is_sparse and updates.size > indices.affordable_span(points):
        return None
    counts: Value | None = None
    rest: Value = Constant(identity, target, dtype)
    if is_sparse and fill != identity:
        counts = _landed(SUM, Constant(1, updates.shape, np.dtype(np.int32)), addressing)
        rest = _landed(monoid, updates.fill, addressing)

    def entries() -> Stored:
        stored = updates.stored() if is_sparse else updates.every_element()
        moved = stored.moved(addressing.pointed_at(stored.pattern)[0])
        return combined(monoid, moved, fill, counts.at if counts else None)

    given = updates.sparsity if is_sparse else Support(updates, updates.size)
    support = given.but(fill=rest, returns_sparse=True)
    return Lazy(target, dtype, [updates, *addressing.operands], entries=entries, support=support)
