"""What each primitive does to streams: it works row by row, moves rows, or combines them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend.custom_call import index_op_p, kernel_p
from ..kernels.monoid import MONOIDS
from ..rules.table import Family, primitives_of
from ..state import Array, Shape, counts, indices, remarks
from ..state.jaxprs import bind
from .stream import Chunk, Frame, Stream, can_be_held, has_rows, streams_in

Rule = Callable[..., Any]  # (frame, equation, *operands), with one result or a list of them
# A remap gets `take(operand, places)` and places in the result, and returns the result's rows.
Remap = Callable[[Callable[[Any, Array], Array], Array], Array]

_ELEMENTWISE = primitives_of(Family.ELEMENTWISE) | {"threefry2x32", remarks.remark_p.name}
# These primitives work row by row if they keep the number of rows, and `_mixes_rows` is false.
_ALONG_AXES = {"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose", "slice", "split"}
_ALONG_AXES |= {"concatenate", "stack", "unstack", "tile", "pad", "rev", "sort", "dynamic_slice"}
_ALONG_AXES |= {"dynamic_update_slice", "dot_general", "argmax", "argmin", "gather", *MONOIDS}
_ALONG_AXES |= {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
# The results of these primitives depend only on operands and on parameters that print in full.
PLAIN = _ELEMENTWISE | _ALONG_AXES | {"scatter", "scatter-add", "scatter-max", "scatter-min"}
_IN_RANGE = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS
_DROPPING = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


def rule_for(equation: Any) -> Rule | None:
    """Return the rule that runs `equation` on streams, or None if there is none."""
    name, params = equation.primitive.name, equation.params
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    shapes = [aval.shape for aval in avals if counts.has_counted_axis(aval)]
    if not all(map(can_be_held, filter(counts.has_counted_axis, avals))):
        return None
    if equation.primitive in (kernel_p, index_op_p):
        if _has_counted_rows(equation):
            return _kernel_by_rows
        return custom_call if all(map(has_rows, shapes)) and _is_static(params) else None
    if _is_by_rows(equation, shapes):
        return _by_rows
    if name in _ELEMENTWISE or name in ("reshape", "squeeze", "broadcast_in_dim", "transpose"):
        return None if params.get("dimensions") and name == "reshape" else _FLAT.get(name, _flat)
    if name == "iota":
        return _iota
    return _along_first_axis(equation) if all(map(has_rows, shapes)) else None


def _is_static(params: dict[str, Any]) -> bool:
    """Tell whether a custom call can be compiled without knowing its counts."""
    shapes = [x.shape for x in params["kernel"].operands] if "kernel" in params else []
    return not any(map(counts.is_counted, jax.tree.leaves([shapes, params.get("settings")])))


def _has_counted_rows(equation: Any) -> bool:
    """Tell whether `equation` is a kernel whose only operand has a counted number of rows.

    Such a kernel gives one number for each row.
    """
    operands = equation.params["kernel"].operands if "kernel" in equation.params else []
    if len(operands) != 1 or not has_rows(operands[0].shape):
        return False
    return counts.is_counted(operands[0].shape[0])


def _is_by_rows(equation: Any, shapes: Sequence[Shape]) -> bool:
    name = equation.primitive.name
    has_one_length = all(has_rows(shape) and shape[0] == shapes[0][0] for shape in shapes)
    are_streams = all(counts.has_counted_axis(x.aval) for x in equation.outvars)
    if not (has_one_length and are_streams):
        return False
    return name in _ELEMENTWISE or (name in _ALONG_AXES and not _mixes_rows(equation))


def _mixes_rows(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    if name == "gather":
        is_batch = 0 in params["dimension_numbers"].operand_batching_dims
        is_whole = is_batch or counts.is_counted(params["slice_sizes"][0])
        return counts.has_counted_axis(equation.invars[0].aval) and not is_whole
    if name == "pad":
        return any(size != 0 for size in params["padding_config"][0])
    if name == "dynamic_update_slice":
        return not counts.has_counted_axis(equation.invars[1].aval)
    if name in ("rev", "reshape"):
        return 0 in (params["dimensions"] or ())
    is_ordered = name in ("iota", "sort") or name.startswith("cum")
    return is_ordered and params.get("dimension", params.get("axis")) == 0


def _along_first_axis(equation: Any) -> Rule | None:
    name, params = equation.primitive.name, equation.params
    first, result = equation.invars[0].aval, equation.outvars[0].aval
    if name in MONOIDS:
        return _reduce
    if name == "dot_general":
        return None if counts.has_counted_axis(result) else _contract
    if name == "cumsum":
        return None if params["reverse"] else _running_sum
    if name.startswith("scatter"):
        return _scatter_rule(equation)
    if name == "gather":
        numbers = params["dimension_numbers"]
        takes_rows = numbers.collapsed_slice_dims == numbers.start_index_map == (0,)
        takes_rows &= equation.invars[1].aval.ndim == 2 and 0 not in numbers.offset_dims
        is_plain = params["mode"] in _IN_RANGE and first.shape[1:] == result.shape[1:]
        is_window = not numbers.collapsed_slice_dims and numbers.start_index_map == (0,)
        if is_window and is_plain and equation.invars[1].aval.ndim == 1:  # JAX spells `x[1:]` so.
            return _dynamic_slice
        return _gather if takes_rows and is_plain else None
    is_plain = first.shape[1:] == result.shape[1:]
    if name == "pad":
        is_plain = (
            not any(np.ravel(params["padding_config"][1:])) and not params["padding_config"][0][2]
        )
    return _MOVES.get(name) if is_plain else None


def _scatter_rule(equation: Any) -> Rule | None:
    name, params = equation.primitive.name, equation.params
    operand, places, updates = (atom.aval for atom in equation.invars)
    numbers = params["dimension_numbers"]
    if params["mode"] not in _DROPPING or numbers.operand_batching_dims:
        return None
    if not counts.has_counted_axis(operand):
        return _scatter
    puts_rows = numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims == (0,)
    puts_rows &= places.ndim == 2 and updates.shape == (places.shape[0], *operand.shape[1:])
    can_add = name == "scatter-add" and indices.arithmetic_dtype(operand.dtype) == operand.dtype
    return _put if puts_rows and (name == "scatter" or can_add) else None


def custom_call(frame: Frame, equation: Any, *operands: Any) -> list[Any]:
    frame.hold(streams_in(operands))
    made = [
        Stream(x.aval) if x in frame.to_hold or counts.has_counted_axis(x.aval) else declared
        for x, declared in zip(equation.outvars, equation.params["results"], strict=True)
    ]
    frame.allocate(streams_in(made))
    buffers, results = ([_as_held(frame, x) for x in each] for each in (operands, made))
    found = frame.session.call(equation.primitive, equation.params, buffers, results)
    return [x if isinstance(x, Stream) else y for x, y in zip(made, found, strict=True)]


def _kernel_by_rows(frame: Frame, equation: Any, *operands: Any) -> Stream:
    """Run a kernel on each chunk of rows as a separate matrix, with a stretch of the positions."""
    frame.hold(streams_in(operands))
    kernel, aval = equation.params["kernel"], equation.outvars[0].aval

    def compute(chunk: Chunk) -> Array:
        positions, *rest = (_as_held(chunk.frame, operand) for operand in operands)
        stretch = frame.session.take(positions, chunk.start + indices.count_up(chunk.size + 1))
        (matrix,) = kernel.operands
        short = dataclasses.replace(matrix, shape=(chunk.size, *matrix.shape[1:]))
        params = equation.params | {"kernel": dataclasses.replace(kernel, operands=(short,))}
        return frame.session.call(
            kernel_p, params, [stretch, *rest], [((chunk.size,), aval.dtype)]
        )[0]

    return Stream(aval, compute, streams_in(operands))


def _as_held(frame: Frame, value: Any) -> Any:
    return frame.held[value] if isinstance(value, Stream) else value


def _on_chunk(equation: Any, size: int, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """Apply `equation` to chunks, with `size` in place of the counted length in its shapes."""

    def resized(param: Any) -> Any:
        is_shape = type(param) is tuple and param and counts.is_counted(param[0])
        return (size, *param[1:]) if is_shape else param

    params = {name: resized(param) for name, param in equation.params.items()} | changes
    return bind(equation.replace(params=params), operands)


def _by_rows(frame: Frame, equation: Any, *operands: Any) -> list[Any]:

    def compute(n: int, chunk: Chunk) -> Array:
        return _on_chunk(equation, chunk.size, list(map(chunk.of, operands)))[n]

    return [
        Stream(variable.aval, functools.partial(compute, n), streams_in(operands))
        for n, variable in enumerate(equation.outvars)
    ]


def _remapped(frame: Frame, aval: Any, operands: Sequence[Any], remap: Remap) -> Any:
    """Return the rows that `remap` gives: a stream, or XLA's array if the length is static."""
    frame.hold(streams_in(operands))

    def taken(frame: Frame, value: Any, places: Array) -> Array:
        if isinstance(value, Stream):
            return frame.session.take(frame.held[value], places)
        return indices.take(jnp.asarray(value), places)

    def compute(chunk: Chunk) -> Array:
        return remap(functools.partial(taken, chunk.frame), chunk.places())

    if counts.has_counted_axis(aval):
        return Stream(aval, compute, streams_in(operands))
    return remap(functools.partial(taken, frame), indices.count_up(aval.shape[0]))


