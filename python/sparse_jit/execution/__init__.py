"""The code that runs plans, as a direct call or inside an outer `jit`."""
