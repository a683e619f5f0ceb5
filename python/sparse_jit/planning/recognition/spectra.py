"""Reads of a few columns at either end of `eigh` or `svd`.

An array with an axis along the spectrum has a `Spectral`, which computes a few places on that axis
from the ends alone. A slice or a gather at known places uses that. All reads of one end must share
their vectors, so a first walk only notes how far the reads reach, and a second answers them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..costs import thresholds
from ..linalg import lanczos, spectra
from ..linalg.ends import End
from ..linalg.vectors import hermitian
from ..state import Array, indices
from ..state.jaxprs import bind, equations
from .derivatives import is_symmetrized
from .indexing import Lines
from .meanings import Node, Order, Places, Spectral, Step
from .moves import places_after

DECOMPOSING = "eigh", "svd"
_ELEMENTWISE = {"abs", "add", "complex", "conj", "convert_element_type", "copy", "div", "exp", "ge"}
_ELEMENTWISE |= {"gt", "imag", "integer_pow", "le", "log", "lt", "max", "min", "mul", "neg", "pow"}
_ELEMENTWISE |= {"real", "rsqrt", "select_n", "sign", "sqrt", "square", "stop_gradient", "sub"}
_REVERSED = {Order.RISING: Order.FALLING, Order.FALLING: Order.RISING}


def _kind(equation: Any) -> Hashable:
    """Return a key for a decomposition. It is only a type, as each walk may trace a body anew."""
    aval = equation.invars[0].aval
    return equation.primitive.name, aval.shape, aval.dtype


@dataclasses.dataclass
class Reads:
    """How many columns are read at the start and at the end of each kind of decomposition."""

    counts: dict[Hashable, np.ndarray[Any, Any]] = dataclasses.field(default_factory=dict)
    are_known: bool = False

    def settle(self, jaxpr: Any) -> None:
        """End the first walk. A decomposition that is computed in full anyway serves its reads."""
        for equation in equations(jaxpr):
            if equation.primitive.name in DECOMPOSING:
                self.counts.pop(_kind(equation), None)
        self.are_known = True


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _from_triangle(is_lower: bool, matrix: Any) -> Any:
    """Mirror a triangle. The derivative reads the whole tangent, as that of JAX's `eigh` does."""
    return hermitian(matrix if is_lower else matrix.mT.conj())


_from_triangle.defjvp(
    lambda is_lower, given, tangents: (_from_triangle(is_lower, *given), *tangents)
)


def _one_end(step: Step, count: int, *, is_start: bool) -> list[Array]:
    """Return the step's results, with only `count` places at one end of the spectrum."""
    operand, matrix = step.operands[0], step.operands[0].array
    if step.name == "eigh":
        if not is_symmetrized(operand):
            matrix = _from_triangle(step.params["lower"], matrix)
        values, vectors, _ = spectra.eigenpairs(matrix, end=End(False, not is_start, count))
        results = [vectors.mT, values]
    else:
        is_wide = matrix.shape[-2] < matrix.shape[-1]
        tall = matrix.mT.conj() if is_wide else matrix
        values, *sides, _ = spectra.triplets(tall, end=End(True, is_start, count))
        right, left = sides[::-1] if is_wide else sides
        results = [values, left.mT, right.conj()][: len(step.equation.outvars)]
    pairs = zip(results, _axes(step), strict=True)
    return [x if is_start else jnp.flip(x, axis) for x, axis in pairs]


def _axes(step: Step) -> Sequence[int]:
    last = len(step.operands[0].shape) - 1
    axes = [last, last - 1] if step.name == "eigh" else [last - 1, last, last - 1]
    return axes[: len(step.equation.outvars)]


