"""Total least squares."""
