"""Rules for the steps of least squares, by SVD or QR. The whole solution replaces the last step.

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
    matrix: Array  # one matrix or a batch, without any axis of length one
    is_by_qr: bool
    is_differentiated: bool

    @property
    def rank(self) -> int:
        return min(self.matrix.shape[-2:])


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Meaning):
    """The meaning of an array that is computed from an orthogonal decomposition.

    The last of `axes` runs along the singular values, except in the role LARGEST. Before that,
    vectors have their long axis, and coordinates have the free axes of `right`. `conjugated` has a
    flag for the vectors, and then one for `right`.
    """

    is_left: bool = True  # The vectors are those of U, and not of V.
    cutoff: Any = None  # Values below this share of the largest are dropped.
    dropped: float = 0  # the number that replaces a dropped value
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
    left, transposed = base.but(axes=(*batch, last - 1, last)), (*batch, last, last - 1)
    along = base.but(axes=(*batch, last - 1))
    meanings = {
        "svd": [
            along.but(role=Role.VALUES, power=1),
            left,
            base.but(axes=transposed, is_left=False, conjugated=(True,)),
        ],
        "qr": [left, base.but(role=Role.UPPER, axes=transposed)],
        "geqrf": [left.but(role=Role.REFLECTORS), along.but(role=Role.REFLECTOR_SCALES)],
    }[step.name]
    return [dataclasses.replace(x, meaning=y) for x, y in zip(results, meanings, strict=True)]


def _part(node: Node, *roles: Role) -> Part | None:
    found = node.playing(*roles)
    return found if isinstance(found, Part) else None


def _joined(part: Part, other: Part, **changes: Any) -> Part | None:
    """Return `part` with the cutoff of either, or None if decompositions or cutoffs differ."""
    are_alike = part.cutoff is None or other.cutoff is None or part.cutoff is other.cutoff
    if not (part.shares_factors_with(other) and are_alike):
        return None
    return part.but(cutoff=other.cutoff if part.cutoff is None else part.cutoff, **changes)


def _are_aligned(part: Part, values: Part) -> bool:
    return values.axes == (*part.axes[: len(values.axes) - 1], part.axes[-1])


# These rules follow the singular values, and which of them are kept.


@rule("slice", "dynamic_slice")
def _first(step: Step, node: Node, *starts: Node) -> Meaning | None:
    """Recognise a slice of the largest value, of the rows of R, or of the coordinates for R."""
    part = _part(node, Role.VALUES, Role.REFLECTORS, Role.COORDINATES)
    if part is None:
        return None
    begins = step.params.get("start_indices") or [x.known for x in starts]
    if any(x != 0 for x in begins) or any(x != 1 for x in step.params.get("strides") or ()):
        return None
    *batch, axis = part.axes[:-1] if part.role == Role.REFLECTORS else part.axes
    length = 1 if part.role == Role.VALUES else part.of.rank
    if step.aval.shape != tuple(indices.replaced(node.shape, axis, length)):
        return None
    if part.role == Role.VALUES:
        is_plain = part.power == 1 and part.cutoff is None
        return part.but(role=Role.LARGEST, axes=tuple(batch), cutoff=1) if is_plain else None
    return part if part.role == Role.COORDINATES else _upper(part)


def _upper(reflectors: Part) -> Part:
    *batch, row, column = reflectors.axes
    return reflectors.but(role=Role.UPPER, axes=(*batch, column, row))


@rule("mul")
def _share_of_largest(step: Step, *operands: Node) -> Meaning | None:
    for node, other in (operands, operands[::-1]):
        if (part := _part(node, Role.LARGEST)) and (share := other.scalar()) is not None:
            return part.but(cutoff=part.cutoff * share)
    return None


@rule("gt", "ge")
def _keep(step: Step, left: Node, right: Node) -> Meaning | None:
    values, largest = _part(left, Role.VALUES), _part(right, Role.LARGEST)
    if values is None or values.power != 1 or values.cutoff is not None:
        return None
    if largest and largest.of is values.of and largest.axes == values.axes[:-1]:
        return values.but(role=Role.KEPT, cutoff=largest.cutoff)
    return values.but(role=Role.KEPT) if step.name == "gt" and right.number() == 0 else None


@rule("and")
def _keep_by_both(step: Step, *operands: Node) -> Meaning | None:
    one, other = (_part(x, Role.KEPT) for x in operands)
    return _joined(one, other) if one and other and one.axes == other.axes else None


@rule("select_n")
def _drop(step: Step, test: Node, otherwise: Node, *cases: Node) -> Meaning | None:
    kept, number = _part(test, Role.KEPT), otherwise.number()
    part = _part(cases[0], Role.VALUES, Role.COORDINATES) if len(cases) == 1 else None
    if not (kept and part and _are_aligned(part, kept)) or number is None or kept.cutoff is None:
        return None
    is_allowed = part.role == Role.VALUES or number == 0
    return _joined(part, kept, dropped=abs(number)) if is_allowed else None


@rule("convert_element_type")
def _as_complex(step: Step, node: Node) -> Meaning | None:
    values = _part(node, Role.VALUES)
    return values if values and step.aval.dtype == values.of.matrix.dtype else None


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
        part = _part(node, Role.VECTORS, Role.COORDINATES)
        if part and _are_aligned(part, values) and not values.dropped:
            return _joined(part, values, power=part.power + values.power)
    return None


# These rules follow products with the vectors.


def _function(outer: Part, inner: Part) -> operators.Apply | None:
    """Return a function that applies `outer @ inner.T`, if all decompositions give the same."""
    both = _joined(outer, inner, power=outer.power + inner.power)
    matrix, is_projection = outer.of.matrix, outer.is_left == inner.is_left
    is_adjoint = outer.conjugated[0] != inner.conjugated[0] or not jnp.iscomplexobj(matrix)
    if both is None or not is_adjoint or both.power != (0 if is_projection else -1):
        return None
    # A projection is finite at any rank, and QR does not check the rank.
    if is_projection and both.of.is_by_qr:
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
    *batch, long, along = indices.pick(labels.operand, vectors.axes)
    if labels.summed != [long] or along in labels.other:
        return None
    rows, free = labels.as_rows(right, batch)
    axes = tuple(labels.result.index(x) for x in (*batch, *free, along))
    return vectors.but(
        role=Role.COORDINATES, axes=axes, right=rows, conjugated=(*vectors.conjugated, False)
    )


def _combined(vectors: Part, other: Part, labels: Labels, step: Step) -> Meaning | Node | None:
    *batch, long, along = indices.pick(labels.operand, vectors.axes)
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
    """Treat a step as a product with a batch of squares from one side, over their axis `summed`."""
    *batch, row, column = range(step.aval.ndim)
    if set(vectors.axes[-2:]) != {row, column}:
        return None
    along, new = row if is_left_side else column, step.aval.ndim
    labels = [*batch, *((along, new) if summed == row else (new, along))]
    other = list(range(new))
    return _times(vectors, right, Labels(labels, other, indices.replaced(other, along, new)), step)


@rule("triangular_solve")
def _by_upper(step: Step, matrix: Node, right: Node) -> Meaning | Node | None:
    params, (*_, row, column) = step.params, range(step.aval.ndim)
    upper, square = _part(matrix, Role.UPPER), _part(matrix, Role.REFLECTORS)
    if upper is None and square:
        upper = _upper(square)
    if upper is None or params["unit_diagonal"] or params["lower"] != (upper.axes[-1] == column):
        return None
    # Inverting exchanges the two axes.
    inverse = upper.but(
        role=Role.VECTORS, axes=(*upper.axes[:-2], *upper.axes[:-3:-1]), is_left=False, power=-1,
        conjugated=(upper.conjugated[0] != params["conjugate_a"],),
    )  # fmt: skip
    summed = column if params["left_side"] != params["transpose_a"] else row
    return _as_product(step, inverse, right, is_left_side=params["left_side"], summed=summed)


@rule("ormqr")
def _by_reflectors(step: Step, packed: Node, scales: Node, right: Node) -> Meaning | Node | None:
    """Follow a product with the whole square Q, which gives more coordinates than R has rows."""
    reflectors, taus, params = (
        _part(packed, Role.REFLECTORS),
        _part(scales, Role.REFLECTOR_SCALES),
        step.params,
    )
    *_, row, column = range(step.aval.ndim)
    if (
        not (reflectors and taus and reflectors.shares_factors_with(taus))
        or reflectors.axes[-1] != column
    ):
        return None
    inner, sums_long_axis = _part(right, Role.COORDINATES), params["left"] == params["transpose"]
    # Such coordinates were padded with zeros, and were not made by this same step.
    is_padded = inner is not None and not inner.is_left
    if reflectors.conjugated != taus.conjugated or sums_long_axis == is_padded:
        return None
    vectors = reflectors.but(
        role=Role.VECTORS, conjugated=(reflectors.conjugated[0] != params["transpose"],)
    )
    return _as_product(
        step, vectors, right, is_left_side=params["left"], summed=row if sums_long_axis else column
    )


@rule("concatenate", "pad")
def _pad(step: Step, node: Node, *rest: Node) -> Meaning | None:
    part = _part(node, Role.COORDINATES)
    if part is None or part.is_left or not part.of.is_by_qr or any(x.number() != 0 for x in rest):
        return None
    is_at_end = not any(low or between for low, _, between in step.params.get("padding_config", ()))
    longer = indices.replaced(node.shape, part.axes[-1], part.of.matrix.shape[-2])
    return part if is_at_end and step.aval.shape == tuple(longer) else None
