"""A sparse matrix times a dense one: stating the problem, and emitting the schedule chosen."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from sparse_jit_passes.support.attributes import Result
from sparse_jit_passes.support.formats import Layout

from ...backend import index_ops, targets
from ...backend.kernel import Operand
from ...backend.targets import Target, portably
from ..costs import spmm, thresholds
from ..costs.spmm import Problem, Schedule
from ..patterns import Matrix, Pattern, Stored
from ..state import Array, counts, indices, planner
from . import dividing, fast_path, layouts, long_sums, record
from .arguments import Argument
from .layouts import SparseSide

# A sparse operand's labels, and those of them that the result keeps. Pairs have the column first.
_SPARSE_LABELS = {Layout.CSC: ("ic", "i"), Layout.PAIRS: ("qeci", "i")}


def _as_listed(
    side: SparseSide, dense: Array, *, inner_first: bool = True, rows_first: bool = True
) -> Array:
    """Multiply as the portable lowering does, which takes the entries in any order."""
    labels, height = _labels("ij", "i", dense, inner_first, rows_first), side.shape[0]

    def product(sparse: Argument) -> Array:
        result = record.reduce(labels, [sparse, Argument.dense(dense)], (), 0)
        return lax.slice_in_dim(result, 0, height, axis=0 if rows_first else -1)

    if side.dtype.kind not in "fc" or min(side.shape[1], side.nse) <= thresholds.LONG_ROW:
        return product(side.as_list())
    _, rows, columns_given, values = (listed := side.as_list()).buffers

    def in_rows() -> Array:  # Compressed rows are added up in blocks.
        positions, columns, order = index_ops.compress(rows, columns_given, height)
        matrix = Matrix(side.shape, positions, columns, order)
        return product(Argument.sparse(matrix, matrix.arranged(values)))

    return lax.cond(_has_a_long_row(side, thresholds.LONG_ROW), in_rows, lambda: product(listed))


def _labels(sparse: str, rows: str, dense: Array, inner_first: bool, rows_first: bool) -> str:
    """Return the `einsum` labels of a product, given the labels of its `sparse` operand.

    `rows` are those of the labels that the result keeps.
    """
    inner, columns = "c" if "c" in sparse else "j", "n" * (dense.ndim - 1)
    other = inner + columns if inner_first else columns + inner
    return f"{sparse},{other}->{rows + columns if rows_first else columns + rows}"


@portably(_as_listed)
def multiply(
    side: SparseSide, dense: Array, *, inner_first: bool = True, rows_first: bool = True
) -> Array:
    """Multiply `side` by `dense`, which is a vector or a matrix. `Problem` explains the flags."""
    columns = 1 if dense.ndim == 1 else dense.shape[inner_first]
    batch = side.layer is None and dividing.ShardableBatch.of(side.pattern, side.rows, side.columns)
    if (batch or side.dtype.kind == "c") and not (inner_first and rows_first):
        # A kernel transposes only SIMD vectors, so XLA does the transposing in these cases.
        result = multiply(side, dense if inner_first else dense.T)
        return result if rows_first else result.T
    if batch:
        return batch.apply(_multiply_batch, side.stored.values.astype(side.dtype), dense)
    is_divided = targets.current() == Target.DIVIDED and dense.ndim > 1
    if is_divided:  # The layout is chosen for one device's even share of the columns.
        columns = max(columns // jax.device_count("cpu"), 2)
    # A layer's weights come back on every step, unlike the graphs of mini-batches.
    if not inner_first and columns >= thresholds.LEAST_LAYER_ROWS and _can_be_remembered(side):
        side = dataclasses.replace(side, is_remembered=True)

    def on(pattern: Pattern) -> Array:
        operand = dataclasses.replace(side, stored=side.stored.on(pattern))
        problem, machine = _problem(operand, columns, inner_first, rows_first), planner().machine
        planner().depends_on_runs |= spmm.depends_on_runs(problem, machine)
        schedule = spmm.schedule(problem, machine)
        emit = _emit_in_shares if is_divided else _emit
        sparse = _laid_out(operand, schedule)
        if (length := spmm.longest_plain_row(problem, schedule)) is None:
            return emit(sparse, dense, problem, schedule)

        def with_numbers(values: Array, dense: Array) -> Array:
            typed = dataclasses.replace(problem, dtype=values.dtype)
            return emit(sparse.with_values(values), dense, typed, schedule)

        is_long = _has_a_long_row(operand, length)
        return long_sums.widened_if(is_long, with_numbers, sparse.buffers[-1], dense)

    problem = _problem(side, columns, inner_first, rows_first)
    layout = spmm.schedule(problem, planner().machine).layout
    # The kernel for pairs checks the indices itself, and so does a remembered conversion.
    if layout == Layout.PAIRS or side.is_remembered:
        return on(side.pattern)
    is_transposed = side.pattern.is_transposed(side.rows, side.columns)
    sorts = layout != Layout.CSC if is_transposed else columns > 1
    return fast_path.checked(side.pattern, side.rows, side.columns, on, sorts=sorts)


def _can_be_remembered(side: SparseSide) -> bool:
    is_argument = side.stored.is_argument and not side.pattern.cached
    return is_argument and planner().is_inlined and targets.current() == Target.KERNELS


def _has_a_long_row(side: SparseSide, length: int) -> Array:
    """Tell whether a row may reach `length` entries. For a layer, all layers count together."""
    pattern, height = side.pattern, side.shape[0]

    def derive() -> Array:
        rows = indices.masked(pattern.key(side.rows), pattern.valid, height)
        return long_sums.has_a_long_row(rows, height, length)

    return pattern.entries.once(("long row", pattern.project(side.rows).axes, length), derive)


def _multiply_batch(pattern: Pattern, values: Array, dense: Array) -> Array:
    return multiply(SparseSide(Stored.here(pattern, values), (0, 1), (0, 2), values.dtype), dense)


def _problem(side: SparseSide, columns: int, inner_first: bool, rows_first: bool) -> Problem:
    entries, transposed = side.pattern.entries, side.pattern.is_transposed(side.rows, side.columns)
    step = -1 if transposed else 1
    runs = (None, None) if transposed is None else entries.runs[::step]
    blocks = layouts.block_pattern(side.pattern, side.rows, side.columns)
    # The buffers of other layouts are sized by the count, so those layouts cannot use an estimate.
    is_static = not counts.is_counted(side.nse)
    is_loop_invariant = is_static and side.stored.scope.is_outside_loop
    count = side.nse if is_loop_invariant else entries.likely or counts.likely(side.nse)
    return Problem(
        *side.shape, columns, count, side.dtype, side.stored_as,
        block=blocks.shape[::step] if blocks else None, inner_first=inner_first,
        rows_first=rows_first, is_in_order=side.is_in_order, is_layer=side.layer is not None,
        is_pattern_cached=is_static and entries.cached, are_values_cached=side.stored.is_kept,
        is_pattern_remembered=side.is_remembered, most_entries=counts.most(side.pattern.nse),
        is_loop_invariant=is_loop_invariant, runs=runs[0], transposed_runs=runs[1],
        is_unique=side.pattern.unique, grouping=side.grouping,
    )  # fmt: skip


def _emit_in_shares(sparse: Argument, dense: Array, problem: Problem, schedule: Schedule) -> Array:
    """Emit the product so that each device multiplies the dense columns that it holds."""
    operand, count = sparse.operand, len(sparse.buffers)
    axis, result_axis = int(problem.inner_first), int(problem.rows_first)

    def on_one_device(dense: Array, *buffers: Array) -> Array:
        columns = dense.shape[axis]
        if columns == 1:  # The layout was chosen for a dense matrix, and not for a vector.
            result = on_one_device(jnp.concatenate([dense, dense], axis), *buffers)
            return lax.slice_in_dim(result, 0, 1, axis=result_axis)
        share = dataclasses.replace(problem, columns=columns)
        chosen = spmm.in_same_layout(share, planner().machine, schedule)
        return _emit(Argument(operand, buffers[:count], buffers[count:]), dense, share, chosen)

    operands = [dense, *sparse.buffers, *sparse.given]
    labels = [{axis: "n"}, *[dict[int, str]()] * (len(operands) - 1)]
    return dividing.divided(on_one_device, operands, labels, {result_axis: "n"})


def _emit(sparse: Argument, dense: Array, problem: Problem, schedule: Schedule) -> Array:
    if schedule.layout == Layout.BITMAP:
        return _by_bitmap(sparse, dense, problem, schedule)
    sparse_labels, kept = (
        ("wgslc", "wgl") if schedule.grouping else _SPARSE_LABELS.get(schedule.layout, ("ij", "i"))
    )
    labels = _labels(sparse_labels, kept, dense, problem.inner_first, problem.rows_first)
    other, given = Argument.dense(dense), sparse.given
    if schedule.runs:
        labels = "wgslcr,cr->rwgl"
        other = Argument(Operand(sparse.operand.shape[-2:], problem.dtype), (dense,))
    elif schedule.layout == Layout.BANDS:  # A group reads the vector from its band's origin on.
        *given, origins = given
        band = Operand(sparse.operand.shape[-1:], problem.dtype)
        other = Argument(band, (origins, dense.ravel()))
    rows = sparse.operand.shape[0] if schedule.layout == Layout.COO else problem.rows
    shape = (rows, problem.columns)[: dense.ndim][:: 1 if problem.rows_first else -1]
    parts = (schedule.options.parts,) * (schedule.options.parts > 1)
    result = record.reduce(
        labels, [sparse, other], parts + shape, schedule.work, options=schedule.options,
        result=Result.GROUPED if schedule.grouping else Result.DENSE, reason=schedule.reason,
        given=given,
    )  # fmt: skip
    result = _added_up(result) if parts else result
    return result if rows == problem.rows else result[: problem.rows]


def _by_bitmap(sparse: Argument, dense: Array, problem: Problem, schedule: Schedule) -> Array:
    """Emit a product with a bitmap.

    The kernel has both dense arrays laid out as in `x @ W`, and pads the last strip.
    """
    (strips, _, inner, lanes), passes = sparse.operand.shape, schedule.passes
    operand = dataclasses.replace(sparse.operand, shape=(strips, passes, inner, lanes))
    shares = Operand((passes, inner, math.ceil(problem.columns / passes)), problem.dtype)
    other = Argument(shares, (dense.T if problem.inner_first else dense,))
    arguments = [sparse._replace(operand=operand), other]
    shape: tuple[int, ...] = problem.columns, strips * lanes
    labels, shape = "tpcl,pcn->ptln", shape[-dense.ndim :]
    result = record.reduce(labels, arguments, shape, schedule.work, reason=schedule.reason)
    return result[..., : problem.rows].T if problem.rows_first else result[..., : problem.rows]


def _laid_out(side: SparseSide, schedule: Schedule) -> Argument:
    if schedule.options.reordered:
        return side.in_nearby_rows(schedule.cached_rows)
    if schedule.grouping and schedule.runs:
        return side.in_runs(schedule.runs, schedule.grouping)
    if schedule.grouping:
        convert = side.in_bands if schedule.layout == Layout.BANDS else side.in_groups
        return convert(schedule.grouping)
    return {
        Layout.BITMAP: lambda: side.in_bitmap(schedule.passes),
        Layout.BSR: lambda: side.in_blocks(schedule.block_rows),
        Layout.PAIRS: lambda: side.in_pairs(schedule.options.parts),
        Layout.CSC: side.in_columns,
        Layout.DCSR: side.in_fibers,
        Layout.COO: side.as_list,
    }.get(schedule.layout, side.in_rows)()


def _added_up(parts: Array) -> Array:
    """Sum along the first axis, by adding halves.

    XLA fuses these additions with what follows, and would not fuse a reduction.
    """
    while len(parts) > 1:
        half = len(parts) // 2
        sums = parts[:half] + parts[half : 2 * half]
        parts = jnp.concatenate([sums, parts[-1:]]) if len(parts) % 2 else sums
    return parts[0]
