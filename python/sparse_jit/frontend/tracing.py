"""Trace the user's function with dense shapes, into a `Call`."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from ..arrays import containers
from ..arrays.sparse_array import SparseArray
from ..errors import ArgumentError
from ..planning.state.signature import DENSE, Call, Input, Kind, Output, PatternSlot, Storage, split
from . import gradient_steps
from .arguments import Arguments, restore
from .options import Options, output_for

SYMBOLIC = (
    "sparse_jit chooses its loops by the shapes, so they cannot be symbolic. Export the function "
    "once for each shape, or pad the arguments to one."
)


class _Nesting(threading.local):
    depth = 0


nesting = _Nesting()


@contextlib.contextmanager
def inside_sparse_jit() -> Iterator[None]:
    nesting.depth += 1
    try:
        yield
    finally:
        nesting.depth -= 1


def densified(leaf: Any) -> Any:
    """Return a leaf as a dense array. Call this only inside `sparse_jit`, where that is free."""
    if containers.is_sparse(leaf) and not isinstance(leaf, containers.OURS):
        raise ArgumentError(
            f"a {type(leaf).__name__} can only be passed in a direct call. "
            "Convert it with sparse_jit.asarray."
        )
    return leaf.todense() if containers.is_sparse(leaf) else leaf


@dataclasses.dataclass(frozen=True)
class Traced:
    call: Call
    closure: list[Any]  # the closed-over tracers and refs, which are the first operands
    result_tree: Any
    sparse_leaves: list[int]  # the leaf that each pattern belongs to

    def results(
        self, outputs: Sequence[Output], buffers: Sequence[Any], leaves: Sequence[Any]
    ) -> Any:
        if len(buffers) == len(outputs) and all(output is DENSE for output in outputs):
            return self.result_tree.unflatten(buffers)
        return self.result_tree.unflatten(self.arrays(outputs, buffers, leaves))

    def arrays(
        self, outputs: Sequence[Output], buffers: Sequence[Any], leaves: Sequence[Any]
    ) -> list[Any]:
        arrays = []
        for output, parts in zip(
            outputs, split(buffers, [x.buffer_count for x in outputs]), strict=True
        ):
            if output.pattern is not None:
                arrays.append(leaves[self.sparse_leaves[output.pattern]]._holding(parts[0]))
            else:
                arrays.append(
                    containers.put_together(output.storage, parts) if output.storage else parts[0]
                )
        return arrays


def patterns_of(arguments: Arguments) -> dict[int, PatternSlot]:
    """Return the pattern of each sparse leaf, by the leaf's number."""
    sparse = {n: kind for n, kind in enumerate(arguments.kinds) if kind is not None}
    buffers = split(
        arguments.avals[len(arguments.leaves) :], [count for _, count in sparse.values()]
    )
    slots = {}
    for (n, (kind, _)), index in zip(sparse.items(), buffers, strict=True):
        try:
            slots[n] = PatternSlot(containers.storage_of(kind, arguments.avals[n], index))
        except ValueError as error:
            raise ArgumentError(f"{arguments.name(n)} {error}") from None
    return slots


def replaceable(arguments: Arguments, options: Options) -> tuple[tuple[int, Storage], ...]:
    """Return the `nse` and the storage of each argument that a result may replace.

    A step that regrows a pattern returns such a result.
    """
    asked = jax.tree.leaves(options.nse)
    found = ((x.nse, x._storage) for x in arguments.leaves if asked and isinstance(x, SparseArray))
    return tuple(
        (nse, storage)
        for nse, storage in found
        if nse in asked and not (storage.n_batch or storage.is_prepared or storage.is_static)
    )


def _in_place_of(candidates: Sequence[tuple[int, Storage]], output: Output, aval: Any) -> Output:
    """Give an undecided output the storage of a candidate with the same `nse` and shape, if any."""
    suited = [
        storage for nse, storage in candidates if (nse, storage.shape) == (output.nse, aval.shape)
    ]
    is_undecided = output.kind in (Kind.AUTO, Kind.SPARSE)
    return dataclasses.replace(output, storage=suited[0]) if suited and is_undecided else output


def dense_avals(arguments: Arguments, slots: dict[int, PatternSlot]) -> tuple[Any, ...]:
    avals = arguments.avals[: len(arguments.leaves)]
    return tuple(
        slots[n].storage.typed_like(aval, slots[n].storage.shape) if n in slots else aval
        for n, aval in enumerate(avals)
    )


def trace(
    function: Callable[..., Any],
    options: Options,
    arguments: Arguments,
    slots: dict[int, PatternSlot],
) -> Traced:
    found: dict[str, Any] = {}

    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = restore(arguments.tree, arguments.static, leaves)
        with inside_sparse_jit():
            results = function(*args, **kwargs)
        arrays, tree = jax.tree.flatten(results, containers.is_sparse)
        choices = zip(
            options.per_result("output_format", results),
            options.per_result("nse", results),
            strict=True,
        )
        # A sparse object that the function made itself comes back as it is, buffer by buffer.
        found["choices"], kept = [], []
        for array, (format, nse) in zip(arrays, choices, strict=True):
            kept.append(densified(array) if format == "dense" else array)
            is_object = containers.is_sparse(kept[-1])
            found["choices"] += [("dense", None) if is_object else (format, nse)] * len(
                jax.tree.leaves(kept[-1])
            )
        buffers, found["tree"] = jax.tree.flatten(jax.tree.unflatten(tree, kept))
        return buffers

    flat.__name__ = getattr(function, "__name__", "function")
    program, closure = _without_tracers(jax.make_jaxpr(flat)(*dense_avals(arguments, slots)))
    numbers = {leaf: n for n, leaf in enumerate(slots)}
    inputs = [Input()] * len(closure) + [
        Input(numbers.get(n)) for n in range(len(arguments.leaves))
    ]
    candidates = replaceable(arguments, options)
    outputs = tuple(
        _in_place_of(candidates, output_for(format, nse, aval), aval)
        if jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool
        else DENSE
        for (format, nse), aval in zip(found["choices"], program.out_avals, strict=True)
    )
    static = {len(closure) + n: arguments.name(n) for n, x in slots.items() if x.storage.is_static}
    call = Call(
        program,
        tuple(inputs),
        tuple(slots.values()),
        gradient_steps.guarded(outputs, program.jaxpr, static),
        options.max_dense_bytes,
        options.largest_nse,
    )
    return Traced(call, closure, found["tree"], list(slots))


def _without_tracers(program: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """Turn closed-over tracers and refs into the first inputs, so that JAX can transform them."""
    moving = [n for n, x in enumerate(program.consts) if isinstance(x, (jax.core.Tracer, jax.Ref))]
    if not moving:
        return program, []

    def opened(closure: list[Any], *leaves: Any) -> list[Any]:
        given = dict(zip(moving, closure, strict=True))
        consts = [given.get(n, constant) for n, constant in enumerate(program.consts)]
        results: list[Any] = jax.core.eval_jaxpr(program.jaxpr, consts, *leaves)
        return results

    avals = [program.jaxpr.constvars[n].aval for n in moving]
    return jax.make_jaxpr(opened)(avals, *program.in_avals), [program.consts[n] for n in moving]
