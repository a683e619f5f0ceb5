"""Direct solves: seeing them in what JAX makes of them, and calling the library."""
