"""Masked scores, as in attention, computed tile by tile. A tile that its mask hides is skipped."""

from .reductions import contracted, is_compared_maximum, reduced
from .scores import are_computed_twice, scores_in
