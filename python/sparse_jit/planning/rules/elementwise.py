"""Elementwise operations. None is marked as keeping zeros: `maps` works that out."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from ..values import Value, maps
from .table import Family, Step, rule

_ELEMENTWISE = """
    abs acos acosh acospi add and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq
    eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
    min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial population_count pow
    real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor zeta
""".split()  # noqa: SIM905


@rule(Family.ELEMENTWISE, *_ELEMENTWISE)
def _map(step: Step, *operands: Value) -> Value:
    if step.name == "convert_element_type" and operands[0].dtype == step.aval.dtype:
        return operands[0]
    params = tuple((k, None if "sharding" in k else v) for k, v in step.params.items())
    return maps.apply(maps.Op(step.equation.primitive, params), operands, step.aval.dtype)


@rule(Family.ELEMENTWISE, "bitcast_convert_type")
def _bitcast(step: Step, operand: Value) -> Value | Sequence[Value] | None:
    return _map(step, operand) if operand.shape == step.aval.shape else None


@rule(Family.ELEMENTWISE, "add_any")
def _add_tangents(step: Step, left: Value, right: Value) -> Value:
    return maps.apply(maps.Op(lax.add_p), [left, right], step.aval.dtype)


@rule(Family.ELEMENTWISE, "copy", "name", "stage", "stop_gradient", "pvary", takes_anything=True)
def _identity(step: Step, *operands: Value) -> list[Value]:
    return list(operands)


@rule(Family.ELEMENTWISE, "device_put", "optimization_barrier", "reshard", "sharding_constraint")
def _placement(step: Step, *operands: Value) -> list[Value] | None:
    """Pass sparse or oversized operands through, since these primitives say nothing of entries."""
    is_dense = all(operand.fits and not operand.comes_from_sparse for operand in operands)
    return None if is_dense else list(operands)
