"""Tests of `jaxtls._statistics`."""
