"""Threads' affinity, and the limit on a starting guest's scope."""
