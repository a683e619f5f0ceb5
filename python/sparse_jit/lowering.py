"""`.lower()` and `.compile()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from .arguments import Arguments
from .backend import compiler
from .errors import OptionError
from .execution.executable import Executable
from .execution.runner import Runner
from .planning import notes
from .planning.plan import Knowledge, make_plan
from .shortcut import MISS, Shortcuts, is_top_level
from .tracing import Traced


class Lowered:
    """What it does not define, such as `cost_analysis`, is that of JAX's own `Lowered`."""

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
        """The outer module, or with `stage` the kernels, separated by `// -----`."""
        if stage is None:
            return str(self._whole().as_text(dialect, **options))
        compiler.check_stage(stage)
        if self._traced is None:
            return ""
        avals = [*map(jax.typeof, self._traced.closure), *self._arguments.avals]
        plan = (
            self._runner.plan if self._runner else make_plan(self._traced.call, avals, Knowledge())
        )
        found = {each["kernel"]: each["where"] for each in plan.kernels}
        return "// -----\n".join(
            compiler.text_at(kernel, stage, where) for kernel, where in found.items()
        )

    def compile(self, compiler_options: Any = None) -> Any:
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
    """Takes the arguments that are not static. Its other attributes are JAX's `Compiled`'s."""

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
    return arguments.tree, arguments.kinds, [notes.type_text(aval) for aval in arguments.avals]
