"""Lower a Python function, for `sparse-jit-opt model.py:layer --arg ...`."""

from __future__ import annotations

import math
import pathlib
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

from sparse_jit_passes.support.diagnostics import Diagnostic, PassError
from sparse_jit_passes.support.formats import Format

from ..errors import ArgumentError
from ..frontend.api import SparseJit, sparse_jit
from ..frontend.convert import asarray
from . import matrix_market

FUNCTION = re.compile(r"(.+\.py):([\w.]+)")
_TYPE = re.compile(r"(?:([^:]+):)?([a-z]+\d*)\[([\d, ]*)\]")
_FILE = re.compile(r"(?:([a-z]+(?:\(\d+,\d+\))?):)?(.+)")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}
_DENSITY = 0.05  # the density assumed for a sparse argument that is given only by its type


def _dtype(name: str) -> np.dtype[Any]:
    kind, bits = name.rstrip("0123456789"), name.lstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        dtype = jnp.dtype("bool" if name in ("i1", "pred") else _KINDS.get(kind, kind) + bits)
    except TypeError:
        raise ValueError(f"unknown dtype '{name}'; use f32, f64, bf16, i32, c64, ...") from None
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        jax.config.update("jax_enable_x64", True)
    return np.dtype(dtype)


def _in_format(spelling: str, array: Any, nse: int | None = None) -> Any:
    if spelling in ("bcoo", "bcsr"):
        flat = asarray(array, "coo", nse=nse).to_bcoo()
        return flat if spelling == "bcoo" else BCSR.from_bcoo(flat)
    format = Format.parse(spelling)
    return asarray(array, format.layout, block=format.block, nse=nse)


def argument(spec: str) -> Any:
    """Return the value of one `--arg`: an abstract array for a type, or the matrix in a file."""
    try:
        if typed := _TYPE.fullmatch(spec):
            shape = tuple(int(size) for size in typed[3].split(",") if size.strip())
            dense = jax.ShapeDtypeStruct(shape, _dtype(typed[2]))
            if typed[1] is None:
                return dense
            nse = min(math.ceil(_DENSITY * math.prod(shape)), 1 << 24)
            buffers: Any = np.zeros(0, dense.dtype), np.zeros((0, len(shape)), np.int32)
            return jax.eval_shape(lambda: _in_format(typed[1], BCOO(buffers, shape=shape), nse))
        named = _FILE.fullmatch(spec)
        if named is None or not pathlib.Path(named[2]).exists():
            raise ValueError("it is neither a type, such as 'csr:f32[512,256]', nor a file")
        return _in_format(named[1] or "csr", matrix_market.read(named[2]))
    except ValueError as error:
        raise ArgumentError(f"--arg '{spec}': {error}") from error


def lower(path: str, name: str, specs: Sequence[str]) -> Any:
    if not pathlib.Path(path).is_file():
        raise ArgumentError(f"{path}: no such file")
    arguments = [argument(spec) for spec in specs]
    sys.path.insert(0, str(pathlib.Path(path).resolve().parent))
    try:
        first, *rest = name.split(".")
        names = runpy.run_path(path, run_name="sparse_jit_opt_input")
        if first not in names:
            raise ArgumentError(f"it defines no '{first}'")
        function = names[first]
        for attribute in rest:
            function = getattr(function, attribute)
        return (function if isinstance(function, SparseJit) else sparse_jit(function)).lower(
            *arguments
        )
    except Exception as error:  # The user's code may raise anything.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        line = getattr(error, "lineno", None) or (frames[-1].lineno if frames else 1)
        reason = str(error).partition("\n--------")[0].strip()
        raise PassError(
            Diagnostic(f"{type(error).__name__}: {reason}", path, line or 1, 1)
        ) from error
