"""Passes over the finished plan."""
