"""The families of kernels. Each is a line of dense JAX, from which the passes derive the loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparse_jit_passes.support.attributes import LoopOptions, Result
from sparse_jit_passes.support.formats import Format, Layout

from ...backend import index_ops, targets
from ...backend.custom_call import call_kernel
from ...backend.kernel import Kernel, Operand
from ...backend.targets import Target, portably
from ..costs import cycles, sddmm, thresholds, tiles
from ..costs.gemm import Extents
from ..patterns import Axes, Matrix
from ..state import Array, checks, counts, indices, planner
from . import dividing, long_sums, portable
from .monoid import Monoid

_CSR = Format(Layout.CSR)
_INT32 = np.dtype(np.int32)


class Argument(NamedTuple):
    """An operand with its buffers: the indices level by level, and then any values."""

    operand: Operand
    buffers: tuple[Array, ...]
    given: Sequence[Array] = ()  # that say which rows of the result its own are

    @classmethod
    def dense(cls, array: Array) -> Argument:
        return cls(Operand(array.shape, array.dtype), (array,))

    @classmethod
    def sparse(cls, matrix: Matrix, values: Array) -> Argument:
        return cls(Operand(matrix.shape, values.dtype, _CSR), (*matrix.csr, values))

    @classmethod
    def pattern(cls, matrix: Matrix, dtype: Any = _INT32, values: str = "ones") -> Argument:
        return cls(Operand(matrix.shape, np.dtype(dtype), _CSR, values), matrix.csr)

    def with_values(self, values: Array) -> Argument:
        operand = dataclasses.replace(self.operand, dtype=values.dtype)
        return self._replace(operand=operand, buffers=(*self.buffers[:-1], values))


@dataclasses.dataclass(frozen=True)
class Family:
    function: Any
    loops: str  # for `explain`
    reason: str = "it is reduced or merged row by row"  # unless a schedule chose its layout

    def __call__(
        self,
        arguments: Sequence[Argument],
        shape: Sequence[int],
        work: float,
        *parameters: Any,
        given: Sequence[Array] = (),
        reason: str = "",
        **fields: Any,
    ) -> Any:
        """`work` is in cycles, roughly. `given` is what is known of a sparse result's pattern.

        The result has that `shape`, and the operands' dtype. `Result.PLACES` gives three.
        """
        operands = tuple(argument.operand for argument in arguments)
        kernel = Kernel(self.function, parameters, operands, loops=self.loops, **fields)
        buffers = [*(buffer for argument in arguments for buffer in argument.buffers), *given]
        results = [(tuple(shape), operands[0].dtype)] * (3 if kernel.result == Result.PLACES else 1)
        threads, where = max(int(work // thresholds.WORK_PER_THREAD), 1), str(planner().site)
        reason = reason or self.reason
        arrays = call_kernel(kernel, buffers, results, threads=threads, where=where, reason=reason)
        return arrays if arrays[1:] else arrays[0]


def _dot(a: Array, x: Array, summed: tuple[Axes, Axes], rows_first: bool = True) -> Array:
    first, second, axes = (a, x, summed) if rows_first else (x, a, summed[::-1])
    return lax.dot_general(first, second, (axes, ((), ())))


def _product(a: Array, x: Array, summed: int = 0, rows_first: bool = True) -> Array:
    return _dot(a, x, ((1,), (summed,)), rows_first)


def _grouped_product(a: Array, x: Array, summed: int, rows_first: bool) -> Array:
    return _dot(a, lax.broadcast(x, a.shape[2:3]), ((2, 4), (0, 1 + summed)), rows_first)


def _product_by_runs(a: Array, neighbours: Array) -> Array:
    at_each_step = lax.broadcast(neighbours, a.shape[2:3])
    return lax.dot_general(a, at_each_step, (((2, 4), (0, 1)), ((5,), (2,))))


def _product_by_pairs(a: Array, x: Array, summed: int, rows_first: bool) -> Array:
    """The pairs are (column, row): a matrix that is listed by rows has quicker kernels."""
    return _dot(a, lax.broadcast(x, a.shape[:2]), ((0, 1, 2), (0, 1, 2 + summed)), rows_first)


def _product_by_bitmap(a: Array, x: Array) -> Array:
    return lax.dot_general(a, x, (((2,), (1,)), ((1,), (0,))))


def _masked_product(mask: Array, u: Array, v: Array) -> Array:
    return lax.mul(mask, _dot(u, v, ((1,), (1,))))


def _masked_blocks(mask: Array, u: Array, v: Array) -> Array:
    blocks, shape = _dot(u, v, ((1,), (1,))), (*mask.shape, u.shape[2], v.shape[2])
    return lax.mul(lax.broadcast_in_dim(mask, shape, (0, 1)), lax.transpose(blocks, (0, 2, 1, 3)))


def _reduce_rows(a: Array, operation: str) -> Array:
    return getattr(lax, operation)(a, (1,))


def _reduce_terms(*arguments: Any) -> Array:
    """Over one of a matrix's columns and the dense lanes. `apply-term` replaces the product."""
    *operands, spans, operation, axis = arguments
    pairs = list(zip(operands, spans, strict=True))
    sizes = {n: x.shape[at] for x, span in pairs for at, n in enumerate(span)}
    factors = [lax.broadcast_in_dim(x, indices.pick(sizes, range(3)), span) for x, span in pairs]
    return getattr(lax, operation)(functools.reduce(lax.mul, factors), (axis,))


