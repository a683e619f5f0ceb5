"""A kernel: a dense JAX function, with the formats of its operands. Its export to StableHLO."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from sparse_jit_passes.support import attributes
from sparse_jit_passes.support.attributes import LoopOptions, Result
from sparse_jit_passes.support.formats import Format, Layout, Strides

from .. import settings
from . import interchange
from .arithmetic import Arithmetic, Epilogue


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
    result: Result = Result.DENSE
    options: LoopOptions = LoopOptions()
    stored_only: bool = False
    strides: Strides | None = None
    term: Arithmetic | None = None  # stands in for the product of all its operands
    epilogue: Epilogue | None = None
    loops: str = ""  # their order in words, for `explain`

    @property
    def takes_epilogue(self) -> bool:
        """Whether it is a product with a dense operand that stores each element once, as final."""
        sparse, *others = self.operands
        if len(others) != 1 or others[0].format or sparse.dtype.kind != "f" or not sparse.format:
            return False
        if self.epilogue:
            return False
        is_in_registers = self.options.width > 1 or len(others[0].shape) == 1
        is_by_rows = self.result == Result.DENSE and sparse.format.layout in (
            Layout.CSR,
            Layout.BSR,
            Layout.STRIPS,
        )
        is_bitmap = sparse.format.layout == Layout.BITMAP
        return (is_by_rows and is_in_registers) or is_bitmap or self.result == Result.GROUPED

    def __repr__(self) -> str:
        formats = ",".join(str(operand.format or "dense") for operand in self.operands)
        return f"{self.function.__name__.lstrip('_')}<{formats}->{self.result}>"


@functools.cache
def export(kernel: Kernel) -> str:
    """The StableHLO, as upstream reads it. It holds no location, so equal kernels are shared."""
    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in kernel.operands]
    with interchange.parsed(_lower(kernel.function, shapes, kernel.parameters)) as module:
        _describe(kernel, module)
        if kernel.term:
            _append(kernel.term, attributes.TERM, [{}] * len(shapes), module)
        if kernel.epilogue:
            reaches = (ir.DenseI64ArrayAttr.get(list(x)) for x in kernel.epilogue.operands)
            arguments = [{}, *({attributes.REACH: reach} for reach in reaches)]
            _append(kernel.epilogue, attributes.EPILOGUE, arguments, module)
        return interchange.for_upstream(module)


def _lower(function: Callable[..., jax.Array], shapes: list[Any], parameters: Any = ()) -> str:
    def main(*operands: jax.Array) -> jax.Array:
        return function(*operands, *parameters)

    return settings.isolated(lambda: jax.jit(main, keep_unused=True).lower(*shapes).as_text())


def _append(
    function: Arithmetic, role: str, arguments: list[dict[str, Any]], module: ir.Module
) -> None:
    scalars = [jax.ShapeDtypeStruct((), function.dtype)] * len(arguments)
    own = ir.Module.parse(_lower(function, scalars))
    notes = own.body.operations[0].clone(ir.InsertionPoint(module.body)).attributes
    del notes["res_attrs"]
    notes["sym_name"] = ir.StringAttr.get(role.rpartition(".")[2])
    notes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])
    notes[role] = ir.UnitAttr.get()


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
    is_new = kernel.result not in (Result.DENSE, Result.GROUPED, Result.SAMPLED)
    notes["res_attrs"] = ir.ArrayAttr.get(
        [_strings({attributes.FORMAT: "csr" if is_new else None})]
    )
    notes[attributes.RESULT] = ir.StringAttr.get(kernel.result)
    if kernel.strides:
        notes[attributes.STRIDES] = ir.DenseI64ArrayAttr.get(list(kernel.strides))
    for name, option in {**kernel.options._asdict(), "stored_only": kernel.stored_only}.items():
        if option:
            number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), option)
            notes[f"sparse_jit.{name}"] = ir.UnitAttr.get() if option is True else number
