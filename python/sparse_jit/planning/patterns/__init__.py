"""Where the entries of sparse arrays are."""

from .pattern import CANONICAL, Axes, Matrix, Pattern
from .stored import Stored
