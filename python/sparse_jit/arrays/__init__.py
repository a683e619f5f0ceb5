"""The sparse arrays that users pass and get back."""
