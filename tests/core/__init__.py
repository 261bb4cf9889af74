"""Tests of `jaxtls._core`."""
