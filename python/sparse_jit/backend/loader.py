"""Load the ExecutionEngine's object code into this process, through LLVM's ORC C API."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
from typing import Any

from sparse_jit_passes.support import llvm, machine

from ..errors import CompileError

MLIR_VERSION = "22"
_BINDINGS = "xtc-mlir-python-bindings"
_PACKED_ENTRY = b"_mlir_kernel"
_Pointer = ctypes.c_void_p


@functools.cache
def toolchain_versions() -> tuple[str, ...]:
    versions = []
    for package in (_BINDINGS, llvm.DISTRIBUTION):
        try:
            versions.append(importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            versions.append("none")
        if versions[-1].partition(".")[0] != MLIR_VERSION:
            raise CompileError(
                f"sparse-jit needs MLIR {MLIR_VERSION}, and found {package} {versions[-1]}. "
                f"Run: pip install '{package}=={MLIR_VERSION}.*'"
            )
    return tuple(versions)


def bindings_folder() -> str:
    """Return the folder that holds the package `mlir`."""
    toolchain_versions()
    return str(importlib.metadata.distribution(_BINDINGS).locate_file(""))


@functools.cache
def _llvm() -> ctypes.CDLL:
    library, architecture = llvm.library(), "X86" if machine.is_x86() else "AArch64"
    for part in ("TargetInfo", "Target", "TargetMC"):
        library[f"LLVMInitialize{architecture}{part}"]()
    return library


def _call(name: str, *arguments: Any) -> _Pointer:
    function = _llvm()[name]
    function.restype = _Pointer
    return _Pointer(function(*arguments))


def _check(error: _Pointer) -> None:
    if error:
        reason = ctypes.string_at(_call("LLVMGetErrorMessage", error)).decode()
        raise CompileError(f"a compiled kernel did not load: {reason}")


def load(object_code: bytes) -> int:
    """Load a kernel and return its address. It is never unloaded, as XLA programs may use it."""
    # The entry points of all objects have the same name, so each object needs a separate JIT.
    jit, address = _Pointer(), ctypes.c_uint64()
    _check(_call("LLVMOrcCreateLLJIT", ctypes.byref(jit), None))
    size = ctypes.c_size_t(len(object_code))
    buffer = _call("LLVMCreateMemoryBufferWithMemoryRangeCopy", object_code, size, b"kernel")
    symbols = _call("LLVMOrcLLJITGetMainJITDylib", jit)
    _check(_call("LLVMOrcLLJITAddObjectFile", jit, symbols, buffer))
    _check(_call("LLVMOrcLLJITLookup", jit, ctypes.byref(address), _PACKED_ENTRY))
    return address.value
