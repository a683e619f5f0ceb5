"""What users call: the decorator, its options, tracing, `lower`, `explain` and `asarray`."""
