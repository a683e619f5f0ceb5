"""The MLIR passes of sparse-jit. Private to it, and free of any import of jax.

`formats`, `attributes`, `tuning`, `stages` and `diagnostics` do not import MLIR either: the
planner uses them in the user's process, while everything else runs in the worker.
"""
