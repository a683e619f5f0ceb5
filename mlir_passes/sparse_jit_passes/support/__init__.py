"""Code that the passes share. The planner imports the modules here that do not import MLIR."""
