"""Tests that span several layers of the package."""
