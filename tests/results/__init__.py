"""Tests of `jaxtls._results`."""
