"""The C++ FFI handlers, loaded once and made known to XLA."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import pathlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..errors import CompileError

Buffers = Sequence[np.ndarray[Any, Any]]

_HANDLERS = ["kernel", "expand", "compress", "tidy", "group_rows", "offsets", "rank", "sort_rows"]
_HANDLERS += ["check_rows", "split_pairs", "order_rows", "find_runs", "take", "require", "blank"]
_HANDLERS += ["weigh", "stack_panels", "transpose", "select_rows", "is_canonical", "search"]
_HANDLERS += ["pack_bits"]
_lock = threading.Lock()
_loaded: list[ctypes.CDLL] = []


def _path(file: str) -> pathlib.Path:
    beside = pathlib.Path(__file__).with_name(file)
    if beside.exists():
        return beside
    # An editable install keeps the library in site-packages, apart from the sources.
    installed = importlib.metadata.distribution("sparse-jit")
    return pathlib.Path(str(installed.locate_file(f"sparse_jit/runtime/{file}")))


def load(file: str, names: Sequence[str], other_build: str | None = None) -> ctypes.CDLL:
    """One of our libraries, with its handlers registered."""
    try:
        loaded = ctypes.CDLL(other_build or str(_path(file)))
        handlers = {name: loaded[f"sparse_jit_{name}"] for name in names}
    except (OSError, AttributeError, importlib.metadata.PackageNotFoundError) as error:
        message = f"the runtime library did not load ({error}). Reinstall sparse-jit."
        raise CompileError(message) from error
    for name, handler in handlers.items():
        capsule = jax.ffi.pycapsule(handler)
        jax.ffi.register_ffi_target(f"sparse_jit_{name}", capsule, platform="cpu")
    return loaded


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block that it has unmapped, if that was under 32 MB.

    With less, it gives a program's buffers back after each call, and faulting them in again can
    take three times as long as the kernels do.
    """
    np.empty(31 << 20, np.uint8)


def library() -> ctypes.CDLL:
    with _lock:
        if not _loaded:
            other_build = os.environ.get("SPARSE_JIT_RUNTIME")
            loaded = load("libsparse_jit_runtime.so", _HANDLERS, other_build)
            _keep_freed_memory()
            for name in ("arena_peak", "memory_limit", "count_if_canonical"):
                getattr(loaded, f"sparse_jit_{name}").restype = ctypes.c_int64
            _loaded.append(loaded)
        return _loaded[0]


def register_kernel(key: int, address: int, launch: Sequence[int]) -> None:
    fields = (ctypes.c_int64 * len(launch))(*launch)
    library().sparse_jit_register(ctypes.c_int64(key), ctypes.c_void_p(address), fields)


def _look_at(
    name: str, buffers: Buffers, entries: int, extents: Sequence[int], argument: Any
) -> int:
    is_wide = any(buffer.dtype != np.int32 for buffer in buffers)
    arrays = [np.ascontiguousarray(x, np.int64 if is_wide else np.int32) for x in buffers]
    addresses = [None, *(ctypes.c_void_p(array.ctypes.data) for array in arrays)][-2:]
    sizes = ctypes.c_int64(entries), (ctypes.c_int64 * len(extents))(*extents)
    return int(getattr(library(), f"sparse_jit_{name}")(*addresses, *sizes, argument, is_wide))


def count_if_canonical(buffers: Buffers, extents: Sequence[int]) -> int:
    """The entries before the padding, of compressed rows or of a list. -1 unless canonical."""
    return _look_at(
        "count_if_canonical", buffers, len(buffers[-1]), extents, ctypes.c_int64(len(extents))
    )


def count_runs(buffers: Buffers, extents: Sequence[int], entries: int) -> list[int] | None:
    """The `RunCounts` of runs.h, for a canonical matrix. None if it soon shows few neighbours."""
    counts = (ctypes.c_int64 * 4)()
    return list(counts) if _look_at("count_runs", buffers, entries, extents, counts) else None


def shortcut(bound: tuple[Any, ...]) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """`Take` of shortcut.cc, as a built-in function."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    take: Callable[..., Any] = prototype(("sparse_jit_shortcut", library()))(bound)
    return take


def memory_limit() -> int:
    """The bytes that the machine, the container and `ulimit` allow this process."""
    return int(library().sparse_jit_memory_limit())


def arena_peak_bytes() -> int:
    """The most scratch that kernels have held at once, since the last time that this was asked."""
    return int(library().sparse_jit_arena_peak())
