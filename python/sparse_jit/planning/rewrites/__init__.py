"""The named rewrites, in one module for each subject. The other modules here are their helpers."""

from . import elementwise, products, structure, sums
