"""Make XLA compile the dense part of a plan for the vector width that our kernels use.

By default XLA stops at 256 bits, since wider vectors lower a CPU's clock. Our kernels have lowered
the clock already, and with wider vectors a function such as GELU takes half the time.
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
    """Tell whether XLA accepts `option`. It does not promise to keep its options."""
    try:
        jax.jit(lambda: (), compiler_options={option: bits}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
