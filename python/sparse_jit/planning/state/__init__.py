"""One planning run: its scope, source line and remarks, and the signature of the call."""
