"""Frozen values and the affinity formulas. Nothing here has a clock or does I/O."""
