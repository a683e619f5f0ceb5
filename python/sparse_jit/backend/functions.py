"""`exp`, `log` and related functions in float32, as arithmetic on whole SIMD vectors.

LLVM would call the C library for each lane, and the bindings lack upstream's approximations. These
versions are right to a few units in the last place. As in XLA, subnormal numbers count as zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

_F32, _I32 = np.float32, np.int32
_MANTISSA_BITS = _I32(23)
_LN2_HEAD = 355 / 512  # The product of this number and any exponent is exact.
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Adding this rounds a float to a whole number, and adds the exponent's bias less one.
_ROUNDER = 3 * 2**22 + 126
_ROOT_OF_HALF = np.array(math.sqrt(0.5), _F32).view(_I32)[()]


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """Evaluate a polynomial whose `coefficients` begin with the constant term."""
    total = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), _F32(coefficient))
    return total


def _times(x: jax.Array, factor: float) -> jax.Array:
    return lax.mul(x, _F32(factor))


def _plus(x: jax.Array, term: float) -> jax.Array:
    return lax.add(x, _F32(term))


def _where(test: jax.Array, constant: float, otherwise: jax.Array) -> jax.Array:
    return lax.select(test, lax.full_like(otherwise, constant), otherwise)


def _clamped(x: jax.Array, least: float, most: float) -> jax.Array:
    """Clamp `x`, and keep a NaN. `max` would need several instructions to keep it."""
    x = _where(lax.lt(x, _F32(least)), least, x)
    return _where(lax.gt(x, _F32(most)), most, x)


def _exp_in_parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `half` and `rest` such that `exp(x) = 2 * half * (1 + rest)`.

    The power of two is halved because the whole power could overflow where `exp(x)` does not.
    """
    x = _clamped(x, -87.5, 89)
    rounded = _plus(_times(x, 1 / math.log(2)), _ROUNDER)
    exponent = _plus(rounded, -_ROUNDER)
    small = lax.add(lax.add(x, _times(exponent, -_LN2_HEAD)), _times(exponent, -_LN2_TAIL))
    higher = _polynomial(small, [1 / math.factorial(n) for n in range(2, 8)])
    bits = lax.shift_left(lax.bitcast_convert_type(rounded, _I32), _MANTISSA_BITS)
    rest = lax.add(lax.mul(lax.mul(small, small), higher), small)
    return lax.bitcast_convert_type(bits, _F32), rest


def _exp(x: jax.Array) -> jax.Array:
    half, rest = _exp_in_parts(x)
    return lax.mul(half, _plus(_times(rest, 2), 2))


def _expm1(x: jax.Array) -> jax.Array:
    half, rest = _exp_in_parts(x)
    return _times(lax.add(lax.mul(half, rest), _plus(half, -0.5)), 2)


def _tanh(x: jax.Array) -> jax.Array:
    grown = _expm1(_times(_clamped(x, -10, 10), 2))
    return lax.div(grown, _plus(grown, 2))


def _logistic(x: jax.Array) -> jax.Array:
    return lax.div(_F32(1), _plus(_exp(lax.neg(x)), 1))


def _log(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, _I32)
    exponent = lax.shift_right_arithmetic(lax.sub(bits, _ROOT_OF_HALF), _MANTISSA_BITS)
    mantissa = lax.sub(bits, lax.shift_left(exponent, _MANTISSA_BITS))
    near_one = lax.bitcast_convert_type(mantissa, _F32)
    ratio = lax.div(_plus(near_one, -1), _plus(near_one, 1))
    series = lax.mul(ratio, _polynomial(lax.mul(ratio, ratio), [2 / n for n in range(1, 10, 2)]))
    usual = lax.add(_times(lax.convert_element_type(exponent, _F32), math.log(2)), series)
    usual = lax.select(lax.lt(x, _F32(np.inf)), usual, x)
    return _where(lax.lt(x, _F32(0)), np.nan, _where(lax.eq(x, _F32(0)), -np.inf, usual))


def _log1p(x: jax.Array) -> jax.Array:
    rounded = _plus(x, 1)
    lost = lax.div(lax.sub(x, _plus(rounded, -1)), rounded)
    return lax.add(_log(rounded), _where(lax.ne(lost, lost), 0, lost))


FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "logistic": _logistic,
    "tanh": _tanh,
    "sqrt": lax.sqrt,
    "rsqrt": lambda x: lax.div(_F32(1), lax.sqrt(x)),
}
