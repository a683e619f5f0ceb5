"""The settings of JAX that we follow."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_config: Any = jax.config  # its options are attributes that appear at run time


def is_x64() -> bool:
    return bool(_config.jax_enable_x64)


def for_tracing() -> tuple[Any, ...]:
    """Those that change what a function is traced to."""
    return jax.enable_x64.value, jax.default_matmul_precision.value


def for_running() -> tuple[Any, ...]:
    """Those that change where a result is put, or what is done with it."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.default_device.value, jax.debug_nans.value, jax.debug_infs.value, mesh.axis_names


USUAL_FOR_RUNNING = None, False, False, ()


def without_the_callers(work: Callable[[], T]) -> T:
    """With every dtype allowed. A new thread has none of the caller's trace, mesh or modes."""

    def run() -> T:
        with jax.enable_x64(True), jax.disable_jit(False):
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(run).result()


def compilation_cache() -> str | None:
    folder = _config.jax_compilation_cache_dir
    return str(folder) if folder and _config.jax_enable_compilation_cache else None
