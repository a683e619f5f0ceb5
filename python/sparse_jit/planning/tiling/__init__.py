"""Masked scores, as in attention, computed tile by tile. A tile that its mask hides is skipped."""

from .reductions import contracted, is_found_again, reduced
from .scores import are_computed_twice, scores_in
