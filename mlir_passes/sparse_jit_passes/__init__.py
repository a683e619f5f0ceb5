"""The MLIR passes of sparse-jit. This package is private to sparse-jit, and never imports jax.

The user's process imports only the modules that do not import MLIR: `stages`, and in `support`,
`attributes`, `diagnostics`, `formats`, `llvm`, `machine` and `tuning`. Everything else runs in the
worker.
"""
