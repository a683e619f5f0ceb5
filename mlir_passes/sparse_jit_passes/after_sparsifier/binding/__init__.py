"""The parts of `bind-buffers`: what the loads and stores that the sparsifier emitted mean."""
