"""The command `sparse-jit-opt`."""
