"""Tests of `jaxtls._linalg`."""
