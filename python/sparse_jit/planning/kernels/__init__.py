"""Emitting kernels: their description, their two lowerings, and the layouts that they read."""
