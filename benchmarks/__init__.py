"""Benchmarks of run time and memory against baselines that compute the same estimates."""
