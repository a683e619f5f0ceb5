"""The one primitive, and the rules by which JAX transforms it."""

from . import batching, dead_code, differentiation
from .primitive import bind

__all__ = ["bind"]
