"""Refuse a jax that is too old, before another module fails on it with a less clear error."""

import re

import jax

from .errors import SparseJitError

OLDEST_JAX = (0, 10, 2)


class UnsupportedVersion(SparseJitError, ImportError):
    pass


if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
    _oldest = ".".join(map(str, OLDEST_JAX))
    raise UnsupportedVersion(
        f"sparse-jit needs jax {_oldest} or later, and found {jax.__version__}. "
        f"Run: pip install 'jax>={_oldest}'"
    )
