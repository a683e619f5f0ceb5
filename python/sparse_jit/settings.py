"""The settings of JAX that we follow."""

from typing import Any

import jax

_config: Any = jax.config  # its options are attributes that appear at run time


def is_x64() -> bool:
    return bool(_config.jax_enable_x64)


def for_tracing() -> tuple[Any, ...]:
    """Those that change what a function is traced to."""
    return _config.jax_enable_x64, _config.jax_default_matmul_precision


def compilation_cache() -> str | None:
    folder = _config.jax_compilation_cache_dir
    return str(folder) if folder and _config.jax_enable_compilation_cache else None
