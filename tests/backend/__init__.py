"""Tests of `jaxtls._backend`."""
