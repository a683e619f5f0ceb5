"""The planner, which turns a dense program and its arguments' formats into XLA ops and kernels."""
