"""The one primitive, and the rules by which JAX transforms it."""

from . import batching, dead_code, differentiation  # noqa: F401
from .primitive import bind

__all__ = ["bind"]
