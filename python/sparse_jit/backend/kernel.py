"""A kernel: a dense JAX function, with the formats of its operands. Its export to StableHLO."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from sparse_jit_passes import attributes
from sparse_jit_passes.formats import Format

from .. import settings
from . import crossing


@dataclasses.dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format | None = None
    values: str | None = None  # see attributes.VALUES


@dataclasses.dataclass(frozen=True)
class Kernel:
    function: Callable[..., jax.Array]  # (*operands, *parameters)
    parameters: tuple[Hashable, ...]
    operands: tuple[Operand, ...]
    result: str = "dense"  # see attributes.RESULT_KINDS
    stored_only: bool = False
    width: int = 0
    pack: bool = False
    bypass: bool = False
    prefetch: int = 0
    stream: int = 0
    sums: int = 0
    panels: int = 1
    loops: str = ""  # their order in words, for `explain`

    def __repr__(self) -> str:
        formats = ",".join(str(operand.format or "dense") for operand in self.operands)
        return f"{self.function.__name__.lstrip('_')}<{formats}->{self.result}>"


@functools.cache
def export(kernel: Kernel) -> str:
    """The StableHLO, as upstream reads it. It holds no location, so equal kernels are shared."""
    text = settings.without_the_callers(lambda: _lower(kernel))
    with crossing.parsed(text) as module:
        _describe(kernel, module)
        return crossing.for_upstream(module)


def _lower(kernel: Kernel) -> str:
    def main(*operands: jax.Array) -> jax.Array:
        return kernel.function(*operands, *kernel.parameters)

    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in kernel.operands]
    return jax.jit(main, keep_unused=True).lower(*shapes).as_text()


def _strings(notes: dict[str, object]) -> ir.Attribute:
    return ir.DictAttr.get(
        {k: ir.StringAttr.get(str(v)) for k, v in notes.items() if v is not None}
    )


def _describe(kernel: Kernel, module: ir.Module) -> None:
    for name in ("mhlo.num_partitions", "mhlo.num_replicas", "sym_name"):
        if name in module.operation.attributes:
            del module.operation.attributes[name]
    notes = module.body.operations[0].attributes
    notes["arg_attrs"] = ir.ArrayAttr.get(
        [
            _strings({attributes.FORMAT: x.format, attributes.VALUES: x.values})
            for x in kernel.operands
        ]
    )
    # A sampled result may be blocks, which no format here describes.
    is_new = kernel.result not in ("dense", "grouped", "sampled")
    notes["res_attrs"] = ir.ArrayAttr.get(
        [_strings({attributes.FORMAT: "csr" if is_new else None})]
    )
    notes[attributes.RESULT] = ir.StringAttr.get(kernel.result)
    for name, number in (
        (attributes.WIDTH, kernel.width),
        (attributes.PREFETCH, kernel.prefetch),
        (attributes.STREAM, kernel.stream),
        (attributes.SUMS, kernel.sums),
        (attributes.PANELS, kernel.panels * (kernel.panels > 1)),
    ):
        if number:
            notes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
    for name, wanted in (
        (attributes.STORED_ONLY, kernel.stored_only),
        (attributes.PACK, kernel.pack),
        (attributes.BYPASS, kernel.bypass),
    ):
        if wanted:
            notes[name] = ir.UnitAttr.get()
