"""Tests of `jaxtls._api`."""
