"""The primitive `sample . f . scatter`. Only its lowering knows about sparsity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from sparse_jit_passes.support.formats import Layout

from .. import settings
from ..errors import ArgumentError
from ..execution.executable import Executable
from ..execution.inlining import as_function
from ..execution.runner import JitOptions
from ..planning.plan import in_clean_context, plain
from ..planning.rules.calls import CALL_PRIMITIVE
from ..planning.state import indices
from ..planning.state.jaxprs import equations
from ..planning.state.signature import Call, Storage

_PLACING = ("shard_map", "sharding_constraint", "device_put")

call_p = Primitive(CALL_PRIMITIVE)
call_p.multiple_results = True


def bind(call: Call, operands: Sequence[Any]) -> list[Any]:
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in call.program.in_avals):
        # JAX lets no outside primitive take a ref, so the plan itself stands in the trace.
        planned = jax.jit(as_function(call, [jax.typeof(operand) for operand in operands]))
        return list(planned(*operands))
    return list(call_p.bind(*operands, **parameters(call)))


def parameters(call: Call) -> dict[str, Any]:
    """An outer `jit` chooses its devices by the meshes that it finds in jaxprs among these."""
    if "is_placed" not in call.memo:
        names = {each.primitive.name for each in equations(call.program.jaxpr)}
        call.memo["is_placed"] = not names.isdisjoint(_PLACING)
    return {"call": call} | ({"placed": call.program} if call.memo["is_placed"] else {})


@call_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, call: Call, **_: Any) -> tuple[list[Any], Any]:
    results, buffers = [], call.index_buffers(avals)
    for output, aval in zip(call.outputs, call.program.out_avals, strict=True):
        if output.pattern is not None:
            slot = call.patterns[output.pattern]
            nse = slot.storage.nse(slot.constants or buffers[output.pattern])
            results.append(slot.storage.typed_like(aval, slot.storage.data_shape(nse)))
        elif output.storage is not None and output.nse is not None:
            results.append(output.storage.typed_like(aval, output.storage.data_shape(output.nse)))
            results += _index_avals(aval, output.storage, output.nse)
        else:
            results.append(aval)
    return results, call.program.effects


def _index_avals(like: Any, storage: Storage, nse: int) -> list[Any]:
    shapes = [(*storage.batch_shape, length) for length in storage.index_lengths(nse)]
    extents = storage.extents
    if storage.format == Layout.COO:
        dtype = indices.index_dtype(max(extents, default=0) + 1)
        return [storage.typed_like(like, (*shapes[0], len(extents)), dtype)]
    coordinates = extents if len(shapes) == 2 * len(extents) else extents[-1:]
    dtypes = [dtype for extent in coordinates for dtype in (np.int32, indices.index_dtype(extent))]
    return [storage.typed_like(like, *each) for each in zip(shapes, dtypes, strict=True)]


@call_p.def_impl
def _run(*operands: Any, call: Call, **_: Any) -> list[Any]:
    key = (
        "executable",
        settings.is_x64(),
        *(
            jax.typeof(x) if each.pattern is None else x.dtype
            for x, each in zip(operands, call.inputs, strict=False)
        ),
    )
    if key not in call.memo:
        call.memo[key] = Executable(call, JitOptions(), resizes=True)
    results: list[Any] = call.memo[key](list(operands))[1]
    return results


def _lower(context: Any, *operands: Any, call: Call, **_: Any) -> Any:
    avals = tuple(map(plain, context.avals_in))
    key = "lowered", avals, jax.sharding.get_abstract_mesh(), settings.is_x64()
    if key not in call.memo:
        # Inside a `jit`, the plan is safe from being traced again with varying-axis checks on.
        function = jax.jit(as_function(call, context.avals_in))
        call.memo[key] = in_clean_context(call, lambda make_jaxpr: make_jaxpr(function)(*avals))
    lower = mlir.lower_fun(jaxpr_as_fun(call.memo[key]))
    inner = context.replace(avals_in=avals)
    results = lower(inner, *operands)
    if context.tokens_out is None and inner.tokens_out is not None:
        context.set_tokens_out(inner.tokens_out)
    return results


def _refuse_platform(context: Any, *operands: Any, call: Call, **_: Any) -> Any:
    raise ArgumentError(wrong_platform(", ".join(context.module_context.platforms)))


def wrong_platform(platform: str) -> str:
    return (
        f"sparse_jit runs on the CPU, and was given an array or a program on {platform}. "
        "Move the arrays with jax.device_put(x, jax.devices('cpu')[0])."
    )


mlir.register_lowering(call_p, _lower, platform="cpu")
mlir.register_lowering(call_p, _refuse_platform)
