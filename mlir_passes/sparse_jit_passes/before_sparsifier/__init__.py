"""The passes from StableHLO to the `linalg` that upstream's sparsifier takes."""
