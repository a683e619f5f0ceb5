"""`sparse_jit` itself."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax

from .. import runtime, settings
from ..arrays import containers
from ..backend import compiler
from ..backend.targets import Target
from ..errors import ArgumentError, OptionError, SparseJitError
from ..execution.executable import Executable
from ..execution.runner import JitOptions
from ..planning.costs import thresholds
from ..planning.passes.footprint import nbytes
from ..planning.plan import CallFacts, first_plan
from ..planning.rules.control import may_make_structure, mentions_sparse
from ..planning.state import sharding
from ..planning.state.jaxprs import equations, named_axes
from ..runtime.solves import release_all_factors
from . import tracing, under_transforms
from .arguments import Arguments, restore
from .explain import Report, report
from .lowering import Lowered
from .options import Options, Selection
from .shortcut import MISS, Shortcuts, is_top_level
from .tracing import Traced

P = ParamSpec("P")
R = TypeVar("R")

_PLACEMENT_OPTIONS = ("in_shardings", "out_shardings", "device", "backend")


@dataclasses.dataclass(frozen=True)
class _Specialization:
    """For one structure and dense shapes of the arguments, whatever their numbers of entries."""

    traced: Traced | None  # None if there is nothing sparse about it
    options: JitOptions | None = None  # None if it must go through the primitive
    executables: dict[Target, Executable] = dataclasses.field(default_factory=dict)

    def executable(self, operands: list[Any]) -> Executable:
        assert self.traced is not None and self.options is not None
        call = self.traced.call.for_arrays(operands)
        if call.target not in self.executables:
            self.executables.setdefault(call.target, Executable(call, self.options, resizes=True))
        return self.executables[call.target]


class _Cache:
    """What one function has traced and recorded under one set of JAX's settings."""

    def __init__(self) -> None:
        self.by_signature: dict[Any, _Specialization] = {}
        self.by_dense_shapes: dict[Any, _Specialization] = {}
        self.shortcuts = Shortcuts()


