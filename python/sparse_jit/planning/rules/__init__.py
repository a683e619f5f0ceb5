"""The rule tables, one module to a family of operations. What has no rule runs dense."""

from . import (  # noqa: F401
    calls,
    collectives,
    control,
    convolution,
    elementwise,
    indexing,
    loops,
    products,
    random_numbers,
    reductions,
    sparse_objects,
    structure,
)
from .table import RULES

__all__ = ["RULES"]
