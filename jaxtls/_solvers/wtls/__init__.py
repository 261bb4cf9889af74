"""Total least squares with a standard deviation for every value."""
