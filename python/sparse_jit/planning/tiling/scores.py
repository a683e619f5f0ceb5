"""Recognising scores: elementwise functions of a thin product, with the masks that they have met.

Nothing here knows attention. Any sum, maximum or product along either side of masked scores can be
computed in tiles. A mask tells which tiles may be skipped, and `hidden.py` what those tiles hold.

The *frame* of some scores is the axes of their product. Its two *sides* are the long axes that come
from the two factors. The *role* of a value's axis is the axis of the frame that it runs along.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..products.dense_products import DenseProduct
from ..products.product import axes_of
from ..state import Shape, indices, planner
from ..values import Broadcast, Constant, Value, View, cells, maps, terms
from ..values.maps import Map
from ..values.rearrange import Renamed

# For each axis of a value, the axis of a frame that it runs along.
Roles = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class ScoreAxes:
    """The axes of one thin product. Two are its sides, and the others are a batch."""

    product: Value
    sides: tuple[int, int]
    is_swept: bool = False  # Some reduction of the scores has been emitted.
    has_ties: bool = False  # The scores are compared for equality, as in a maximum's gradient.
    rows: int | None = None  # the side along which a softmax has one total for each position
    reductions: list[Any] = dataclasses.field(default_factory=list)  # reductions not yet emitted

    @property
    def shape(self) -> Shape:
        return self.product.shape

    @property
    def columns(self) -> int:
        return self.sides[self.sides[0] == self.rows]


class Mask(NamedTuple):
    """A value that hides some scores.

    A boolean mask hides a score where it equals `hides`. If `hides` is None, the mask is added or
    subtracted, and hides the scores that it makes very low.
    """

    value: Value
    roles: Roles
    hides: bool | None
    is_subtracted: bool = False

    @property
    def hiding_range(self) -> tuple[float, float]:
        """Return the range in which an added or subtracted mask hides a score."""
        low = thresholds.MASKING_SCORE
        return (-low, np.inf) if self.is_subtracted else (-np.inf, low)

    @property
    def is_hidden(self) -> Value:
        if self.hides is None:
            compare, end = (lax.ge, 0) if self.is_subtracted else (lax.le, 1)
            edge = Constant(self.hiding_range[end], (), self.value.dtype)
            return maps.binary(compare, self.value, edge)
        return (
            self.value
            if self.hides
            else maps.apply(maps.Op(lax.not_p), [self.value], self.value.dtype)
        )

    def without_broadcasts(self) -> Mask:
        """Strip the mask's broadcasts, so that it is recognised wherever else it is used."""
        if not isinstance(value := unwrapped(self.value), Broadcast):
            return self._replace(value=value)
        inner = self._replace(value=value.operand, roles=roles_before(value, self.roles))
        return inner.without_broadcasts()

    @property
    def axes(self) -> set[int]:
        """Return the axes of the frame along which the mask varies."""
        return axes_in(self.value, self.roles)


class Scores(NamedTuple):
    frame: ScoreAxes
    roles: Roles
    masks: tuple[Mask, ...] = ()


def axes_in(value: Value, roles: Roles) -> set[int]:
    """Return the axes of the frame along which `value` varies."""
    return {role for n in value.varies if (role := roles[n]) is not None}


def unwrapped(value: Value) -> Value:
    """Return the formula of `value`, without the views and masks that rules have wrapped it in."""
    return unwrapped(value.inner) if isinstance(value, View) else cells.formula_of(value)


def is_reshape(value: Value) -> bool:
    return isinstance(value, Renamed) and value.renaming.is_reshape


def reshaped(roles: Roles, old: Shape, new: Shape) -> Roles:
    """Return the roles after a reshape. An axis that is merged or split loses its role."""
    kept = {(math.prod(old[:n]), old[n]): role for n, role in enumerate(roles) if old[n] > 1}
    return tuple(kept.get((math.prod(new[:n]), size)) for n, size in enumerate(new))


def roles_before(broadcast: Broadcast, roles: Roles) -> Roles:
    return tuple(None if axis is None else roles[axis] for axis in broadcast.axes)


def scores_in(value: Value) -> Scores | None:
    is_large = value.size >= thresholds.LEAST_TILED_SIDE**2
    if not is_large or value.comes_from_sparse or not planner().approach.tiles_scores:
        return None
    found: Scores | None = planner().memo.once(("scores", value), lambda: _read(unwrapped(value)))
    return found


def are_computed_twice() -> bool:
    """Tell whether scores that run in tiles are also needed whole, or at entries.

    Tiles then save nothing, and a maximum from the tiles might equal none of the other scores
    exactly.
    """
    frames = planner().memo.get("frames", ())
    return any(x.is_swept and (x.product.is_built or x.product.is_sampled) for x in frames)


def _read(value: Value) -> Scores | None:
    if isinstance(value, DenseProduct):
        return _of_product(value)
    if isinstance(value, Map):
        return _of_map(value)
    if not (isinstance(value, Broadcast) or is_reshape(value)):
        return None
    if (inner := scores_in(operand := value.inputs[0])) is None:
        return None
    if isinstance(value, Broadcast):
        roles = tuple(None if n is None else inner.roles[n] for n in value.origins)
    else:
        roles = reshaped(inner.roles, operand.shape, value.shape)
    return inner._replace(roles=roles) if set(inner.frame.sides) <= set(roles) else None


