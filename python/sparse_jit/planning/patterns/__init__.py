"""Where the entries of sparse arrays are."""
