"""Direct solves: calling the library, and the inverse as an operator."""
