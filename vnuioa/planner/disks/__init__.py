"""Whom to hold back from a saturated drive."""