def _merge(a: Array, b: Array) -> Array:
    return lax.add(a.astype(np.int64), lax.mul(b.astype(np.int64), np.int64(1 << 32)))


def _intersect(a: Array, b: Array) -> Array:
    return lax.mul(a, b)


product = Family(_product, "rows, their entries, dense columns")
product_by_columns = Family(_product, "parts, their columns, the entries, dense columns")
product_by_pairs = Family(_product_by_pairs, "parts, their entries, dense columns")
grouped_product = Family(_grouped_product, "windows of rows, groups, their entries, lanes")
product_by_strips = Family(_product, "batches, strips of rows, the sum, their rows, columns")
product_by_runs = Family(_product_by_runs, "windows of rows, groups, their runs, lanes, the run")
product_by_bitmap = Family(_product_by_bitmap, "strips of rows, passes, the sum, dense columns")
_sparse_product = Family(
    _product, "rows, their entries, the right operand's rows",
    "each row adds up rows of the right operand",
)  # fmt: skip
_masked = Family(_masked_product, "rows of the mask, their entries, the sum")
_blocks = Family(_masked_blocks, "block rows of the mask, their blocks, the sum, the block")
_rows = Family(_reduce_rows, "rows, their entries")
terms_by_rows = Family(_reduce_terms, "rows, their entries, dense columns")
terms_at_entries = Family(_reduce_terms, "rows of the mask, their entries, the sum")
_union = Family(_merge, "rows, the entries of either operand")
_lookup = Family(_intersect, "rows, the entries of both operands")


@portably(portable.reduce_rows)
def reduce_rows(monoid: Monoid, matrix: Matrix, values: Array) -> Array:
    """Of the stored entries alone."""
    # The coordinates are not read, so one kernel serves every width.
    sparse = Argument.sparse(dataclasses.replace(matrix, shape=(matrix.shape[0], 2)), values)
    options, shape = LoopOptions(block=monoid.block(values.dtype)), matrix.shape[:1]
    return _rows(
        [sparse],
        shape,
        2 * counts.likely(matrix.nse),
        monoid.name,
        stored_only=True,
        options=options,
    )


@portably(portable.reduce_vectors)
def reduce_vectors(monoid: Monoid, matrix: Matrix, vectors: Array) -> Array:
    """As `reduce_rows`, with a row of `vectors` for each entry, in the order of the pattern."""
    (nse, length), dtype, machine = vectors.shape, vectors.dtype, planner().machine
    if length == 1 or nse == 1:
        return jnp.stack([reduce_rows(monoid, matrix, matrix.arranged(x)) for x in vectors.T], 1)
    picks = Matrix((matrix.shape[0], nse), matrix.positions, matrix.entries())
    options = LoopOptions(
        tiles.tile_width(machine, length, dtype.itemsize, 2),
        prefetch=tiles.prefetch_distance(machine, vectors.size * dtype.itemsize),
        block=monoid.block(dtype),
    )
    return terms_by_rows(
        [Argument.pattern(picks, dtype), Argument.dense(vectors)], (matrix.shape[0], length),
        vectors.size, ((0, 1), (1, 2)), monoid.name, 1, stored_only=True, options=options,
    )  # fmt: skip


def _summed_over_devices(product: Callable[..., Array], mask: Matrix, u: Array, v: Array) -> Array:
    """Each may hold a share of the terms, as in a weight's gradient over a sharded batch."""

    def own_share(positions: Array, coordinates: Array, u: Array, v: Array) -> Array:
        return product(Matrix(mask.shape, positions, coordinates), u, v)

    return dividing.divided(own_share, [*mask.csr, u, v], [{}, {}, {1: "n"}, {1: "n"}], {})


@portably(portable.masked_product)
def masked_product(mask: Matrix, u: Array, v: Array, factors: Array | None) -> Array:
    """`u @ v.T` at each entry of `mask`, times its factor."""
    lanes = 1 if u.dtype.kind == "c" else planner().machine.lanes(u.dtype.itemsize)
    unscaled, most = functools.partial(masked_product, factors=None), lanes * thresholds.LONG_ROW
    if targets.current() == Target.DIVIDED:
        sums = _summed_over_devices(unscaled, mask, u, v)
        return sums if factors is None else sums * factors
    if u.shape[1] > most:
        sums = long_sums.in_pieces(functools.partial(unscaled, mask), u, v, most)
        return sums if factors is None else sums * factors
    size, entries = Extents(1, *mask.shape, u.shape[1]), counts.likely(mask.nse)
    length, options, work, why = sddmm.schedule(size, entries, u.dtype, planner().machine)
    if extra := length - u.shape[1]:
        u, v = (jnp.pad(x, ((0, 0), (0, extra))) for x in (u, v))
    first = Argument.pattern(mask, u.dtype, "ones" if factors is None else "factors")
    first = first if factors is None else first._replace(buffers=(*first.buffers, factors))
    operands = [first, Argument.dense(u), Argument.dense(v)]
    return _masked(operands, [mask.nse], work, result=Result.SAMPLED, options=options, reason=why)


