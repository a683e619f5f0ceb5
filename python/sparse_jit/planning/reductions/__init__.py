"""Sums, maxima and their kin over values."""
