"""Tests of `jaxtls._arx`."""
