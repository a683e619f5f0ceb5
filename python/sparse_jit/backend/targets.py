"""The targets of a plan: our kernels and runtime, or plain XLA operations."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.backend import backends

P = ParamSpec("P")
R = TypeVar("R")

PORTABLE_VARIABLE = "SPARSE_JIT_PORTABLE"


class Target(enum.Enum):
    KERNELS = enum.auto()
    # Each of several CPU devices runs whole kernels. The partitioner refuses the side effects
    # that held arrays need, so nothing is counted or remembered.
    REPLICATED = enum.auto()
    DIVIDED = enum.auto()  # kernels that XLA may divide among several CPU devices
    PORTABLE = enum.auto()
    EXPORTED = enum.auto()  # plain XLA, without even a callback to report an error

    @property
    def is_portable(self) -> bool:
        return self in (Target.PORTABLE, Target.EXPORTED)

    @property
    def runs_whole_kernels(self) -> bool:
        return self in (Target.KERNELS, Target.REPLICATED)

    @classmethod
    def on(cls, platforms: Iterable[str], *, is_divided: bool, is_spread: bool = False) -> Target:
        """Return the target for a program on `platforms`.

        A program `is_spread` if XLA's partitioner will see it, whether or not anything is divided.
        """
        if set(platforms) != {"cpu"} or os.environ.get(PORTABLE_VARIABLE, "0") != "0":
            return cls.PORTABLE
        if is_divided:
            return cls.DIVIDED
        mesh = jax.sharding.get_abstract_mesh()
        is_spread |= any(size > 1 for x, size in mesh.shape.items() if x not in mesh.manual_axes)
        return cls.REPLICATED if is_spread else cls.KERNELS

    @classmethod
    def for_arrays(cls, operands: Iterable[Any], *, is_placed: bool = False) -> Target:
        """Return the target of a direct call. Its program `is_placed` if it names devices."""
        default = jax.default_backend()
        if default == "cpu" and jax.device_count() == 1:
            return cls.on([default], is_divided=False)
        arrays: list[Any] = [x for x in operands if isinstance(x, jax.Array)]
        placed = [x.sharding for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed]
        platforms = {device.platform for each in set(placed) for device in each.device_set}
        is_divided = not all(each.is_fully_replicated for each in placed)
        is_spread = is_placed or any(len(each.device_set) > 1 for each in placed)
        return cls.on(platforms or [default], is_divided=is_divided, is_spread=is_spread)


def cpu_devices() -> list[Any]:
    """Return the CPU devices. There are none under `JAX_PLATFORMS=cuda`."""
    return jax.devices("cpu") if "cpu" in backends() else []


_current = contextvars.ContextVar("target", default=Target.KERNELS)
current = _current.get


@contextlib.contextmanager
def planning_for(target: Target) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)


def portably(twin: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that makes a function call `twin` instead, if the target is portable.

    Only the target chooses between the two. A failure never does.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def either(*args: P.args, **kwargs: P.kwargs) -> R:
            result: R = (twin if current().is_portable else function)(*args, **kwargs)
            return result

        return either

    return decorate
