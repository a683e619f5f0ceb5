"""The passes from the sparsifier's loops to LLVM."""
