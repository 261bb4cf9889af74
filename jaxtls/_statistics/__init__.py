"""Summaries of rows: the count, the mean and the triangular factor of the scatter."""
