"""Rules for the steps of least squares, by SVD or by QR. The last is replaced by the whole.

With A = U S V^H, every such program is `X f(S) Y^H b`, where X and Y are each U or V. Q stands for
U, and the inverse of R for `V inv(S)`. What the steps have applied so far is kept in a `Part`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..linalg import least_squares
from ..linalg.vectors import adjoint_times, times
from ..state import Array, indices
from . import operators
from .meanings import Meaning, Node, Role, Step, rule
from .operators import Labels

ORTHOGONALIZING = "svd", "qr", "geqrf"


@dataclasses.dataclass(frozen=True, eq=False)
class Orthogonal:
    matrix: Array  # or a batch of them, without any axis of length one
    is_by_qr: bool
    is_differentiated: bool

    @property
    def rank(self) -> int:
        return min(self.matrix.shape[-2:])


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Meaning):
    """Its last axis runs along the singular values, unless it is the largest of them.

    Before that, vectors have their long axis, and coordinates the free axes of their `right` side.
    `conjugated` tells of the vectors, and then of that side.
    """

    is_left: bool = True  # of U, and not of V
    cutoff: Any = None  # relative to the largest value. Those below it are dropped.
    dropped: float = 0  # what stands in place of those
    right: Any = None  # `[*batch, *free, length]`, which the vectors were multiplied by


def factored(step: Step, results: Sequence[Node], *, is_differentiated: bool) -> list[Node]:
    shape, last = step.operands[0].shape, len(step.operands[0].shape) - 1
    batch = tuple(axis for axis, size in enumerate(shape[:-2]) if size > 1)
    is_reduced = not step.params.get("full_matrices") and not step.params.get("pivoting")
    is_wide_qr = step.name != "svd" and shape[-2] < shape[-1]
    if not is_reduced or is_wide_qr or len(results) < 2 or min(shape[-2:]) < 2:
        return list(results)
    matrix = step.operands[0].array.reshape(*indices.pick(shape, batch), *shape[-2:])
    base = Part(
        Role.VECTORS,
        (),
        Orthogonal(matrix, step.name != "svd", is_differentiated),
        power=0,
        conjugated=(False,),
    )
    left, turned = base.but(axes=(*batch, last - 1, last)), (*batch, last, last - 1)
    along = base.but(axes=(*batch, last - 1))
    meanings = {
        "svd": [
            along.but(role=Role.VALUES, power=1),
            left,
            base.but(axes=turned, is_left=False, conjugated=(True,)),
        ],
        "qr": [left, base.but(role=Role.UPPER, axes=turned)],
        "geqrf": [left.but(role=Role.REFLECTORS), along.but(role=Role.REFLECTOR_SCALES)],
    }[step.name]
    return [dataclasses.replace(x, meaning=y) for x, y in zip(results, meanings, strict=True)]


def _part(node: Node, *roles: Role) -> Part | None:
    found = node.playing(*roles)
    return found if isinstance(found, Part) else None


def _joined(own: Part, other: Part, **changes: Any) -> Part | None:
    """With the cutoff of either. They must be of one decomposition, and cut it alike."""
    are_alike = own.cutoff is None or other.cutoff is None or own.cutoff is other.cutoff
    if not (own.shares_factors_with(other) and are_alike):
        return None
    return own.but(cutoff=other.cutoff if own.cutoff is None else own.cutoff, **changes)


def _are_aligned(own: Part, values: Part) -> bool:
    return values.axes == (*own.axes[: len(values.axes) - 1], own.axes[-1])


# The singular values, and which of them are kept.


@rule("slice", "dynamic_slice")
def _first(step: Step, node: Node, *starts: Node) -> Meaning | None:
    """The largest value; the rows of R; or the coordinates that belong to its columns."""
    own = _part(node, Role.VALUES, Role.REFLECTORS, Role.COORDINATES)
    if own is None:
        return None
    begins = step.params.get("start_indices") or [x.known for x in starts]
    if any(x != 0 for x in begins) or any(x != 1 for x in step.params.get("strides") or ()):
        return None
    *batch, axis = own.axes[:-1] if own.role == Role.REFLECTORS else own.axes
    length = 1 if own.role == Role.VALUES else own.of.rank
    if step.aval.shape != tuple(indices.replaced(node.shape, axis, length)):
        return None
    if own.role == Role.VALUES:
        is_plain = own.power == 1 and own.cutoff is None
        return own.but(role=Role.LARGEST, axes=tuple(batch), cutoff=1) if is_plain else None
    return own if own.role == Role.COORDINATES else _upper(own)


def _upper(reflectors: Part) -> Part:
    *batch, row, column = reflectors.axes
    return reflectors.but(role=Role.UPPER, axes=(*batch, column, row))


@rule("mul")
def _share_of_largest(step: Step, *operands: Node) -> Meaning | None:
    for node, other in (operands, operands[::-1]):
        if (own := _part(node, Role.LARGEST)) and (share := other.scalar()) is not None:
            return own.but(cutoff=own.cutoff * share)
    return None


@rule("gt", "ge")
def _keep(step: Step, left: Node, right: Node) -> Meaning | None:
    own, largest = _part(left, Role.VALUES), _part(right, Role.LARGEST)
    if own is None or own.power != 1 or own.cutoff is not None:
        return None
    if largest and largest.of is own.of and largest.axes == own.axes[:-1]:
        return own.but(role=Role.KEPT, cutoff=largest.cutoff)
    return own.but(role=Role.KEPT) if step.name == "gt" and right.number() == 0 else None


@rule("and")
def _keep_by_both(step: Step, *operands: Node) -> Meaning | None:
    one, other = (_part(x, Role.KEPT) for x in operands)
    return _joined(one, other) if one and other and one.axes == other.axes else None


@rule("select_n")
def _drop(step: Step, test: Node, otherwise: Node, *cases: Node) -> Meaning | None:
    kept, number = _part(test, Role.KEPT), otherwise.number()
    own = _part(cases[0], Role.VALUES, Role.COORDINATES) if len(cases) == 1 else None
    if not (kept and own and _are_aligned(own, kept)) or number is None or kept.cutoff is None:
        return None
    is_allowed = own.role == Role.VALUES or number == 0
    return _joined(own, kept, dropped=abs(number)) if is_allowed else None


@rule("convert_element_type")
def _as_complex(step: Step, node: Node) -> Meaning | None:
    own = _part(node, Role.VALUES)
    return own if own and step.aval.dtype == own.of.matrix.dtype else None


def _inverted(values: Part) -> Part:
    dropped = 0 if values.cutoff is None else 1 / values.dropped if values.dropped else math.inf
    return values.but(power=-values.power, dropped=dropped)


@rule("mul", "div")
def _scale_by_values(step: Step, *operands: Node) -> Meaning | None:
    for node, other in [operands] if step.name == "div" else [operands, operands[::-1]]:
        if (values := _part(other, Role.VALUES)) is None:
            continue
        values = _inverted(values) if step.name == "div" else values
        if node.number() == 1 and other.shape == step.aval.shape:
            return values
        own = _part(node, Role.VECTORS, Role.COORDINATES)
        if own and _are_aligned(own, values) and not values.dropped:
            return _joined(own, values, power=own.power + values.power)
    return None


# Products with the vectors.


def _function(outer: Part, inner: Part) -> operators.Apply | None:
    """That of `outer @ inner.T`, if it is the same for any decomposition."""
    both = _joined(outer, inner, power=outer.power + inner.power)
    matrix, is_projection = outer.of.matrix, outer.is_left == inner.is_left
    is_adjoint = outer.conjugated[0] != inner.conjugated[0] or not jnp.iscomplexobj(matrix)
    if both is None or not is_adjoint or both.power != (0 if is_projection else -1):
        return None
    if is_projection and both.of.is_by_qr:  # it is finite at any rank, and QR checks none
        return None
    matrix = lax.stop_gradient(matrix) if both.is_constant else matrix
    real, params = jnp.finfo(matrix.dtype).dtype, {"is_by_qr": both.of.is_by_qr}
    cutoff = jnp.full([1] * (matrix.ndim - 2), 0 if both.cutoff is None else both.cutoff, real)
    facts = cutoff, least_squares.weight_of(matrix, cutoff, **params)[0]

    def inverse(rows: Array) -> Array:
        return least_squares.solution(matrix, *facts, rows, **params)[0]

    def adjoint(rows: Array) -> Array:
        return least_squares.solution(matrix.mT, *facts, rows.conj(), **params)[0].conj()

    def apply(rows: Array, transposed: bool) -> Array:
        # The transpose is the conjugate of the adjoint, which has the two sides exchanged.
        flip = jnp.conj if outer.conjugated[0] != transposed else jnp.asarray
        is_left = (inner if transposed else outer).is_left
        if is_projection:
            rows = (adjoint_times if is_left else times)(matrix, flip(rows))
            return flip((adjoint if is_left else inverse)(rows))
        return flip((adjoint if is_left else inverse)(flip(rows)))

    return apply


def _coordinates(vectors: Part, right: Node, labels: Labels) -> Meaning | None:
    *batch, long, along = indices.pick(labels.own, vectors.axes)
    if labels.summed != [long] or along in labels.other:
        return None
    rows, free = labels.as_rows(right, batch)
    axes = tuple(labels.result.index(x) for x in (*batch, *free, along))
    return vectors.but(
        role=Role.COORDINATES, axes=axes, right=rows, conjugated=(*vectors.conjugated, False)
    )


def _combined(vectors: Part, other: Part, labels: Labels, step: Step) -> Meaning | Node | None:
    *batch, long, along = indices.pick(labels.own, vectors.axes)
    *theirs, their_along = indices.pick(labels.other, other.axes)
    free = theirs[len(batch) :]
    are_paired = labels.summed == [along] == [their_along] and theirs[: len(batch)] == batch
    if not are_paired or long in labels.other or (function := _function(vectors, other)) is None:
        return None
    if other.role == Role.VECTORS:
        axes = [labels.result.index(x) for x in (*batch, long, *free)]
        return operators.meaning_of(function, axes, is_differentiated=other.of.is_differentiated)
    right = other.right.conj() if other.conjugated[1] else other.right
    result = operators.applied(function, right, len(batch))
    return labels.as_result(result, [*batch, *free, long], step.aval.shape)


def _times(vectors: Part, other: Node, labels: Labels, step: Step) -> Meaning | Node | None:
    if not step.aval.size or not step.aval.dtype == vectors.of.matrix.dtype == other.array.dtype:
        return None
    inner = _part(other, Role.VECTORS, Role.COORDINATES)
    return (
        _combined(vectors, inner, labels, step) if inner else _coordinates(vectors, other, labels)
    )


@rule("dot_general")
def _product(step: Step, *operands: Node) -> Meaning | Node | None:
    for n, (node, other) in enumerate([operands, operands[::-1]]):
        if vectors := _part(node, Role.VECTORS):
            return _times(vectors, other, Labels.of(step, n), step)
    return None


def _as_product(
    step: Step, vectors: Part, right: Node, *, is_left_side: bool, summed: int
) -> Meaning | Node | None:
    """For a step that multiplies by a batch of squares from one side, along their axis `summed`."""
    *batch, row, column = range(step.aval.ndim)
    if set(vectors.axes[-2:]) != {row, column}:
        return None
    along, new = row if is_left_side else column, step.aval.ndim
    own = [*batch, *((along, new) if summed == row else (new, along))]
    other = list(range(new))
    return _times(vectors, right, Labels(own, other, indices.replaced(other, along, new)), step)


@rule("triangular_solve")
def _by_upper(step: Step, matrix: Node, right: Node) -> Meaning | Node | None:
    params, (*_, row, column) = step.params, range(step.aval.ndim)
    own, square = _part(matrix, Role.UPPER), _part(matrix, Role.REFLECTORS)
    if own is None and square:
        own = _upper(square)
    if own is None or params["unit_diagonal"] or params["lower"] != (own.axes[-1] == column):
        return None
    # Inverting exchanges the two axes.
    inverse = own.but(
        role=Role.VECTORS, axes=(*own.axes[:-2], *own.axes[:-3:-1]), is_left=False, power=-1,
        conjugated=(own.conjugated[0] != params["conjugate_a"],),
    )  # fmt: skip
    summed = column if params["left_side"] != params["transpose_a"] else row
    return _as_product(step, inverse, right, is_left_side=params["left_side"], summed=summed)


@rule("ormqr")
def _by_reflectors(step: Step, packed: Node, scales: Node, right: Node) -> Meaning | Node | None:
    """It multiplies by the whole square Q, so coordinates have more places than belong to R."""
    own, taus, params = (
        _part(packed, Role.REFLECTORS),
        _part(scales, Role.REFLECTOR_SCALES),
        step.params,
    )
    *_, row, column = range(step.aval.ndim)
    if not (own and taus and own.shares_factors_with(taus)) or own.axes[-1] != column:
        return None
    inner, sums_long_axis = _part(right, Role.COORDINATES), params["left"] == params["transpose"]
    is_padded = inner is not None and not inner.is_left  # with zeros, and not by this same step
    if own.conjugated != taus.conjugated or sums_long_axis == is_padded:
        return None
    vectors = own.but(role=Role.VECTORS, conjugated=(own.conjugated[0] != params["transpose"],))
    return _as_product(
        step, vectors, right, is_left_side=params["left"], summed=row if sums_long_axis else column
    )


@rule("concatenate", "pad")
def _pad(step: Step, node: Node, *rest: Node) -> Meaning | None:
    own = _part(node, Role.COORDINATES)
    if own is None or own.is_left or not own.of.is_by_qr or any(x.number() != 0 for x in rest):
        return None
    is_at_end = not any(low or between for low, _, between in step.params.get("padding_config", ()))
    longer = indices.replaced(node.shape, own.axes[-1], own.of.matrix.shape[-2])
    return own if is_at_end and step.aval.shape == tuple(longer) else None
