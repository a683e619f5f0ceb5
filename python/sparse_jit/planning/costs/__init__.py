"""Choosing: every threshold, and pure functions from facts and a machine to a schedule."""
