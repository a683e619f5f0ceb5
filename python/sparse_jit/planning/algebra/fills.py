"""The rule for gaps: a linear function of a sparse value is that of its entries plus its fill's.

The fill is a polynomial in thin factors, so it is taken everywhere and subtracted again at the
entries. Large terms that the dense program never adds could then wipe the others out. A term of the
fill is *hidden* if it lies at an entry that is far smaller. A check at run time finds where the
hidden terms might do harm, and the fill is then summed over the gaps alone.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..kernels.monoid import MAX
from ..patterns import Stored
from ..products.product import axes_of
from ..reductions import gaps, monoids
from ..state import Array, Shape, branch
from ..values import Constant, Dense, Factor, Lazy, Sparse, Value, broadcast, maps, zeros
from .bounds import is_masked_out
from .forms import Labels
from .polynomials import Term
from .regrouping import in_cheapest_order


@dataclasses.dataclass(frozen=True)
class Linear:
    """The `einsum` of a sparse value, perhaps with a second operand `partner`, into `labels`."""

    value: Value
    value_labels: Labels
    # The extent of each of `value_labels`. The value may lack an axis along which it only repeats.
    extents: Shape
    partner: Factor | None
    labels: Labels
    shape: Shape
    of_entries: Callable[[Value], Value]  # the same `einsum`, for a value whose fill is zero
    terms: Sequence[Term]  # the terms of the value's fill, labelled by `value_labels`

    def result(self) -> Value:
        stored, is_inexact = self.value.stored(), self.value.dtype.kind in "fc"
        if is_inexact and self._should_widen():
            return self._in_twice_the_precision(stored)
        fill_at_entries, of_fill = (
            self.value.fill.at(stored.pattern),
            self._of_fill(self.terms, self.partner),
        )
        if not is_inexact:  # Integers wrap, and so are exact.
            return maps.add(self._at_entries(stored.values - fill_at_entries), of_fill)
        is_safe = self._is_safe(stored, fill_at_entries, of_fill)
        entries = self._at_entries(stored.values - jnp.where(is_safe, fill_at_entries, 0))
        return maps.add(entries, self._or_exactly(is_safe, of_fill.compact()))

    def _sparse(self, values: Array) -> Value:
        return Sparse(Stored.here(self.value.stored().pattern, values), self.value.sources)

    def _at_entries(self, values: Array) -> Value:
        return self.of_entries(self._sparse(values))

    def _ones(self) -> Factor:
        """Return ones along the summed labels, so that a label in no factor is still summed."""
        summed = {
            n: x
            for n, x in zip(self.value_labels, self.extents, strict=True)
            if n not in self.labels
        }
        return Factor(Constant(1, list(summed.values()), self.value.dtype), tuple(summed))

    def _of_fill(self, terms: Sequence[Term], partner: Factor | None) -> Value:
        """Return the `einsum` of the sum of `terms` with `partner`, taken at every position."""
        others = [self._ones(), *filter(None, [partner])]
        each = (
            in_cheapest_order([*x.factors, *others], self.labels, self.shape, x.dtype)
            for x in terms
        )
        return _added(each) or zeros(self.shape, self.value.dtype)

    def _sampled(self, terms: Sequence[Term]) -> Array:
        """Return the sum of `terms` at the entries.

        Each atom of a term does its own sum, and the atoms are then multiplied at the entries.
        """

        def whole(term: Term) -> Value:
            atoms = (
                in_cheapest_order(x, self.value_labels, self.value.shape, term.dtype)
                for x in term.atoms
            )
            return functools.reduce(maps.multiply, atoms)

        total = _added(map(whole, terms)) or zeros(self.value.shape, self.value.dtype)
        return total.at(self.value.stored().pattern)

    def _or_exactly(self, is_safe: Array, quick: Array) -> Value:
        """Return `quick` if `is_safe` holds, and otherwise the fill summed over the gaps alone."""

        def exactly() -> Array:
            pattern, others = self.value.stored().pattern, list(filter(None, [self.partner]))
            if pattern.shape != self.extents:
                others.append(self._ones())
            each = (
                gaps.sum_over_gaps(
                    pattern, self.value_labels, [*x.factors, *others], self.labels, self.shape
                )
                for x in self.terms
            )
            return functools.reduce(lax.add, each, jnp.zeros(self.shape, quick.dtype))

        def build() -> Array:
            return lax.cond(is_safe, lambda: jnp.broadcast_to(quick, self.shape), branch(exactly))

        rest = Lazy(self.shape, self.value.dtype, [], build=build)
        rest.is_given = True  # The result is dense anyway, so this is no sparse array's partner.
        return rest

    def _is_safe(self, stored: Stored, fill_at_entries: Array, of_fill: Value) -> Array:
        """Tell, at run time, whether the fill can be subtracted at the entries accurately."""

        def everywhere(test: Array) -> Array:
            return (test | ~stored.pattern.mask()).all()

        if is_masked_out(self.value.fill):
            return everywhere(fill_at_entries == 0)
        # The terms of a product may cancel, so its size is taken from their absolute values.
        sizes = [term.mapped(maps.absolute) for term in self.terms]
        size = abs(fill_at_entries) if self.value.fill.is_broadcast else self._sampled(sizes)
        hidden = jnp.where(thresholds.MOST_HIDDEN * abs(stored.values) < size, size, 0)
        other = self.partner and self.partner.value
        can_judge = other is None or not other.is_sparse or other.fill.is_broadcast
        is_safe = self._outweighs(sizes, hidden) if can_judge else everywhere(hidden == 0)
        is_safe &= everywhere(jnp.isfinite(stored.values - fill_at_entries))
        return is_safe & jnp.isfinite(of_fill.compact()).all()

    def _outweighs(self, sizes: Sequence[Term], hidden: Array) -> Array:
        """Tell whether the fill's terms together outweigh the hidden ones, in each element."""

        def placed(part: Value, labels: Labels) -> Array:
            kept = [label for label in labels if label in self.labels]
            return broadcast(part, axes_of(self.labels, kept), self.shape).compact()

        def summed(labels: Labels) -> list[int]:
            return [axis for axis, label in enumerate(labels) if label not in self.labels]

        at_most = placed(
            monoids.sum_over(self._sparse(hidden), summed(self.value_labels)), self.value_labels
        )
        least = None
        if self.partner is not None:
            entries, largest = _magnitudes(self.partner.value, summed(self.partner.labels))
            at_most *= placed(largest, self.partner.labels)
            least = Factor(entries, self.partner.labels)
        whole = self._of_fill(sizes, least).compact()
        allowed = (1 - 1 / thresholds.MOST_HIDDEN) * whole
        is_clear = (at_most <= allowed).all()
        if least is None or self.partner is None or self.partner.value.is_sparse:
            return is_clear

        @branch
        def term_by_term() -> Array:
            """Sum the hidden terms exactly, since their bound was too loose.

            That happens where the partner's rows differ in scale, as after standardising.
            """
            factors = [Factor(self._sparse(hidden), self.value_labels), least]
            sums = in_cheapest_order(factors, self.labels, self.shape, hidden.dtype)
            return (sums.compact() <= allowed).all()

        return lax.cond(is_clear, lambda: is_clear, term_by_term)

    def _should_widen(self) -> bool:
        """Tell whether to sum the fill in float64.

        In float32, a sum of squares of a close fit would often fail the check, and summing over its
        gaps is slow.
        """
        has_powers = any(term.degree > 1 or term.may_cancel for term in self.terms)
        is_sum = self.partner is None and not is_masked_out(self.value.fill)
        return is_sum and has_powers and self.value.dtype == np.float32

    def _in_twice_the_precision(self, stored: Stored) -> Value:
        whole = self._of_fill([term.mapped(maps.absolute) for term in self.terms], None).dense()
        arrays = {x.value: x.value.dense() for term in self.terms for x in term.factors}
        with jax.enable_x64(True):
            wide = {value: Dense(array.astype(np.float64)) for value, array in arrays.items()}
            terms = [term.mapped(wide.__getitem__) for term in self.terms]
            fill_at_entries = self._at_entries(self._sampled(terms)).dense()
            rest = (self._of_fill(terms, None).dense() - fill_at_entries).astype(np.float32)
        added = abs(rest) + self._at_entries(abs(stored.values)).dense()
        is_safe = (whole / thresholds.MOST_HIDDEN_IN_F64 <= added).all()
        return maps.add(self._at_entries(stored.values), self._or_exactly(is_safe, rest))


def _added(values: Iterable[Value]) -> Value | None:
    return functools.reduce(lambda x, y: maps.add(x, y) if x else y, values, None)


def _magnitudes(value: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return a lower bound on `abs(value)`, and an upper bound on its maximum over `axes`."""
    size = maps.absolute(value)
    if not value.is_sparse:
        return size, monoids.lazily(MAX, size, tuple(axes))
    entries = Sparse(size.stored(), size.sources)
    of_entries = monoids.reduce(MAX, entries, tuple(axes)).dense()
    return entries, Dense(jnp.maximum(of_entries, MAX.reduce(size.fill.compact(), axes)))
