"""A sparse value whose fill is not zero, as the sum of that fill and of what its entries add.

That multiplies the fill everywhere and subtracts it again at the entries, so large terms which the
dense program never adds could wipe the others out. A check at run time finds where they might, and
the fill is then summed over the gaps alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from ..costs import thresholds
from ..kernels.monoid import MAX
from ..patterns import Stored
from ..products.contraction import contract
from ..products.product import Labels, axes_of
from ..reductions import gaps, monoids
from ..reductions.gaps import Factor
from ..state import Array, branch, indices
from ..values import Broadcast, Dense, Factors, Sparse, Value, broadcast, like, maps
from .factoring import factors_of, has_few_entries, virtual_factors, without_repeats


def _operation(value: Value) -> tuple[str, list[Value]]:
    inner = value.operand if isinstance(value, Broadcast) else value
    return (inner.op.name, inner.operands) if isinstance(inner, maps.Map) else ("", [])


def is_shifted(value: Value) -> bool:
    """Whether its entries are added to its fill. Then they cancel none of that."""
    name, operands = _operation(value)
    return name in ("add", "sub") and any(x.has_zero_fill for x in operands)


def is_masked_out(fill: Value) -> bool:
    """As the fill of a masked softmax is: it is zero in every line that the mask lets be."""
    name, operands = _operation(fill)
    if name == "exp":
        return _is_very_low(operands[0])
    factors = operands if name == "mul" else operands[:1] if name == "div" else []
    return any(map(is_masked_out, dict.fromkeys(factors)))


def _is_very_low(value: Value) -> bool:
    if (constant := value.constant()) is not None:
        return bool(constant <= thresholds.MASKING_SCORE)
    name, operands = _operation(value)
    return name == "sub" and _is_very_low(operands[0])


def linear_in(
    value: Value,
    function: Callable[[Value], Value],
    over_gaps: Callable[[], Array],
    is_harmless: Callable[[Value], Array] | None = None,
    fill_size: Value | None = None,
) -> Value:
    """`function(value)`, for a linear one. `over_gaps` is what the unstored positions add to it.

    `is_harmless` judges the size of the fill at those entries that are much smaller than it.
    That of a product is `fill_size`, the sum of its absolute terms, since those may cancel.
    """
    stored, of_fill = value.stored(), function(value.fill)

    def at_entries(values: Array) -> Value:
        return Sparse(Stored.here(stored.pattern, values), value.sources)

    below = value.fill.at(stored.pattern)
    if value.dtype.kind not in "fc":  # integers wrap, and so are exact
        return maps.add(function(at_entries(stored.values - below)), of_fill)

    def everywhere(test: Array) -> Array:
        return (test | ~stored.pattern.mask()).all()

    if is_masked_out(value.fill):
        is_safe = everywhere(below == 0)
    else:
        size = fill_size.at(stored.pattern) if fill_size else abs(below)
        hidden = jnp.where(thresholds.MOST_HIDDEN * abs(stored.values) < size, size, 0)
        is_safe = is_harmless(at_entries(hidden)) if is_harmless else everywhere(hidden == 0)
        is_safe &= everywhere(jnp.isfinite(stored.values - below))
        is_safe &= jnp.isfinite(of_fill.compact()).all()

    def build() -> Array:
        quick = of_fill.compact()
        return lax.cond(is_safe, lambda: jnp.broadcast_to(quick, of_fill.shape), branch(over_gaps))

    of_entries = function(at_entries(stored.values - jnp.where(is_safe, below, 0)))
    rest = like(of_fill, [], build=build)
    rest.is_given = True  # the result is dense anyway, so this is no sparse array's partner
    return maps.add(of_entries, rest)


def apart(factors: Factors, function: Callable[[Value], Value]) -> Value:
    """`function` multiplies what stands for the left factor by the right one, as `factors` do."""
    value, own = factors.left, factors.left_labels
    right = Factor(factors.right, factors.right_labels)
    summed = [axis for axis, label in enumerate(own) if label not in factors.labels]
    fill = factors_of_fill(value.fill, own, factors.fresh_label)
    shape = factors.shape

    def over_gaps() -> Array:
        pattern = value.stored().pattern
        return gaps.sum_over_gaps(pattern, own, [*fill, right], factors.labels, shape)

    def placed(part: Value, labels: Sequence[int]) -> Array:
        kept = [label for label in labels if label in factors.labels]
        return broadcast(part, axes_of(factors.labels, kept), shape).compact()

    def is_harmless(hidden: Value) -> Array:
        """Whether all of the fill's terms outweigh the hidden ones, in each element."""
        along = [axis for axis, label in enumerate(right.labels) if label not in factors.labels]
        entries, largest = _magnitudes(right.value, along)
        at_most = placed(monoids.sum_over(hidden, summed), own) * placed(largest, right.labels)
        whole = Factor(entries, right.labels)
        along_sum = set(indices.pick(own, summed))
        waiting = sorted(fill, key=lambda x: not along_sum.isdisjoint(x.labels))
        while waiting:
            part, labels = waiting.pop()
            later = factors.labels + (waiting[0].labels if waiting else ())
            kept = tuple(n for n in dict.fromkeys(labels + whole.labels) if n in later)
            step = Factors(maps.absolute(part), labels, *whole, kept)
            whole = Factor(contract(step, hidden.dtype), kept)
        return (at_most <= (1 - 1 / thresholds.MOST_HIDDEN) * placed(*whole)).all()

    can_judge = not right.value.is_sparse or right.value.fill.is_broadcast
    size = None
    if len(fill) == 2 and value.dtype.kind in "fc":
        left, other = (Factor(maps.absolute(part), labels) for part, labels in fill)
        size = contract(Factors(*left, *other, own), left.value.dtype)
    return linear_in(value, function, over_gaps, is_harmless if can_judge else None, size)


def factors_of_fill(fill: Value, own: Labels, fresh: int) -> list[Factor]:
    """One or two. Labels from `fresh` on are free for the axes between them."""
    inner = None if fill.is_broadcast else factors_of(fill)
    if inner is None:
        return [Factor(without_repeats(fill), indices.pick(own, sorted(fill.varies)))]
    names = dict(zip(inner.labels, own, strict=True))
    return [
        Factor(maps.convert(part, fill.dtype), tuple(names.get(n, fresh + n) for n in labels))
        for part, labels in ((inner.left, inner.left_labels), (inner.right, inner.right_labels))
    ]


def _magnitudes(value: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """No more than its absolute values, and no less than their maximum over `axes`."""
    size = maps.absolute(value)
    if not value.is_sparse:
        return size, monoids.lazily(MAX, size, tuple(axes))
    entries = Sparse(size.stored(), size.sources)
    of_entries = monoids.reduce(MAX, entries, tuple(axes)).dense()
    return entries, Dense(jnp.maximum(of_entries, MAX.reduce(size.fill.compact(), axes)))


def has_a_cheap_fill(value: Value) -> bool:
    """A broadcast, or a product: one too large to build, or one that the entries are added to."""
    is_avoidable = not value.fits or (has_few_entries(value) and is_shifted(value))
    return value.fill.is_broadcast or (is_avoidable and virtual_factors(value.fill) is not None)
