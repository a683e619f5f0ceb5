"""Find and load MKL's PARDISO, which the extra `pardiso` installs."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os

from ....errors import OptionError
from .. import library, library_path

VARIABLE = "SPARSE_JIT_SOLVER"
_LP64 = 0  # MKL's number for its interface with 32-bit integers


@functools.cache
def _is_loaded() -> bool:
    try:
        openmp = ctypes.CDLL(library_path("intel-openmp", "libiomp5.so"))
        mkl = ctypes.CDLL(library_path("mkl", "libmkl_rt.so"))
    except (importlib.metadata.PackageNotFoundError, OSError, StopIteration):
        return False
    if mkl.MKL_Set_Interface_Layer(_LP64) % 2:  # Another user of MKL has chosen 64 bits.
        return False
    routines = mkl.pardiso, mkl.MKL_Get_Max_Threads, mkl.MKL_Set_Num_Threads_Local
    addresses = [ctypes.cast(x, ctypes.c_void_p) for x in (*routines, openmp.kmp_set_blocktime)]
    library().sparse_jit_use_pardiso((ctypes.c_void_p * len(addresses))(*addresses))
    return True


def is_chosen(*, pays: bool) -> bool:
    """Tell whether to use PARDISO: the user asks for it, or it is installed and `pays` here."""
    asked = os.environ.get(VARIABLE, "")
    if asked not in ("", "eigen", "pardiso"):
        raise OptionError(
            f"{VARIABLE} is {asked!r}. Set it to eigen or pardiso, or leave it unset."
        )
    if asked == "pardiso" and not _is_loaded():
        raise OptionError(
            f"{VARIABLE} asks for PARDISO, and no MKL with 32-bit integers was found. Install it "
            f'with pip install ".[pardiso]" in a clone of sparse-jit, or unset {VARIABLE}.'
        )
    return asked == "pardiso" or (not asked and pays and _is_loaded())
