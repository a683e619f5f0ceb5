"""Linear algebra as primitives with derivatives, which replace JAX's dense spellings.

Solves and determinants call a library. The rest are routines: iterations in ordinary JAX, on
products and solves, which the planner reads as it reads a user's code.
"""

from . import exponential, least_squares, primitives, spectra
