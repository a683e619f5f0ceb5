"""The handlers for direct solves, by Eigen. They call METIS for the order, and SciPy's BLAS."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata

import scipy.linalg.cython_blas

from .. import load

_ROUTINES = "dgemm", "zgemm", "dgemv", "zgemv", "dtrsm", "ztrsm"  # as in blas.h


def _loaded(distribution: str, name: str) -> ctypes.CDLL:
    files = importlib.metadata.files(distribution) or []
    return ctypes.CDLL(str(next(x for x in files if x.name.startswith(name)).locate()))


def _address(capsule: object) -> int:
    python, api = ctypes.PYFUNCTYPE, ctypes.pythonapi
    name = python(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = python(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", api))(capsule, name(capsule)))


@functools.cache
def library() -> ctypes.CDLL:
    _loaded("cmeel-gklib", "libGKlib")  # METIS needs it, and does not know where it is
    addresses = [_address(scipy.linalg.cython_blas.__pyx_capi__[name]) for name in _ROUTINES]
    routines = (ctypes.c_void_p * len(addresses))(*addresses)
    own = load("libsparse_jit_solves.so", ["solve", "pivots", "inverse_at", "substitute"])
    own.sparse_jit_use_libraries(_loaded("cmeel-metis", "libmetis").METIS_NodeND, routines)
    return own


def release_factors(addresses: list[int]) -> None:
    """Those that were last used with the index buffers there."""
    for address in addresses:
        library().sparse_jit_release_factors(ctypes.c_void_p(address))


def work_done() -> tuple[int, int]:
    """How many patterns this process has analysed, and how many matrices it has factored."""
    counts = (ctypes.c_int64 * 2)()
    library().sparse_jit_count_factorizations(counts)
    return counts[0], counts[1]
