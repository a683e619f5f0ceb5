"""Emitting: the families of kernels, and the layouts that they read."""
