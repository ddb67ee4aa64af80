"""Benchmarks. Each prints its figures with their method; docs/benchmarks.md holds the current ones."""
