"""Finding whole solves, determinants and the like in a jaxpr, and making one operation of each.

The library reorders a sparse matrix, so its factors are not the dense program's. Only a whole solve
or a determinant is the same in any order. Exponentials, pseudo-inverses and spectra are never
built, so only their uses can be computed. Start reading at `walk.py`.
"""

from . import control, indexing, moves, operators, pseudo_inverses, substitutions, sums
from .walk import for_differentiation, for_planning, has_factors

__all__ = ["for_differentiation", "for_planning", "has_factors"]
