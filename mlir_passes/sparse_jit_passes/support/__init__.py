"""What the passes share. The planner imports those modules here that do not import MLIR."""
