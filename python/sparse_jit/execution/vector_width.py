"""Having XLA compile the dense rest of a plan for the vectors that our kernels use.

It stops at 256 bits by itself, to spare a CPU the lower clock of wider ones. Beside our kernels
that is paid already, and a function such as GELU takes half the time.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import jax

from sparse_jit_passes.support import machine

_OPTION, _XLA_DEFAULT = "xla_cpu_prefer_vector_width", 256


def compiler_options() -> dict[str, Any]:
    bits = 8 * machine.host().vector_bytes
    is_chosen = _OPTION in os.environ.get("XLA_FLAGS", "")
    return (
        {_OPTION: bits}
        if bits > _XLA_DEFAULT and not is_chosen and _is_known(_OPTION, bits)
        else {}
    )


@functools.cache
def _is_known(option: str, bits: int) -> bool:
    """XLA does not promise to keep its options."""
    try:
        jax.jit(lambda: (), compiler_options={option: bits}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
