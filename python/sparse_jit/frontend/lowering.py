"""The objects that `.lower()` and `.compile()` return."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import jax

from sparse_jit_passes.stages import Stage

from ..backend import compiler
from ..errors import ArgumentError, OptionError
from ..execution.executable import Executable
from ..execution.runner import JitOptions, Runner
from ..planning.plan import CallFacts
from ..planning.state import remarks
from .arguments import Arguments
from .graph_text import graph_text
from .shortcut import MISS, Shortcuts, is_top_level
from .tracing import Traced


class PlannerStage(enum.StrEnum):
    """The stages of a whole function, which come before the stages of its kernels."""

    ALGEBRA = "algebra"
    GRAPH = "graph"
    PLAN = "plan"


STAGE_NAMES = [str(stage) for stage in (*PlannerStage, *Stage)]


class Lowered:
    """A lowered `sparse_jit` function.

    Any attribute that is not defined here, such as `cost_analysis`, comes from JAX's `Lowered`.
    """

    def __init__(
        self,
        arguments: Arguments,
        traced: Traced | None,
        executable: Executable | None,
        whole: Callable[[], Any],
    ) -> None:
        self._arguments, self._traced, self._executable, self._whole = (
            arguments,
            traced,
            executable,
            whole,
        )
        self._runner = executable.prepare(arguments.operands) if executable else None

    def as_text(
        self, dialect: str | None = None, *, stage: str | None = None, **options: Any
    ) -> str:
        """Return the outer module with its custom calls, or the program at one `stage`.

        The planner's stages are `"algebra"` for the normal forms and their orders, `"graph"` for
        the values, and `"plan"`. The stages `"stablehlo"`, `"annotated"`, `"linalg"`,
        `"sparsified"` and `"llvm"` show the kernels, separated by `// -----`.
        """
        if stage is None:
            return str(self._whole().as_text(dialect, **options))
        if stage not in STAGE_NAMES:
            raise ArgumentError(f"unknown stage {stage!r}; use one of {', '.join(STAGE_NAMES)}")
        if self._traced is None:
            return ""
        call = self._traced.call
        avals = [*map(jax.typeof, self._traced.closure), *self._arguments.avals]
        runner = self._runner or Runner(call, avals, CallFacts(), JitOptions())
        if stage == PlannerStage.ALGEBRA:
            return "".join(map(str, runner.plan.orders))
        if stage == PlannerStage.GRAPH:
            return graph_text(call, runner.avals, runner.facts, runner.plan.approach)
        if stage == PlannerStage.PLAN:
            return runner.as_text()
        found = {each["kernel"]: each["where"] for each in runner.plan.kernels}
        texts = (compiler.text_at(kernel, Stage(stage), where) for kernel, where in found.items())
        return "// -----\n".join(texts)

    def compile(self, compiler_options: Any = None) -> Any:
        """Return a callable for arguments of the same shapes and `nse`."""
        if (
            self._traced is None
            or self._executable is None
            or self._runner is None
            or compiler_options
        ):
            return self._whole().compile(compiler_options)
        return Compiled(self._arguments, self._traced, self._executable, self._runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)


class Compiled:
    """A compiled `sparse_jit` function, which takes the arguments that are not static.

    Any attribute that is not defined here comes from JAX's `Compiled`.
    """

    def __init__(
        self, arguments: Arguments, traced: Traced, executable: Executable, runner: Runner
    ) -> None:
        self._traced, self._executable = traced, executable
        self._signature = _signature(arguments)
        self._known, self._shortcuts = {arguments.key}, Shortcuts()
        self._main = runner.compile(arguments.operands)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (result := self._shortcuts.take(args, kwargs)) is not MISS:
            return result
        arguments = Arguments(args, kwargs, None)
        if arguments.key not in self._known:
            if _signature(arguments) != self._signature:
                was, now = ", ".join(self._signature[-1]), ", ".join(_signature(arguments)[-1])
                raise OptionError(
                    f"this was compiled for other arguments: their buffers were {was}, and are "
                    f"{now}. Lower it again for these, or call the sparse_jit function itself."
                )
            self._known.add(arguments.key)
        if any(isinstance(operand, jax.core.Tracer) for operand in arguments.operands):
            raise OptionError(
                "a compiled function cannot be transformed. "
                "Transform the sparse_jit function itself."
            )
        if is_top_level():
            self._shortcuts.record(arguments, self._traced, self._executable)
        return self._traced.results(*self._executable(arguments.operands), arguments.leaves)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._main, name)


def _signature(arguments: Arguments) -> tuple[Any, ...]:
    return arguments.tree, arguments.kinds, [remarks.type_text(aval) for aval in arguments.avals]
