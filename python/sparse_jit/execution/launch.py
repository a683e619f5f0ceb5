"""Running a lone kernel without XLA's dispatch, which takes longer than a small product does.

Whatever is unusual about a call sends it through XLA after all.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from .. import runtime, settings
from ..backend import compiler
from . import blanks
from .lone_kernel import LoneKernel

_MOST_THREADS = 200  # that the work would keep busy: under a millisecond, with the GIL held
_MOST_BYTES = 256 << 10  # a stock of larger results costs more in cache misses than it saves

Run = Callable[..., list[Any]]


def results_for(kernel: LoneKernel, operands: Sequence[Any]) -> blanks.Take | None:
    """Where XLA would put them. None if the call is XLA's to make."""
    results = kernel.avals[kernel.input_count :]
    size = sum(aval.size * aval.dtype.itemsize for aval in results)
    if size > _MOST_BYTES or kernel.parameters["threads"] > _MOST_THREADS:
        return None
    if settings.for_running() != settings.USUAL_FOR_RUNNING or not all(map(_is_plain, operands)):
        return None
    shardings = {x.sharding for x in operands if x.committed}
    if len(shardings) > 1:
        return None
    return blanks.source(results, next(iter(shardings), None))


def _is_plain(array: Any) -> bool:
    """In the ordinary memory of one device, and on no mesh."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    if not is_concrete or isinstance(array.sharding, jax.sharding.NamedSharding):
        return False
    first, *others = array.sharding.device_set
    return not others and array.sharding.memory_kind == first.default_memory().kind


def bare(
    kernel: LoneKernel,
    inputs: Sequence[Any],
    by_xla: Run,
    *,
    kept: Collection[int],
    watched: Collection[int],
) -> Run:
    """What stands for `by_xla`, for inputs that are placed as these are.

    Those that are `kept` or `watched` will be these very arrays. The caller sees to it that the
    latter are not deleted, and we must not keep them alive.
    """
    if (take := results_for(kernel, inputs)) is None:
        return by_xla
    fixed = [*kept, *watched]
    given = [(n, x.sharding, x.committed) for n, x in enumerate(inputs) if n not in fixed]
    order = [*fixed, *(n for n, *_ in given), *range(len(inputs), len(kernel.avals))]
    try:
        # A view waits for its array, and refuses one that failed or is not laid out row by row.
        views = {n: memoryview(inputs[n]) for n in fixed}
    except BufferError:
        return by_xla
    known = [inputs[n].unsafe_buffer_pointer() for n in fixed]
    description, pack = _described(kernel, order), struct.Struct(f"{len(order)}P").pack
    launch = runtime.launcher()

    def run(*operands: Any) -> list[Any]:
        if settings.for_running() != settings.USUAL_FOR_RUNNING:
            return by_xla(*operands)
        addresses = known[:]
        try:
            for n, sharding, committed in given:
                x = operands[n]
                is_placed = x.committed is committed and (
                    x.sharding is sharding or x.sharding == sharding
                )
                if not is_placed or x.is_deleted() or not x.is_ready():
                    return by_xla(*operands)
                memoryview(x)
                addresses.append(x.unsafe_buffer_pointer())
            results = take()
            for x in results:
                if x.is_deleted():  # by way of `jax.live_arrays()`
                    return by_xla(*operands)
                addresses.append(x.unsafe_buffer_pointer())
        except (AttributeError, BufferError):
            return by_xla(*operands)
        return results if launch(description, pack(*addresses)) else by_xla(*operands)

    # A view keeps the memory, should someone delete all of `jax.live_arrays()`.
    vars(run)["views"] = [views[n] for n in kept]
    return run


def _described(kernel: LoneKernel, order: Sequence[int]) -> bytes:
    """A `Launch` of runtime/kernel_call.cc, whose addresses come in `order`."""
    parameters = kernel.parameters
    key = compiler.compile_kernel(parameters["kernel"], parameters["where"])
    fields = [key, parameters["threads"], len(kernel.buffers), len(kernel.copies)]
    for n in (*kernel.buffers, *(n for pair in kernel.copies for n in pair)):
        fields += order.index(n), kernel.avals[n].size * kernel.avals[n].dtype.itemsize
    return struct.pack(f"{len(fields)}q", *fields)
