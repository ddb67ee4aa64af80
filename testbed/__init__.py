"""Fake hosts, the lab and the rigs, for the tests and the benchmarks alike."""
