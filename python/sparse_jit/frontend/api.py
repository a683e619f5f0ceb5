"""The decorator `sparse_jit`, and the callable that it returns."""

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
    """A trace for one structure and dense shapes of the arguments, with any number of entries."""

    traced: Traced | None  # None if there is nothing sparse about the call
    options: JitOptions | None = None  # None if the call must go through the primitive
    executables: dict[Target, Executable] = dataclasses.field(default_factory=dict)

    def executable(self, operands: list[Any]) -> Executable:
        assert self.traced is not None and self.options is not None
        call = self.traced.call.for_arrays(operands)
        if call.target not in self.executables:
            self.executables.setdefault(call.target, Executable(call, self.options, resizes=True))
        return self.executables[call.target]


class _Cache:
    """The traces and shortcuts of one function, under one set of JAX's settings."""

    def __init__(self) -> None:
        self.by_signature: dict[Any, _Specialization] = {}
        self.by_dense_shapes: dict[Any, _Specialization] = {}
        self.shortcuts = Shortcuts()


class SparseJit(Generic[P, R]):
    """A function that `sparse_jit` has wrapped. Call it as you would call the original.

    It has the methods `lower`, `trace`, `eval_shape` and `clear_cache` of a jitted function, and
    `explain`.
    """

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
        """Make a call for which there is no shortcut."""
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
        """Call the function directly, as part of the `sparse_jit` function that is being traced."""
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
        """Lower the function for these arguments, which may be abstract, as `jax.jit` does.

        Sizes are static from here on. On the result, `compile()` gives a callable for arguments of
        the same shapes and `nse`. `as_text()` shows the outer module, and `as_text(stage=...)`
        shows one stage of the compiler.
        """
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
        """Return a report of what a direct call on these arguments would run.

        The report is text. It lists the rewrites, the kernels, the conversions, and every array
        that is made dense. An array that is too large is marked there, and raises no error.
        """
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
        """Trace the function for these arguments, as `jax.jit(f).trace` does."""
        return self._staged.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Return the shapes and dtypes of the results, as `jax.jit(f).eval_shape` does."""
        return self._staged.eval_shape(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the function and its options, so a copy starts with nothing compiled."""
        return SparseJit, (self._function, self._options, self._inlines)

    def __repr__(self) -> str:
        return f"sparse_jit({self._function!r})"


def _may_gain(jaxpr: Any, options: Options) -> bool:
    """Tell whether an all-dense function may be worth planning.

    It may be if it makes structure, or has an array too large to build, which regrouping may avoid.
    """
    limit = max(options.max_dense_bytes, thresholds.LEAST_ROOM)
    sizes = (nbytes(x.aval) for each in equations(jaxpr) for x in each.outvars)
    return may_make_structure(jaxpr) or max(sizes, default=0) > limit


def _gains_by_structure(traced: Traced, arguments: Arguments) -> bool:
    """Plan an all-dense function, and tell whether to use the plan in place of `jax.jit`.

    The answer is also true for a function that is too large for the machine, so that the user gets
    our error.
    """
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

    `sparse_jit(f)(A, x)` has the values, shapes and dtypes of `f(A.todense(), x)`. Inside `f`,
    every argument looks dense. A sparse argument is a `SparseArray`, a BCOO or a BCSR, anywhere in
    a pytree. A direct call also takes the sparse arrays of SciPy, torch and pydata/sparse.

    There are two exceptions to that equality. A zero that is not stored may be left out of a
    product, so `0 * inf` may give 0. Sums and products may be regrouped, which changes rounding.

    Use `sparse_jit` wherever you would use `jax.jit`: as a decorator with or without options, on
    methods and partials, and inside or around JAX's transforms. A call with no sparse argument, and
    no structure that the function makes itself, is handed to `jax.jit`. Inside another `sparse_jit`
    the function is inlined, and the outer options apply.

    Args:
      fun: A function in ordinary `jax.numpy`. Without it, `sparse_jit` returns a decorator.
      output_format: None, `"dense"`, `"sparse"`, or a pytree prefix of the results with these as
        leaves. With None, a result is sparse if it comes from sparse arrays by rearranging and by
        elementwise operations that keep zeros. Reductions and matrix products are then dense.
      nse: The capacity of each sparse result with a new pattern, or a pytree prefix of the results
        with capacities as leaves. A result that exceeds its capacity raises an error. By default,
        a result of a direct call has exactly the entries that it needs. Under a transform, it is
        padded to the most entries that it could have.
      max_dense_bytes: The size of the largest dense array that may be built in place of a sparse
        one, or at its full size. It is also the room for lists of entries. The default is 1 GiB.
      **jit_options: The options of `jax.jit`, such as `static_argnums` and `donate_argnums`. A
        sharding applies to each buffer of a sparse array.

    Returns:
      The wrapped function. It has the methods `lower`, `trace`, `eval_shape` and `clear_cache`, as
      in JAX. Its method `explain` reports the rewrites, kernels, conversions and dense arrays.

    Raises:
      SparseJitError: An option is invalid. A call raises this too, if an argument is invalid or
        a dense array would be too large. An error that is found only while the program runs, such
        as too small an `nse`, arrives as `jax.errors.JaxRuntimeError`.

    Example:
      >>> A = asarray(np.array([[3.0, 0, -4], [0, 0, 0]]))
      >>> sparse_jit(lambda A: jnp.sqrt((A**2).sum(1)))(A).tolist()
      [5.0, 0.0]
    """
    options = Options(output_format, nse, max_dense_bytes, jit_options)
    return functools.partial(SparseJit, options=options) if fun is None else SparseJit(fun, options)
