"""Masked scores, as in attention, computed tile by tile. A tile that its mask hides is skipped."""

from .reductions import contracted, reduced
from .scores import scores_in
