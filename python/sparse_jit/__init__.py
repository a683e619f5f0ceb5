"""A sparse compiler for JAX: write dense `jax.numpy`, and pay for the stored entries."""

from . import _supported  # noqa: F401
from .api import sparse_jit
from .arrays.sparse_array import SparseArray
from .convert import asarray
from .errors import SparseJitError

__all__ = ["SparseArray", "SparseJitError", "asarray", "sparse_jit"]
