"""Helpers that follow the caller's JAX settings, or keep those settings out of our own work."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
from jax.extend import linear_util

T = TypeVar("T")

_config: Any = jax.config  # The options are attributes that appear only at run time.
_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)


def is_x64() -> bool:
    return bool(_config.jax_enable_x64)


def compilation_cache() -> str | None:
    """Return the folder of JAX's compilation cache, or None if that cache is off."""
    folder = _config.jax_compilation_cache_dir
    return str(folder) if folder and _config.jax_enable_compilation_cache else None


def per_trace_context(make: Callable[[], T]) -> Callable[[], T]:
    """Cache `make` as JAX caches a trace: by JAX's settings, until `jax.clear_caches()`."""
    info = jax.api_util.debug_info("sparse_jit", make, (), {})
    cached = linear_util.cache(lambda _: make())
    return functools.partial(cached, linear_util.wrap_init(make, debug_info=info))


def allowing_transfers() -> contextlib.AbstractContextManager[None]:
    """Allow our deliberate copies through the host. A transfer guard is meant for accidents."""
    is_guarded = any(guard.value not in (None, "allow") for guard in _GUARDS)
    return jax.transfer_guard("allow") if is_guarded else contextlib.nullcontext()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute on constants at once, even in the middle of a trace."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, allowing_transfers():
        yield


def isolated(work: Callable[[], T], *, x64: bool = True) -> T:
    """Return `work()`, computed free of the caller's trace, mesh, checks and strict modes.

    JAX has no public switch for some of these. But all are per thread, so a new thread does the
    work.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            with (
                eagerly(),
                jax.enable_x64(x64),
                jax.disable_jit(False),
                jax.check_tracer_leaks(False),
                jax.numpy_rank_promotion("allow"),
                jax.numpy_dtype_promotion("standard"),
            ):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # A thread pool would refuse the work once the main thread has ended.
    if not start_thread(run):
        run()
    return outcome.result()


def start_thread(work: Callable[[], None]) -> bool:
    """Start a thread that runs `work`, and tell whether that succeeded.

    Python 3.12.0 to 3.12.2 start no threads once the main thread has ended.
    """
    try:
        threading.Thread(target=work, name="sparse_jit").start()
    except RuntimeError:
        return False
    return True
