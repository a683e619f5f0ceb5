"""Run sparse-jit's passes, and upstream's, on StableHLO, upstream MLIR or a Python function."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import os
import pathlib
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from sparse_jit_passes import stages
from sparse_jit_passes.stages import PASS_SUMMARIES, Request, Stage
from sparse_jit_passes.support.diagnostics import Diagnostic, PassError

from ..backend import interchange
from ..backend.worker import worker
from ..errors import ArgumentError, SparseJitError
from ..frontend.lowering import STAGE_NAMES, PlannerStage
from . import expectations, mixed_input, python_input

_SEPARATOR = "// -----"
_STABLEHLO = re.compile(r"\b(?:stablehlo|chlo)\.\w")
_EXAMPLES = """examples:
  sparse-jit-opt kernel.mlir --stablehlo-to-linalg --fuse-generics --cse
  sparse-jit-opt kernel.mlir --pass-pipeline='builtin.module(stablehlo-to-linalg,cse)'
  sparse-jit-opt model.py:layer --arg 'csr:f32[512,256]' --arg 'f32[256]' --emit=sparsified
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: error: {message} (see --help)\n")


def _version() -> str:
    ours, mlir = map(importlib.metadata.version, ("sparse-jit", "xtc-mlir-python-bindings"))
    return f"sparse-jit-opt {ours} (MLIR {mlir}, jax {importlib.metadata.version('jax')})"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sparse-jit-opt", description=__doc__, epilog=_EXAMPLES, allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    add = parser.add_argument
    add("input", nargs="?", default="-", help="an MLIR file, FILE.py:FUNCTION, or - for stdin")
    add("-o", dest="output", default="-", metavar="FILE", help="write here instead of to stdout")
    add(
        "--arg",
        action="append",
        default=[],
        help="for a function: [FORMAT:]TYPE or [FORMAT:]FILE.mtx",
    )
    add(
        "--emit",
        choices=STAGE_NAMES,
        help="run up to this stage, before other passes; graph and plan need a Python function",
    )
    add(
        "--pass-pipeline",
        "-p",
        metavar="PASSES",
        help="a textual pipeline, of our passes and upstream's",
    )
    add(
        "--mlir-print-ir-after-all",
        action="store_true",
        help="print the IR to stderr after each pass",
    )
    add(
        "--split-input-file",
        action="store_true",
        help=f"treat each part between '{_SEPARATOR}' alone",
    )
    add("--verify-diagnostics", action="store_true", help="check the expected-error comments")
    add("--allow-unregistered-dialect", action="store_true", help="they always are")
    add("--mlir-disable-threading", action="store_true", help="it always is")
    add("--mlir-print-op-generic", action="store_true", help="print every op in generic form")
    add("--version", action="version", version=_version())
    add("--upstream", dest="passes", action="append", help=argparse.SUPPRESS)
    passes = parser.add_argument_group(
        "passes, which run in the order given",
        "Any other flag names an upstream pass, as in --cse or --canonicalize='top-down=false'.",
    )
    for name, summary in PASS_SUMMARIES.items():
        passes.add_argument(
            f"--{name}", dest="passes", action="append_const", const=name, help=summary
        )
    return parser


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the flags. As in `mlir-opt`, one dash will do, and a flag may name an upstream pass."""
    parser, spelled = _parser(), []
    known_flags = re.findall(r"(?<![\w-])--[\w-]+", parser.format_usage() + "--help")
    for argument in arguments:
        if flag := re.fullmatch(r"--?([a-z][\w-]+)(?:=(.*))?", argument, re.DOTALL):
            name, value = flag.groups()
            if f"--{name}" in known_flags:
                argument = f"--{name}" + ("" if value is None else f"={value}")
            else:
                argument = f"--upstream={name}" + (f"{{{value}}}" if value else "")
        spelled.append(argument)
    return parser.parse_args(spelled)


def split_pipeline(text: str) -> list[str]:
    """Split a pipeline at its top level, the only level at which our module passes can stand."""
    elements, depth, start = [], 0, 0
    for at, character in enumerate(text + ","):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            elements.append(text[start:at].strip())
            start = at + 1
    if depth:
        raise ArgumentError(f"--pass-pipeline has unbalanced brackets: {text}")
    whole = re.fullmatch(r"(?:builtin\.module|any)\((.*)\)", elements[0], re.DOTALL)
    return (
        split_pipeline(whole[1]) if whole and len(elements) == 1 else list(filter(None, elements))
    )


def _transform(source: str, passes: Sequence[str], options: argparse.Namespace) -> str:
    if _STABLEHLO.search(re.sub(r"//.*", "", source)):
        source = mixed_input.for_upstream(source)
    prints_steps, is_generic = options.mlir_print_ir_after_all, options.mlir_print_op_generic
    reply = worker.run(Request(source, tuple(passes), prints_steps, is_generic=is_generic))
    for name, text in reply.steps:
        print(
            f"// -----// IR Dump After {name} //----- //\n{interchange.for_people(text)}",
            file=sys.stderr,
        )
    return reply.text if is_generic else interchange.for_people(reply.text)


def _parts(source: str) -> list[str]:
    """Split `source` at the separators. Empty lines before each part keep its locations true."""
    parts, lines = [], 0
    for part in re.split(rf"(?m)^[ \t]*{_SEPARATOR}[ \t\r]*$", source):
        parts.append("\n" * lines + part)
        lines += part.count("\n")
    return parts


def _read(name: str) -> str:
    try:
        content = sys.stdin.buffer.read() if name == "-" else pathlib.Path(name).read_bytes()
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"{name}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name}: not MLIR text: byte {error.start} is not UTF-8") from error


def _sources(options: argparse.Namespace) -> list[str]:
    if function := python_input.FUNCTION.fullmatch(options.input):
        kernels = python_input.lower(function[1], function[2], options.arg).as_text(
            stage="stablehlo"
        )
        if not kernels:
            print(f"{options.input}: note: it needs no kernel for these arguments", file=sys.stderr)
        return _parts(kernels) if kernels else []
    if options.arg or options.input.endswith(".py"):
        raise ArgumentError(
            "name a Python function as FILE.py:FUNCTION, with an --arg for each argument"
        )
    source = _read(options.input)
    return _parts(source) if options.split_input_file else [source]


def _write(text: str, output: str) -> None:
    if output == "-":
        sys.stdout.write(text)
        sys.stdout.flush()
    else:
        pathlib.Path(output).write_text(text)


def _planner_text(options: argparse.Namespace) -> str:
    function = python_input.FUNCTION.fullmatch(options.input)
    if function is None or options.passes or options.pass_pipeline:
        raise ArgumentError(
            f"--emit={options.emit} comes before any MLIR, so it takes FILE.py:FUNCTION and no pass"
        )
    lowered = python_input.lower(function[1], function[2], options.arg)
    if text := str(lowered.as_text(stage=options.emit)):
        return text
    is_planned = bool(lowered.as_text(stage=PlannerStage.PLAN))
    return "// nothing to regroup\n" if is_planned else "// nothing is sparse, so this is jax.jit\n"


def _run(options: argparse.Namespace) -> int:
    if options.emit in list(PlannerStage):
        _write(_planner_text(options), options.output)
        return 0
    passes = [*stages.passes_up_to(Stage(options.emit or Stage.STABLEHLO)), *(options.passes or ())]
    passes += split_pipeline(options.pass_pipeline or "")
    name, outputs, failed = "<stdin>" if options.input == "-" else options.input, [], False
    worker.start()
    for source in _sources(options):
        reported: Sequence[Diagnostic] = ()
        try:
            outputs.append(_transform(source, passes, options))
        except PassError as error:
            reported = error.diagnostics
        if options.verify_diagnostics:
            reported = expectations.mismatches(source, name, reported)
        first_line = len(source) - len(source.lstrip("\n")) + 1
        for each in reported:
            place = {"file": name} if each.line else {"file": name, "line": first_line, "column": 1}
            print(dataclasses.replace(each, **place) if not each.file else each, file=sys.stderr)
        failed |= bool(reported)
    if options.output == "-" or not failed:
        _write(f"{_SEPARATOR}\n".join(outputs), options.output)
    return int(failed)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parsed(sys.argv[1:] if arguments is None else arguments)
    try:
        return _run(options)
    except PassError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:  # The reader of the output has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SparseJitError, OSError) as error:
        print(f"sparse-jit-opt: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
