"""The facts that the compiler needs about a CPU, and their detection on the host."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import math
import os
import pathlib
import platform

from . import llvm

ISA_VARIABLE = "SPARSE_JIT_ISA"
CACHE_LINE = 64  # bytes


@dataclasses.dataclass(frozen=True)
class Machine:
    isa: str
    vector_bytes: int
    registers: int
    cpu: str  # LLVM's name for the CPU
    features: str = ""
    masks_loads: bool = False
    gathers: bool = False
    # If this is false, LLVM widens a float16 by calling a function, which no kernel can do.
    widens_halves: bool = True
    is_intel: bool = False
    level_1: int = 32 << 10  # bytes of one core's data cache
    level_2: int = 512 << 10
    cores: int = 1

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)

    def vectors(self, elements: int, itemsize: int) -> int:
        return math.ceil(elements / self.lanes(itemsize))


# Scalar loads beat the gather instructions, by far where microcode mitigates Downfall. The
# exceptions are Intel's servers from Sapphire Rapids on, which are the CPUs with AVX512-FP16.
_NO_GATHERS = "+prefer-no-gather,+prefer-no-scatter"
_AVX2_FLAGS = {"avx2", "fma", "f16c", "bmi", "bmi2", "movbe", "lzcnt"}
_AVX512_FLAGS = _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

BY_ISA = {
    "avx512": Machine("avx512", 64, 32, "x86-64-v4", _NO_GATHERS, masks_loads=True),
    "avx2": Machine("avx2", 32, 16, "x86-64-v3", _NO_GATHERS, masks_loads=True),
    # LLVM takes the host's features if none is named.
    "sse": Machine("sse", 16, 16, "x86-64", "+sse2", widens_halves=False),
    "neon": Machine("neon", 16, 32, "generic"),
}


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        return llvm.host_features()
    except importlib.metadata.PackageNotFoundError:  # Without LLVM, no kernel is compiled anyway.
        return frozenset()


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def supported_isas() -> list[str]:
    if not is_x86():
        return ["neon"]
    needs = {"avx512": _AVX512_FLAGS, "avx2": _AVX2_FLAGS, "sse": set()}
    return [isa for isa, features in needs.items() if features <= cpu_features()]


@functools.cache
def host() -> Machine:
    """Describe this CPU with its widest vectors, unless SPARSE_JIT_ISA asks for narrower ones."""
    supported, flags = supported_isas(), cpu_features()
    asked = os.environ.get(ISA_VARIABLE) or supported[0]
    if asked not in supported:
        raise ValueError(f"{ISA_VARIABLE}={asked} cannot run here; use {' or '.join(supported)}")
    usual, is_intel = BY_ISA[asked], "sse2" in flags and "sse4a" not in flags
    if asked == "avx512" and is_intel and "avx512fp16" in flags:
        usual = dataclasses.replace(usual, features="+prefer-no-scatter", gathers=True)
    return dataclasses.replace(
        usual, is_intel=is_intel, cores=os.cpu_count() or 1,
        level_1=_cache_bytes(1) or usual.level_1, level_2=_cache_bytes(2) or usual.level_2,
    )  # fmt: skip


def _cache_bytes(level: int) -> int | None:
    """Read a cache's size from Linux. Other systems get the defaults, which affect only speed."""
    for folder in sorted(pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((folder / f).read_text() for f in ("level", "type", "size"))
            if int(found) == level and kind.strip() != "Instruction":
                return int(size.strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return None
