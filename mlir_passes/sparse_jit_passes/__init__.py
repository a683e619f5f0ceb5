"""The MLIR passes of sparse-jit. Private to it, and free of any import of jax.

`stages` does not import MLIR either, nor do `attributes`, `diagnostics`, `formats`, `llvm`, `machine`
and `tuning` in `support`. The user's process imports those. Everything else runs in the worker.
"""