def _where(test: Array, if_true: Array, if_false: Any) -> Array:
    return jnp.where(lax.expand_dims(test, range(1, if_true.ndim)), if_true, if_false)


def _from(frame: Frame, operand: Any, aval: Any, start: Array, step: int = 1) -> Any:
    return _remapped(frame, aval, [operand], lambda take, at: take(operand, start + at * step))


def _slice(frame: Frame, equation: Any, operand: Any) -> Any:
    start, steps = frame.value_of(equation.params["start_indices"][0]), equation.params["strides"]
    return _from(frame, operand, equation.outvars[0].aval, start, int(steps[0]) if steps else 1)


def _dynamic_slice(frame: Frame, equation: Any, operand: Any, start: Array, *_: Array) -> Any:
    whole, part = equation.invars[0].aval, equation.outvars[0].aval
    last = frame.value_of(whole.shape[0] - part.shape[0])
    return _from(frame, operand, part, jnp.clip(start, 0, last).astype(np.int32).reshape(()))


def _split(frame: Frame, equation: Any, operand: Any) -> list[Any]:
    starts = itertools.accumulate(equation.params["sizes"], initial=0)
    pairs = zip(equation.outvars, starts, strict=False)
    return [_from(frame, operand, part.aval, frame.value_of(start)) for part, start in pairs]


