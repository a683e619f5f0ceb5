"""Turning a call's buffers into values, and values back into buffers."""
