"""From a call's buffers to values, and from values to buffers."""
