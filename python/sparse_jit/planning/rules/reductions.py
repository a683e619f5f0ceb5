"""Reductions over any axes."""

from __future__ import annotations

import numpy as np

from ...errors import ArgumentError
from .. import contraction, reductions
from ..values import Value
from .table import Step, rule


@rule("Reductions", *reductions.MONOIDS)
def _reduce(step: Step, operand: Value) -> Value | None:
    monoid, axes = reductions.MONOIDS[step.name], tuple(step.params["axes"])
    if not axes:
        return operand
    if monoid is reductions.SUM and (operand.is_sparse or not operand.fits):
        return contraction.total(operand, axes)
    has_no_order = operand.dtype.kind == "c" and step.name in ("reduce_max", "reduce_min")
    if not has_no_order and reductions.can_reduce(operand, axes):
        return reductions.reduce(monoid, operand, axes)
    is_lazy_matrix = not operand.is_built and operand.is_large and len(step.aval.shape) > 1
    return reductions.lazily(monoid, operand, axes) if is_lazy_matrix else None


@rule("Reductions", "argmax", "argmin")
def _arg_extreme(step: Step, operand: Value) -> Value | None:
    axes = step.params["axes"]
    if operand.shape[axes[0]] - 1 > np.iinfo(step.aval.dtype).max:
        raise ArgumentError(
            f"{step.site.call} looks at {operand.shape[axes[0]]:,} positions, which "
            f"{step.aval.dtype} cannot number. Set jax_enable_x64, or take it along one axis."
        )
    if operand.dtype.kind == "c" or not reductions.can_reduce(operand, axes):
        return None
    return reductions.arg_extreme(operand, axes[0], step.name == "argmax", step.aval.dtype)
