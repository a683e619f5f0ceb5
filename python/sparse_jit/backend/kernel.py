"""The description of a kernel, and its export to StableHLO."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir

from sparse_jit_passes.support import attributes
from sparse_jit_passes.support.attributes import LoopOptions, Result
from sparse_jit_passes.support.formats import Format, Layout, Strides

from .. import settings
from . import interchange
from .arithmetic import Arithmetic, Epilogue

# This table gives the name that `explain` prints for the loop of each label.
LOOPS = {
    "i": "rows", "j": "their entries", "k": "the sum", "n": "dense columns",
    "a": "a block's rows", "b": "its columns", "t": "strips of rows", "p": "passes",
    "w": "windows of rows", "g": "groups", "s": "steps", "l": "lanes", "r": "the run",
    "q": "parts", "e": "their pairs", "c": "columns", "m": "the right operand's entries",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format | None = None
    values: str | None = None  # See `attributes.VALUES`.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A reduction of a scalar expression over labelled operands, the first of which is sparse.

    The labels that the result lacks are reduced.
    """

    labels: str  # the subscripts, as in `einsum`
    operands: tuple[Operand, ...]
    monoid: str  # the name of a reduction of `lax`
    # The body takes one element of each operand. By default it is their product.
    body: Arithmetic | None = None
    result: Result = Result.DENSE
    options: LoopOptions = LoopOptions()
    # If this is true, the first operand's gaps are left out, whatever the body gives there.
    stored_only: bool = False
    strides: Strides | None = None
    epilogue: Epilogue | None = None

    @property
    def operand_labels(self) -> list[str]:
        return self.labels.partition("->")[0].split(",")

    @property
    def result_labels(self) -> str:
        return self.labels.partition("->")[2]

    @property
    def is_product(self) -> bool:
        return self.body is None and self.monoid == "reduce_sum" and len(self.operands) > 1

    @property
    def loops(self) -> str:
        """Name the loops in order: the first operand's levels, then the sums, then the rest."""
        labels, first = self.operand_labels[0], self.operands[0]
        stored = (
            [labels[level.axis] for level in first.format.levels(len(labels))]
            if first.format
            else []
        )
        others = sorted("".join(self.operand_labels), key=lambda x: x in self.result_labels)
        return ", ".join(LOOPS[label] for label in dict.fromkeys([*stored, *others]))

    def scalar(self, *elements: jax.Array, by_xla: bool = False) -> jax.Array:
        """Apply the kernel's body to arrays of one shape."""
        if self.body is None:
            return functools.reduce(lax.mul, elements)
        return self.body.by_xla(*elements) if by_xla else self.body(*elements)

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        """Compute the kernel's result in dense JAX, which defines what the kernel means."""
        operand_labels, kept = self.operand_labels, self.result_labels
        if self.is_product and (product := _as_matmul(arrays, operand_labels, kept)) is not None:
            return product
        pairs = list(zip(arrays, operand_labels, strict=True))
        sizes = {n: size for x, labels in pairs for n, size in zip(labels, x.shape, strict=True)}
        every = "".join(dict.fromkeys(kept + "".join(operand_labels)))
        terms = self.scalar(*(spread(x, labels, every, sizes) for x, labels in pairs))
        summed = tuple(range(len(kept), len(every)))
        return getattr(lax, self.monoid)(terms, summed) if summed else terms

    @property
    def takes_epilogue(self) -> bool:
        """Tell whether this is a sparse-dense product that stores each element once, when final."""
        sparse, *others = self.operands
        if len(others) != 1 or others[0].format or sparse.dtype.kind != "f" or not sparse.format:
            return False
        if self.epilogue or self.body:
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
        name = "product" if self.is_product else self.monoid.removeprefix("reduce_")
        name = "merge" if self.body and not self.stored_only else name
        return f"{name}<{formats}->{self.result}>"


def spread(array: jax.Array, labels: str, every: str, sizes: Mapping[str, int]) -> jax.Array:
    """Transpose and broadcast `array`, whose axes have `labels`, to the labels in `every`."""
    axes = [every.index(label) for label in labels]
    transposed = lax.transpose(array, np.argsort(axes).tolist())
    return lax.broadcast_in_dim(transposed, [sizes[label] for label in every], sorted(axes))


def _as_matmul(arrays: Sequence[jax.Array], labels: Sequence[str], kept: str) -> jax.Array | None:
    """Return the product as one `dot_general`, which people read most easily, or else None."""
    for order in ((0, 1), (1, 0)) if len(arrays) == 2 else ():
        left, right = (labels[n] for n in order)
        summed = [label for label in left if label in right]
        if "".join(label for label in left + right if label not in summed) == kept:
            axes = list(map(left.index, summed)), list(map(right.index, summed))
            return lax.dot_general(arrays[order[0]], arrays[order[1]], (axes, ((), ())))
    return None


@functools.cache
def export(kernel: Kernel) -> str:
    """Return the kernel's StableHLO in the form that upstream reads.

    The text holds no source locations, so equal kernels are shared.
    """
    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in kernel.operands]
    with interchange.parsed(_lower(kernel, shapes)) as module:
        _describe(kernel, module)
        if kernel.epilogue:
            reaches = (ir.DenseI64ArrayAttr.get(list(x)) for x in kernel.epilogue.operands)
            arguments = [{}, *({attributes.REACH: reach} for reach in reaches)]
            _append(kernel.epilogue, arguments, module)
        return interchange.for_upstream(module)


def _lower(function: Callable[..., jax.Array], shapes: list[Any]) -> str:
    def main(*operands: jax.Array) -> jax.Array:
        return function(*operands)

    return settings.isolated(lambda: jax.jit(main, keep_unused=True).lower(*shapes).as_text())


def _append(function: Epilogue, arguments: list[dict[str, Any]], module: ir.Module) -> None:
    """Add an epilogue to `module` as a function. `arguments` has its arguments' attributes."""
    scalars = [jax.ShapeDtypeStruct((), function.dtype)] * len(arguments)
    lowered = ir.Module.parse(_lower(function, scalars))
    notes = lowered.body.operations[0].clone(ir.InsertionPoint(module.body)).attributes
    del notes["res_attrs"]
    notes["sym_name"] = ir.StringAttr.get("epilogue")
    notes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])
    notes[attributes.EPILOGUE] = ir.UnitAttr.get()


def _strings(notes: dict[str, object]) -> ir.Attribute:
    return ir.DictAttr.get(
        {k: ir.StringAttr.get(str(v)) for k, v in notes.items() if v is not None}
    )


def _describe(kernel: Kernel, module: ir.Module) -> None:
    """Attach the kernel's formats, kind of result and loop options to `module` as attributes."""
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