def masked_blocks(mask: Matrix, u: Array, v: Array) -> Array:
    """`u[i].T @ v[j]` at each entry (i, j) of `mask`."""
    if targets.current() == Target.DIVIDED:
        return _summed_over_devices(masked_blocks, mask, u, v)
    if u.shape[1] > (most := thresholds.LONG_ROW):
        return long_sums.in_pieces(functools.partial(masked_blocks, mask), u, v, most)
    return _blocks(
        [Argument.pattern(mask, u.dtype), Argument.dense(u), Argument.dense(v)],
        (mask.nse, u.shape[2], v.shape[2]), mask.nse * u.shape[1] * u.shape[2],
        result=Result.SAMPLED, options=LoopOptions(v.shape[2]),
        reason="the mask is stored in blocks",
    )  # fmt: skip


def masked_inner_products(mask: Matrix, left: Argument, right: Argument) -> Array:
    """`left @ right.T` at each entry of `mask`. Both need sorted rows, free of duplicates."""
    arguments = [Argument.pattern(mask, left.operand.dtype), left, right]
    return _masked(
        arguments, [mask.nse], cycles.inner_products(counts.likely(mask.nse)), result=Result.SAMPLED
    )


@portably(portable.locate)
def locate(wanted: Matrix, stored: Matrix) -> Array:
    """For each entry of `wanted`, the place of the same one in `stored`, or -1."""
    arguments = [Argument.pattern(wanted), Argument.pattern(stored, values="numbers")]
    work = cycles.merging(counts.likely(wanted.nse + stored.nse))
    return _lookup(arguments, [wanted.nse], work, result=Result.SAMPLED) - 1


@portably(portable.union)
def union(left: Matrix, right: Matrix) -> tuple[Matrix, Array, Array]:
    """The merged pattern, and the place of each of its entries in either operand, or -1."""
    arguments = [Argument.pattern(matrix, values="numbers") for matrix in (left, right)]
    room = counts.at_most(left.nse + right.nse, left.shape[0] * left.shape[1])
    work = cycles.merging(counts.likely(room))
    lengths = _union(arguments, left.shape[:1], work, result=Result.COUNT)
    if counts.is_counted(room):  # it would double with each of a chain of sums
        room, check = counts.narrowed(room, index_ops.offsets(lengths, 0)[1])
        lengths += check
    positions, _ = index_ops.offsets(lengths, room)
    columns, *places = _union(arguments, [room], work, given=[positions], result=Result.PLACES)
    return Matrix(left.shape, positions, columns, is_cleared=True), places[0], places[1]


def _work(left: Matrix, right: Matrix) -> float:
    return cycles.row_by_row(counts.likely(left.nse), counts.likely(right.nse), right.shape[0])


@portably(portable.product_pattern)
def product_pattern(left: Matrix, right: Matrix, bound: int, is_cached: bool) -> Matrix:
    """Of `left @ right`, in two passes: one counts each row's entries, and one lists them."""
    arguments = [Argument.pattern(left), Argument.pattern(right)]
    shape, work = (left.shape[0], right.shape[1]), _work(left, right)
    lengths = _sparse_product(arguments, shape[:1], work, result=Result.COUNT)
    _, total = index_ops.offsets(lengths, 0)
    capacity, check = checks.reserve(
        lambda _: total, bound, left.nse + right.nse, is_cached=is_cached
    )
    positions, _ = index_ops.offsets(lengths + check, capacity)
    unsorted = _sparse_product(arguments, [capacity], work, given=[positions], result=Result.FILL)
    return Matrix(shape, positions, index_ops.sort_rows(positions, unsorted), is_cleared=True)


@portably(portable.product_values)
def product_values(wanted: Matrix, factors: Sequence[Matrix], values: Sequence[Array]) -> Array:
    """The product of two matrices at each entry of `wanted`, a whole row at a time."""
    arguments, work = list(map(Argument.sparse, factors, values)), _work(*factors)
    options = LoopOptions(wide=long_sums.may_be_long(factors, values[0].dtype))
    return _sparse_product(
        arguments, [wanted.nse], work, given=wanted.csr, result=Result.VALUES, options=options
    )


@portably(portable.product_to_dense)
def product_to_dense(factors: Sequence[Matrix], values: Sequence[Array]) -> Array:
    shape = factors[0].shape[0], factors[1].shape[1]
    work = _work(*factors) + cycles.clearing(shape[0] * shape[1])
    options = LoopOptions(wide=long_sums.may_be_long(factors, values[0].dtype))
    return _sparse_product(
        list(map(Argument.sparse, factors, values)), shape, work, options=options
    )
