"""The primitives that a planned program uses to reach the runtime."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .. import runtime
from . import compiler
from .kernel import Kernel

Shape = tuple[int, ...]
Results = Sequence[tuple[Shape, Any]]  # shapes and dtypes


def _check_as_asked(results: Sequence[jax.Array], where: str) -> None:
    """Raise an error for a NaN or an infinity, if `debug_nans` or `debug_infs` asks for that."""
    for name, asked, is_invalid in (
        ("nan", jax.debug_nans.value, np.isnan),
        ("inf", jax.debug_infs.value, np.isinf),
    ):
        if asked and any(is_invalid(np.asarray(x)).any() for x in results):
            raise FloatingPointError(f"invalid value ({name}) encountered in {where}")


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, results, **__: [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]
    )

    @primitive.def_impl
    def under_disable_jit(*buffers: Any, **parameters: Any) -> Any:
        # A `jit` that finds a NaN runs its operations one by one, and so would come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = jax.jit(functools.partial(primitive.bind, **parameters))(*buffers)
        if "where" in parameters:
            _check_as_asked(results, parameters["where"])
        return results

    return primitive


kernel_p = _primitive("sparse_kernel")
index_op_p = _primitive("sparse_index_op")


def _frozen(results: Results) -> Results:
    return tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results)


def call_kernel(
    kernel: Kernel, buffers: Sequence[jax.Array], results: Results, **params: Any
) -> list[jax.Array]:
    """Bind the primitive that runs `kernel` on `buffers`.

    `params` holds `threads`, the most threads to use, and two texts for messages: `where` the
    kernel stands in the source, and the `reason` for its schedule.
    """
    outputs: list[jax.Array] = kernel_p.bind(
        *buffers, kernel=kernel, results=_frozen(results), **params
    )
    return outputs


def call_index_op(
    name: str, buffers: Sequence[jax.Array], results: Results, **settings: Any
) -> list[jax.Array]:
    outputs: list[jax.Array] = index_op_p.bind(
        *buffers, name=name, results=_frozen(results), settings=tuple(settings.items())
    )
    return outputs


def _lowering(name: str, params: Mapping[str, Any]) -> Any:
    """Return the FFI lowering of the operation `name`.

    `open` and `close` have side effects, so that XLA neither merges two sessions nor drops the end
    of one.
    """
    target = "with_held" if params.get("with_held") else name
    return jax.ffi.ffi_lowering(f"sparse_jit_{target}", has_side_effect=name in ("open", "close"))


def _lower_kernel(
    context: Any, *buffers: Any, kernel: Kernel, threads: int, where: str, **params: Any
) -> Any:
    numbers = {"key": compiler.compile_kernel(kernel, where), "threads": threads}
    lower = _lowering("kernel", params)
    return lower(context, *buffers, **{name: np.int64(x) for name, x in numbers.items()})


def _lower_index_op(
    context: Any, *buffers: Any, name: str, settings: Sequence[tuple[str, Any]], **params: Any
) -> Any:
    runtime.library()
    typed = {k: v if isinstance(v, str) else np.array(v, np.int64)[()] for k, v in settings}
    return _lowering(name, params)(context, *buffers, **typed)


mlir.register_lowering(kernel_p, _lower_kernel, platform="cpu")
mlir.register_lowering(index_op_p, _lower_index_op, platform="cpu")