def _pad(frame: Frame, equation: Any, operand: Any, filler: Any) -> Any:
    low = frame.value_of(equation.params["padding_config"][0][0])
    length = frame.value_of(equation.invars[0].aval.shape[0])

    def remap(take: Any, at: Array) -> Array:
        return _where((at >= low) & (at - low < length), take(operand, at - low), filler)

    return _remapped(frame, equation.outvars[0].aval, [operand], remap)


def _concatenate(frame: Frame, equation: Any, *parts: Any) -> Any:
    lengths = (atom.aval.shape[0] for atom in equation.invars[:-1])
    starts = list(map(frame.value_of, itertools.accumulate(lengths)))

    def remap(take: Any, at: Array) -> Array:
        rows = take(parts[0], at)
        for part, start in zip(parts[1:], starts, strict=True):
            rows = _where(at >= start, take(part, at - start), rows)
        return rows

    return _remapped(frame, equation.outvars[0].aval, parts, remap)


def _tile(frame: Frame, equation: Any, operand: Any) -> Any:
    length, result = frame.value_of(equation.invars[0].aval.shape[0]), equation.outvars[0].aval
    return _remapped(frame, result, [operand], lambda take, at: take(operand, at % length))


def _gather(frame: Frame, equation: Any, operand: Stream, places: Any) -> Any:
    (held,), last = frame.hold([operand]), frame.value_of(operand.length - 1)

    def rows(numbers: Array) -> Array:
        # The runtime clamps a place on one side only.
        is_plain = numbers.dtype == np.uint32
        numbers = numbers if is_plain else jnp.clip(numbers.astype(np.int64), 0, last)
        return frame.session.take(held, numbers.astype(np.int32).reshape(-1))

    if not isinstance(places, Stream):
        return rows(jnp.asarray(places))
    return Stream(equation.outvars[0].aval, lambda chunk: rows(chunk.of(places)), [operand, places])


def _coordinates(frame: Frame, shape: Shape) -> Callable[[Array], list[Array]]:
    """Return a function from places in a flat array to coordinates in `shape`."""
    extents = list(map(frame.value_of, shape))

    def of(places: Array) -> list[Array]:
        coords = []
        for extent in extents[:0:-1]:
            places, coord = lax.div(places, extent), lax.rem(places, extent)
            coords.append(coord)
        return [places, *reversed(coords)]

    return of


def _reshaped(frame: Frame, stream: Stream, shape: Shape) -> Stream:
    aval = jax.core.ShapedArray(shape, stream.aval.dtype)
    if (stream.length, stream.row) == (Stream(aval).length, Stream(aval).row):
        return Stream(aval, lambda chunk: chunk.of(stream), [stream])
    return frame.renamed(stream, aval)


def _spread(frame: Frame, operand: Any, axes: Sequence[int], shape: Shape) -> Stream:
    """Broadcast or transpose `operand`, so that its axis n becomes `axes[n]`."""
    operand_aval = operand.aval if isinstance(operand, Stream) else jax.typeof(operand)
    is_stream, coordinates = isinstance(operand, Stream), _coordinates(frame, shape)
    source = _reshaped(frame, operand, (operand_aval.size,)) if is_stream else jnp.ravel(operand)
    strides = {
        axis: frame.value_of(math.prod(operand_aval.shape[n + 1 :]))
        for n, axis in enumerate(axes)
        if operand_aval.shape[n] != 1
    }

    def remap(take: Any, at: Array) -> Array:
        coords = coordinates(at)
        return take(source, sum((coords[n] * x for n, x in strides.items()), jnp.zeros_like(at)))

    flat = jax.core.ShapedArray((math.prod(shape),), operand_aval.dtype)
    return _reshaped(frame, _remapped(frame, flat, [source], remap), shape)


