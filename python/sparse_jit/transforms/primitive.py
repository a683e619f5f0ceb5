"""The primitive that scatters entries, runs a dense program, and samples the results.

Only its lowering knows about sparsity.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from sparse_jit_passes.support.formats import Layout

from .. import settings
from ..backend.targets import Target, cpu_devices
from ..execution.executable import Executable
from ..execution.inlining import as_function
from ..execution.runner import JitOptions
from ..planning.plan import in_clean_context, plain
from ..planning.rules.calls import CALL_PRIMITIVE
from ..planning.state import indices, sharding
from ..planning.state.signature import Call, Storage

call_p = Primitive(CALL_PRIMITIVE)
call_p.multiple_results = True
# The planner expands JAX's high-level primitives itself, also in a program that is a parameter.
vars(call_p)["is_high"] = lambda *_, **__: False


def bind(call: Call, operands: Sequence[Any]) -> list[Any]:
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in call.program.in_avals):
        # JAX lets no third-party primitive take a ref, so the plan itself goes into the trace.
        planned = jax.jit(as_function(call.for_arrays(operands), list(map(jax.typeof, operands))))
        return list(planned(*operands))
    return list(call_p.bind(*operands, **parameters(call)))


def parameters(call: Call) -> dict[str, Any]:
    """Return the primitive's parameters for `call`.

    An outer `jit` searches the jaxprs among them for meshes, and for operations that need devices.
    """
    placed = {"placed": call.program} if call.is_placed else {}
    divided = {"divided": _asking_for_devices()} if len(cpu_devices()) > 1 else {}
    return {"call": call} | placed | divided


@functools.cache
def _asking_for_devices() -> ClosedJaxpr:
    """Return a jaxpr with a `custom_partitioning`.

    JAX tells a lowering its devices only if the program has such an operation.
    """
    wrapped: Any = custom_partitioning(lambda: ())
    wrapped.def_partition(None, sharding_rule="->")
    return settings.isolated(jax.make_jaxpr(lambda: wrapped()))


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
    call = call.for_arrays(operands)
    if any(sharding.is_sharded(getattr(x, "aval", None)) for x in operands):
        return list(call.memo.once("jit", lambda: jax.jit(lambda *xs: bind(call, xs)))(*operands))
    key = (
        "executable",
        settings.is_x64(),
        *(
            jax.typeof(x) if each.pattern is None else x.dtype
            for x, each in zip(operands, call.inputs, strict=False)
        ),
    )
    executable = call.memo.once(key, lambda: Executable(call, JitOptions(), resizes=True))
    return list(executable(list(operands))[1])


def _target(module: Any) -> Target:
    if module.lowering_parameters.for_export:
        return Target.EXPORTED
    devices = getattr(module.axis_context, "device_assignment", None)  # A `shard_map` has none.
    return Target.on(module.platforms, is_divided=len(devices or ()) > 1)


def _lower(context: Any, *operands: Any, call: Call, **_: Any) -> Any:
    call, mesh = call.on(_target(context.module_context)), jax.sharding.get_abstract_mesh()
    given = context.avals_in
    if not call.target.runs_whole_kernels and not call.is_placed:
        mesh, given = sharding.left_to_xla(mesh, given)
    avals = tuple(map(plain, given))
    key = "lowered", avals, mesh, settings.is_x64()
    with jax.sharding.use_abstract_mesh(mesh):
        if key not in call.memo:
            # Inside a `jit`, the plan is safe from being traced again with varying-axis checks on.
            function = jax.jit(as_function(call, given))
            call.memo[key] = in_clean_context(call, lambda make_jaxpr: make_jaxpr(function)(*avals))
        inner = context.replace(avals_in=avals)
        results = mlir.lower_fun(jaxpr_as_fun(call.memo[key]))(inner, *operands)
    if context.tokens_out is None and inner.tokens_out is not None:
        context.set_tokens_out(inner.tokens_out)
    return results


mlir.register_lowering(call_p, _lower)
