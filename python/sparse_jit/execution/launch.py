"""Running a lone kernel without XLA's dispatch, which takes longer than a small product does.

Whatever is unusual about a call sends it through XLA after all.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sparse_jit_passes import tuning

from .. import settings
from ..backend import compiler
from . import blanks
from .lone_kernel import LoneKernel

_MOST_THREADS = 400  # that the work would keep busy: about a millisecond, with the GIL held
# More results at a time share the cost of XLA's dispatch, but are not in the caches when their turn
# comes. Only a kernel that writes little for its work does not notice.
_STOCK_BYTES, _MOST_STOCK_BYTES = max(2 * tuning.cache_bytes(2), 1 << 20), 2 << 20
_LEAST_IN_STOCK = 3  # results, as far as the most bytes allow
_LARGE_STOCK_BYTES, _LITTLE_FOR_A_THREAD = 4 << 20, 7 << 10
_MOST_COPIED_BYTES = 256 << 10


class Bare(NamedTuple):
    """For runtime/shortcut.cc, which reads the fields by their order."""

    launch: bytes
    addresses: bytes  # of the inputs that stay the same
    given: tuple[int, ...]  # the other inputs
    blanks: list[blanks.Results]
    restock: Callable[[], None]
    held: list[Any]  # they keep the memory, should someone delete all `jax.live_arrays()`


def results_for(kernel: LoneKernel, operands: Sequence[Any]) -> blanks.Stock | None:
    """Where XLA would put them. None if the call is XLA's to make."""
    results = kernel.avals[kernel.input_count :]
    size = sum(aval.size * aval.dtype.itemsize for aval in results)
    threads = kernel.parameters["threads"]
    room = min(max(_STOCK_BYTES, _LEAST_IN_STOCK * size), _MOST_STOCK_BYTES)
    if size <= threads * _LITTLE_FOR_A_THREAD:
        room = _LARGE_STOCK_BYTES
    if size > room or threads > _MOST_THREADS:
        return None
    if not settings.are_usual_for_running() or not all(map(_is_plain, operands)):
        return None
    shardings = {x.sharding for x in operands if x.committed}
    if len(shardings) > 1:
        return None
    return blanks.stock(results, next(iter(shardings), None), room)


def _is_plain(array: Any) -> bool:
    """In the ordinary memory of one device, and on no mesh."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    if not is_concrete or isinstance(array.sharding, jax.sharding.NamedSharding):
        return False
    first, *others = array.sharding.device_set
    return not others and array.sharding.memory_kind == first.default_memory().kind


def bare(
    kernel: LoneKernel, inputs: Sequence[Any], *, kept: Collection[int], watched: Collection[int]
) -> Bare | None:
    """For inputs that are placed as these are, under the settings of now.

    Those that are `kept` or `watched` will be these very arrays. We must not keep the latter alive,
    so the small ones are copied: pinning one on each call costs as much as 4,000 entries.
    """
    if (stock := results_for(kernel, inputs)) is None:
        return None
    copied = [n for n in watched if inputs[n].nbytes <= _MOST_COPIED_BYTES]
    fixed = [*kept, *copied]
    given = tuple(n for n in range(len(inputs)) if n not in fixed)
    try:
        # A view waits for its array, and refuses one that failed or is not laid out row by row.
        views = [np.frombuffer(memoryview(inputs[n]), np.uint8) for n in fixed]
    except BufferError:
        return None
    launch = _described(kernel, [*fixed, *given, *range(len(inputs), len(kernel.avals))])
    held = [view if n in kept else view.copy() for n, view in zip(fixed, views, strict=True)]
    addresses = struct.pack(f"{len(held)}P", *(each.ctypes.data for each in held))
    return Bare(launch, addresses, given, stock.blanks, stock.refill, held)


def _described(kernel: LoneKernel, order: Sequence[int]) -> bytes:
    """A `Launch` of runtime/launch.h, whose addresses come in `order`."""
    parameters = kernel.parameters
    key = compiler.compile_kernel(parameters["kernel"], parameters["where"])
    fields = [key, parameters["threads"], len(kernel.buffers), len(kernel.copies)]
    for n in (*kernel.buffers, *(n for pair in kernel.copies for n in pair)):
        fields += order.index(n), kernel.avals[n].size * kernel.avals[n].dtype.itemsize
    return struct.pack(f"{len(fields)}q", *fields)
