"""Compile each kernel once, and show its IR at any stage."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping

from sparse_jit_passes import stages
from sparse_jit_passes.stages import Reply, Request, Stage
from sparse_jit_passes.support.diagnostics import PassError

from .. import runtime, settings
from ..errors import CompileError
from . import disk_cache, interchange, loader
from .kernel import Kernel, export
from .worker import worker

CHECKED_VARIABLE = "SPARSE_JIT_CHECKED"
_lock = threading.Lock()
_registered: set[int] = set()
_waits = contextvars.ContextVar("waits", default=True)


def prepare() -> None:
    """Start the worker early if it may be needed. Call this when kernels are expected soon."""
    if not _registered and disk_cache.folder() is None:
        worker.start()


def _passes(stage: Stage) -> tuple[str, ...]:
    return stages.passes_up_to(stage, checked=os.environ.get(CHECKED_VARIABLE, "0") != "0")


def compile_kernel(kernel: Kernel, where: str) -> int:
    """Compile the kernel if it is new, and return the key under which the runtime finds it.

    Inside `waiting_at_the_end`, only compute the key.
    """
    request = Request(export(kernel), _passes(Stage.LLVM), make_object=True)
    content = repr((request.text, request.passes)).encode()
    key = int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
    if not _waits.get():
        runtime.library()
        return key
    with _lock:
        if key not in _registered:
            loader.toolchain_versions()
            runtime.library()
            reply = disk_cache.read(request)
            if reply is None:
                reply = _run(request, where)
                disk_cache.write(request, reply)
            runtime.register_kernel(key, loader.load(reply.object_code), reply.launch)
            _registered.add(key)
    return key


def compile_ahead(kernels: Mapping[Kernel, str]) -> None:
    """Start to compile `kernels` in the background, while XLA compiles the earlier stages."""

    waiting = iter(list(kernels.items()))

    def compile_each() -> None:
        # Any error happens again where the kernel is needed, and is raised there.
        with contextlib.suppress(Exception):
            for kernel, where in waiting:
                compile_kernel(kernel, where)

    for _ in range(2):  # One thread exports a kernel while the worker compiles the other's.
        settings.start_thread(compile_each)


@contextlib.contextmanager
def waiting_at_the_end(kernels: Mapping[Kernel, str]) -> Iterator[None]:
    """Wait for `kernels` at the end of the block, and not as each is lowered.

    XLA needs only their keys to compile a program, so it can work at the same time as the worker.
    """
    token = _waits.set(False)
    try:
        yield
    finally:
        _waits.reset(token)
    for kernel, where in kernels.items():
        compile_kernel(kernel, where)


def text_at(kernel: Kernel, stage: Stage, where: str) -> str:
    return interchange.for_people(_run(Request(export(kernel), _passes(stage)), where).text)


def _run(request: Request, where: str) -> Reply:
    try:
        return worker.run(request)
    except PassError as error:
        reasons = "; ".join(diagnostic.message for diagnostic in error.diagnostics)
        raise CompileError(
            f"{where}: a kernel did not compile: {reasons}. {_next_step(request)}"
        ) from error


def _next_step(request: Request) -> str:
    """Save the failing kernel in a temporary file, and return advice for the user."""
    try:
        descriptor, reproducer = tempfile.mkstemp(".mlir", "sparse_jit_")
        with open(descriptor, "w") as file:
            file.write(interchange.for_people(request.text))
    except OSError as error:
        return (
            f"Compiling needs a temporary file, and none can be written ({error.strerror}). "
            "Free some space on that disk, or set TMPDIR to a folder on another."
        )
    return (
        "Calling again starts afresh. If it recurs, report the file that replays it: "
        f"sparse-jit-opt {reproducer} --emit=llvm"
    )
