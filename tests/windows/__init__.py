"""Tests of `jaxtls._windows`."""