def decomposed(step: Step, results: Sequence[Node], reads: Reads, *, fits: bool) -> list[Node]:
    """Give each result a `Spectral`. If the matrix `fits`, dense code may be quicker."""
    kind, size = _kind(step.equation), min(step.operands[0].shape[-2:])
    is_whole = step.params["subset_by_index"] in (None, (0, size)) and step.params.get(
        "sort_eigenvalues", True
    )
    if not is_whole or (reads.are_known and kind not in reads.counts):
        return list(results)
    counts = reads.counts[kind].tolist() if reads.are_known else [0, 0]
    ends = [_one_end(step, x, is_start=not n) if x else [] for n, x in enumerate(counts)]

    def take(n: int, axis: int, places: Places) -> Array | None:
        is_early = 2 * places < size
        wanted = (places + 1)[is_early].max(initial=0), (size - places)[~is_early].max(initial=0)
        is_few = not fits or thresholds.FEW_OF_A_SPECTRUM * max(wanted) <= size
        if not is_few or 2 * lanczos.basis_size(max(wanted)) > size or places.max() >= size:
            return None
        if not reads.are_known:
            reads.counts[kind] = np.maximum(reads.counts.get(kind, 0), wanted)
            shape = indices.replaced(results[n].shape, axis, len(places))
            return jnp.zeros(shape, results[n].array.dtype)
        # An end that is not read here must stay dead code.
        parts = [ends[side][n] for side in (0, 1) if wanted[side]]
        skipped = size - sum(part.shape[axis] for part in parts)
        return _taken(
            jnp.concatenate(parts, axis), np.where(is_early, places, places - skipped), axis
        )

    orders = [None, Order.RISING] if step.name == "eigh" else [Order.FALLING, None, None]
    return [
        dataclasses.replace(x, spectral=Spectral(axis, functools.partial(take, n, axis), orders[n]))
        for n, (x, axis) in enumerate(zip(results, _axes(step), strict=True))
    ]


def _taken(array: Array, places: Places, axis: int) -> Array:
    if np.array_equal(places, places[0] + np.arange(len(places))):
        return lax.slice_in_dim(array, int(places[0]), int(places[-1]) + 1, axis=axis)
    return jnp.take(array, places, axis, mode="clip")


def _again(step: Step, arrays: Sequence[Any], **changes: Any) -> Array:
    """Bind the step's primitive to other arrays, with changed parameters."""
    result: Array = bind(step.equation.replace(params=step.params | changes), arrays)[0]
    return result


def _then(spectral: Spectral, places: Places, finish: Callable[[Array], Array]) -> Array | None:
    return None if (found := spectral.take(places)) is None else finish(found)


def followed(step: Step, results: list[Node]) -> list[Node]:
    """Pass an operand's `Spectral` on to the step's results, or compute them from the ends."""
    spectral = next(x.spectral for x in step.operands if x.spectral)
    if step.name in _ELEMENTWISE:
        return [dataclasses.replace(results[0], spectral=_elementwise(step, spectral))]
    if not results or step.operands[0].spectral is None or 0 in getattr(step.aval, "shape", ()):
        return results
    if step.name in ("sort", "top_k"):
        return _sorted(step, spectral) or results
    found = _RULES[step.name](step, spectral) if step.name in _RULES else None
    if isinstance(found, Spectral):
        is_cut = step.aval.shape[found.axis] < step.operands[0].shape[spectral.axis]
        whole = found.take(np.arange(step.aval.shape[found.axis])) if is_cut else None
        # An axis of length one may be broadcast later.
        if whole is None and step.aval.shape[found.axis] == 1:
            return results
        if whole is None:
            return [dataclasses.replace(results[0], spectral=found)]
        found = whole
    return results if found is None else [Node(found, results[0].meaning)]


def _elementwise(step: Step, spectral: Spectral) -> Spectral:
    def part(node: Node, places: Places) -> Array | None:
        if node.spectral and node.spectral.axis == spectral.axis:
            return node.spectral.take(places)
        is_spread = not node.shape or node.shape[spectral.axis] == 1
        return node.array if is_spread else _taken(node.array, places, spectral.axis)

    def take(places: Places) -> Array | None:
        parts = [part(node, places) for node in step.operands]
        return None if any(x is None for x in parts) else _again(step, parts)

    is_same = step.name in ("copy", "stop_gradient") or (
        step.name == "convert_element_type" and step.aval.dtype.kind == "f"
    )
    order = {
        "neg": _REVERSED.get(spectral.order),  # type: ignore[arg-type]
        "abs": spectral.order and Order.VALLEY,
    }.get(step.name)
    order = None if step.name == "abs" and spectral.order == Order.VALLEY else order
    return Spectral(spectral.axis, take, spectral.order if is_same else order)


def _moved(step: Step, spectral: Spectral) -> Spectral | None:
    if (axis := places_after(step)[spectral.axis]) is None:
        return None

    def finish(part: Array) -> Array:
        shape = tuple(indices.replaced(step.aval.shape, axis, part.shape[spectral.axis]))
        name = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(step.name)
        return _again(step, [part], **({name: shape} if name else {}))

    return Spectral(axis, lambda places: _then(spectral, places, finish), spectral.order)


