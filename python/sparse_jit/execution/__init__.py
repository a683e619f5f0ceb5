"""Running a call on concrete arrays."""
