"""From the description of a kernel to a custom call that runs its machine code."""