def _window(step: Step, spectral: Spectral) -> Spectral | None:
    """Follow a slice or a reversal, by listing the places of the operand that it keeps."""
    axis, params, starts = spectral.axis, step.params, [x.array for x in step.operands[1:]]
    length, size, order = step.aval.shape[axis], step.operands[0].shape[axis], spectral.order
    kept = np.arange(size)
    if step.name == "rev" and axis in params["dimensions"]:
        kept, order = kept[::-1], _REVERSED.get(order, order)  # type: ignore[arg-type]
    elif step.name == "slice":
        stride = params["strides"][axis] if params["strides"] else 1
        kept = kept[params["start_indices"][axis] : params["limit_indices"][axis] : stride]
    elif step.name == "dynamic_slice" and length < size:
        if (start := step.operands[1 + axis].known) is None:
            return None
        kept = kept[np.clip(start, 0, size - length) :][:length]

    def finish(part: Array) -> Array:
        def whole(name: str, number: int) -> dict[str, Any]:
            return {name: params[name] and tuple(indices.replaced(params[name], axis, number))}

        if step.name == "rev":
            return lax.rev(part, [x for x in params["dimensions"] if x != axis])
        if step.name == "dynamic_slice":  # Any start is clamped to zero.
            return _again(step, [part, *starts], **whole("slice_sizes", part.shape[axis]))
        changes = whole("start_indices", 0) | whole("limit_indices", part.shape[axis])
        return _again(step, [part], **changes, **whole("strides", 1))

    return Spectral(axis, lambda places: _then(spectral, kept[places], finish), order)


def _gather(step: Step, spectral: Spectral) -> Spectral | Array | None:
    operand, vectors = step.operands
    lines, sizes = Lines(step, operand.shape, step.aval.shape), step.params["slice_sizes"]
    if spectral.axis in lines.places:

        def finish(part: Array) -> Array:
            shorter = tuple(indices.replaced(sizes, spectral.axis, part.shape[spectral.axis]))
            return _again(step, [part, vectors.array], slice_sizes=shorter)

        return Spectral(
            lines.places[spectral.axis], lambda x: _then(spectral, x, finish), spectral.order
        )
    if spectral.axis not in lines.indexed or (known := vectors.known) is None:
        return None
    known, column = known.copy(), lines.indexed.index(spectral.axis)
    starts, length = known[..., column], sizes[spectral.axis]
    if starts.min() < 0 or starts.max() + length > operand.shape[spectral.axis]:
        return None
    places = np.unique(starts[..., None] + np.arange(length))
    known[..., column] = np.searchsorted(places, starts)
    return _then(spectral, places, lambda part: _again(step, [part, known]))


def _extreme(step: Step, spectral: Spectral) -> Array | None:
    if spectral.axis not in step.params["axes"] or spectral.order is None:
        return None
    last, is_most = step.operands[0].shape[spectral.axis] - 1, step.name == "reduce_max"
    if spectral.order == Order.VALLEY:
        return (
            _then(spectral, np.array([0, last]), lambda x: _again(step, [x])) if is_most else None
        )
    place = last if is_most == (spectral.order == Order.RISING) else 0
    return _then(spectral, np.array([place]), lambda x: _again(step, [x]))


def _sorted(step: Step, source: Spectral) -> list[Node] | None:
    """Follow a sort of values that are in order or reversed. Ties may order vectors any way."""
    rank, size = len(step.aval.shape), step.operands[0].shape[source.axis]
    along = step.params.get("dimension", step.params.get("axis", -1)) % rank
    if along != source.axis or source.order not in _REVERSED:
        return None
    is_kept = (source.order == Order.RISING) == (step.name == "sort")
    places = np.arange(size)[:: 1 if is_kept else -1][: step.aval.shape[along]]
    if step.name == "top_k":
        numbers = np.expand_dims(places, indices.others(rank, [along])).astype(step.aval.dtype)
        values = source.take(places)
        return (
            None
            if values is None
            else [Node(values), Node(np.broadcast_to(numbers, step.aval.shape))]
        )
    companions = [x.known for x in step.operands[1:]]
    if any(x is None for x in companions):
        return None
    keys = step.operands[0].array if is_kept else jnp.flip(step.operands[0].array, along)
    spectral = Spectral(along, lambda wanted: source.take(places[wanted]), Order.RISING)
    return [Node(keys, spectral=spectral), *(Node(np.take(x, places, along)) for x in companions)]  # type: ignore[arg-type]


_RULES: dict[str, Callable[[Step, Spectral], Spectral | Array | None]] = {
    **dict.fromkeys(["transpose", "broadcast_in_dim", "reshape", "squeeze"], _moved),
    **dict.fromkeys(["slice", "dynamic_slice", "rev"], _window),
    **dict.fromkeys(["reduce_max", "reduce_min"], _extreme),
    "gather": _gather,
}
