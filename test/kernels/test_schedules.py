"""The choice of layouts and tiles, for several CPUs. Nothing here is compiled."""

import dataclasses
import itertools

import numpy as np
import pytest

from sparse_jit.planning.costs import gemm, sddmm, spmm
from sparse_jit.planning.costs.gemm import Extents
from sparse_jit.planning.costs.grouping import Runs
from sparse_jit_passes.support.formats import Layout
from sparse_jit_passes.support.machine import BY_ISA

F32 = np.dtype("float32")
MACHINES = {
    "Zen 3": dataclasses.replace(BY_ISA["avx2"], cores=2),
    "Zen 5": dataclasses.replace(BY_ISA["avx512"], level_1=48 << 10, level_2=1 << 20, cores=2),
    "Sapphire Rapids": dataclasses.replace(
        BY_ISA["avx512"], level_1=48 << 10, level_2=2 << 20, cores=16, is_intel=True
    ),
    "Graviton": dataclasses.replace(BY_ISA["neon"], level_1=64 << 10, level_2=1 << 20, cores=8),
    "SSE": BY_ISA["sse"],
}


@pytest.fixture(params=MACHINES)
def machine(request):
    return MACHINES[request.param]


def again(rows, inner, columns, entries, dtype=F32, **facts):
    """A matrix that comes back."""
    facts = {"is_pattern_cached": True, "are_values_cached": True} | facts
    return spmm.Problem(rows, inner, columns, entries, dtype, **facts)


CHOICES = [
    (spmm.Problem(9000, 9000, 1, 90_000, F32, Layout.COO), Layout.COO, "serves one product"),
    (spmm.Problem(9000, 9000, 64, 90_000, F32, Layout.COO), Layout.CSR, "no conversion would pay"),
    (again(30, 30, 1, 100, stored_as=Layout.COO), Layout.COO, "small"),
    (spmm.Problem(2000, 600, 8, 90_000, F32, Layout.CSC), Layout.CSC, "by columns"),
    (spmm.Problem(2000, 600, 512, 90_000, F32, Layout.CSC), Layout.CSR, "no conversion would pay"),
    (spmm.Problem(2000, 600, 8, 90_000, F32, Layout.PAIRS), Layout.PAIRS, "in no order"),
    (spmm.Problem(2000, 600, 90, 600_000, F32, Layout.BITMAP), Layout.BITMAP, "prepared"),
    (again(9000, 9000, 1, 90_000), Layout.GROUPS, "side by side"),
    (again(9000, 9000, 1, 90_000, are_values_cached=False), Layout.CSR, "values are new"),
    (again(10**6, 300_000, 1, 3 * 10**7), Layout.BANDS, "vector is long"),
    (again(9000, 9000, 4, 90_000), Layout.GROUPS, "few columns"),
    (again(2000, 4000, 256, 1_600_000), Layout.GROUPS, "panels"),
    (again(9000, 50_000, 128, 90_000, inner_first=False), Layout.GROUPS, "transposed"),
    (again(10**5, 10**5, 256, 10**6), Layout.CSR, "put together"),
    (again(2048, 2048, 256, 400_000, block=(16, 16)), Layout.BSR, "blocks"),
]


@pytest.mark.parametrize(("problem", "layout", "reason"), CHOICES)
def test_the_layout(problem, layout, reason, machine):
    schedule = spmm.schedule(problem, machine)
    assert schedule.layout == layout
    assert reason in schedule.reason


def test_runs_need_masked_loads(machine):
    stencil = again(9000, 9000, 1, 45_000, runs=Runs(True, 7))
    wanted = Layout.DIAGONALS if machine.masks_loads else Layout.GROUPS
    assert spmm.schedule(stencil, machine).layout == wanted
    assert spmm.depends_on_runs(stencil, machine) == machine.masks_loads


def test_prefetching_starts_later_on_intel():
    problem = again(10_000, 10_000, 64, 50_000)
    assert spmm.schedule(problem, MACHINES["Zen 5"]).options.prefetch
    assert not spmm.schedule(problem, MACHINES["Sapphire Rapids"]).options.prefetch


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_sums_fit_the_registers_and_panels_fit_level_1(dtype, machine):
    dtype = np.dtype(dtype)
    sizes = itertools.product([70, 5000], [300, 20_000], [2, 17, 197, 1000], [3, 200])
    for (rows, inner, columns, in_row), block in itertools.product(sizes, [None, (12, 4)]):
        problem = again(rows, inner, columns, rows * in_row, dtype, block=block)
        schedule = spmm.schedule(problem, machine)
        width, grouping = schedule.options.width, schedule.grouping
        at_once = grouping.group_size if grouping else schedule.block_rows or 1
        assert 0 < width <= columns
        assert at_once * machine.vectors(width, dtype.itemsize) < machine.registers
        if grouping:
            assert grouping.windows * grouping.most_rows >= rows
            assert (grouping.panel - 1) * width * dtype.itemsize <= machine.level_1


def test_a_schedule_is_frozen(machine):
    schedule = spmm.schedule(again(9000, 9000, 1, 90_000), machine)
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.layout = Layout.COO


@pytest.mark.parametrize("length", [2, 64, 100, 1001])
def test_a_sampled_sum_is_whole_vectors(length, machine):
    schedule = sddmm.schedule(Extents(1, 500, 3000, length), 200_000, F32, machine)
    assert length <= schedule.length < length + machine.lanes(4)
    assert schedule.options.width > 1
    assert schedule.length % schedule.options.width == 0


def test_xla_takes_a_mask_that_is_nearly_full(machine):
    size = Extents(1, 1000, 1000, 512)
    assert sddmm.prefers_xla(size, 700_000, 4, machine)
    assert not sddmm.prefers_xla(size, 100_000, 4, machine)


def test_thin_products(machine):
    assert gemm.strips(Extents(1, 1000, 1000, 1000), 4, machine) is None
    attention = gemm.strips(Extents(12, 197, 197, 64), 4, machine)
    assert attention.rows * machine.vectors(attention.width, 4) < machine.registers
    parts, _, _, each = gemm.strips(Extents(1, 64, 16, 100_001), 4, machine).size
    assert each <= 512
    assert 0 <= parts * each - 100_001 < parts