def _of_product(value: DenseProduct) -> Scores | None:
    product, free = value.product, (value.product.left_free, value.product.right_free)
    if not all(free) or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    one, other = (max(axes_of(product.labels, x), key=value.shape.__getitem__) for x in free)
    shorter, rank = min(value.shape[one], value.shape[other]), product.extent(product.summed)
    is_thin = rank <= min(thresholds.HIGHEST_TILED_RANK, shorter // 2)
    if shorter < thresholds.LEAST_TILED_SIDE or value.size < thresholds.LEAST_TILED or not is_thin:
        return None
    roles = tuple(n if size > 1 else None for n, size in enumerate(value.shape))
    frames: list[ScoreAxes] = planner().memo.once("frames", list)
    frames.append(frame := ScoreAxes(value, (one, other)))
    return Scores(frame, roles)


def _of_map(value: Map) -> Scores | None:
    read = {operand: scores_in(operand) for operand in value.operands}
    found = [scores for scores in read.values() if scores]
    if not found or any(x.is_sparse and not x.sparsity.is_fixed for x in read):
        return None
    first = next((scores for scores in found if scores.masks), found[0])
    masks = [mask for scores in found if scores.frame is first.frame for mask in scores.masks]
    others = [operand for operand, scores in read.items() if scores is None]
    if (mask := _mask_of(value, others, first)) is not None:
        if _is_scattered(mask, first.frame):
            return None
        masks.append(mask.without_broadcasts())
    first.frame.has_ties |= value.op.name == "eq"
    if value.op.name == "sub" and masks and mask is None and first.frame.rows is None:
        sides = axes_in(value.operands[1], first.roles).intersection(first.frame.sides)
        first.frame.rows = sides.pop() if len(sides) == 1 else None
    return first._replace(masks=tuple(dict.fromkeys(masks)))


def _mask_of(value: Map, others: Sequence[Value], scores: Scores) -> Mask | None:
    """Return the mask that `value` applies, if any, among the operands `others` (not scores)."""
    name, roles = value.op.name, scores.roles
    if name == "select_n" and len(others) == 2 and others[0].dtype == bool:
        test, filler = others
        if test is not value.operands[0] or (constant := filler.constant()) is None:
            return None
        mask = Mask(test, roles, filler is value.operands[2])
        is_mask = constant <= thresholds.MASKING_SCORE or _has_a_shape(mask, scores.frame)
        return mask if is_mask and mask.axes.intersection(scores.frame.sides) else None
    if len(others) != 1:
        return None
    (other,), parts = others, terms.parts_of(unwrapped(others[0]))
    if name == "mul" and parts and parts[0].is_cast and parts[1][0].dtype == bool:
        mask = Mask(parts[1][0], roles, False)
        return mask if _has_a_shape(mask, scores.frame) else None
    axes = axes_in(other, roles)
    if not (name == "add" or (name == "sub" and other is value.operands[1])):
        return None
    # What varies along one side alone is more likely the bias of a layer.
    is_passed_in = isinstance(other, Broadcast) and other.operand.is_given and len(axes) > 1
    if axes.isdisjoint(scores.frame.sides) or not (is_passed_in or _may_be_huge(other)):
        return None
    return Mask(other, roles, None, is_subtracted=name == "sub")


def _may_be_huge(value: Value) -> bool:
    """Guess from its formula whether `value` may be huge enough to hide a score."""

    def found() -> bool:
        if (constant := value.constant()) is not None:
            return bool(abs(constant) >= -thresholds.MASKING_SCORE)
        parts = terms.parts_of(unwrapped(value))
        if parts and parts[0].op.name == "log":  # It may be the logarithm of a mask of 0 and 1.
            return True
        return parts is not None and any(map(_may_be_huge, parts[1]))

    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    return is_float and planner().memo.once(("huge constant", terms.identity(value)), found)


def _has_a_shape(mask: Mask, frame: ScoreAxes) -> bool:
    """Tell whether `mask` compares positions or labels, as a band does and dropout does not."""

    def compares(value: Value) -> bool:
        if not axes_in(value, mask.roles) >= set(frame.sides):
            return True
        parts = terms.parts_of(unwrapped(value))
        return parts is not None and all(map(compares, parts[1]))

    hides_few = mask.value.is_sparse and mask.value.fill.constant() != mask.hides
    return mask.axes >= set(frame.sides) and not hides_few and compares(mask.value)


def _is_scattered(mask: Mask, frame: ScoreAxes) -> bool:
    """Tell whether `mask` is known to have so few entries in each tile that listing is better."""
    value = mask.value
    if not value.is_sparse or (fill := value.fill.constant()) is None:
        return False
    low, high = mask.hiding_range
    if not (low <= fill <= high if mask.hides is None else fill == mask.hides):
        return False
    visible = visible_tiles([mask], frame.shape, frame.sides, thresholds.STRIP_TILE)
    share = value.sparsity.likely / value.size
    return visible is None or bool(thresholds.TILE_SPARSITY * share < visible.mean())


def visible_tiles(
    masks: Sequence[Mask], shape: Shape, sides: tuple[int, int], size: int
) -> cells.Numbers | None:
    """Mark the tiles that no mask is known to hide while compiling.

    Return None if there are too many tiles to look at.
    """
    counts = [math.ceil(shape[side] / size) for side in sides]
    if math.prod(counts) > thresholds.MOST_TILES:
        return None
    grid, visible = cells.Cells(size, *np.indices(counts, sparse=True)), np.ones(counts, bool)
    for mask in masks:
        rows, columns = indices.find(mask.roles, sides)
        with np.errstate(all="ignore"):
            visible &= grid.range_of(mask.is_hidden, (rows, columns), {})[0] != 1
    return visible
