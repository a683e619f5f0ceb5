"""Every threshold, and the pure functions that choose a schedule for a problem and a machine."""
