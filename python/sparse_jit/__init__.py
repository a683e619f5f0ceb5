"""A sparse compiler for JAX: write dense `jax.numpy`, and pay for the stored entries."""

from . import _supported
from .arrays import serialization as _serialization
from .arrays.sparse_array import SparseArray
from .errors import SparseJitError
from .frontend import operators as _operators
from .frontend.api import sparse_jit
from .frontend.convert import asarray
from .frontend.preparing import prepare

__all__ = ["SparseArray", "SparseJitError", "asarray", "prepare", "sparse_jit"]
