"""Compute the accumulator of each window of a series by merging, never by subtracting rows."""
