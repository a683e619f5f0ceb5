"""`sparse-jit-opt`."""
