"""Tests of `jaxtls._solvers`."""