def _broadcast(frame: Frame, equation: Any, operand: Any) -> Stream:
    return _spread(
        frame, operand, equation.params["broadcast_dimensions"], equation.params["shape"]
    )


def _transpose(frame: Frame, equation: Any, operand: Stream) -> Stream:
    axes = np.argsort(equation.params["permutation"]).tolist()
    return _spread(frame, operand, axes, equation.outvars[0].aval.shape)


def _reshape(frame: Frame, equation: Any, operand: Stream) -> Stream:
    return _reshaped(frame, operand, equation.outvars[0].aval.shape)


def _flat(frame: Frame, equation: Any, *operands: Any) -> list[Any]:
    """Run an elementwise operation on arrays that have no rows."""
    shape = equation.outvars[0].aval.shape
    whole = [
        x if atom.aval.shape in ((), shape) else _spread(frame, x, range(len(shape)), shape)
        for x, atom in zip(operands, equation.invars, strict=True)
    ]
    return _by_rows(frame, equation, *whole)


def _iota(frame: Frame, equation: Any) -> Stream:
    aval, axis = equation.outvars[0].aval, equation.params["dimension"]
    coordinates = _coordinates(frame, aval.shape[:1] if has_rows(aval.shape) else aval.shape)

    def compute(chunk: Chunk) -> Array:
        numbers = coordinates(chunk.places())[axis].astype(aval.dtype)
        return lax.broadcast_in_dim(numbers, (chunk.size, *stream.row), [0])

    stream = Stream(aval, compute)
    return stream


def _reduce(frame: Frame, equation: Any, operand: Stream) -> Array:
    monoid, aval = MONOIDS[equation.primitive.name], equation.outvars[0].aval
    identity = monoid.identity(aval.dtype)

    def step(chunk: Chunk, total: Array) -> Array:
        return monoid.combine(total, bind(equation, [chunk.inside(operand, identity)])[0])

    return frame.fold([operand], step, jnp.full(aval.shape, identity, aval.dtype))


def _contract(frame: Frame, equation: Any, *operands: Stream) -> Array:
    def step(chunk: Chunk, total: Array) -> Array:
        return total + bind(equation, [chunk.inside(operand, 0) for operand in operands])[0]

    aval = equation.outvars[0].aval
    return frame.fold(operands, step, jnp.zeros(aval.shape, aval.dtype))


def _running_sum(frame: Frame, equation: Any, operand: Stream) -> Stream:
    result = Stream(equation.outvars[0].aval)
    (held,) = frame.allocate([result])

    def step(chunk: Chunk, before: Array) -> Array:
        sums: Array = before + bind(equation, [chunk.of(operand)])[0]
        frame.session.write(held, chunk.start, sums)
        return sums[-1]

    frame.fold([operand], step, jnp.zeros(operand.row, operand.aval.dtype))
    return result


def _scatter(frame: Frame, equation: Any, operand: Array, places: Stream, updates: Stream) -> Array:
    """Scatter a stream of updates into one of XLA's arrays."""
    unordered = {"indices_are_sorted": False, "unique_indices": False, "mode": _DROPPING[0]}

    def step(chunk: Chunk, total: Array) -> Array:
        targets = chunk.inside(places, np.iinfo(places.aval.dtype).max)
        return _on_chunk(equation, chunk.size, [total, targets, chunk.of(updates)], **unordered)[0]

    return frame.fold([places, updates], step, jnp.asarray(operand))


def _put(frame: Frame, equation: Any, operand: Stream, places: Any, updates: Any) -> Stream:
    """Scatter rows into a copy of a stream."""
    (result,), length = frame.copies([operand]), frame.value_of(operand.length)

    def put(targets: Array, rows: Array) -> None:
        targets = (
            targets if targets.dtype == np.int32 else jnp.clip(targets.astype(np.int64), -1, length)
        )
        adds = equation.primitive.name == "scatter-add"
        frame.session.put(frame.held[result], targets.astype(np.int32).reshape(-1), rows, adds=adds)

    def step(chunk: Chunk, _: None) -> None:
        put(chunk.inside(places, np.iinfo(places.aval.dtype).max), chunk.of(updates))

    if isinstance(places, Stream):
        frame.fold([places, updates], step, None)
    else:
        put(jnp.asarray(places), jnp.asarray(updates))
    return result


_FLAT: dict[str, Rule] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
}
_MOVES: dict[str, Rule] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "pad": _pad,
    "concatenate": _concatenate,
    "tile": _tile,
}
