"""Scores that a very low mask is added to, and checking that the mask does hide them.

Such a sum is planned as if its gaps held the mask's value alone. That is exact where rounding loses
the scores. Otherwise it matters only to what tells the gaps apart, such as the softmax of a line
without entries. `Support.doubt` says how far off they may be, and such operations check it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..costs import thresholds
from ..state import Array, checks, indices, planner, remarks
from .broadcasts import Broadcast
from .kinds import Lazy
from .value import Factors, Value

Bound = Callable[[], Array]  # emits a number that no element exceeds in size


def can_be_bounded(scores: Value) -> bool:
    """Without building them. A number needs no bound, since it is a fill itself."""
    return bool(scores.varies) and _bound(scores) is not None


def doubt(scores: Value, mask: Any) -> Value:
    """The largest score relative to the mask, or zero if rounding loses it."""
    bound = _bound(scores)
    assert bound is not None

    def build() -> Array:
        share = bound() / abs(float(mask))
        # By the contract, a gap may leave out what is not finite.
        matters = jnp.isfinite(share) & (share >= float(jnp.finfo(scores.dtype).epsneg) / 2)
        return jnp.where(matters, share, 0).astype(np.float32)

    return Lazy((), np.dtype(np.float32), [scores], build=build)


def unless_gaps_decide(value: Value, decides: Callable[[Array], Array], array: Array) -> Array:
    """`array`, checked. From the doubt, `decides` finds where the gaps' own scores would count."""
    if value.sparsity.doubt is None:
        return array
    doubt = value.sparsity.doubt.dense()
    message = (
        f"sparse_jit: {planner().site.call} depends on scores that a mask was added to hide, as in "
        "a line with nothing but masked scores. Write where(mask, scores, -1e9), which hides them, "
        "or raise max_dense_bytes until all scores fit."
    )
    fails = (doubt > 0) & decides(doubt).any()
    count = remarks.marked(fails.astype(np.int32), remarks.Topic.ASSUMPTION)
    passed = checks.at_most(count, 0, message) == 0
    return jnp.where(passed, array, jnp.zeros_like(array))


def unless_near_the_fill(value: Value, extremes: Array, fill: Array) -> Array:
    """The largest or smallest element of each line, checked to be an entry by a wide margin."""

    def is_near(doubt: Array) -> Array:
        return abs(extremes - fill) < (2 * doubt + thresholds.MASKING_MARGIN) * abs(fill)

    return unless_gaps_decide(value, is_near, extremes)


def _bound(value: Value) -> Bound | None:
    if isinstance(value, Broadcast):
        return _bound(value.operand)
    if not value.varies:
        return lambda: _sizes(value.compact()).max()
    if (factors := value.factors()) is not None:
        return _of_product(factors)
    operation = getattr(value, "op", None)
    name, operands = operation and operation.name, value.inputs
    if name == "tanh":
        return lambda: jnp.float32(1)
    if name == "convert_element_type":
        return _bound(operands[0])
    if name == "div" and not operands[1].varies and (top := _bound(operands[0])):
        return lambda: top() / _sizes(operands[1].compact()).min()
    if name == "mul" and not (operands[0].varies and operands[1].varies):
        left, right = map(_bound, operands)
        return (lambda: left() * right()) if left and right else None
    return None


def _of_product(factors: Factors) -> Bound | None:
    """By the inequality of Cauchy and Schwarz."""
    sides = factors, factors.swapped()
    if any(side.left.is_sparse and not side.left.has_zero_fill for side in sides):
        return None

    def longest(side: Factors) -> Array:
        if side.left.is_sparse:
            stored = side.left.stored()
            return jnp.linalg.norm(indices.masked(_sizes(stored.values), stored.pattern.valid))
        summed = tuple(n for n, label in enumerate(side.left_labels) if label not in side.labels)
        return jnp.sqrt(jnp.square(_sizes(side.left.dense())).sum(summed).max())

    return lambda: longest(sides[0]) * longest(sides[1])


def _sizes(array: Array) -> Array:
    return jnp.abs(array).astype(np.float32)
