"""The value graph: dense, sparse and lazy values, and the operations that only map or move them."""
