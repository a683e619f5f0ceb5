"""Reductions over any axes."""

from __future__ import annotations

import numpy as np

from ...errors import ArgumentError
from ..products import contraction
from ..reductions import monoids
from ..values import Value
from .table import Family, Step, rule


@rule(Family.REDUCTIONS, *monoids.MONOIDS)
def _reduce(step: Step, operand: Value) -> Value | None:
    monoid, axes = monoids.MONOIDS[step.name], tuple(step.params["axes"])
    if not axes:
        return operand
    if monoid is monoids.SUM and (operand.is_sparse or not operand.fits):
        return contraction.total(operand, axes)
    has_no_order = operand.dtype.kind == "c" and step.name in ("reduce_max", "reduce_min")
    if not has_no_order and monoids.can_reduce(operand, axes):
        return monoids.reduce(monoid, operand, axes)
    is_lazy_matrix = not operand.is_built and operand.is_large and len(step.aval.shape) > 1
    return monoids.lazily(monoid, operand, axes) if is_lazy_matrix else None


@rule(Family.REDUCTIONS, "argmax", "argmin")
def _arg_extreme(step: Step, operand: Value) -> Value | None:
    axes = step.params["axes"]
    if operand.shape[axes[0]] - 1 > np.iinfo(step.aval.dtype).max:
        raise ArgumentError(
            f"{step.site.call} looks at {operand.shape[axes[0]]:,} positions, which "
            f"{step.aval.dtype} cannot number. Set jax_enable_x64, or take it along one axis."
        )
    if operand.dtype.kind == "c" or not monoids.can_reduce(operand, axes):
        return None
    return monoids.arg_extreme(operand, axes[0], step.name == "argmax", step.aval.dtype)
