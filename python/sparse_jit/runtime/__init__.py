"""The C++ FFI handlers, loaded once and made known to XLA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import pathlib
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..errors import CompileError, OptionError

Buffers = Sequence[np.ndarray[Any, Any]]

_HANDLERS = ["kernel", "expand", "compress", "tidy", "group_rows", "offsets", "rank", "sort_rows"]
_HANDLERS += ["check_rows", "split_pairs", "order_rows", "find_runs", "take", "require", "blank"]
_HANDLERS += ["weigh", "stack_panels", "transpose", "select_rows", "is_canonical", "search"]
_HANDLERS += ["pack_bits", "with_held", "open", "close", "allocate", "assign", "recall", "remember"]
_HANDLERS += ["read", "write", "put", "rank_in_rows"]
_FILE = "libsparse_jit_runtime.so"
_LIMIT_VARIABLE, _SHARE_OF_MEMORY = "SPARSE_JIT_REMEMBERED_BYTES", 8
_lock = threading.Lock()
_loaded: list[ctypes.CDLL] = []


def _path(file: str) -> pathlib.Path:
    beside = pathlib.Path(__file__).with_name(file)
    if beside.exists():
        return beside
    # An editable install keeps the library in site-packages, apart from the sources.
    installed = importlib.metadata.distribution("sparse-jit")
    return pathlib.Path(str(installed.locate_file(f"sparse_jit/runtime/{file}")))


@functools.cache
def is_built() -> bool:
    """Tell whether the C++ runtime exists. A bare clone can still run the portable lowering."""
    try:
        return _path(_FILE).exists()
    except importlib.metadata.PackageNotFoundError:
        return False


def handler_key(name: str) -> int:
    """Return the key by which the handler `with_held` finds the handler `name`."""
    return zlib.crc32(name.encode())


def load(file: str, names: Sequence[str], other_build: str | None = None) -> ctypes.CDLL:
    """Load one of our libraries, and register its handlers."""
    try:
        loaded = ctypes.CDLL(other_build or str(_path(file)))
        handlers = {name: loaded[f"sparse_jit_{name}"] for name in names}
    except (OSError, AttributeError, importlib.metadata.PackageNotFoundError) as error:
        message = f"the runtime library did not load ({error}). Reinstall sparse-jit."
        raise CompileError(message) from error
    for name, handler in handlers.items():
        capsule = jax.ffi.pycapsule(handler)
        jax.ffi.register_ffi_target(f"sparse_jit_{name}", capsule, platform="cpu")
        directory = loaded if "with_held" in names else library()
        directory.sparse_jit_register_handler(ctypes.c_int64(handler_key(name)), handler)
    return loaded


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, by allocating and freeing one large block.

    glibc keeps twice the largest block that it has unmapped, if that was under 32 MB. With less, it
    gives a program's buffers back after each call, and faulting them in again can take three times
    as long as the kernels do.
    """
    np.empty(31 << 20, np.uint8)


@functools.cache
def _usual_limit(loaded: ctypes.CDLL) -> int:
    """Return the limit on the bytes of remembered conversions."""
    given = os.environ.get(_LIMIT_VARIABLE)
    if given is not None and not given.isdecimal():
        raise OptionError(
            f"{_LIMIT_VARIABLE} is {given!r}. Set it to a number of bytes, such as 0."
        )
    limit = loaded.sparse_jit_memory_limit()
    return int(limit // _SHARE_OF_MEMORY if given is None else min(int(given), limit))


def library() -> ctypes.CDLL:
    with _lock:
        if not _loaded:
            other_build = os.environ.get("SPARSE_JIT_RUNTIME")
            loaded = load(_FILE, _HANDLERS, other_build)
            _keep_freed_memory()
            for name in ("arena_peak", "memory_limit", "count_if_canonical"):
                getattr(loaded, f"sparse_jit_{name}").restype = ctypes.c_int64
            loaded.sparse_jit_limit_conversions(ctypes.c_int64(_usual_limit(loaded)))
            _loaded.append(loaded)
        return _loaded[0]


def register_kernel(key: int, address: int, launch: Sequence[int]) -> None:
    fields = (ctypes.c_int64 * len(launch))(*launch)
    library().sparse_jit_register(ctypes.c_int64(key), ctypes.c_void_p(address), fields)


def _look_at(
    name: str, buffers: Buffers, entries: int, extents: Sequence[int], argument: Any
) -> int:
    """Call the exported function `name` on index buffers, outside any XLA program."""
    is_wide = any(buffer.dtype != np.int32 for buffer in buffers)
    arrays = [np.ascontiguousarray(x, np.int64 if is_wide else np.int32) for x in buffers]
    addresses = [None, *(ctypes.c_void_p(array.ctypes.data) for array in arrays)][-2:]
    sizes = ctypes.c_int64(entries), (ctypes.c_int64 * len(extents))(*extents)
    return int(getattr(library(), f"sparse_jit_{name}")(*addresses, *sizes, argument, is_wide))


def count_if_canonical(buffers: Buffers, extents: Sequence[int]) -> int:
    """Count the entries before the padding, or return -1 if the pattern is not canonical.

    `buffers` holds either compressed rows or one list of coordinates.
    """
    return _look_at(
        "count_if_canonical", buffers, len(buffers[-1]), extents, ctypes.c_int64(len(extents))
    )


def count_runs(buffers: Buffers, extents: Sequence[int], entries: int) -> list[int] | None:
    """Return the `RunCounts` of runs.h for a canonical matrix.

    The answer is None if the count stops early because few entries are neighbours.
    """
    counts = (ctypes.c_int64 * 4)()
    return list(counts) if _look_at("count_runs", buffers, entries, extents, counts) else None


def shortcut(bound: tuple[Any, ...]) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Return `Take` of shortcut.cc as a built-in function."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    take: Callable[..., Any] = prototype(("sparse_jit_shortcut", library()))(bound)
    return take


def memory_limit() -> int:
    """Return the bytes that the machine, the container and `ulimit` allow this process."""
    return int(library().sparse_jit_memory_limit())


def arena_peak_bytes() -> int:
    """Return the most scratch that kernels have held at once, since this was last asked."""
    return int(library().sparse_jit_arena_peak())


def held_bytes() -> tuple[int, int]:
    """Return the bytes of held arrays now, and their peak since this was last asked."""
    counts = (ctypes.c_int64 * 2)()
    library().sparse_jit_held_bytes(counts)
    return counts[0], counts[1]


def forget_conversions() -> None:
    """Drop the remembered conversions, which programs under `jit` would have found again."""
    for loaded in _loaded:
        loaded.sparse_jit_forget_conversions()


@contextlib.contextmanager
def without_recall() -> Iterator[None]:
    """Treat every pattern as new within this block, in all threads. Benchmarks time that case."""
    loaded = library()
    loaded.sparse_jit_limit_conversions(ctypes.c_int64(0))
    try:
        yield
    finally:
        loaded.sparse_jit_limit_conversions(ctypes.c_int64(_usual_limit(loaded)))


def forget_work(work: int) -> None:
    """Drop the conversions that one step of a program under `jit` has made."""
    library().sparse_jit_forget_work(ctypes.c_int64(work))
