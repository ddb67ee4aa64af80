"""Turns a Snapshot and history into a Plan, with a reason for every guest. Pure: no clock, no I/O."""
