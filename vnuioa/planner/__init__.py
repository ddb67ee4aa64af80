"""Turns a Snapshot and constraints into a Plan, with a reason for every guest. Pure: no clock, no I/O."""
