"""Tests of `jaxtls._execution`."""
