"""Emitting: the kernel, its two lowerings, and the layouts that it reads."""
