"""Products of two values, and the choice of kernel or XLA for each."""
