# ruff: noqa: F821 (lit provides `config`)
import os
import pathlib
import sys
import tempfile

import lit.formats

config.name = "sparse-jit"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(pathlib.Path(__file__).parent)
config.test_exec_root = str(pathlib.Path(tempfile.gettempdir(), f"sparse-jit-lit-{os.getuid()}"))
tools = str(pathlib.Path(sys.executable).parent)
config.environment["PATH"] = os.pathsep.join([tools, config.environment["PATH"]])
config.substitutions.append(("FileCheck", "filecheck"))
config.substitutions.append(("%opt", "sparse-jit-opt --split-input-file --verify-diagnostics"))
