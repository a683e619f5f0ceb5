"""Running passes, ours and upstream's, and making machine code."""

from __future__ import annotations

import importlib
import pathlib
import re
import tempfile

from mlir import ir
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager

from .stages import LAUNCH_FIELDS, PASS_SUMMARIES, Reply, Request, module_of
from .support import attributes
from .support.diagnostics import Diagnostic, PassError

_PASSES = {name: importlib.import_module(module_of(name)).run for name in PASS_SUMMARIES}


def serve(request: Request) -> Reply:
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        try:
            return _run(request)
        except ir.MLIRError as error:
            raise PassError.from_mlir(error) from None


def _run(request: Request) -> Reply:
    module = ir.Module.parse(request.text)
    steps = []
    for name in request.passes:
        _run_pass(name, module.operation)
        if request.keep_each_step:
            steps.append((name, str(module)))
    if request.is_generic:
        text = module.operation.get_asm(print_generic_op_form=True, use_local_scope=True)
        return Reply(text, tuple(steps))
    if not request.make_object:
        return Reply(str(module), tuple(steps))
    launch = module.operation.attributes[attributes.LAUNCH]
    fields = tuple(launch[field].value for field in LAUNCH_FIELDS)
    return Reply("", tuple(steps), _object_code(module), fields)


def _run_pass(name: str, module: ir.Operation) -> None:
    if name in _PASSES:
        _PASSES[name](module)
        module.verify()
        return
    try:
        manager = PassManager.parse(f"builtin.module({name})")
    except ValueError as error:
        if anchor := re.search(r"restricted to '([\w.]+)' .* on 'builtin.module'", str(error)):
            # Nest the pass under the op that it is restricted to, as mlir-opt does.
            return _run_pass(f"{anchor[1]}({name})", module)
        reason = str(error).strip().partition("\n")[0].rpartition("error: ")[2]
        raise PassError(Diagnostic(f"bad pass pipeline: {reason}")) from None
    manager.run(module)


def _object_code(module: ir.Module) -> bytes:
    engine = ExecutionEngine(module, opt_level=3, enable_object_dump=True)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "kernel.o")
        engine.dump_to_object_file(str(path))
        return path.read_bytes()
