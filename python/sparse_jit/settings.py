"""The settings of JAX that we follow."""

import concurrent.futures
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_config: Any = jax.config  # its options are attributes that appear at run time


def is_x64() -> bool:
    return bool(_config.jax_enable_x64)


def _readers(*options: Any) -> tuple[Callable[[], Any], ...]:
    return tuple(functools.partial(getattr, option, "value") for option in options)


# Those that change what a function is traced to, and where a result is put or what is done with it.
FOR_TRACING = _readers(jax.enable_x64, jax.default_matmul_precision)
_FOR_RESULTS = _readers(jax.default_device, jax.debug_nans, jax.debug_infs)
FOR_RUNNING = (*_FOR_RESULTS, jax.sharding.get_abstract_mesh)


def for_tracing() -> tuple[Any, ...]:
    return tuple(map(operator.call, FOR_TRACING))


def are_usual_for_running() -> bool:
    has_mesh = jax.sharding.get_abstract_mesh().axis_names
    return not has_mesh and not any(map(operator.call, _FOR_RESULTS))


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
