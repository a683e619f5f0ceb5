"""Sums, maxima and other reductions of values, and operations on the order along an axis."""
