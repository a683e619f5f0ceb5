"""Moving a scale out of a sparse factor, as in `x @ (W * s)`, whose layout may then be kept."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..algebra.structure import without_repeats
from ..costs import thresholds
from ..patterns import Axes, Pattern, Stored
from ..products.contraction import contract
from ..products.product import Product, axes_of
from ..state import Array, indices, inspecting, planner
from ..values import Broadcast, Constant, Lazy, Value, broadcast, maps, slices


def _taken_apart(value: Value) -> tuple[maps.Map, Value, Value] | None:
    """Return the operation, the sparse operand and the scale of a scaled sparse value, or None."""
    if isinstance(value, Broadcast) and value.repeats == 1:
        if (inner := _taken_apart(value.operand)) is None:
            return None
        sparse, scale = (broadcast(x, value.axes, value.shape) for x in inner[1:])
        return inner[0], sparse, scale
    if not isinstance(value, maps.Map) or value.op.name not in ("mul", "div", "neg"):
        return None
    if value.op.name == "neg":
        minus_one = Constant(-1, value.shape, value.dtype)
        return _taken_apart(maps.multiply(value.operands[0], minus_one))
    sparse, scale = value.operands
    if value.op.name == "mul" and scale.is_sparse:
        sparse, scale = scale, sparse
    is_scale = not scale.support and scale.is_broadcast
    is_alike = sparse.dtype == scale.dtype == value.dtype
    return (value, sparse, scale) if is_scale and is_alike and sparse.has_zero_fill else None


def _lines_in_use(sparse: Value, axes: Axes, dtype: Any) -> Value:
    """Mark each position along `axes` at which `sparse` has an entry."""
    shape, layer = indices.pick(sparse.shape, axes), slices.as_layer(sparse, dtype)

    def marked(pattern: Pattern, along: Axes) -> Array:
        def derive() -> Array:
            extent = pattern.extent(along)
            where = indices.masked(pattern.key(along), pattern.valid, extent)
            return indices.place(jnp.ones(pattern.nse, bool), where, extent)

        return pattern.entries.once(("in use", indices.pick(pattern.axes, along)), derive)

    def build() -> Array:
        if layer is None:
            return marked(sparse.summands().pattern, axes).reshape(shape)
        every = marked(layer.stack.pattern, (0, *(n + 1 for n in axes)))
        with inspecting(planner().scope):
            return lax.dynamic_index_in_dim(every.reshape(-1, *shape), layer.number, keepdims=False)

    return Lazy(shape, np.dtype(bool), [sparse], build=build)


def _unscaled(sparse: Value) -> Value:
    return _unscaled(parts[1]) if (parts := _taken_apart(sparse)) else sparse


def _is_moderate(scale: Value) -> bool:
    constant = scale.constant()
    most = thresholds.MODERATE_SCALE
    return constant is not None and bool(1 / most <= abs(constant) <= most)


def _is_quantized(sparse: Value) -> bool:
    if isinstance(sparse, Broadcast):
        return _is_quantized(sparse.operand)
    source = sparse.operands[0].dtype if isinstance(sparse, maps.Map) and sparse.is_cast else None
    return source is not None and (source == np.float16 or not jnp.issubdtype(source, jnp.floating))


def _entries(sparse: Value, dtype: Any) -> Stored:
    """Return the entries of `sparse`, or those of the stack that it is a layer of."""
    layer = slices.as_layer(sparse, dtype)
    return layer.stack if layer else sparse.summands()


def moved_out(product: Product) -> Value | None:
    """Return `product` with its result or its dense factor scaled instead, if that is small."""
    value, dense, dtype = product.left, product.right, product.dtype
    is_plain = product.has_one_dtype and dtype in (np.float32, np.float64)
    if not is_plain or value.scope.is_outside_loop or dense.support or not product.summed:
        return None
    if value.support is None or (parts := _taken_apart(value)) is None:
        return None
    whole, sparse, scale = parts
    axes = tuple(sorted(scale.varies))
    along = indices.pick(product.left_labels, axes)
    most = thresholds.SCALED_PER_ENTRY * value.support.likely
    either = product.labels, product.right_labels
    suited = [x for x in either if set(along) <= set(x) and product.extent(x) <= most]
    is_worth_it = value.support.likely >= thresholds.LEAST_CONVERTED
    is_worth_it &= product.terms > thresholds.LEAST_CHOSEN
    # Another scale may be there to bring huge or tiny entries into range.
    is_safe = _is_quantized(weight := _unscaled(sparse)) or _is_moderate(scale)
    if not (suited and is_worth_it and is_safe and weight.is_cheap_to_list):
        return None
    stored = _entries(weight, dtype)
    if not (stored.is_reused or stored.pattern.entries.prepared):
        return None
    each = without_repeats(scale)[0]
    if _is_moderate(scale):
        each = Constant(scale.constant(), (), dtype)
    elif not stored.pattern.entries.prepared:
        # Unstored zeros absorb the infinite scale of a node without edges.
        in_use = _lines_in_use(sparse, axes, dtype)
        each = maps.where(in_use, each, Constant(1, in_use.shape, dtype))

    def scaled(target: Value, labels: tuple[int, ...]) -> Value:
        return whole.on([target, broadcast(each, axes_of(labels, along), target.shape)])

    if min(suited, key=product.extent) == product.labels:
        return scaled(contract(product.but(left=sparse), dtype), product.labels)
    right = scaled(dense, product.right_labels)
    return contract(product.but(left=sparse, right=right), dtype)
