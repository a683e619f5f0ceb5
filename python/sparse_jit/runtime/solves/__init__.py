"""The handlers for direct solves. Eigen calls METIS for the order, and SciPy's BLAS."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import pathlib
import sys

import scipy.linalg.cython_blas

from ...errors import CompileError
from .. import load

_HANDLERS = ["solve", "determinant", "inverse_at", "substitute", "widest_level"]
_HANDLERS += ["count_factor", "list_factor", "factor_at"]
_ROUTINES = "dgemm", "zgemm", "dgemv", "zgemv", "dtrsm", "ztrsm"  # as in blas.h
_METIS = {"cmeel-gklib": "libGKlib", "cmeel-metis": "libmetis"}  # METIS needs GKlib first.


def library_path(distribution: str, name: str) -> str:
    files = importlib.metadata.files(distribution) or []
    return str(next(x for x in files if x.name.startswith(name)).locate())


def _blas_address(capsule: object) -> int:
    python, api = ctypes.PYFUNCTYPE, ctypes.pythonapi
    signature = python(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    if b" int *" not in signature:
        raise CompileError(
            "direct solves call SciPy's BLAS with 32-bit integers, and this SciPy is an ILP64 "
            "build, whose BLAS takes 64. Install the usual one: pip install --force-reinstall "
            "--only-binary scipy scipy"
        )
    pointer = python(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", api))(capsule, signature))


@functools.cache
def library() -> ctypes.CDLL:
    addresses = [_blas_address(scipy.linalg.cython_blas.__pyx_capi__[name]) for name in _ROUTINES]
    routines = (ctypes.c_void_p * len(addresses))(*addresses)
    words = [
        sys.executable,
        "-I",
        "-S",
        str(pathlib.Path(__file__).parent / "metis" / "dissect.py"),
    ]
    words += [library_path(*each) for each in _METIS.items()]
    command = (ctypes.c_char_p * len(words))(*map(os.fsencode, words))
    loaded = load("libsparse_jit_solves.so", _HANDLERS)
    loaded.sparse_jit_use_libraries(command, len(words), routines)
    return loaded


def release_all_factors() -> None:
    if library.cache_info().currsize:  # Otherwise nothing has been factored.
        library().sparse_jit_release_all_factors()


def release_factors(addresses: list[int]) -> None:
    """Release the factors that were last used with the index buffers at `addresses`."""
    for address in addresses:
        library().sparse_jit_release_factors(ctypes.c_void_p(address))


def work_done() -> tuple[int, int]:
    """Return how many patterns this process has analysed, and how many matrices it has factored."""
    counts = (ctypes.c_int64 * 2)()
    library().sparse_jit_count_factorizations(counts)
    return counts[0], counts[1]
