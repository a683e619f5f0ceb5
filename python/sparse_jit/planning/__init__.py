"""From a dense program and the formats of its arguments to a program of XLA ops and kernels."""
