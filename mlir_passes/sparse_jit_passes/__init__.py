"""The MLIR passes of sparse-jit. Private to it, and free of any import of jax.

`stages` does not import MLIR either, nor do `attributes`, `diagnostics`, `formats`, `machine` and
`tuning` in `support`: the user's process imports them, while everything else runs in the worker.
"""
