"""The code that users call: the decorator, tracing, `lower`, `explain`, `asarray` and `prepare`."""
