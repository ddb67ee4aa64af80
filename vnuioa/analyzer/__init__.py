"""Turns two readings, and the time between them, into a Snapshot. Pure."""
