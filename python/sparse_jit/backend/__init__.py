"""The backend, which turns a kernel's description into a custom call of its machine code."""