class SparseJit(Generic[P, R]):
    """What `sparse_jit` returns."""

    def __init__(self, function: Callable[P, R], options: Options, inlines: bool = True) -> None:
        if not callable(function):
            raise OptionError(
                f"sparse_jit takes a function, not {function!r}. Its options are keywords."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._inlines = function, options, inlines
        self._static = Selection.of(function, options.jit, "static") or None
        self._donated = Selection.of(function, options.jit, "donate")
        self._dense: Any = jax.jit(function, **options.jit)
        self._cache = settings.per_trace_context(_Cache)

        @functools.wraps(function, updated=())
        def staged(*args: Any, **kwargs: Any) -> Any:
            return self._call(Arguments(args, kwargs, self._static), args, kwargs, is_direct=False)

        self._staged: Any = jax.jit(staged, **options.jit)
        self._is_placed = any(options.jit.get(name) is not None for name in _PLACEMENT_OPTIONS)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._cache().shortcuts.take(args, kwargs)
        return self._the_long_way(args, kwargs) if result is MISS else result

    def _the_long_way(self, args: Any, kwargs: Any) -> Any:
        is_direct = is_top_level()
        if not is_direct and tracing.nesting.depth and self._inlines:
            return self._inlined(args, kwargs)
        if self._is_placed:
            return self._staged(*args, **kwargs)
        return self._call(Arguments(args, kwargs, self._static), args, kwargs, is_direct)

    def _call(self, arguments: Arguments, args: Any, kwargs: Any, is_direct: bool) -> Any:
        found = self._cache().by_signature.get(arguments.key) if is_direct else None
        if found is None:
            if not is_direct or any(map(sharding.is_sharded, arguments.avals)):
                arguments, is_direct = self._normalized(arguments), False
            found = self._specialize(arguments, is_direct)
        if found.traced is None:
            return self._dense(*args, **kwargs)
        if is_direct and found.options is not None:
            executable = found.executable(arguments.operands)
            if self._static is None:
                self._cache().shortcuts.record(arguments, found.traced, executable)
            return found.traced.results(*executable(arguments.operands), arguments.leaves)
        return under_transforms.apply(found.traced, arguments.operands, arguments.leaves)

    def _inlined(self, args: Any, kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs, self._static)
        leaves = [
            x if hasattr(x, "aval") or containers.is_sparse(x) else jax.numpy.asarray(x)
            for x in arguments.leaves
        ]
        args, kwargs = restore(
            arguments.tree, arguments.static, list(map(tracing.densified, leaves))
        )
        return self._function(*args, **kwargs)

    def _normalized(self, arguments: Arguments) -> Arguments:
        leaves = list(map(under_transforms.normalized, arguments.leaves))
        return Arguments(*restore(arguments.tree, arguments.static, leaves), self._static)

    def _specialize(self, arguments: Arguments, is_direct: bool) -> _Specialization:
        if not all(isinstance(n, int) for x in arguments.avals for n in getattr(x, "shape", ())):
            if any(arguments.kinds) or self._options.asks_for_sparse:
                raise ArgumentError(tracing.SYMBOLIC)
            return _Specialization(None)
        slots = tracing.patterns_of(arguments)
        storages = tuple((n, slot.storage) for n, slot in slots.items())
        types = tracing.dense_avals(arguments, slots), tracing.replaceable(arguments, self._options)
        key = arguments.tree, arguments.static, storages, types
        found = self._cache().by_dense_shapes.get(key)
        if found is None:
            found = self._trace(arguments, slots)
            traced = found.traced
            # Tracers and axis sizes belong to the transform that is running now.
            if traced is not None and (traced.closure or named_axes(traced.call.program)):
                return found
            found = _remember(self._cache().by_dense_shapes, key, found)
        return _remember(self._cache().by_signature, arguments.key, found) if is_direct else found

    def _trace(self, arguments: Arguments, slots: dict[int, Any]) -> _Specialization:
        is_all_dense = not slots and not self._options.asks_for_sparse
        if is_all_dense:
            args, kwargs = restore(arguments.tree, arguments.static, arguments.leaves)
            with tracing.inside_sparse_jit():
                dense = self._dense.trace(*args, **kwargs)
            results = jax.tree.leaves(dense.out_info, containers.is_sparse)
            converts = self._options.output_format and any(map(containers.is_sparse, results))
            is_all_dense = not (mentions_sparse(dense.jaxpr.jaxpr) or converts)
            if is_all_dense and not _may_gain(dense.jaxpr.jaxpr, self._options):
                return _Specialization(None)
        traced = tracing.trace(self._function, self._options, arguments, slots)
        if is_all_dense and not _gains_by_structure(traced, arguments):
            return _Specialization(None)
        if not Target.for_arrays(arguments.operands).is_portable:
            compiler.prepare()
        has_refs = any(isinstance(leaf, jax.Ref) for leaf in arguments.leaves)
        if traced.closure or has_refs:
            return _Specialization(traced)
        return _Specialization(traced, self._jit_options(arguments))

    def _jit_options(self, arguments: Arguments) -> JitOptions:
        args, kwargs = arguments.tree.unflatten(range(len(arguments.leaves)))
        positions = self._donated.among(len(args) + len(arguments.static))
        donated = [x for n, x in zip(arguments.positions(), args, strict=True) if n in positions]
        donated += [kwargs[name] for name in self._donated.names if name in kwargs]
        name = getattr(self._function, "__name__", "sparse_call")
        return JitOptions(
            name, frozenset(jax.tree.leaves(donated)), self._options.jit.get("compiler_options")
        )

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit(f).lower`, abstract arguments included. Shapes are static from here on."""
        arguments = Arguments(args, kwargs, self._static)
        found = self._specialize(arguments, is_direct=False)
        whole = functools.cache(
            lambda: (self._staged if found.traced else self._dense).lower(*args, **kwargs)
        )
        if found.traced is None or found.options is None or self._is_placed:
            return Lowered(arguments, found.traced, None, whole)
        call = found.traced.call.for_arrays(arguments.operands)
        executable = Executable(call, found.options, resizes=False)
        return Lowered(arguments, found.traced, executable, whole)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """Each kernel, each conversion, and everything that is made dense."""
        arguments = Arguments(args, kwargs, self._static)
        traced = self._specialize(arguments, is_direct=False).traced
        return report(getattr(self._function, "__name__", "function"), arguments, traced)

    def clear_cache(self) -> None:
        """Forget traces, plans and kept conversions, and the factors of all direct solves."""
        release_all_factors()
        runtime.forget_conversions()
        self._cache = settings.per_trace_context(_Cache)
        self._dense.clear_cache()
        self._staged.clear_cache()

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._staged.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._staged.eval_shape(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with nothing compiled."""
        return SparseJit, (self._function, self._options, self._inlines)

    def __repr__(self) -> str:
        return f"sparse_jit({self._function!r})"


def _may_gain(jaxpr: Any, options: Options) -> bool:
    """By structure that it makes, or by regrouping a product that is too large to build."""
    limit = max(options.max_dense_bytes, thresholds.LEAST_ROOM)
    sizes = (nbytes(x.aval) for each in equations(jaxpr) for x in each.outvars)
    return may_make_structure(jaxpr) or max(sizes, default=0) > limit


def _gains_by_structure(traced: Traced, arguments: Arguments) -> bool:
    """Of a function without sparse arrays. One that is beyond the machine gets our refusal."""
    operands = [*traced.closure, *arguments.operands]
    if any(isinstance(x, jax.Ref) for x in operands):
        return False
    try:
        call = traced.call.for_arrays(operands)
        plan = first_plan(call, list(map(jax.typeof, operands)), CallFacts(capacities=()))
    except SparseJitError:
        return True
    return plan.lists_entries or bool(plan.refusal) or any(x.is_taken for x in plan.orders)


def _remember(
    table: dict[Any, _Specialization], key: Any, found: _Specialization
) -> _Specialization:
    if len(table) >= thresholds.MOST_SIGNATURES:
        table.clear()
    return table.setdefault(key, found)


@overload
def sparse_jit(
    fun: Callable[P, R],
    *,
    output_format: Any = None,
    nse: Any = None,
    max_dense_bytes: int = thresholds.HUGE_BYTES,
    **jit_options: Any,
) -> SparseJit[P, R]: ...


@overload
def sparse_jit(
    *,
    output_format: Any = None,
    nse: Any = None,
    max_dense_bytes: int = thresholds.HUGE_BYTES,
    **jit_options: Any,
) -> Callable[[Callable[P, R]], SparseJit[P, R]]: ...


def sparse_jit(
    fun: Any = None,
    *,
    output_format: Any = None,
    nse: Any = None,
    max_dense_bytes: int = thresholds.HUGE_BYTES,
    **jit_options: Any,
) -> Any:
    """Compile `fun` as `jax.jit` does, at the cost of its sparse arguments' stored entries.

    `sparse_jit(f)(A, x)` equals `f(A.todense(), x)`. Inside `f`, every argument looks dense.

    Args:
      fun: Ordinary `jax.numpy` code. Without it, the result is a decorator.
      output_format: `"dense"`, `"sparse"`, or a pytree prefix of these. With None, a result is
        sparse if it comes from sparse arrays by rearranging and by operations that keep zeros.
      nse: The capacity of each sparse result with a new pattern, or a pytree prefix of them.
      max_dense_bytes: The largest dense array that may be built in place of a sparse one.
      **jit_options: Those of `jax.jit`, such as `static_argnums`.
    """
    options = Options(output_format, nse, max_dense_bytes, jit_options)
    return functools.partial(SparseJit, options=options) if fun is None else SparseJit(fun, options)
