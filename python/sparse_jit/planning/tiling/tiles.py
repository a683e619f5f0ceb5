"""The part of a value that lies in one tile of a frame."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..patterns import Pattern
from ..products import thin_products
from ..products.dense_products import DenseProduct
from ..products.product import Labels, Product, axes_of
from ..state import Array, Shape, indices, planner
from ..state.memo import Memo
from ..values import Broadcast, Constant, Dense, Value, broadcast, terms
from ..values.broadcasts import Iota, transpose
from ..values.maps import Map
from .scores import Roles, ScoreAxes, axes_in, is_reshape, reshaped, roles_before, unwrapped


class Stretch(NamedTuple):
    """A range along one axis, with a traced start and a static size."""

    start: Any
    size: int


def roles_of(labels: Labels, known: Labels, roles: Roles) -> Roles:
    """Return the roles of `labels`, given the `roles` of the `known` labels."""
    return tuple(roles[known.index(label)] if label in known else None for label in labels)


def parts(value: Value, roles: Roles, frame: ScoreAxes) -> list[tuple[Value, Roles]] | None:
    """Return the operands from which a tile of `value` is computed, with their roles.

    Return None if the tile is not computed elementwise, as when it is cut out of a whole array.
    """
    if isinstance(value, (Constant, Iota)):
        return []
    if isinstance(value, Broadcast):
        return [(unwrapped(value.operand), roles_before(value, roles))]
    is_square = axes_in(value, roles) >= set(frame.sides)
    if isinstance(value, Map) and (is_square or value.is_broadcast or not value.is_built):
        return [(unwrapped(operand), roles) for operand in value.operands]
    if is_reshape(value) and (is_square or not value.is_built):
        operand_roles = reshaped(roles, value.shape, (operand := value.inputs[0]).shape)
        if set(frame.sides).intersection(roles) <= set(operand_roles):
            return [(unwrapped(operand), operand_roles)]
    return None


def walk(value: Value, roles: Roles, frame: ScoreAxes) -> Iterator[tuple[Value, Roles]]:
    """Yield `value`, and every value that `parts` leads to from there, with their roles."""
    seen, waiting = set(), [(unwrapped(value), roles)]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += parts(*node, frame) or []


def is_computed(value: Value, roles: Roles, frame: ScoreAxes) -> bool:
    """Tell whether `value` is a product whose tile is computed from stretches of its factors."""
    is_product = isinstance(value, DenseProduct) and not value.is_built
    return is_product and axes_in(value, roles) >= set(frame.sides)


def multiplied(product: Product) -> Array:
    result = thin_products.by_kernel(product)
    return product.by_xla() if result is None else result


def _rounded(array: Array) -> Array:
    """Return `array` unchanged, but keep XLA from fusing its last product into an FMA.

    A score less its maximum must be exactly zero.
    """
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return jnp.where(array == array, array, np.nan) if is_float else array


@dataclasses.dataclass(frozen=True)
class Tile:
    """A part of a frame. It computes that part of a value on demand, and only once."""

    frame: ScoreAxes
    stretches: Mapping[int, Stretch]  # one for each axis of the frame that is cut
    totals: Mapping[Value, Array]  # the totals of the tile's rows that are known already
    memo: Memo = dataclasses.field(default_factory=Memo, init=False)

    def along(self, axis: int, start: Any, size: int) -> Tile:
        return Tile(self.frame, {**self.stretches, axis: Stretch(start, size)}, self.totals)

    def cut(self, roles: Roles) -> Roles:
        """Return `roles` with None for each axis that this tile does not cut."""
        return tuple(role if role in self.stretches else None for role in roles)

    def shape_of(self, shape: Shape, roles: Roles) -> Shape:
        pairs = zip(shape, self.cut(roles), strict=True)
        return tuple(size if role is None else self.stretches[role].size for size, role in pairs)

    def starts(self, roles: Roles) -> list[Any]:
        return [np.int32(0) if n is None else self.stretches[n].start for n in self.cut(roles)]

    def of(self, value: Value, roles: Roles) -> Value:
        """Return the part of `value` that lies in this tile."""
        value, roles = unwrapped(value), self.cut(roles)
        found: Value = self.memo.once((value, roles), lambda: self._computed(value, roles))
        return found

    def _computed(self, value: Value, roles: Roles) -> Value:
        shape, inner = self.shape_of(value.shape, roles), parts(value, roles, self.frame)
        if value in self.totals:
            return Dense(self.totals[value])
        if isinstance(value, Constant):
            return Constant(value.constant(), shape, value.dtype)
        if isinstance(value, Iota):
            places = (
                lax.broadcasted_iota(np.int32, shape, value.axis) + self.starts(roles)[value.axis]
            )
            return Dense(places.astype(value.dtype) + value.offset)
        if inner is not None:
            operands = [self.of(*each) for each in inner]
            if isinstance(value, Broadcast):
                return broadcast(operands[0], value.axes, shape)
            arrays = [operand.dense() for operand in operands]
            if isinstance(value, Map) and value.op.name == "sub":
                arrays = list(map(_rounded, arrays))
            return Dense(value.op(*arrays) if isinstance(value, Map) else arrays[0].reshape(shape))
        if isinstance(value, DenseProduct) and is_computed(value, roles, self.frame):
            product = value.product
            left, right = (
                self.factor(x, product.labels, roles) for x in (product, product.swapped())
            )
            # The barrier keeps later arithmetic out of the kernel, which would round differently.
            return Dense(lax.optimization_barrier(multiplied(product.but(left=left, right=right))))
        if axes_in(value, roles) >= set(self.frame.sides) and not value.is_built:
            return Dense(self._sampled(value, roles))
        return Dense(self.slice(value.dense(), roles))

    def factor(self, product: Product, labels: Labels, roles: Roles) -> Value:
        """Return this tile's stretch of the left operand, where `labels` have the given `roles`.

        The operand is laid out once for all tiles, so that the stretch of each batch element is
        contiguous.
        """
        value, left_roles = product.left, roles_of(product.left_labels, labels, roles)
        groups = [axes_of(product.left_labels, x) for x in (product.left_free, product.summed)]
        groups.sort(
            key=lambda axes: set(self.frame.sides).isdisjoint(indices.pick(left_roles, axes))
        )
        order = (*axes_of(product.left_labels, product.batch), *groups[0], *groups[1])
        transposed = transpose(value, order)

        def laid_out() -> Array:
            with planner().within(value.scope):
                return transposed.dense()

        whole = planner().memo.once(("laid out", terms.identity(transposed)), laid_out)
        part = Dense(self.slice(whole, indices.pick(left_roles, order)))
        return broadcast(part, order, self.shape_of(value.shape, left_roles))

    def slice(self, array: Array, roles: Roles) -> Array:
        shape = self.shape_of(array.shape, roles)
        return lax.dynamic_slice(array, self.starts(roles), shape, allow_negative_indices=False)

    def _sampled(self, value: Value, roles: Roles) -> Array:
        """Sample `value` in this tile, as for dropout's draws or a bias looked up by distance."""
        shape, starts = self.shape_of(value.shape, roles), self.starts(roles)
        coords = [lax.broadcasted_iota(np.int32, shape, n) + x for n, x in enumerate(starts)]
        pattern = Pattern.of_grid(shape, coords, value.shape, None, unique=True, ordered=True)
        return value.at(pattern).reshape(shape)
