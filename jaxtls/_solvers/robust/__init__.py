"""Fits that exclude outliers."""
